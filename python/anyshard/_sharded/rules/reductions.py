"""Reductions over any dimensions, right also with NaN and with a rank that holds nothing."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._private import as_pieces
from anyshard._sharded import copies, engine, moving, placing, precision
from anyshard._sharded.caches import cached
from anyshard._sharded.engine import Signature
from anyshard._sharded.registry import COMPOSITE, Function, name_of, no_rule, rule
from anyshard._sharded.spec import Ints, Spec, spec_of, wrap_dim
from anyshard._sharded.tensor import ShardedTensor, label, label_new

Dims = int | Sequence[int] | None


def dims_of(dim: Dims, ndim: int) -> Ints:
    if dim is None or (isinstance(dim, Sequence) and not dim):
        return tuple(range(ndim))
    dims = [wrap_dim(d, ndim) for d in (dim if isinstance(dim, Sequence) else [dim])]
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"a dim appears more than once in {dim}")
    return tuple(dims) if ndim else ()


@cached
def _decide(spec: Spec, dims: Ints | None, keepdim: bool, linear: bool) -> engine.Decision:
    every = tuple(range(len(spec.shape)))
    gone = every if dims is None else dims
    output = tuple(None if d in gone else d for d in every if keepdim or d not in gone)
    return engine.decide(Signature((every,), output, linear=linear), (spec,))


@cached
def _total_of(spec: Spec) -> Spec:
    return spec_of(spec.mesh, (), tuple([part and "sum" for part in spec.parts]))


def _local(
    x: ShardedTensor, dims: Ints | None, keepdim: bool, linear: bool = False
) -> tuple[Tensor, Spec]:
    """The piece to reduce, and the spec of its sum."""
    decision = _decide(x._spec, dims, keepdim, linear)
    return moving.place(x, x._spec, decision.targets[0], ()), decision.output


def _across(piece: Tensor, spec: Spec, op: str) -> ShardedTensor:
    """Finishes a reduction whose `spec` is that of a sum."""
    for group, part in zip(spec.mesh.groups, spec.parts, strict=True):
        if part == "sum":
            piece = _C.all_reduce(group, piece, op, "local", None, False)
    return label_new(piece, spec.reduced())


def _keeps_terms(x: ShardedTensor, dtype: torch.dtype | None) -> bool:
    return (
        x._spec.partial and dtype is None and (x.dtype.is_floating_point or x.dtype == torch.int64)
    )


@rule("sum nansum")
def _sum(
    func: Function, input: ShardedTensor, dim: Dims = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None, axis: Dims = None, keepdims: bool = False,
) -> ShardedTensor:  # fmt: skip
    dim, keepdim = dim if axis is None else axis, keepdim or keepdims
    half = (dtype or input.dtype) in moving.HALVES
    if dim is None and dtype is None and not (keepdim or half or input._spec.partial):
        return label(func(input), _total_of(input._spec))
    dims = None if dim is None else dims_of(dim, input.dim())
    piece, spec = _local(
        input, dims, keepdim, _keeps_terms(input, dtype) and name_of(func) == "sum"
    )
    if half and spec.partial:
        piece = piece.to(dtype or piece.dtype)
        return precision.rounded(func(piece, dims, keepdim, dtype=torch.float32), spec, piece.dtype)
    return label_new(func(piece, dims, keepdim, dtype=dtype), spec)


@rule("mean")
def _mean(
    func: Function, input: ShardedTensor, dim: Dims = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None, axis: Dims = None, keepdims: bool = False,
) -> ShardedTensor:  # fmt: skip
    dims, keepdim = dims_of(dim if axis is None else axis, input.dim()), keepdim or keepdims
    piece, spec = _local(input, dims, keepdim, _keeps_terms(input, dtype))
    dtype = dtype or input.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"mean() needs a floating point or complex dtype, but got {dtype}")
    total = piece.to(dtype).sum(dims, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    mean = total / math.prod(input._spec.shape[d] for d in dims)
    if mean.dtype != dtype:
        return precision.rounded(mean, spec, dtype)
    return label_new(mean, spec)


@rule("any all")
def _any(func: Function, input: ShardedTensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    dims = () if dim in ((), []) else dims_of(dim, input.dim())
    piece, spec = _local(input, dims, keepdim)
    return _across(func(piece, dims, keepdim), spec, "max" if name_of(func) == "any" else "min")


def _extreme(x: ShardedTensor, dims: Ints, keepdim: bool, op: str) -> ShardedTensor:
    """Without a gradient."""
    if any(x._spec.shape[d] == 0 for d in dims):
        raise IndexError(f"a{op}(): expected the reduced dimensions to have non-zero size")
    with as_pieces(), torch.no_grad():
        piece, spec = _local(x, dims, keepdim)
        if all(piece.shape[d] for d in dims):
            return _across(getattr(piece, f"a{op}")(dims, keepdim), spec, op)
        if piece.dtype.is_floating_point or piece.dtype == torch.bool:
            least, most = (False, True) if piece.dtype == torch.bool else (-math.inf, math.inf)
        else:
            least, most = torch.iinfo(piece.dtype).min, torch.iinfo(piece.dtype).max
        return _across(piece.new_full(spec.local_shape(), least if op == "max" else most), spec, op)


@rule("amax amin", COMPOSITE)
def _amax(func: Function, input: ShardedTensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    x, dims, op = placing.reduced(input), dims_of(dim, input.dim()), name_of(func)[-3:]
    if not x._spec.cutting(*dims):
        with as_pieces():
            piece, spec = _local(x, dims, keepdim)
            return label_new(getattr(piece, f"a{op}")(dims, keepdim), spec)
    best = _extreme(x, dims, True, op)
    if x.requires_grad and torch.is_grad_enabled():  # all the winners share it, on whichever rank
        wins = (x.detach() == best) | x.detach().isnan()
        share = torch.where(wins, x, 0).sum(dims, True) / wins.sum(dims, True)
        with as_pieces():
            best = label(moving.StandIn.apply(best, share), best._spec)
    return best if keepdim else copies.as_result(best.squeeze(dims))


def positions(x: ShardedTensor, dim: int) -> ShardedTensor:
    """Each element's global index along `dim`, to be broadcast against `x`."""
    spec = x._spec
    parts = tuple(part if m in spec.cutting(dim) else None for m, part in enumerate(spec.parts))
    shape = tuple(length if d == dim else 1 for d, length in enumerate(spec.shape))
    held = spec.indices(dim, x.device)
    return label(
        held.view([len(held) if d == dim else 1 for d in range(len(shape))]),
        spec_of(spec.mesh, shape, parts),
    )


