"""Slices, integers and None, for reading and for writing. Also narrow, select and split."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._errors import OutOfRangeError
from anyshard._layouts.layout import Cut
from anyshard._sharded.core.caches import cached
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import Spec, squeezed, unsqueezed, wrap_dim
from anyshard._sharded.core.step import (
    Kind,
    Operand,
    Step,
    calling,
    operands_in,
    operands_within,
    view,
    write,
)
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._torch.dispatching import Function


@cached
def _slice_of(spec: Spec, dim: int, span: range) -> tuple[Spec, slice | None]:
    """The slice's spec, and the same elements as a slice of the piece, or None if no slice has them."""
    shape, strides, parts = list(spec.shape), list(spec.global_strides()), list(spec.parts)
    shape[dim], step, cutting = len(span), span.step if len(span) > 1 else 1, spec.cutting(dim)
    seams = (strides[dim] * spec.shape[dim],) if cutting and step > 1 else ()
    strides[dim] *= step
    if not cutting:
        return spec.viewed(shape, parts, strides), _slice(span.start, len(span), step)
    one_run_each = True
    for m, cut in enumerate(spec.layout._cuts):
        if cut and cut.dim == dim:
            parts[m] = Cut(dim, cut.runs.sliced(span.start, len(span), step))
            one_run_each &= cut.runs.repeat == 1 and len(cut.runs.sizes()) == cut.runs.ranks
    if step > 1 and not one_run_each:
        copied = "a step through a dimension that is dealt in several runs"
        return spec.viewed(shape, parts, strides, copied, seams), None
    result = spec.viewed(shape, parts, strides, seams=seams)
    if not (count := result.local_shape()[dim]):
        return result, slice(0, 0)
    corner = [*spec.shape[:dim], span[result.hull(dim)[0]], *spec.shape[dim + 1 :]]
    return result, _slice(spec.local_shape(corner)[dim], count, step)


def _slice(start: int, count: int, step: int) -> slice:
    return slice(start, start + count * step, step)


def _positions(base: Spec, part: Spec, dim: int, span: range, device: torch.device) -> Tensor:
    """Where this rank's indices of a slice lie in its piece of the base."""
    wanted = span.start + span.step * part.indices(dim, device)
    return torch.searchsorted(base.indices(dim, device), wanted)


def _slicing(x: Operand, dim: int, start: int, stop: int, step: int = 1) -> Step:
    base, span = x.spec, range(start, stop, step)
    spec, local = _slice_of(base, dim, span)
    if local is not None:
        return view(spec, Tensor.__getitem__, (slice(None),) * dim + (local,))

    def call(piece: Tensor) -> Tensor:
        return piece.index_select(dim, _positions(base, spec, dim, span, piece.device))

    return Step(Kind.COPY, spec, call)


_sliced = operation(_slicing)


@operation
def _put_back(x: Operand, part: Operand, dim: int, start: int, stop: int, step: int) -> Step:
    """`x[start:stop:step] = part` along `dim`, where `part` has that slice's layout."""
    specs, span = (x.spec, part.spec), range(start, stop, step)

    def call(piece: Tensor, values: Tensor, *_: int) -> Tensor:
        return piece.index_copy_(dim, _positions(*specs, dim, span, piece.device), values)

    return write(x, call=call)


def is_basic(item: Any) -> bool:
    """Whether this item of an index is a slice, an integer, None or an ellipsis."""
    if isinstance(item, Tensor | Operand):
        is_integer = not (item.dtype.is_floating_point or item.dtype.is_complex)
        return item.ndim == 0 and is_integer and item.dtype not in (torch.bool, torch.uint8)
    if item is None or item is ... or isinstance(item, slice):
        return True
    return (
        hasattr(item, "__index__") and not isinstance(item, bool) and not getattr(item, "ndim", 0)
    )


def is_held_alone(spec: Spec, index: Any) -> bool | None:
    """Whether only this rank holds what `index` picks. None if it picks with a tensor or a list."""
    items = list(index) if isinstance(index, tuple) else [index]
    parts = [(x.start, x.stop, x.step) if isinstance(x, slice) else x for x in items]
    if not all(map(is_basic, items)) or operands_within(parts):
        return None
    if spec.partial or spec.spanned != spec.mesh.native.dims or not spec.is_cut:
        return False
    try:
        items = [item for item in spelled_out(spec.shape, index) if item is not None]
    except (IndexError, ValueError):  # the rule raises it again, for every rank
        return False
    for dim, item in enumerate(items):
        spec = _slice_of(spec, dim, range(item, item + 1) if isinstance(item, int) else item)[0]
    return tuple(spec.local_shape()) == spec.shape


