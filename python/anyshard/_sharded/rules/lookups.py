"""Lookups by index. Where the looked-up dimension is sharded the result is a plain partial sum."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._operators.callers import is_checked
from anyshard._private import as_pieces, assert_on_device
from anyshard._sharded import copies, engine, moving, precision
from anyshard._sharded.engine import Labels, Signature
from anyshard._sharded.registry import COMPOSITE, Function, no_rule, rule
from anyshard._sharded.spec import Spec, wrap_dim
from anyshard._sharded.tensor import ShardedTensor, label_new, shape_of


def check_range(index: Tensor, length: int, ignored: int | None = None) -> None:
    """On the index as it was given: where that is whole, every rank raises."""
    if index.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"Expected dtype int32/int64 for index, but got {index.dtype}")
    if type(index) is ShardedTensor and index._spec.partial:
        index = index.full_tensor()
    with as_pieces():
        if not is_checked(index):
            inside = (index >= 0) & (index < length)
            inside = inside if ignored is None else inside | (index == ignored)
            assert_on_device(inside.all(), f"an index is out of bounds for a length of {length}")
            return
        counted = index if ignored is None else index[index != ignored]
        if counted.numel() > 0:
            for found in map(int, counted.aminmax()):
                if not 0 <= found < length:
                    raise IndexError(f"index {found} is out of bounds for a length of {length}")


def within_piece(index: Tensor, spec: Spec, dim: int) -> tuple[Tensor, int]:
    """An index and a start for the masked kernels, whatever runs this rank holds along `dim`."""
    start, length = spec.hull(dim)
    if length == spec.local_shape()[dim]:
        return index, start
    held = spec.indices(dim, index.device)
    at = torch.searchsorted(held, index.contiguous()).clamp(max=len(held) - 1)
    return torch.where(index < 0, index, torch.where(held[at] == index, at, len(held))), 0


def _labels(ndim: int, dim: int, name: Hashable) -> Labels:
    return tuple(name if d == dim else f"dim {d}" for d in range(ndim))


def _corner(x: Tensor, index: Tensor, but: int | None) -> Tensor:
    """The part of `x` that an index which is smaller in other dimensions reaches."""
    if x.dim() != index.dim():
        raise RuntimeError("Index tensor must have the same number of dimensions as input tensor")
    for d, (has, needs) in enumerate(zip(shape_of(x), shape_of(index), strict=True)):
        if d != but and needs > has:
            raise RuntimeError(
                f"Size does not match at dimension {d}: expected index {shape_of(index)} to be no "
                f"larger than {shape_of(x)} apart from dimension {but}"
            )
        if d != but and needs < has:
            x = x.narrow(d, 0, needs)
    return x


@rule("gather", COMPOSITE)
def _gather(
    func: Function, input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False
) -> Tensor:
    dim = wrap_dim(dim, input.dim())
    if sparse_grad or (index.numel() == 0 and index.dim() != input.dim()):
        no_rule(func, "for sparse gradients, or an empty index of another number of dimensions")
    if 0 in (input.dim(), index.dim()):
        picked = torch.gather(input.reshape(input.shape or 1), 0, index.reshape(-1))
        return copies.as_result(picked.reshape(index.shape))
    x, ndim = _corner(input, index, dim), index.dim()
    index = index if index.numel() else index.long()
    check_range(index, shape_of(x)[dim])
    picks = _labels(ndim, dim, "pick")
    with as_pieces():
        (piece, where), decision = engine.arrange(
            Signature((_labels(ndim, dim, "row"), picks), picks), (x, index)
        )
        where, start = within_piece(where, decision.targets[0], dim)
        return label_new(_C.masked_gather(piece, dim, where, start), decision.output)


@rule("take_along_dim", COMPOSITE)
def _take_along_dim(
    func: Function, input: Tensor, indices: Tensor, dim: int | None = None
) -> Tensor:
    if dim is None:
        input, indices, dim = input.flatten(), indices.flatten(), 0
    if input.dim() != indices.dim():
        raise RuntimeError("take_along_dim(): input and indices need the same number of dimensions")
    if input.dim() == 0:
        return input.gather(dim, indices)
    dim = wrap_dim(dim, input.dim())
    shape = list(
        torch.broadcast_shapes(
            *((*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x in (input, indices))
        )
    )
    shape[dim] = -1
    indices = torch.where(indices < 0, indices + input.shape[dim], indices)
    return input.expand(shape).gather(dim, indices.expand(shape))


@rule("index_select", COMPOSITE)
def _index_select(func: Function, input: Tensor, dim: int, index: Tensor) -> Tensor:
    if index.dim() > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    dim, ndim = wrap_dim(dim, input.dim()), input.dim()
    if ndim == 0:
        return input.gather(0, index.reshape(()))
    check_range(index, shape_of(input)[dim])
    signature = Signature((_labels(ndim, dim, "row"), ("pick",)), _labels(ndim, dim, "pick"))
    operands = input, index if index.dim() else index.unsqueeze(0)
    with as_pieces():
        (piece, where), decision = engine.arrange(signature, operands)
        where, start = within_piece(where, decision.targets[0], dim)
        where = where.view([len(where) if d == dim else 1 for d in range(ndim)])
        where = where.expand(decision.output.local_shape())
        return label_new(_C.masked_gather(piece, dim, where, start), decision.output)


@rule("F.embedding", COMPOSITE)
def _embedding(
    func: Function, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Tensor:
    if (
        options.get("max_norm") is not None
        or options.get("scale_grad_by_freq")
        or options.get("sparse")
    ):
        no_rule(func, "with max_norm, scale_grad_by_freq or sparse")
    signature = engine.parse("..., row h -> ... h", engine.ndims(input, weight))
    rows = shape_of(weight)[0]
    check_range(input, rows)
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise IndexError(f"padding_idx {padding_idx} is out of bounds for {rows} rows")
    with as_pieces():
        (where, table), decision = engine.arrange(signature, (input, weight))
        where, start = within_piece(where, decision.targets[1], 0)
        skipped = -1
        if padding_idx is not None:
            skipped = int(within_piece(torch.tensor(padding_idx % rows), decision.targets[1], 0)[0])
        return label_new(_C.masked_embedding(where, table, start, skipped), decision.output)


@rule("scatter_add", COMPOSITE)
def _scatter_add(func: Function, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    dim, ndim = wrap_dim(dim, input.dim()), input.dim()
    if index.numel() == 0:
        nothing = src.sum() if src.numel() == 0 else src.flatten()[:0].sum()
        return input - nothing.to(input.dtype) if src.requires_grad else input.clone()
    if ndim == 0:
        no_rule(func, "for a scalar")
    region, src = _corner(input, index, dim), _corner(src, index, None)
    check_range(index, shape_of(input)[dim])
    rows, picks = _labels(ndim, dim, "row"), _labels(ndim, dim, "pick")
    with as_pieces():
        (piece, where, values), decision = engine.arrange(
            Signature((rows, picks, picks), rows, added=0), (region, index, src)
        )
        where, start = within_piece(where, decision.targets[0], dim)
        # What another rank owns goes to one spare row, which is then dropped.
        length, where = piece.shape[dim], where.long() - start
        where = where.masked_fill((where < 0) | (where > length), length)
        spare = F.pad(piece, [0, 0] * (ndim - 1 - dim) + [0, 1])
        if spare.dtype == values.dtype in moving.HALVES:
            terms = spare.float().scatter_add(dim, where, values.float()).narrow(dim, 0, length)
            result = precision.rounded(terms, decision.output, piece.dtype)
        else:
            terms = spare.scatter_add(dim, where, values).narrow(dim, 0, length)
            result = label_new(terms, decision.output)
    if region is input:
        return result
    whole = input.clone()
    _corner(whole, index, dim).copy_(result)
    return whole


@rule("scatter_add_", COMPOSITE)
def _scatter_add_(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.copy_(input.scatter_add(*args, **kwargs))
