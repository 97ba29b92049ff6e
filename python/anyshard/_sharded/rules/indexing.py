"""Slices, integers and None, for reading and for writing."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._layout import Cut
from anyshard._private import as_pieces
from anyshard._sharded import copies, writes
from anyshard._sharded.caches import cached
from anyshard._sharded.registry import COMPOSITE, Function, no_rule, rule
from anyshard._sharded.spec import Spec, wrap_dim
from anyshard._sharded.tensor import ShardedTensor, label_view, sharded_in


@cached
def _slice_of(spec: Spec, dim: int, span: range) -> tuple[Spec, slice | None]:
    """The slice's spec, and where it lies in the piece. None if it is no slice there."""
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


def sliced(x: ShardedTensor, dim: int, span: range) -> ShardedTensor:
    spec, local = _slice_of(x._spec, dim, span)
    with as_pieces():
        if local is not None:
            return label_view(x[(slice(None),) * dim + (local,)], spec, x)
        positions = _positions(x._spec, spec, dim, span, x.device)
        return copies.copy_of(x, lambda piece: piece.index_select(dim, positions), spec)


def _is_integer(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.dim() == 0 and item.dtype in (torch.int64, torch.int32)
    return (
        hasattr(item, "__index__") and not isinstance(item, bool) and not getattr(item, "ndim", 0)
    )


def _spelled_out(func: Function, x: Tensor, index: Any) -> list[Any]:
    """One int or range for each dimension, and None for each new one."""
    items = list(index) if isinstance(index, tuple) else [index]
    if type(x) is not ShardedTensor or not all(
        item is None or item is ... or isinstance(item, slice) or _is_integer(item)
        for item in items
    ):
        no_rule(func, "for these indices (it has for slices, integers and None)")
    spare = x.dim() - sum(item is not None and item is not ... for item in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * spare
    positions = (i for i, item in enumerate(items) if item is not None)
    for dim, (i, length) in enumerate(zip(positions, x._spec.shape, strict=True)):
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


def _region(x: Any, items: list[Any]) -> tuple[Any, list[int]]:
    """The indexed part, with the dimensions that integers pick still there, and which they are."""
    picked = []
    for dim, item in enumerate(items):
        if item is None:
            x = x.unsqueeze(dim)
        elif isinstance(item, int):
            x = sliced(x, dim, range(item, item + 1))
            picked.append(dim)
        elif len(item) != x._spec.shape[dim]:
            x = sliced(x, dim, item)
    return x, picked


def _write(x: ShardedTensor, items: list[Any], write: Callable[[Tensor], Any]) -> None:
    """Calls `write` on the indexed part, as `_region` gives it, so that the write reaches `x`."""
    dims = [i for i, item in enumerate(items) if item is not None]
    for dim, i in enumerate(dims):
        span = items[i]
        if isinstance(span, range) and _slice_of(x._spec, dim, span)[1] is None:
            # This step gives a copy. So write to a clone of it, and put that back.
            part: Any = sliced(x, dim, span).clone()
            _write(part, [*items[:i], range(len(span)), *items[i + 1 :]], write)
            writes.announce(x)
            with as_pieces():
                x.index_copy_(dim, _positions(x._spec, part._spec, dim, span, x.device), part)
            return
    region = _region(x, items)[0]
    # Torch takes a view whose base has just gained a history for a leaf, until it is viewed again.
    write(x.squeeze([]) if region is x else region)


def _lookup(index: Any) -> tuple[int, Tensor] | None:
    """The dim and the indices of `x[:, indices]`."""
    *before, last = index if isinstance(index, tuple) and index else (index,)
    if isinstance(last, list) and all(type(i) is int for i in last):
        last = torch.tensor(last, dtype=torch.int64)
    if (
        not isinstance(last, Tensor)
        or last.dim() == 0
        or last.dtype not in (torch.int64, torch.int32)
    ):
        return None
    if len(before) == 1 and before[0] is ...:
        return -1, last
    return (
        (len(before), last)
        if all(isinstance(s, slice) and s == slice(None) for s in before)
        else None
    )


@rule("Tensor.__getitem__", COMPOSITE)
def _get(func: Function, x: Any, index: Any) -> Any:
    if lookup := _lookup(index):
        dim, indices = wrap_dim(lookup[0], x.dim()), lookup[1].to(x.device)
        flat = torch.where(indices < 0, indices + x.shape[dim], indices).flatten()
        picked = x.index_select(dim, flat)
        return copies.as_result(picked.reshape(*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :]))
    region, dims = _region(x, _spelled_out(func, x, index))
    return region.squeeze(dims) if dims or region is x else region


@rule("Tensor.__setitem__", COMPOSITE)
def _set(func: Function, x: Any, index: Any, value: Any) -> None:
    if isinstance(index, Tensor) and index.dtype == torch.bool and index.dim() <= x.dim():
        if isinstance(value, Tensor) and value.dim() > 0:
            no_rule(func, "for a mask and more than one value")
        x.masked_fill_(index[(..., *[None] * (x.dim() - index.dim()))], value)
        return
    if type(x) is not ShardedTensor or x._spec.replicated:
        if not isinstance(value, ShardedTensor) or value._spec.replicated:
            no_rule(func, "for a sharded index")
        x[index] = value.full_tensor()
        return
    items = list(index) if isinstance(index, tuple) else [index]
    listed = [i for i, item in enumerate(items) if type(item) is Tensor and item.dim() == 1]
    if len(listed) == 1 and isinstance(value, int | float) and not any(i is ... for i in items):
        at, rows, items[listed[0]] = listed[0], items[listed[0]], slice(None)

        def fill_rows(region: Tensor) -> None:
            mask = torch.zeros(region.shape[at], dtype=torch.bool, device=x.device)
            mask[rows] = True
            region.masked_fill_(mask[(..., *[None] * (region.dim() - at - 1))], value)

        _write(x, _spelled_out(func, x, tuple(items)), fill_rows)
        return
    items = _spelled_out(func, x, index)
    picked = [dim for dim, item in enumerate(items) if isinstance(item, int)]
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=x.dtype, device=x.device)
    ndim = len(items) - len(picked)
    while value.dim() > ndim and value.shape[0] == 1:
        value = value.squeeze(0)
    if value.dim() > ndim:
        raise RuntimeError(f"a value of shape {tuple(value.shape)} has more than {ndim} dimensions")
    value = value[(None,) * (ndim - value.dim())]
    for dim in picked:
        value = value.unsqueeze(dim)
    _write(x, items, lambda region: region.copy_(value))


