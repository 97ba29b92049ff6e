"""Views that are no reshape or slice: diagonals, windows, and the parts of complex numbers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._layouts.windows import PADDED
from anyshard._sharded.core.moves import as_copy
from anyshard._sharded.core.registry import no_rule, operation
from anyshard._sharded.core.spec import Spec, moved_dims, wrap_dim
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at, composite, view
from anyshard._sharded.core.tensor import call_again, spec_or_none
from anyshard._sharded.rules.engine import batched, gathering, roles
from anyshard._sharded.rules.engine.windows import Halo
from anyshard._torch.arguments import bound
from anyshard._torch.dispatching import name_of
from anyshard._torch.tensors import is_view


def within_pieces(func: Function, x: Operand, whole: Sequence[int], *args: Any) -> Step:
    """A view that needs the dimensions `whole`, and leaves the others in their places."""
    spec, every = x.spec, tuple(range(x.ndim))
    probe = spec.probe(x.dtype)
    result = func(probe, *args)
    if spec.cutting(*whole) or "max" in spec.parts or "min" in spec.parts:
        signature = roles.Signature((every,), every, tuple(whole), swaps=True)
        placed = roles.step(signature, [x]).placed
        hint = roles.gathered_in(signature, placed) and batched.way_out(signature, 0, x.shape)
        return composite(partial(_on_a_copy, placed[0].target, hint))
    if result is probe:
        return Step(Kind.SAME)
    seams = tuple(-(-seam * x.dtype.itemsize // result.dtype.itemsize) for seam in spec.seams)
    return Step(Kind.VIEW, spec.viewed(result.shape, spec.parts, result.stride(), seams=seams))


def _on_a_copy(target: Spec, hint: Any, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    (x,) = _C.tensors_in((args, kwargs))
    if hint:
        gathering.warn(func, [x], hint)
    copy = as_copy(x, target, f"{name_of(func)} along a sharded dimension")
    return call_again(func, *_C.substituted((args, kwargs), [copy]))


def of_each_element(func: Function, x: Operand) -> Step:
    """real, imag and conj."""
    return within_pieces(func, x, ())


def view_as_real(func: Function, x: Operand) -> Step:
    step = within_pieces(func, x, ())
    if step.kind is not Kind.VIEW or 0 not in step.result.local_shape():
        return step
    # Torch's derivative refuses an empty gradient that is expanded, as that of a sum is.
    return view(step.result, lambda piece: piece.real[..., None].expand(*piece.shape, 2))


def view_as_complex(func: Function, x: Operand) -> Step:
    return within_pieces(func, x, range(x.ndim)[-1:])


def diagonal(func: Function, *args: Any, **kwargs: Any) -> Any:
    x, offset, *dims = bound("input offset=0 dim1=0 dim2=1", args, kwargs).values()
    length = torch.empty(x.shape, device="meta").diagonal(offset, *dims).shape[-1]
    starts = (max(-offset, 0), max(offset, 0)) if length else (0, 0)
    for dim, start in zip(dims, starts, strict=True):
        x = x.narrow(dim, start, length)
    return _of_square(x, *(wrap_dim(dim, x.dim()) for dim in dims))


@operation
def _of_square(x: Operand, row: int, column: int) -> Step:
    """A rank holds an element of the diagonal where it holds both its row and its column."""
    spec, strides = x.spec, x.spec.global_strides()
    kept = [d for d in range(x.ndim) if d not in (row, column)]
    parts = moved_dims(
        spec.parts, [kept.index(d) if d in kept else len(kept) for d in range(x.ndim)]
    )
    length, stride = x.shape[row], strides[row] + strides[column]
    geometry = [*(x.shape[d] for d in kept), length], parts, [*(strides[d] for d in kept), stride]
    cuts = [p.runs for p in spec.parts if type(p) is Cut and p.dim not in kept]
    if any(runs.repeat > 1 or len(runs.sizes()) > runs.ranks for runs in cuts):
        result = spec.viewed(*geometry, "a diagonal of a dimension that is dealt in several runs")

        def copy(piece: Tensor) -> Tensor:
            held = result.indices(len(kept), piece.device)
            i, j = (torch.searchsorted(spec.indices(d, held.device), held) for d in (row, column))
            return piece.movedim((row, column), (-2, -1))[..., i, j]

        return Step(Kind.COPY, result, copy)
    result = spec.viewed(*geometry, seams=(stride * length,) if cuts else ())
    first, count = result.hull(len(kept))
    starts = [first - spec.hull(d)[0] if count else 0 for d in (row, column)]

    def call(piece: Tensor) -> Tensor:
        square = piece.narrow(row, starts[0], count).narrow(column, starts[1], count)
        return square.diagonal(0, row, column)

    return view(result, call)


def as_strided(func: Function, *args: Any, parameters: str, **kwargs: Any) -> Any:
    """Strides address memory. A gathered tensor has torch's memory layout only if it is contiguous
    and starts at offset 0."""
    given = bound(parameters, args, kwargs)
    x, spec = given["input"], spec_or_none(given["input"])
    if spec and (spec.strides or (given["storage_offset"] is not None and is_view(x))):
        no_rule(func, "for a view, whose base is not on this rank", "Call it on a clone.")
    return gathering.gathered(func, *args, **kwargs)


def as_strided_(func: Function, *args: Any, **kwargs: Any) -> Step:
    no_rule(func, "for a sharded tensor, whose memory is on several ranks", "Use as_strided.")


def unfold(func: Function, x: Operand, dimension: int, size: int, step: int) -> Step:
    """Tensor.unfold. Along a sharded dimension its result is a copy."""
    dim, shape = wrap_dim(dimension, x.ndim), tuple(x.probe().unfold(dimension, size, step).shape)
    if 0 in shape or not x.spec.cutting(dim):
        return within_pieces(func, x, [dim], dimension, size, step)
    spec = x.spec.reduced()
    halo = Halo(spec, [_C.Window(PADDED, dim, shape[dim], step, 0, size)], "unfold")
    dense = halo.result.dense(shape)
    reason = "unfold along a sharded dimension"
    result = dense.viewed(shape, dense.parts, dense.global_strides(), reason)

    def call(piece: Tensor) -> Any:
        return halo.apply(lambda joined: joined.unfold(dim, size, step), piece)

    return Step(Kind.COPY, result, call, placed=[at(x, spec)], communicates=True)
