"""Norms and variances."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.registry import name_of
from anyshard._sharded.rules import batched
from anyshard._sharded.rules.moves import exact_mean, reduced
from anyshard._sharded.rules.reductions import Dims, dims_of, reducing
from anyshard._sharded.spec import Ints, wrap_dim
from anyshard._sharded.step import Function, Kind, Operand, Step


def vector_norm(
    func: Function, x: Operand, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None,
) -> Step:  # fmt: skip
    if type(ord) is Operand:
        ord.ask_for_value(float)
    if not (x.dtype.is_floating_point or x.dtype.is_complex):
        raise RuntimeError(f"a norm needs a floating point or complex input, but got {x.dtype}")
    dims, mesh, own = dims_of(dim, x.ndim), x.mesh, dtype or x.dtype
    step, cutting = reducing(x, dims, keepdim), x.spec.cutting(*dims)
    if not cutting:
        is_fussy = ord < 0 or math.isinf(ord)  # torch refuses these an empty batch
        return batched.along_dims(func, [x], dims, keepdim, ()) if is_fussy else step
    if ord == 0 or math.isinf(ord):
        return Step(Kind.COMPOSITE, None, _count_or_extreme, (ord, dims, keepdim, own))

    def call(piece: Tensor) -> Tensor:
        piece = piece.to(own).to(torch.promote_types(own, torch.float32))
        norm = _norm_across(piece, ord, dims, [mesh.groups[m] for m in cutting])
        return (norm if keepdim else norm.squeeze(dims)).to(own.to_real())

    return step._replace(result=step.result.reduced(), call=call, arguments=())


def _count_or_extreme(x: Tensor, ord: float, dims: Ints, keepdim: bool, dtype: Any) -> Any:
    sizes = reduced(x).to(dtype).abs()
    if math.isinf(ord):
        return (sizes.amax if ord > 0 else sizes.amin)(dims, keepdim)
    # Torch gives this count a gradient, of zeros.
    return sizes.masked_fill(sizes != 0, 1).masked_fill(sizes == 0, 0).sum(dims, keepdim)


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
    if ord < 0 and x.numel() == 0:  # torch has no such norm of nothing
        nothing = x.abs().sum(dims, True)
        return nothing + math.inf, nothing
    norm = torch.linalg.vector_norm(x, ord, dims, True)
    if not norm.requires_grad:
        return norm, torch.zeros_like(norm)
    zero = norm.detach() == 0
    norm = torch.linalg.vector_norm(x.masked_fill(zero, 1), ord, dims, True).masked_fill(zero, 0)
    zeros = x.masked_fill(~zero if ord == 2 else torch.ones_like(zero), 0)
    return norm, torch.real(zeros * zeros.conj()).sum(dims, True)


def norm(
    func: Function, input: Tensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False,
    dtype: Any = None,
) -> Any:  # fmt: skip
    if p == "nuc":
        return torch.linalg.matrix_norm(input, p, dims_of(dim, input.dim()), keepdim, dtype=dtype)
    return torch.linalg.vector_norm(
        input, 2 if p in (None, "fro") else p, dim, keepdim, dtype=dtype
    )


def linalg_norm(
    func: Function, A: Tensor, ord: Any = None, dim: Dims = None, keepdim: bool = False, *,
    dtype: Any = None,
) -> Any:  # fmt: skip
    if ord not in (None, "fro") and len(dims_of(dim, A.dim())) != 1:
        return torch.linalg.matrix_norm(A, ord, dims_of(dim, A.dim()), keepdim, dtype=dtype)
    return norm(func, A, ord, dim, keepdim, dtype)


def var_or_std(
    func: Function, input: Tensor, dim: Any = None, unbiased: bool = True,
    keepdim: bool = False, *, correction: float | None = None,
) -> Tensor:  # fmt: skip
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    dims = dims_of(dim, input.dim())
    x = reduced(input)
    if not (x.dtype.is_floating_point or x.dtype.is_complex):
        raise RuntimeError("std and var only support floating point and complex dtypes")
    centred = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = centred - exact_mean(centred, dims)
    count = math.prod(x.shape[d] for d in dims) - (unbiased if correction is None else correction)
    if name_of(func) == "std":
        result = torch.linalg.vector_norm(centred, 2, dims, keepdim) / math.sqrt(max(count, 0))
    else:
        squares = (centred.abs() if x.is_complex() else centred).square()
        result = squares.sum(dims, keepdim) / max(count, 0)
    return result.to(x.dtype.to_real())  # type: ignore[no-any-return]


def norm_except_dim(func: Function, v: Tensor, pow: int = 2, dim: int = 0) -> Any:
    if dim == -1:
        return torch.linalg.vector_norm(v, pow)
    others = [d + 1 for d in range(v.dim()) if d != wrap_dim(dim, v.dim())]
    return torch.linalg.vector_norm(v[None], pow, [0, *others], True).squeeze(0).clone()


def weight_norm(func: Function, v: Tensor, g: Tensor, dim: int = 0) -> Any:
    return v * (g / norm_except_dim(func, v, 2, dim))
