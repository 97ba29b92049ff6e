"""Reductions and counts that are made of others."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._sharded.arguments import peeked
from anyshard._sharded.registry import name_of, operation
from anyshard._sharded.rules import gathering, roles
from anyshard._sharded.rules.exponents import running_product, times_power_of_two
from anyshard._sharded.rules.indices import span_of
from anyshard._sharded.rules.moves import as_new, reduced, to_spec
from anyshard._sharded.rules.reductions import dims_of, reducing
from anyshard._sharded.spec import Ints, spec_of
from anyshard._sharded.step import Function, Kind, Operand, Step, at, composite


@operation
def _own_products(x: Operand, dims: Ints) -> Step:
    """Each rank's product, with one new dimension in front for each mesh dimension that parts them.
    That of floats is a mantissa and an exponent."""
    step, cutting = reducing(x, dims, True), x.spec.cutting(*dims)
    ranks = [x.mesh.shape[m] for m in cutting]
    parts = [
        Cut(cutting.index(m), _C.Runs([1] * x.mesh.shape[m], 1, x.mesh.shape[m]))
        if m in cutting
        else part and Cut(part.dim + len(cutting), part.runs)
        for m, part in enumerate(step.result.parts)
    ]

    result = spec_of(x.mesh, (*ranks, *step.result.shape), tuple(parts))
    shape, last = result.local_shape(), tuple(range(-len(dims), 0))

    def call(piece: Tensor) -> list[Tensor]:
        rows = piece.movedim(dims, last).flatten(last[0])
        # Torch's derivative would have another graph on a rank with fewer than two factors.
        rows = F.pad(rows, (2, 0), value=1)
        if not (rows.is_floating_point() or rows.is_complex()):
            return [rows.prod(-1, dtype=rows.dtype).reshape(shape)]
        return [each[..., -1].reshape(shape) for each in running_product(rows, -1)]

    return step._replace(result=result, call=call, arguments=())


def prod(
    func: Function, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    dtype = torch.empty(0, dtype=x.dtype, device=x.device).prod(dtype=dtype).dtype
    dims, is_inexact = dims_of(dim, x.dim()), dtype.is_floating_point or dtype.is_complex
    wide = torch.promote_types(dtype, torch.float64) if is_inexact else dtype
    own = _own_products(x.to(dtype).to(wide), dims)
    added = range(own[0].dim() - x.dim())
    factors, *exponents = (
        to_spec(y, y._spec.without_cuts(*added)).flatten(0, added[-1]) for y in own
    )
    total = (
        times_power_of_two(factors.prod(0), exponents[0].sum(0)) if exponents else factors.prod(0)
    )
    return total.to(dtype) if keepdim else as_new(total.to(dtype).squeeze(dims))


def aminmax(func: Function, x: Tensor, *, dim: Any = None, keepdim: bool = False) -> Any:
    dims = dims_of(dim, x.dim())
    return torch.return_types.aminmax((x.amin(dims, keepdim), x.amax(dims, keepdim)))


def count_nonzero(func: Function, input: Tensor, dim: Any = None) -> Tensor:
    return (input != 0).sum(dim)


def nanmean(
    func: Function, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    x = reduced(x)
    if not (x.is_floating_point() or x.is_complex()):
        raise RuntimeError(f"nanmean(): expected a floating point or complex dtype, not {x.dtype}")
    wide = torch.promote_types(dtype or x.dtype, torch.float32)
    total = x.nansum(dim, keepdim, dtype=wide)
    return (total / (~x.isnan()).sum(dim, keepdim)).to(dtype or x.dtype)


def with_mean(func: Function, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """var_mean and std_mean."""
    given = peeked("input dim unbiased keepdim=False", args, kwargs)
    spread = getattr(torch, name_of(func).removesuffix("_mean"))(*args, **kwargs)
    dim = None if isinstance(given["dim"], bool) else given["dim"]
    return spread, given["input"].mean(dim, given["keepdim"])


def sum_to_size(func: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    shape = func(torch.empty(x.shape, device="meta"), *args, **kwargs).shape
    added = x.dim() - len(shape)
    dims = [added + d for d, n in enumerate(shape) if n != x.shape[added + d]]
    x = x.sum(dims, True) if dims else x
    return x.sum(tuple(range(added))) if added else x


def dist(func: Function, input: Tensor, other: Tensor, p: float = 2) -> Any:
    return torch.linalg.vector_norm(input - other, p)


def pairwise_distance(
    func: Function, x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    return torch.linalg.vector_norm(x1 - x2 + eps, p, -1, keepdim)


def cosine_similarity(func: Function, x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    def unit(x: Tensor) -> Any:
        norm = torch.linalg.vector_norm(x, 2, dim, True)
        return x / (norm + (norm.clamp(min=eps) - norm).detach())  # torch clamps below autograd

    x1, x2 = torch.broadcast_tensors(x1, x2)
    return (unit(x1) * unit(x2)).sum(dim)


def renorm(func: Function, input: Tensor, p: float, dim: int, maxnorm: float) -> Any:
    func(torch.zeros([1] * input.dim(), dtype=input.dtype, device="cpu"), p, dim, maxnorm)  # checks
    others = [d for d in range(input.dim()) if d != dim % input.dim()]
    norm = torch.linalg.vector_norm(input, p, others, True)
    return input * torch.where(norm > maxnorm, maxnorm / (norm + 1e-7), 1)


def cov(func: Function, input: Tensor, *, correction: int = 1, **weights: Any) -> Any:
    """And corrcoef."""
    is_weighted = any(each is not None for each in weights.values())
    if is_weighted or not input.is_floating_point() or input.dim() != 2 or min(input.shape) < 2:
        options = {"correction": correction, **weights} if name_of(func) == "cov" else {}
        return gathering.gathered(func, input, **options)
    centred = input - input.mean(1, True)
    result = centred @ centred.T / max(input.shape[1] - correction, 0)
    if name_of(func) == "cov":
        return result
    spread = result.diagonal().sqrt()
    return (result / spread[:, None] / spread).clamp(-1, 1)


def one_hot(func: Function, tensor: Operand, num_classes: int = -1) -> Step:
    if num_classes == -1:
        return composite(_with_classes_counted)
    spec = tensor.spec.reduced()
    return Step(Kind.NEW, spec.dense((*spec.shape, int(num_classes))), placed=[at(tensor, spec)])


def _with_classes_counted(func: Function, tensor: Tensor, num_classes: int = -1) -> Any:
    if tensor.numel() == 0:
        raise RuntimeError("Can not infer total number of classes from empty tensor.")
    least, most = span_of(tensor)
    if least < 0:
        raise RuntimeError("Class values must be non-negative.")
    return F.one_hot(tensor, int(most) + 1)


@operation
def _bins(x: Operand, weights: Operand | None, length: int) -> Step:
    operands = [x] if weights is None else [x, weights]
    step = roles.step(roles.parse("n, n ->", roles.ndims(operands)), operands)

    def call(x: Tensor, weights: Tensor | None = None) -> Tensor:
        counts = x.bincount(weights, length)
        if weights is None:
            return counts
        return counts.to(torch.float32 if weights.dtype == torch.float32 else torch.float64)

    return step._replace(result=step.result.dense((length,)), call=call, arguments=())


def bincount(func: Function, input: Tensor, weights: Any = None, minlength: int = 0) -> Any:
    if input.numel() == 0:
        return torch.zeros(0, dtype=input.dtype, device=input.device).bincount(None, minlength)
    least, most = span_of(input)
    if input.is_floating_point() or least < 0 or minlength < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    return _bins(input, weights, max(most + 1, minlength))


@operation
def _histogram(x: Operand, bins: int, low: float, high: float) -> Step:
    step = reducing(x, tuple(range(x.ndim)), False)
    return step._replace(
        result=step.result.dense((bins,)), call=Tensor.histc, arguments=(bins, low, high)
    )


def histc(func: Function, input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min == max and input.numel():
        min, max = span_of(input)
    if not (math.isfinite(min) and math.isfinite(max)):
        raise RuntimeError(f"torch.histc: range of [{min}, {max}] is not finite")
    return _histogram(input, bins, *((min - 1, max + 1) if min == max else (min, max)))
