"""Views. Each aliases its input and never communicates. `reshape` moves data where it must."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._errors import ViewError
from anyshard._layouts.layout import Cut, Part
from anyshard._sharded.core.caches import cached
from anyshard._sharded.core.registry import no_rule
from anyshard._sharded.core.spec import (
    Ints,
    Spec,
    contiguous_strides,
    ints_of,
    moved_dims,
    spec_of,
    squeezed,
    unsqueezed,
    wrap_dim,
)
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at, composite, view
from anyshard._sharded.core.tensor import alias


def _viewed(x: Operand, requested: Ints) -> Step:
    spec = x.spec
    layout = spec.layout.view(requested)
    strides = contiguous_strides(layout.shape)
    if spec.strides is not None:
        # Torch must not join dimensions across a seam. To have it refuse that, each stride beyond
        # a seam is made three times as long, so that it no longer continues those before.
        apart = [s * 3 ** sum(s >= seam for seam in spec.seams) for s in spec.strides]
        try:
            torch.empty_strided(spec.shape, apart, device="meta").view(layout.shape)
        except RuntimeError as error:
            raise ViewError(str(error)) from None
        strides = spec.probe().view(layout.shape).stride()
    result = spec.viewed(layout.shape, layout._parts, strides)
    if x.is_copy:  # its piece need not have the strides that its spec has
        return Step(Kind.COPY, result, Tensor.reshape, (result.local_shape(),))
    return view(result, Tensor.view, tuple(result.local_shape()))


def view_(func: Function, x: Operand, *args: Any) -> Step:
    shape = ints_of(args)
    if not (shape and isinstance(dtype := shape[0], torch.dtype)):
        return _viewed(x, shape)
    if x.spec.partial:
        no_rule(func, "for a Partial as another dtype", "Redistribute it first.")
    if dtype.itemsize == x.dtype.itemsize:
        return view(x.spec, Tensor.view, dtype)
    spec, last = x.spec, x.ndim - 1
    result, old, new = spec.probe(x.dtype).view(dtype), x.dtype.itemsize, dtype.itemsize
    if any(size * old % new for runs in spec.cuts_along(last).values() for size in runs.sizes()):
        raise ViewError(f"cannot view {x.dtype} as {dtype}: a run ends inside an element of that")
    cuts = {
        m: _C.Runs([size * old // new for size in runs.sizes()], runs.repeat, runs.ranks)
        for m, runs in spec.cuts_along(last).items()
    }
    parts = spec.recut(last, result.shape[-1], cuts).parts
    seams = tuple(seam * old // new for seam in spec.seams)
    viewed = spec.viewed(result.shape, parts, result.stride(), seams=seams)
    if 0 in (local_shape := viewed.local_shape()):  # torch checks an empty tensor's strides too
        return view(viewed, lambda piece: piece.flatten().view(dtype).view(local_shape))
    return view(viewed, Tensor.view, dtype)


def reshape(func: Function, input: Operand, *args: Any) -> Step:
    spec, shape = input.spec, tuple(_C.view_shape(input.shape, ints_of(args)))
    if not shape:
        return squeeze(func, input)
    try:
        return _viewed(input, shape)
    except ViewError:
        target = _reshaped(spec, shape)
    # Where torch gives a view, ours must follow later writes to its base, so it is marked as a copy.
    probe, placed = spec.probe(), [at(input, target, is_fresh=True)]
    if (theirs := probe.reshape(shape)).untyped_storage() is not probe.untyped_storage():
        return Step(Kind.NEW, target, alias, (), placed)
    copy = target.viewed(shape, target.parts, theirs.stride(), "a reshape that had to move data")
    return Step(Kind.COPY, copy, placed=placed)


def _reshaped(spec: Spec, shape: Ints) -> Spec:
    """Each mesh dimension keeps its cut if it can, and otherwise deals out whole rows."""
    parts: list[Part] = []
    for part, ranks in zip(spec.parts, spec.mesh.shape, strict=True):
        viewed = _C.view_cut(spec.shape, part, shape) if type(part) is Cut else None
        if isinstance(viewed, _C.Obstacle):
            dim = viewed.new_dim
            earlier = [p.runs for p in parts if type(p) is Cut and p.dim == dim]
            viewed = dim, _C.deal(shape[dim], ranks, 1, 1, 1, earlier)
        parts.append(Cut(*viewed) if viewed else part)
    return spec_of(spec.mesh, shape, tuple(parts))


def flatten(func: Function, input: Operand, start_dim: int = 0, end_dim: int = -1) -> Step:
    shape, start, end = input.shape, wrap_dim(start_dim, input.ndim), wrap_dim(end_dim, input.ndim)
    if start > end:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    if start == end and shape:
        return Step(Kind.SAME)
    return reshape(
        func, input, *shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]
    )


def unflatten(func: Function, input: Operand, dim: int, sizes: Sequence[int]) -> Step:
    shape, dim = input.shape, wrap_dim(dim, input.ndim)
    lengths = _C.view_shape(shape[dim : dim + 1], sizes)
    return _viewed(input, (*shape[:dim], *lengths, *shape[dim + 1 :]))


@cached
def _distinct_lengths(ndim: int) -> Tensor:
    return torch.empty_strided(tuple(range(2, ndim + 2)), [0] * ndim, device="meta")


def permute(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Step:
    """Asks torch where each dimension goes, of a tensor whose lengths tell them apart."""
    moved = func(_distinct_lengths(input.ndim), *args, **kwargs)
    spec, order = input.spec, tuple(length - 2 for length in moved.shape)
    strides = spec.global_strides()
    parts = moved_dims(spec.parts, {old: new for new, old in enumerate(order)})
    result = spec.viewed([spec.shape[d] for d in order], parts, [strides[d] for d in order])
    return view(result, Tensor.permute, order)


def unsqueeze(func: Function, input: Operand, dim: int) -> Step:
    dim = wrap_dim(dim, input.ndim + 1)
    return view(unsqueezed(input.spec, dim), Tensor.unsqueeze, dim)


def squeeze(func: Function, input: Operand, *args: Any) -> Step:
    every = range(input.ndim)
    asked = [wrap_dim(d, input.ndim) for d in ints_of(args)] if args else every
    gone = [d for d in every if d in asked and input.shape[d] == 1]
    result, source = squeezed(input.spec, gone)
    if source is None:
        return view(result, Tensor.squeeze, gone)

    def term(piece: Tensor) -> Tensor:
        held = all(piece.shape[d] for d in gone)
        return piece.squeeze(gone) if held else piece.sum(gone, dtype=piece.dtype)

    return Step(Kind.COPY, result, term, (), [at(input, source)])


def in_place(
    func: Function, x: Operand, *args: Any, rule: Function, method: Function, **kwargs: Any
) -> Step:
    """`t_` and its like, which only reshape. `rule` serves `method`, which gives that view."""
    step = rule(method, x, *args, **kwargs)
    if step.kind is Kind.VIEW:
        call, arguments = (func, step.arguments) if func is Tensor.squeeze_ else (None, None)
        return Step(Kind.WRITE, step.result, call, arguments, written=(x.index,), is_tracked=False)
    if x.requires_grad:
        no_rule(func, "along a sharded dimension of a tensor that requires grad", "Use squeeze.")
    return composite(_squeeze_in_place)._replace(is_tracked=False)


def _squeeze_in_place(func: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    x.data = x.squeeze(*args, **kwargs)
    return x


def expand(func: Function, input: Operand, *args: Any, implicit: bool = False) -> Step:
    spec = input.spec
    probe = spec.probe().expand(ints_of(args))
    added, shape = probe.dim() - input.ndim, probe.shape
    if owned := spec.cutting(*(d for d, n in enumerate(spec.shape) if shape[added + d] != n)):
        parts = tuple(None if m in owned else part for m, part in enumerate(spec.parts))
        whole = spec.viewed(
            spec.shape, parts, spec.global_strides(), "expanding a sharded dimension"
        )
        return Step(Kind.COPY, whole, placed=[at(input, whole)], then=lambda x: x.expand(shape))
    target = spec.viewed(shape, moved_dims(spec.parts, range(added, len(shape))), probe.stride())
    return view(target, Tensor.expand, target.local_shape())
