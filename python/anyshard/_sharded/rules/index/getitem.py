"""`x[index]` with any index, for reading and for writing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.moves import as_new, as_tensor_like, is_partial, reduced, whole_of
from anyshard._sharded.core.step import Function, Operand, Step, composite
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._sharded.rules.engine import gathering
from anyshard._sharded.rules.engine.indices import wrapped
from anyshard._sharded.rules.engine.writes import on_total
from anyshard._sharded.rules.index import masks, slicing
from anyshard._sharded.rules.index.index_put import ACCUMULATE, ASSIGN, put_entries


class _Index(NamedTuple):
    """Torch applies the slices, integers and None first, and then the tensors."""

    basic: tuple[Any, ...]  # with a full slice for each dimension that a tensor takes
    tensors: dict[int, Tensor]  # by the first entry of `basic` that each takes

    def dim_of(self, entry: int) -> int:
        """The dimension of `x[basic]` that this entry of `basic` gives."""
        return sum(not isinstance(item, int) for item in self.basic[:entry])

    def only_mask(self) -> tuple[int, Tensor] | None:
        (entry, tensor), *others = self.tensors.items()
        return (entry, tensor) if tensor.dtype == torch.bool and not others else None

    def integers(self, lengths: Sequence[int], together: bool = True) -> dict[int, Tensor]:
        """The indices as checked, non-negative integers. `lengths` is the shape of `x[basic]`."""
        found: dict[int, Tensor] = {}
        for entry, tensor in self.tensors.items():
            if tensor.dtype == torch.bool:
                _C.refuse_tracers("a mask beside other indices")
                found.update(enumerate(tensor.nonzero(as_tuple=True), entry))
            else:
                found[entry] = wrapped(tensor, lengths[self.dim_of(entry)], together)
        shapes = [tuple(tensor.shape) for tensor in found.values()]
        try:
            torch.broadcast_tensors(*(torch.empty(shape, device="meta") for shape in shapes))
        except RuntimeError:
            raise IndexError(
                f"shape mismatch: indexing tensors could not be broadcast together with {shapes}"
            ) from None
        return found

    def place_of_picks(self, entries: Sequence[int]) -> int:
        """Where the indexed dimensions go: in place if they are adjacent, and otherwise first."""
        first, last = self.dim_of(entries[0]), self.dim_of(entries[-1])
        return first if last - first == len(entries) - 1 else 0


def _as_items(index: Any) -> list[Any]:
    if isinstance(index, tuple):
        return list(index)
    # Torch still reads a short list as a tuple if it holds anything but numbers.
    kinds = Tensor | Sequence | slice | type(None) | type(...)
    is_tuple = isinstance(index, list) and len(index) < 32
    return index if is_tuple and any(isinstance(item, kinds) for item in index) else [index]


def _as_tensor(item: Any, device: torch.device) -> Tensor:
    if not isinstance(item, Tensor):
        item = torch.as_tensor(item)
        item = item if item.dtype in (torch.bool, torch.uint8) else item.long()
    if item.dtype not in (torch.int64, torch.int32, torch.bool, torch.uint8):
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    item = reduced(item).to(device)
    return item.bool() if item.dtype == torch.uint8 else item  # type: ignore[no-any-return]


def _parsed(x: Tensor, index: Any) -> _Index:
    items = [i if slicing.is_basic(i) else _as_tensor(i, x.device) for i in _as_items(index)]

    def width(item: Any) -> int:
        is_mask = isinstance(item, Tensor) and item.dtype == torch.bool
        return item.dim() if is_mask else int(item is not None and item is not ...)

    spare = x.dim() - sum(map(width, items))
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    basic: list[Any] = []
    tensors, dim = {}, 0
    for item in [*items, ...]:
        count = spare if item is ... else width(item)
        if item is ...:
            basic, spare = basic + [slice(None)] * spare, 0
        elif slicing.is_basic(item):
            basic.append(item if item is None or isinstance(item, slice) else int(item))
        elif count == 0:  # True or False adds a dimension, and picks all of it or nothing
            tensors[len(basic)] = torch.zeros(int(item), dtype=torch.int64, device=x.device)
            basic.append(None)
        elif item.dtype == torch.bool and item.shape != x.shape[dim : dim + count]:
            raise IndexError(
                f"The shape of the mask {list(item.shape)} does not match the shape of the "
                f"indexed tensor {list(x.shape)} at index {dim}"
            )
        else:
            tensors[len(basic)] = item
            basic += [slice(None)] * count
        dim += count
    return _Index(tuple(basic), tensors)


def get(func: Function, x: Operand, index: Any) -> Step:
    items = index if isinstance(index, tuple) else (index,)
    if x.own_spec and all(map(slicing.is_basic, items)) and items.count(...) < 2:
        return slicing.get(func, x, index)
    return composite(_get)


def _get(func: Function, x: Tensor, given: Any) -> Any:
    index = _parsed(x, given)
    if any(item != slice(None) for item in index.basic) or not index.tensors:
        x = x[index.basic]
    if not index.tensors:
        return x
    if masked := index.only_mask():
        return masks.selected(x, index.dim_of(masked[0]), masked[1])
    indices = index.integers(x.shape, together=False)
    dims, first = [index.dim_of(entry) for entry in indices], index.place_of_picks(list(indices))
    flat, *others = indices.values()
    for dim, each in zip(dims[1:], others, strict=True):
        flat = flat.long() * x.shape[dim] + each
    if others:
        after = first + len(dims)
        x = x.movedim(dims, tuple(range(first, after))).flatten(first, after - 1)
    picked = x.index_select(first, flat.flatten())
    if flat.dim() == 1:
        return picked
    return as_new(picked.reshape(*x.shape[:first], *flat.shape, *x.shape[first + 1 :]))


def _with_ndim(value: Tensor, ndim: int) -> Tensor:
    while value.dim() > ndim and value.shape[0] == 1:
        value = value.squeeze(0)
    if value.dim() > ndim:
        raise RuntimeError(f"a value of shape {tuple(value.shape)} has more than {ndim} dimensions")
    return value if value.dim() == ndim else value[(None,) * (ndim - value.dim())]


def assign(func: Function, x: Any, given: Any, value: Any) -> None:
    if type(x) is not ShardedTensor or x._spec.replicated:  # every rank needs all that is written
        x[tuple(map(whole_of, _as_items(given)))] = whole_of(value)
        return
    index = _parsed(x, given)
    value = as_tensor_like(value, x)
    if index.tensors and is_partial(x):
        on_total(func, x, given, value)
        return
    # The region keeps a dimension for each integer, so it has one for each entry of the index.
    items = slicing.spelled_out(x.shape, index.basic)
    picked = [entry for entry, item in enumerate(items) if isinstance(item, int)]
    if index.tensors:
        value = value if value.dim() else value.to(x.device, x.dtype)
        slicing.write_to(x, items, lambda region: _assign_picks(region, index, picked, value))
        return
    value = _with_ndim(value, len(items) - len(picked))
    for dim in picked:
        value = value.unsqueeze(dim)
    slicing.write_to(x, items, lambda region: region.copy_(value))


def _assign_picks(region: Any, index: _Index, picked: list[int], value: Tensor) -> None:
    if value.dtype != region.dtype:
        raise RuntimeError(
            f"Index put requires the source and destination dtypes match, got {region.dtype} for "
            f"the destination and {value.dtype} for the source."
        )
    masked, kept = index.only_mask(), [d for d in range(region.dim()) if d not in picked]
    if masked:
        entries, count = list(range(masked[0], masked[0] + masked[1].dim())), 1
    else:
        indices = index.integers([region.shape[d] for d in kept])
        entries, count = list(indices), max(each.dim() for each in indices.values())
    # In the region and the value alike, put the indexed dimensions first and the picked ones last.
    rest, first = [d for d in kept if d not in entries], index.place_of_picks(entries)
    region = region.permute(*entries, *rest, *picked)
    value = _with_ndim(value, len(rest) + count)
    value = value.movedim(tuple(range(first, first + count)), tuple(range(count)))
    value = _with_ndim(value[(..., *[None] * len(picked))], region.dim() - len(entries) + count)
    if not masked:
        put_entries(region, 0, list(indices.values()), value, ASSIGN, True)
    elif len(value) != 1:
        masks.put_masked(region, 0, masked[1], value)
    else:
        mask = masked[1][(..., *[None] * (region.dim() - len(entries)))]
        if value.numel() == 1:
            region.masked_fill_(mask, value.reshape(()))
        else:
            region.copy_(torch.where(mask, value, region))


def aten_index(func: Function, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """In ATen's operators, None stands for a full slice, and a scalar is no integer."""
    result = x[tuple(slice(None) if each is None else each for each in indices)]
    return result.clone() if all(map(slicing.is_basic, indices)) else result


def index_put(
    method: str, in_place: bool, x: Tensor, indices: Any, values: Tensor, accumulate: bool = False
) -> Any:
    if any(each is None for each in indices):  # from ATen's operator, where it is a full slice
        operator = torch.ops.aten.index_put_ if in_place else torch.ops.aten.index_put
        return gathering.gathered(operator.default, x, indices, values, accumulate)
    index = _parsed(x, tuple(indices))
    if not index.tensors or any(item != slice(None) for item in index.basic):  # scalars among them
        x = x if in_place else x.clone()
        vectors = tuple(each if each.dim() else each[None] for each in indices)
        if not accumulate:
            x[tuple(indices)] = values
        elif x.dim():
            x.index_put_(vectors, values, True)
        else:
            x[tuple(indices)] += values
        return x
    if index.only_mask() and type(x) is ShardedTensor and not x._spec.replicated:
        x = x if in_place else x.clone()
        x[indices[0]] = x[indices[0]] + values if accumulate else values
        return x
    how = ACCUMULATE if accumulate else ASSIGN
    return put_entries(x, 0, list(index.integers(x.shape).values()), values, how, in_place)
