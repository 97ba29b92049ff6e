"""Views. Each aliases its input and never communicates. `reshape` moves data where it must."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._errors import ViewError
from anyshard._layout import Cut, Part
from anyshard._private import as_pieces
from anyshard._sharded import copies, moving
from anyshard._sharded.caches import cached
from anyshard._sharded.registry import ALWAYS, COMPOSITE, Function, name_of, no_rule, rule
from anyshard._sharded.spec import Ints, Spec, contiguous_strides, moved_dims, spec_of, wrap_dim
from anyshard._sharded.tensor import ShardedTensor, label_new, label_view, shape_of


def ints_of(args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Ints:
    """The ints of `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""
    args = (*args, *kwargs.values()) if kwargs else args
    args = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
    return tuple([n if type(n) in (int, torch.dtype) else operator.index(n) for n in args])


@cached
def _view_of(spec: Spec, requested: Ints) -> tuple[Spec, list[int]]:
    layout = spec.layout.view(requested)
    strides = contiguous_strides(layout.shape)
    if spec.strides is not None:
        # Trebled strides beyond a seam are too long for torch to join with any before it.
        apart = [s * 3 ** sum(s >= seam for seam in spec.seams) for s in spec.strides]
        try:
            torch.empty_strided(spec.shape, apart, device="meta").view(layout.shape)
        except RuntimeError as error:
            raise ViewError(str(error)) from None
        strides = spec.probe().view(layout.shape).stride()
    result = spec.viewed(layout.shape, layout._parts, strides)
    return result, result.local_shape()


@rule("Tensor.view")
def view(func: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> ShardedTensor:
    shape = ints_of(args, kwargs)
    if shape and isinstance(dtype := shape[0], torch.dtype):
        if x._spec.partial or dtype.itemsize != x.dtype.itemsize:
            no_rule(func, "to a dtype of another size, or of a Partial")
        return label_view(x.view(dtype), x._spec, x)
    spec, local_shape = _view_of(x._spec, shape)
    if x._copy:  # its piece need not have the strides that its spec has
        return copies.copy_of(x, lambda piece: piece.reshape(local_shape), spec)
    return label_view(x.view(local_shape), spec, x)


@rule("reshape", COMPOSITE)
def _reshape(func: Function, input: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    x, spec = input, input._spec
    shape = tuple(_C.view_shape(spec.shape, ints_of(args, kwargs)))
    if not shape:
        return x.squeeze()
    try:
        return x.view(shape)
    except ViewError:
        target = _reshaped(spec, shape)
    flat = _view_of(target, (-1,))[0]

    def moved(piece: Tensor) -> Tensor:
        piece = piece.clone(memory_format=torch.contiguous_format).view(-1)
        source = _view_of(spec.with_parts(spec.parts), (-1,))[0]
        return moving.move(piece, source, flat).view(target.local_shape())

    # Where torch would have given a view, a program may count on it.
    probe = spec.probe()
    if (theirs := probe.reshape(shape)).untyped_storage() is probe.untyped_storage():
        why = "a reshape that had to move data"
        return copies.copy_of(x, moved, target.viewed(shape, target.parts, theirs.stride(), why))
    with as_pieces():
        return label_new(moved(x), target)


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


@rule("Tensor.view_as Tensor.reshape_as Tensor.expand_as", ALWAYS)
def _like_other(func: Function, x: Tensor, other: Tensor) -> Any:
    return getattr(x, name_of(func).removesuffix("_as"))(other.shape)


@rule("flatten", COMPOSITE)
def _flatten(func: Function, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input.shape
    start, end = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape))
    if start > end:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    if start == end and shape:
        return input
    return input.reshape(*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


@rule("ravel", COMPOSITE)
def _ravel(func: Function, input: Tensor) -> Tensor:
    return input.contiguous().view(-1)


@rule("unflatten", COMPOSITE)
def _unflatten(func: Function, input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    shape, dim = input.shape, wrap_dim(dim, input.dim())
    return input.view(*shape[:dim], *_C.view_shape(shape[dim : dim + 1], sizes), *shape[dim + 1 :])


@cached
def _permuted(spec: Spec, order: Ints) -> Spec:
    strides = spec.global_strides()
    parts = moved_dims(spec.parts, {old: new for new, old in enumerate(order)})
    return spec.viewed([spec.shape[d] for d in order], parts, [strides[d] for d in order])


@cached
def _order_after(func: Function, ndim: int, args: tuple[Any, ...], kwargs: tuple[Any, ...]) -> Ints:
    """Asks torch where each dimension goes, of a tensor whose lengths tell them apart."""
    probe = torch.empty_strided(tuple(range(2, ndim + 2)), [0] * ndim, device="meta")
    return tuple(length - 2 for length in func(probe, *args, **dict(kwargs)).shape)


@rule("permute transpose swapaxes swapdims t movedim moveaxis Tensor.T Tensor.mT")
def _permute(func: Function, input: ShardedTensor, *args: Any, **kwargs: Any) -> ShardedTensor:
    def frozen(value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    keywords = tuple((name, frozen(value)) for name, value in kwargs.items())
    order = _order_after(func, input.dim(), tuple(map(frozen, args)), keywords)
    return label_view(input.permute(order), _permuted(input._spec, order), input)


@rule("unsqueeze")
def unsqueeze(func: Function, input: ShardedTensor, dim: int) -> ShardedTensor:
    spec, dim = input._spec, wrap_dim(dim, input.dim() + 1)
    shape, strides = list(spec.shape), list(spec.global_strides())
    parts = moved_dims(spec.parts, [d + (d >= dim) for d in range(len(shape))])
    strides.insert(dim, shape[dim] * strides[dim] if dim < len(shape) else 1)
    shape.insert(dim, 1)
    return label_view(input.unsqueeze(dim), spec.viewed(shape, parts, strides), input)


@rule("squeeze")
def squeeze(func: Function, input: ShardedTensor, *args: Any, **kwargs: Any) -> ShardedTensor:
    """Where one rank owns a dimension that goes, the others hold zeros of a partial sum."""
    spec, ndim = input._spec, input.dim()
    asked = [wrap_dim(d, ndim) for d in ints_of(args, kwargs)] if args or kwargs else range(ndim)
    gone = [d for d in range(ndim) if d in asked and spec.shape[d] == 1]
    kept = [d for d in range(ndim) if d not in gone]
    owned = [m for m in spec.cutting(*gone) if spec.mesh.shape[m] > 1]
    # Zeros are no terms of a maximum, so those are reduced first.
    source = spec.reduced() if owned and spec.of_gradient().partial else spec
    parts = list(source.parts)
    for m in spec.cutting(*gone):
        parts[m] = "sum" if m in owned else None
    result = spec.viewed(
        [spec.shape[d] for d in kept],
        moved_dims(tuple(parts), {old: new for new, old in enumerate(kept)}),
        [spec.global_strides()[d] for d in kept],
        "an index or a squeeze along a sharded dimension" if owned else "",
    )
    if not owned:
        return label_view(input.squeeze(gone), result, input)

    def term(x: Tensor) -> Tensor:
        piece = moving.move(x, spec, source)
        held = all(piece.shape[d] for d in gone)
        return piece.squeeze(gone) if held else piece.sum(gone, dtype=piece.dtype)

    return copies.copy_of(input, term, result)


@rule("squeeze_ unsqueeze_ transpose_ t_")
def _in_place(func: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> ShardedTensor:
    name = name_of(func)[:-1]
    body: Any = {"squeeze": squeeze, "unsqueeze": unsqueeze}.get(name, _permute)
    result = body(getattr(Tensor, name), x, *args, **kwargs)
    if result._spec.copied == x._spec.copied and name != "squeeze":
        func(x, *args, **kwargs)
    elif x.requires_grad:
        no_rule(func, "for a tensor that requires grad")
    else:
        x.data = result
    x._spec, x._copy = result._spec, result._copy
    vars(x).pop("_memo", None)
    return x


@rule("Tensor.expand broadcast_to")
def _expand(func: Function, input: ShardedTensor, *args: Any, **kwargs: Any) -> ShardedTensor:
    x, spec = input, input._spec
    probe = spec.probe().expand(ints_of(args, kwargs))
    added = probe.dim() - x.dim()
    grown = [d for d, length in enumerate(spec.shape) if probe.shape[added + d] != length]
    if owned := spec.cutting(*grown):
        parts = tuple(None if m in owned else part for m, part in enumerate(spec.parts))
        whole = spec.viewed(
            spec.shape, parts, spec.global_strides(), "expanding a sharded dimension"
        )
        gathered = copies.copy_of(x, lambda piece: moving.move(piece, spec, whole), whole)
        return _expand(func, gathered, probe.shape)
    parts = moved_dims(spec.parts, range(added, probe.dim()))
    target = spec.viewed(probe.shape, parts, probe.stride())
    return label_view(x.expand(target.local_shape()), target, x)


@rule("broadcast_tensors", COMPOSITE)
def _broadcast_tensors(func: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*map(shape_of, tensors))
    return tuple(x.expand(shape) for x in tensors)
