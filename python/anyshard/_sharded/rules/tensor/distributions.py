"""Each distribution as a function of keyed draws, with the arguments of the method that fills a
tensor from it. `draw(dtype, chance)` gives new draws for this rank's piece."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Draw = Callable[..., Tensor]


def _between_0_and_1(draw: Draw, dtype: torch.dtype) -> Tensor:
    return draw(torch.float64 if dtype == torch.float64 else torch.float32)


def bernoulli(draw: Draw, dtype: torch.dtype, p: float = 0.5) -> Tensor:
    return draw(torch.bool, p)


def uniform(draw: Draw, dtype: torch.dtype, *ends: Any, **named: Any) -> Tensor:
    if dtype.is_complex:
        return torch.complex(*(uniform(draw, dtype.to_real(), *ends, **named) for _ in range(2)))
    given = {"from": 0.0, "to": 1.0, **dict(zip(["from", "to"], ends, strict=False)), **named}
    low, high = given["from"], given["to"]
    values = _between_0_and_1(draw, dtype).mul_(high - low).add_(low).to(dtype)
    return values.masked_fill_(values >= high, low)  # rounding may reach the end that is left out


def normal(draw: Draw, dtype: torch.dtype, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    if dtype.is_complex:
        return torch.complex(*(normal(draw, dtype.to_real(), mean, std / 2**0.5) for _ in range(2)))
    return _between_0_and_1(draw, dtype).mul_(2).sub_(1).erfinv_().mul_(std * 2**0.5).add_(mean)


def log_normal(draw: Draw, dtype: torch.dtype, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return normal(draw, dtype, mean, std).exp_()


def exponential(draw: Draw, dtype: torch.dtype, lambd: float = 1.0) -> Tensor:
    return _between_0_and_1(draw, dtype).log_().mul_(-1 / lambd)


def geometric(draw: Draw, dtype: torch.dtype, p: float) -> Tensor:
    return exponential(draw, dtype, -math.log1p(-p)).ceil_()


def cauchy(draw: Draw, dtype: torch.dtype, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return _between_0_and_1(draw, dtype).sub_(0.5).mul_(math.pi).tan_().mul_(sigma).add_(median)


def _end_of_integers(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps) + 1
    return 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1


def integers(draw: Draw, dtype: torch.dtype, *ends: Any, **named: Any) -> Tensor:
    names = ["from", "to"] if len(ends) == 2 or "to" in named else ["to"]
    given = {"from": 0, "to": None, **dict(zip(names, ends, strict=False)), **named}
    low = given["from"]
    count = (_end_of_integers(dtype) if given["to"] is None else given["to"]) - low
    if count < 2**63:
        return draw(torch.int64).remainder_(count).add_(low)
    halves = draw(torch.int64)  # a draw has only 63 bits
    halves = halves if count >= 2**64 else halves.remainder_(count // 2)
    return halves.mul_(2).add_(draw(torch.bool, 0.5)).add_(low)