@rule("narrow", COMPOSITE)
def _narrow(func: Function, input: ShardedTensor, dim: int, start: int, length: int) -> Tensor:
    dim, start, length = wrap_dim(dim, input.dim()), operator.index(start), operator.index(length)
    size = input.shape[dim]
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds dimension size ({size})")
    return sliced(input, dim, range(first, first + length))


@rule("select", COMPOSITE)
def _select(func: Function, input: Tensor, dim: int, index: int) -> Tensor:
    return input[(slice(None),) * wrap_dim(dim, input.dim()) + (index,)]


@rule("unbind", COMPOSITE)
def _unbind(func: Function, input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(input.select(dim, i) for i in range(input.size(dim)))


@rule("split split_with_sizes chunk tensor_split", COMPOSITE)
def _split(func: Function, input: ShardedTensor, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
    if sharded_in((*args, *kwargs.values())):
        no_rule(func, "for sizes in a ShardedTensor")
    dim = wrap_dim(kwargs.get("dim", args[1] if len(args) > 1 else 0), input.dim())
    probes = func(torch.empty(input.shape, device="meta"), *args, **kwargs)
    sizes = [probe.shape[dim] for probe in probes]
    if sum(sizes) != input.shape[dim]:
        no_rule(func, "for parts that overlap")
    ends = itertools.accumulate(sizes)
    return tuple(
        sliced(input, dim, range(end - n, end)) for n, end in zip(sizes, ends, strict=True)
    )