@rule("argmax argmin", COMPOSITE)
def _argmax(
    func: Function, input: ShardedTensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    x, op = placing.reduced(input.detach()), name_of(func)[-3:]  # type: ignore[arg-type]
    dims = dims_of(dim, x.dim())
    if len(dims) <= 1 and not x._spec.cutting(*dims):
        with as_pieces():
            piece, spec = _local(x, dims, keepdim)
            return label_new(getattr(piece, f"arg{op}")(dim, keepdim), spec)
    wins = (x == _extreme(x, dims, True, op)) | x.isnan()
    index: Any = 0
    for d in dims:
        index = index * x.shape[d] + positions(x, d)
    return _extreme(torch.where(wins, index, x.numel()), dims, keepdim, "min")  # type: ignore[arg-type]


@rule("max min", COMPOSITE)
def _max(
    func: Function, input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Any:
    op = name_of(func)
    if isinstance(other := dim if other is None else other, Tensor):
        return getattr(torch, f"{op}imum")(input, other)
    if dim is None:
        return getattr(torch, f"a{op}")(input)
    x = placing.reduced(input)
    index = getattr(x, f"arg{op}")(dim, True)
    pair = placing.reduced(x.gather(dim, index)), index  # type: ignore[arg-type]
    results = pair if keepdim else [copies.as_result(y.squeeze(dim)) for y in pair]
    return getattr(torch.return_types, op)(results)


@rule("topk", COMPOSITE)
def _topk(
    func: Function,
    input: ShardedTensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Any:
    x, dim, k = placing.reduced(input), wrap_dim(dim, input.dim()), operator.index(k)
    spec = x._spec
    if spec.replicated:
        return func(x, k, dim, largest, sorted)
    if not 0 <= k <= spec.shape[dim]:
        raise RuntimeError(f"selected index k={k} out of range for a length of {spec.shape[dim]}")
    with as_pieces(), torch.no_grad():
        values, index = x.topk(min(k, x.shape[dim]), dim, largest)
        if cutting := spec.cutting(dim):
            index = spec.indices(dim, x.device)[index]
        for m in cutting:
            values, index = (
                _C.all_gather(spec.mesh.groups[m], y, dim, None, None, None, False, False)
                for y in (values, index)
            )
            # By index first, so that every rank breaks ties alike.
            index, order = index.sort(dim)
            values, order = values.gather(dim, order).sort(dim=dim, descending=largest, stable=True)
            kept = min(k, values.shape[dim])
            values, index = (
                values.narrow(dim, 0, kept),
                index.gather(dim, order.narrow(dim, 0, kept)),
            )
    parts = tuple(None if m in cutting else part for m, part in enumerate(spec.parts))
    chosen = label_new(
        index, spec_of(spec.mesh, (*spec.shape[:dim], k, *spec.shape[dim + 1 :]), parts)
    )
    return torch.return_types.topk((placing.reduced(x.gather(dim, chosen)), chosen))  # type: ignore[arg-type]


@rule("var std", COMPOSITE)
def _var(
    func: Function, input: ShardedTensor, dim: Any = None, unbiased: bool = True,
    keepdim: bool = False, *, correction: float | None = None,
) -> Tensor:  # fmt: skip
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    dims = dims_of(dim, input.dim())
    x = placing.reduced(input)
    if not (x.dtype.is_floating_point or x.dtype.is_complex):
        raise RuntimeError("std and var only support floating point and complex dtypes")
    centred = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = centred - centred.mean(dims, True)
    count = math.prod(x.shape[d] for d in dims) - (unbiased if correction is None else correction)
    if name_of(func) == "std":
        result = torch.linalg.vector_norm(centred, 2, dims, keepdim) / math.sqrt(max(count, 0))
    else:
        squares = (centred.abs() if x.is_complex() else centred).square()
        result = squares.sum(dims, keepdim) / max(count, 0)
    return result.to(x.dtype.to_real())  # type: ignore[no-any-return]


@rule("linalg.vector_norm", COMPOSITE)
def _vector_norm(
    func: Function, x: ShardedTensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    x, dims = placing.reduced(x), dims_of(dim, x.dim())
    if x._spec.cutting(*dims) and (ord == 0 or math.isinf(ord)):
        sizes: Tensor = x.to(dtype or x.dtype).abs()
        if math.isinf(ord):
            return (sizes.amax if ord > 0 else sizes.amin)(dims, keepdim)
        # Torch gives this count a gradient, of zeros.
        return sizes.masked_fill(sizes != 0, 1).masked_fill(sizes == 0, 0).sum(dims, keepdim)
    with as_pieces():
        piece, spec = _local(x, dims, keepdim)
        if not x._spec.cutting(*dims):
            return label_new(func(piece, ord, dims or None, keepdim, dtype=dtype), spec)
        piece = piece.to(dtype or piece.dtype)
        wanted = piece.dtype.to_real()
        piece = piece.to(torch.promote_types(piece.dtype, torch.float32))
        groups = [spec.mesh.groups[m] for m in x._spec.cutting(*dims)]
        norm = _norm_across(piece, ord, dims, groups)
        return label_new((norm if keepdim else norm.squeeze(dims)).to(wanted), spec.reduced())


def _norm_across(piece: Tensor, ord: float, dims: Ints, groups: Sequence[_C.Group]) -> Tensor:
    """The norm of the ranks' norms, which has the right gradient at 0 too."""
    norm, squares = _own_norm(piece, ord, dims)
    for group in groups:
        fields = torch.stack([norm, squares])[None]
        fields = _C.all_gather(group, fields, 0, [1] * group.size, "local", None, False, False)
        norm, more = _own_norm(fields[:, 0], ord, (0,))
        norm, squares = norm[0], more[0] + fields[:, 1].sum(0)
    if ord != 2 or not norm.requires_grad:
        return norm
    return norm + squares / (2 * norm.masked_fill(norm == 0, math.inf))


def _own_norm(x: Tensor, ord: float, dims: Ints) -> tuple[Tensor, Tensor]:
    """A norm of zeros has no second derivative, though they may be part of a vector that has one.

    So such a norm is given as a constant, beside the sum of squares that stands in for it there.
    """
    if ord < 0 and not all(x.shape[d] for d in dims):  # torch has no such norm of nothing
        nothing = x.abs().sum(dims, True)
        return nothing + math.inf, nothing
    norm = torch.linalg.vector_norm(x, ord, dims, True)
    if not norm.requires_grad:
        return norm, torch.zeros_like(norm)
    zero = norm.detach() == 0
    norm = torch.linalg.vector_norm(x.masked_fill(zero, 1), ord, dims, True).masked_fill(zero, 0)
    zeros = x.masked_fill(~zero if ord == 2 else torch.ones_like(zero), 0)
    return norm, torch.real(zeros * zeros.conj()).sum(dims, True)


@rule("norm", COMPOSITE)
def _norm(
    func: Function,
    input: Tensor,
    p: Any = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    if p == "nuc":
        no_rule(func, "for the nuclear norm")
    return torch.linalg.vector_norm(
        input, 2 if p in (None, "fro") else p, dim, keepdim, dtype=dtype
    )


@rule("linalg.norm", COMPOSITE)
def _linalg_norm(
    func: Function,
    A: Tensor,
    ord: Any = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Any:
    if ord not in (None, "fro") and len(dims_of(dim, A.dim())) != 1:
        no_rule(func, "for matrix norms other than Frobenius'")
    return _norm(func, A, ord, dim, keepdim, dtype)
