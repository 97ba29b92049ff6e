"""Norms, variances and covariances."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.moves import reduced
from anyshard._sharded.core.spec import Dims, Ints, dims_of
from anyshard._sharded.core.step import Function, Operand, Step, calling
from anyshard._sharded.rules.engine import batched, gathering
from anyshard._sharded.rules.engine.precision import exact_mean
from anyshard._sharded.rules.engine.roles import reducing
from anyshard._torch.arguments import peeked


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
        return calling(_count_or_extreme, ord, dims, keepdim, own)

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
    """The norm of the ranks' norms, as csrc/kernels/vector_norm.h explains."""
    norm, squares = _C.partial_norm(piece, ord, dims)
    for group in groups:
        fields = torch.stack([norm, squares])[None]
        fields = _C.all_gather(group, fields, 0, [1] * group.size, "local", None, False, False)
        norm, more = _C.partial_norm(fields[:, 0], ord, (0,))
        norm, squares = norm[0], more[0] + fields[:, 1].sum(0)
    if ord != 2 or not norm.requires_grad:
        return norm
    return norm + squares / (2 * norm.masked_fill(norm == 0, math.inf))


def var_or_std(
    func: Function, input: Tensor, dim: Any = None, unbiased: bool = True,
    keepdim: bool = False, *, correction: float | None = None, is_std: bool = False,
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
    if is_std:
        result = torch.linalg.vector_norm(centred, 2, dims, keepdim) / math.sqrt(max(count, 0))
    else:
        squares = (centred.abs() if x.is_complex() else centred).square()
        result = squares.sum(dims, keepdim) / max(count, 0)
    return result.to(x.dtype.to_real())  # type: ignore[no-any-return]


def weight_norm(func: Function, v: Tensor, g: Tensor, dim: int = 0) -> Any:
    """Torch's decomposition is wrong for a vector."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def with_mean(func: Function, *args: Any, spread: Function, **kwargs: Any) -> tuple[Any, Tensor]:
    """var_mean and std_mean. Torch's decomposition has a NaN gradient where `std` is 0."""
    given = peeked("input dim unbiased keepdim=False", args, kwargs)
    dim = None if isinstance(given["dim"], bool) else given["dim"]
    return spread(*args, **kwargs), given["input"].mean(dim, given["keepdim"])


def cov(func: Function, input: Tensor, *, normalizes: bool = False, **options: Any) -> Any:
    """cov, or if it `normalizes`, corrcoef."""
    is_weighted = bool(_C.tensors_in(options))
    if is_weighted or not input.is_floating_point() or input.dim() != 2 or min(input.shape) < 2:
        return gathering.gathered(func, input, **options)
    centred = input - input.mean(1, True)
    result = centred @ centred.T / max(input.shape[1] - options.get("correction", 1), 0)
    if not normalizes:
        return result
    spread = result.diagonal().sqrt()
    return (result / spread[:, None] / spread).clamp(-1, 1)
