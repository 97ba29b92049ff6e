"""Lookups by index. Where the looked-up dimension is sharded the result is a plain partial sum."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._sharded.registry import no_rule, operation
from anyshard._sharded.rules import roles
from anyshard._sharded.rules.moves import as_new, reduced
from anyshard._sharded.rules.roles import Labels, Signature
from anyshard._sharded.spec import HALVES, Spec, wrap_dim
from anyshard._sharded.step import Function, Operand, Step
from anyshard._sharded.tensor import ShardedTensor
from anyshard._vocab.lookups import padding_row


def _check_index(index: Any, length: int) -> None:
    """On the index as it was given: where that is whole, every rank raises."""
    if index.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"Expected dtype int32/int64 for index, but got {index.dtype}")
    _C.check_range(reduced(index).to_local() if type(index) is ShardedTensor else index, length)


def locator(spec: Spec, dim: int) -> Callable[[Tensor], tuple[Tensor, int]]:
    """From global indices to an index and a start for the masked kernels, which know one run."""
    start, length = spec.hull(dim)
    if length == spec.local_shape()[dim]:
        return lambda index: (index, start)

    def among_runs(index: Tensor) -> tuple[Tensor, int]:
        held = spec.indices(dim, index.device)
        at = torch.searchsorted(held, index.contiguous()).clamp(max=len(held) - 1)
        return torch.where(index < 0, index, torch.where(held[at] == index, at, len(held))), 0

    return among_runs


def _labels(ndim: int, dim: int, name: Hashable) -> Labels:
    return tuple(name if d == dim else f"dim {d}" for d in range(ndim))


def _corner(x: Tensor, index: Tensor, but: int | None) -> Tensor:
    """The part of `x` that an index which is smaller in other dimensions reaches."""
    if x.dim() != index.dim():
        raise RuntimeError("Index tensor must have the same number of dimensions as input tensor")
    for d, (has, needs) in enumerate(zip(x.shape, index.shape, strict=True)):
        if d != but and needs > has:
            raise RuntimeError(
                f"Size does not match at dimension {d}: expected index {tuple(index.shape)} to be "
                f"no larger than {tuple(x.shape)} apart from dimension {but}"
            )
        if d != but and needs < has:
            x = x.narrow(d, 0, needs)
    return x


@operation
def _picked(x: Operand, index: Operand, dim: int) -> Step:
    """`gather`, or with a vector as the index `index_select`."""
    picks = _labels(x.ndim, dim, "pick")
    own = picks if index.ndim == x.ndim else ("pick",)
    step = roles.step(Signature((_labels(x.ndim, dim, "row"), own), picks), (x, index))
    locate, shape = locator(step.placed[0].target, dim), step.result.local_shape()
    along = shape if own is picks else [n if d == dim else 1 for d, n in enumerate(shape)]

    def call(piece: Tensor, index: Tensor) -> Tensor:
        index, start = locate(index)
        return _C.masked_gather(piece, dim, index.view(along).expand(shape), start)

    return step._replace(call=call, arguments=())


def gather(
    func: Function, input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False
) -> Any:
    dim = wrap_dim(dim, input.dim())
    if sparse_grad or (index.numel() == 0 and index.dim() != input.dim()):
        no_rule(func, "for sparse gradients, or an empty index of another number of dimensions")
    if 0 in (input.dim(), index.dim()):
        picked = torch.gather(input.reshape(input.shape or 1), 0, index.reshape(-1))
        return as_new(picked.reshape(index.shape))
    x, index = _corner(input, index, dim), index if index.numel() else index.long()
    _check_index(index, x.shape[dim])
    return _picked(x, index, dim)


def take_along_dim(func: Function, input: Tensor, indices: Tensor, dim: Any = None) -> Tensor:
    if dim is None:
        input, indices, dim = input.flatten(), indices.flatten(), 0
    if input.dim() != indices.dim():
        raise RuntimeError("take_along_dim(): input and indices need the same number of dimensions")
    if input.dim() == 0:
        return input.gather(dim, indices)
    dim = wrap_dim(dim, input.dim())
    others = [(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x in (input, indices)]
    shape = list(torch.broadcast_shapes(*others))
    shape[dim] = -1
    indices = torch.where(indices < 0, indices + input.shape[dim], indices)
    return input.expand(shape).gather(dim, indices.expand(shape))


def index_select(func: Function, input: Tensor, dim: int, index: Tensor) -> Any:
    if index.dim() > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    dim = wrap_dim(dim, input.dim())
    if input.dim() == 0:
        return input.gather(0, index.reshape(()))
    _check_index(index, input.shape[dim])
    return _picked(input, index if index.dim() else index.unsqueeze(0), dim)


@operation
def _embedded(index: Operand, table: Operand, padding: int) -> Step:
    step = roles.step(roles.parse("..., row h -> ... h", (index.ndim, table.ndim)), (index, table))
    locate = locator(step.placed[1].target, 0)
    skipped = int(locate(torch.tensor(padding, device="cpu"))[0])

    def call(index: Tensor, table: Tensor) -> Tensor:
        index, start = locate(index)
        return _C.masked_embedding(index, table, start, skipped)

    return step._replace(call=call, arguments=())


def embedding(
    func: Function, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Any:
    if (
        options.get("max_norm") is not None
        or options.get("scale_grad_by_freq")
        or options.get("sparse")
    ):
        no_rule(func, "with max_norm, scale_grad_by_freq or sparse")
    if weight.dim() != 2:
        raise RuntimeError(f"'weight' must be 2-D, but has shape {tuple(weight.shape)}")
    _check_index(input, len(weight))
    return _embedded(input, weight, padding_row(padding_idx, len(weight)))


@operation
def _scatter_added(x: Operand, index: Operand, src: Operand, dim: int) -> Step:
    rows, picks = _labels(x.ndim, dim, "row"), _labels(x.ndim, dim, "pick")
    step = roles.step(Signature((rows, picks, picks), rows, added=0), (x, index, src))
    locate, dtype = locator(step.placed[0].target, dim), x.dtype
    in_float32 = dtype == src.dtype in HALVES

    def call(piece: Tensor, index: Tensor, values: Tensor) -> Tensor:
        # What another rank owns goes to one spare row, which is then dropped.
        (index, start), length = locate(index), piece.shape[dim]
        index = index.long() - start
        index = index.masked_fill((index < 0) | (index > length), length)
        spare = F.pad(piece, [0, 0] * (piece.dim() - 1 - dim) + [0, 1])
        spare, values = (spare.float(), values.float()) if in_float32 else (spare, values)
        return spare.scatter_add(dim, index, values).narrow(dim, 0, length)

    return step._replace(call=call, arguments=(), then=lambda terms: terms.to(dtype))


def scatter_add(func: Function, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    dim = wrap_dim(dim, input.dim())
    if index.numel() == 0:
        nothing = src.sum() if src.numel() == 0 else src.flatten()[:0].sum()
        return input - nothing.to(input.dtype) if src.requires_grad else input.clone()
    if input.dim() == 0:
        no_rule(func, "for a scalar")
    region = _corner(input, index, dim)
    _check_index(index, input.shape[dim])
    result = _scatter_added(region, index, _corner(src, index, None), dim)
    if region is input:
        return result
    whole = input.clone()
    _corner(whole, index, dim).copy_(result)
    return whole


def scatter_add_(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.copy_(input.scatter_add(*args, **kwargs))
