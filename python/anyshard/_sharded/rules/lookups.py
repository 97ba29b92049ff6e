"""Lookups by index. Where the looked-up dimension is sharded the result is a plain partial sum."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._sharded.registry import operation
from anyshard._sharded.rules import roles
from anyshard._sharded.rules.indices import check_index, corner, labels, locator, wrapped
from anyshard._sharded.rules.moves import as_new, is_partial, reduced, with_gradient_of
from anyshard._sharded.rules.roles import Signature
from anyshard._sharded.spec import HALVES, wrap_dim
from anyshard._sharded.step import Function, Operand, Step
from anyshard._vocab.lookups import padding_row


@operation
def _picked(x: Operand, index: Operand, dim: int) -> Step:
    """`gather`, or with a vector as the index `index_select`."""
    picks = labels(x.ndim, dim, "pick")
    own = picks if index.ndim == x.ndim else ("pick",)
    step = roles.step(Signature((labels(x.ndim, dim, "row"), own), picks), (x, index))
    locate, shape = locator(step.placed[0].target, dim), step.result.local_shape()
    along = shape if own is picks else [n if d == dim else 1 for d, n in enumerate(shape)]

    def call(piece: Tensor, index: Tensor) -> Tensor:
        index, start = locate(index)
        return _C.masked_gather(piece, dim, index.view(along).expand(shape), start)

    return step._replace(call=call, arguments=())


@operation
def _with_sparse_gradient(x: Operand, index: Operand, dim: int, padding: int | None) -> Step:
    """`gather`, or with `padding` an embedding. The table stays where it is, since a sparse gradient
    cannot pass a collective: each rank gets all the indices that it needs instead."""
    if padding is None:
        picks = labels(x.ndim, dim, "pick")
        signature = Signature((labels(x.ndim, dim, "row"), picks), picks, in_place=True)
    else:
        signature = roles.parse("row h, ... -> ... h", (x.ndim, index.ndim), in_place=True)
    step = roles.step(signature, (x, index))
    locate, shape = locator(step.placed[0].target, dim), step.result.local_shape()

    def call(piece: Tensor, index: Tensor) -> Tensor:
        (local, start), length = locate(index), piece.shape[dim]
        local = local - start
        held = (local >= 0) & (local < length)
        if padding is not None:
            skipped = int(locate(torch.tensor(padding, device="cpu"))[0]) - start
            own_padding = skipped if 0 <= skipped < length else None
            rows = F.embedding(local[held], piece, own_padding, sparse=True)
            return rows.new_zeros(shape).index_put_((held,), rows)
        if length == 0:
            return piece.gather(dim, local.narrow(dim, 0, 0), sparse_grad=True).sum().expand(shape)
        return piece.gather(dim, local.clamp(0, length - 1), sparse_grad=True).where(held, 0)

    return step._replace(call=call, arguments=())


def gather(
    func: Function, input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False
) -> Any:
    dim = wrap_dim(dim, input.dim())
    if index.numel() == 0 and index.dim() != input.dim():
        return input.flatten()[:0].sum().to(input.dtype).expand(index.shape).clone()
    if 0 in (input.dim(), index.dim()):
        picked = torch.gather(input.reshape(input.shape or 1), 0, index.reshape(-1))
        return as_new(picked.reshape(index.shape))
    x, index = corner(input, index, dim), index if index.numel() else index.long()
    check_index(index, x.shape[dim])
    if sparse_grad and x is input and not is_partial(x):
        return _with_sparse_gradient(x, index, dim, None)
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
    indices = wrapped(indices, input.shape[dim])
    return input.expand(shape).gather(dim, indices.expand(shape))


def index_select(func: Function, input: Tensor, dim: int, index: Tensor) -> Any:
    if index.dim() > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    dim = wrap_dim(dim, input.dim())
    if input.dim() == 0:
        return input.gather(0, index.reshape(()))
    check_index(index, input.shape[dim])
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


def prepared_table(index: Tensor, weight: Tensor, options: dict[str, Any]) -> Any:
    """Applies an embedding's `max_norm` and `scale_grad_by_freq`."""
    most, scales = options.get("max_norm"), options.get("scale_grad_by_freq")
    if most is None and not scales:
        return weight
    flat = index.flatten()
    uses = torch.zeros(len(weight), dtype=torch.int64, device=weight.device)
    uses = reduced(uses.index_add(0, flat, torch.ones_like(flat, dtype=torch.int64)))[:, None]
    if most is not None:
        norms = torch.linalg.vector_norm(weight.detach(), options["norm_type"], 1, True)
        weight.detach().mul_(torch.where((uses > 0) & (norms > most), most / (norms + 1e-7), 1))
    if not (scales and weight.requires_grad):
        return weight
    weight = reduced(weight)
    carrier = weight / uses.clamp(min=1)
    return with_gradient_of(weight, carrier)


def embedding(
    func: Function, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Any:
    if weight.dim() != 2:
        raise RuntimeError(f"'weight' must be 2-D, but has shape {tuple(weight.shape)}")
    check_index(input, len(weight), bool(options.get("sparse")))
    table, padding = prepared_table(input, weight, options), padding_row(padding_idx, len(weight))
    if options.get("sparse") and table is weight and not is_partial(table):
        return _with_sparse_gradient(table, input, 0, padding)
    return _embedded(input, table, padding)


@operation
def _scatter_added(x: Operand, index: Operand, src: Operand, dim: int) -> Step:
    rows, picks = labels(x.ndim, dim, "row"), labels(x.ndim, dim, "pick")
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


def unchanged(x: Tensor, src: Tensor) -> Tensor:
    """The result of a scatter with no indices, which needs a gradient if its source does."""
    if not src.requires_grad:
        return x.clone()
    return x - (src if src.numel() == 0 else src.flatten()[:0]).sum().to(x.dtype)


def scatter_add(func: Function, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    dim = wrap_dim(dim, input.dim())
    if index.numel() == 0:
        return unchanged(input, src)
    index, src = (x if x.dim() else x[None] for x in (index, src))
    if input.dim() == 0:
        return input[None].scatter_add(0, index, src).sum(dtype=input.dtype)
    region = corner(input, index, dim)
    check_index(index, input.shape[dim])
    result = _scatter_added(region, index, corner(src, index, None), dim)
    if region is input:
        return result
    whole = input.clone()
    corner(whole, index, dim).copy_(result)
    return whole


def scatter_add_(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.copy_(input.scatter_add(*args, **kwargs))
