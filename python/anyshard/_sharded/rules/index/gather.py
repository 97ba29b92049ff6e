"""gather, index_select and embedding. Along a sharded dimension the result is a partial sum."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.moves import as_new, is_partial, reduced, with_gradient_of
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import wrap_dim
from anyshard._sharded.core.step import Function, Operand, Step, calling
from anyshard._sharded.rules.engine import roles
from anyshard._sharded.rules.engine.decomposition import decomposed
from anyshard._sharded.rules.engine.indices import check_index, corner, labels, locator
from anyshard._sharded.rules.engine.roles import Signature
from anyshard._vocab.lookups import check_table, padding_row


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
def with_sparse_gradient(x: Operand, index: Operand, dim: int, padding: int | None) -> Step:
    """`gather`, or with `padding` an embedding. The table stays where it is, since a sparse gradient
    cannot pass a collective: each rank gets all the indices that it needs instead."""
    if padding is None:
        picks = labels(x.ndim, dim, "pick")
        signature = Signature((labels(x.ndim, dim, "row"), picks), picks, in_place=True)
    else:
        signature = roles.parse("row h, ... -> ... h", (x.ndim, index.ndim), in_place=True)
    step = roles.step(signature, (x, index))
    locate, shape = locator(step.placed[0].target, dim), step.result.local_shape()
    skipped = int(locate(torch.tensor(padding or 0, device="cpu"))[0])

    def call(piece: Tensor, index: Tensor) -> Tensor:
        (local, start), length = locate(index), piece.shape[dim]
        local = local - start
        held = (local >= 0) & (local < length)
        if padding is not None:
            own_padding = skipped - start if 0 <= skipped - start < length else None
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
        return with_sparse_gradient(x, index, dim, None)
    return _picked(x, index, dim)


def index_select(func: Function, input: Tensor, dim: int, index: Tensor) -> Any:
    if index.dim() > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    dim = wrap_dim(dim, input.dim())
    if input.dim() == 0:
        return input.gather(0, index.reshape(()))
    check_index(index, input.shape[dim])
    return _picked(input, index if index.dim() else index.unsqueeze(0), dim)


def take(func: Function, input: Operand, index: Operand) -> Step:
    if index.ndim:  # torch's decomposition would read a scalar index on the host
        return decomposed(func, input, index)
    return calling(lambda x, index: as_new(x.take(index[None]).squeeze(0)))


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
    check_table(weight)
    check_index(input, len(weight), bool(options.get("sparse")))
    table, padding = prepared_table(input, weight, options), padding_row(padding_idx, len(weight))
    if options.get("sparse") and table is weight and not is_partial(table):
        return with_sparse_gradient(table, input, 0, padding)
    return _embedded(input, table, padding)


def aten_embedding(
    func: Function, weight: Tensor, indices: Tensor, padding_idx: int = -1,
    scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Any:  # fmt: skip
    padding = None if padding_idx < 0 else padding_idx
    return F.embedding(indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)
