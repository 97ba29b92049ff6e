"""one_hot, bincount and histc. Each rank counts its own elements."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at, composite
from anyshard._sharded.rules.engine import roles
from anyshard._sharded.rules.engine.indices import bounds_of
from anyshard._sharded.rules.engine.roles import reducing


def one_hot(func: Function, tensor: Operand, num_classes: int = -1) -> Step:
    if num_classes == -1:
        return composite(_with_classes_counted)
    spec = tensor.spec.reduced()
    return Step(Kind.NEW, spec.dense((*spec.shape, int(num_classes))), placed=[at(tensor, spec)])


def _with_classes_counted(func: Function, tensor: Tensor, num_classes: int = -1) -> Any:
    if tensor.numel() == 0:
        raise RuntimeError("Can not infer total number of classes from empty tensor.")
    least, most = bounds_of(tensor).tolist()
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
    least, most = bounds_of(input).tolist()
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
        min, max = bounds_of(input).tolist()
    if not (math.isfinite(min) and math.isfinite(max)):
        raise RuntimeError(f"torch.histc: range of [{min}, {max}] is not finite")
    return _histogram(input, bins, *((min - 1, max + 1) if min == max else (min, max)))