def spelled_out(shape: Sequence[int], index: Any) -> list[Any]:
    """One int or range for each dimension, and None for each new one."""
    items = list(index) if isinstance(index, tuple) else [index]
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for tensor of dimension {len(shape)}")
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * spare
    positions = (i for i, item in enumerate(items) if item is not None)
    for dim, (i, length) in enumerate(zip(positions, shape, strict=True)):
        if isinstance(items[i], slice):
            items[i] = range(length)[items[i]]
            if items[i].step < 0:
                raise ValueError("step must be greater than zero")
        elif -length <= (number := operator.index(items[i])) < length:
            items[i] = number % length
        else:
            raise IndexError(
                f"index {number} is out of bounds for dimension {dim} with size {length}"
            )
    return items


def _region(x: Any, items: list[Any]) -> Any:
    """The indexed part, with the dimensions that integers pick still there."""
    for dim, item in enumerate(items):
        if item is None:
            x = x.unsqueeze(dim)
        elif isinstance(item, int):
            x = _sliced(x, dim, item, item + 1)
        elif len(item) != x._spec.shape[dim]:
            x = _sliced(x, dim, item.start, item.stop, item.step)
    return x


def write_to(x: ShardedTensor, items: list[Any], change: Callable[[Tensor], Any]) -> None:
    """Calls `change` on the indexed part, as `_region` gives it, so that the write reaches `x`."""
    dims = [i for i, item in enumerate(items) if item is not None]
    for dim, i in enumerate(dims):
        span = items[i]
        if isinstance(span, range) and _slice_of(x._spec, dim, span)[1] is None:
            # This step gives a copy. So write to a clone of it, and put that back.
            part = _sliced(x, dim, span.start, span.stop, span.step).clone()
            write_to(part, [*items[:i], range(len(span)), *items[i + 1 :]], change)
            _put_back(x, part, dim, span.start, span.stop, span.step)
            return
    change(_region(x, items))


def get(func: Function, x: Operand, index: Any) -> Step:
    spec, items = x.spec, spelled_out(x.shape, index)
    picked = [dim for dim, item in enumerate(items) if isinstance(item, int)]
    local: list[Any] = []
    for dim, item in enumerate(items):
        where: Any = None if item is None else slice(None)
        if item is None:
            spec = unsqueezed(spec, dim)
        elif dim in picked or len(item) != spec.shape[dim]:
            spec, where = _slice_of(spec, dim, range(item, item + 1) if dim in picked else item)
            if where is None:
                break
        local.append(where.start if dim in picked else where)
    else:
        spec, needs_copy = squeezed(spec, picked) if picked else (spec, None)
        if not needs_copy:
            return view(spec, Tensor.__getitem__, tuple(local))
    # One of the steps gives a copy and not a view, so index one dimension at a time.
    return calling(lambda x: _region(x, items).squeeze(picked))


def narrow(func: Function, input: Operand, dim: int, start: Any, length: int) -> Step:
    if type(start) is Operand and start.ndim:
        raise RuntimeError("start must be a 0-dim integral Tensor")
    dim, start, length = wrap_dim(dim, input.ndim), operator.index(start), operator.index(length)
    size = input.shape[dim]
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        raise OutOfRangeError(
            f"start ({start}) + length ({length}) exceeds dimension size ({size})"
        )
    return _slicing(input, dim, first, first + length)


def select(func: Function, input: Tensor, dim: int, index: Any) -> Tensor:
    return input[(slice(None),) * wrap_dim(dim, input.dim()) + (index,)]


def aten_slice(
    func: Function, input: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    return select(func, input, dim, slice(start, end, step))


def split(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Step:
    for given in operands_in(*args, *kwargs.values()):
        given.ask_for_value(Tensor.tolist)
    dim = wrap_dim(kwargs.get("dim", args[1] if len(args) > 1 else 0), input.ndim)
    sizes = [part.shape[dim] for part in func(input.probe(), *args, **kwargs)]
    starts = [0, *itertools.accumulate(sizes)]
    if starts[-1] != input.shape[dim]:  # tensor_split at indices that do not rise: parts overlap
        indices = args[0]
        starts = [0, *(range(input.shape[dim])[index:].start for index in indices)]
    spans = [(start, start + size) for start, size in zip(starts, sizes, strict=False)]
    return calling(lambda x: tuple(_sliced(x, dim, *s) for s in spans))
