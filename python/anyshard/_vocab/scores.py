"""Where a loss gets its logits: they are given, or a head computes them in chunks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._ranks import calls

# A group, the caller's name, and the settings and tensors that the ranks must agree on.
Link = tuple[Any, str, str, Sequence[Tensor]]
# What is wanted of each row: the index, the class weights, this rank's first class, and Options.
Rows = tuple[Tensor, Tensor | None, int, float, float, bool, bool]
# (softcap, scale, entropy, skip_ignored), as in csrc/kernels/row_options.h
Options = tuple[float, float, bool, bool]
CheckTensor = Callable[[Any, str], None]


def check_floating(x: Tensor, name: str) -> None:
    if x.dtype not in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        raise RuntimeError(f"{name} must be float32, float64, bfloat16 or float16, not {x.dtype}")


def check_scores(x: Tensor, name: str, check_tensor: CheckTensor) -> None:
    check_tensor(x, name)
    check_floating(x, name)
    if x.dim() == 0:
        raise ValueError(f"{name} needs a last dimension, but is 0-d")


def _as_autocast_gives(x: Any) -> Any:
    """`x` in the dtype that autocast would give it for `F.linear`."""
    if x is None or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


class Scores:
    """`Scores(logits)`, or `Scores(input, weight, bias)` for `F.linear` of those."""

    def __init__(self, *tensors: Any) -> None:
        self.tensors, self.is_head = tensors, len(tensors) > 1
        self.shard: Tensor = tensors[int(self.is_head)]  # the one that has the classes

    def checked(self, check_tensor: CheckTensor) -> "Scores":
        if not self.is_head:
            check_scores(self.shard, "logits", check_tensor)
            return self
        for x, name in zip(self.tensors, ("input", "linear_weight", "linear_bias"), strict=True):
            if x is not None or name != "linear_bias":
                check_scores(x, name, check_tensor)
        x, weight, bias = map(_as_autocast_gives, self.tensors)
        _check_head(x, weight, bias)
        return Scores(x, weight, bias)

    def shape(self) -> tuple[int, ...]:
        """The shape of the logits."""
        return *self.tensors[0].shape[:-1], self.shard.shape[0 if self.is_head else -1]

    def log_probs(self, link: Link, rows: Rows) -> list[Tensor]:
        """The fields of LogProbs in csrc/autograd/loss_rows.h, in the shape of the index's rows."""
        if self.is_head:
            results = calls.head_log_probs(link, *self._flat_head(), _flat_rows(rows))
        else:
            results = calls.log_probs(link, self.shard, _flat_rows(rows))
        shape = rows[0].shape
        return [results[0].view(shape), *(result.view(shape[:-1]) for result in results[1:])]

    def total(self, link: Link, rows: Rows, factors: Sequence[Tensor]) -> Tensor:
        """The weighted sum of the rows' losses, for a head: see `head_total` in
        csrc/autograd/head.h."""
        flat = [factor.flatten() for factor in factors]
        return calls.head_total(link, *self._flat_head(), _flat_rows(rows), flat)

    def _flat_head(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return _flat(self.tensors[0]), self.tensors[1], self.tensors[2]


def _flat(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def divergences(link: Link, logits: Tensor, target: Tensor, scale: float) -> Tensor:
    return calls.kl_divergence(link, _flat(logits), _flat(target), scale).view(logits.shape[:-1])


def _flat_rows(rows: Rows) -> Rows:
    return _flat(rows[0]), *rows[1:]


def _check_head(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise RuntimeError(
            f"for an input of shape {tuple(x.shape)}, linear_weight must have shape "
            f"(classes, {x.shape[-1]}), but it has {tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(
            f"linear_bias must have an entry for each of linear_weight's {weight.shape[0]} rows, "
            f"but has shape {tuple(bias.shape)}"
        )
    for name, other in (("input", x), ("linear_bias", bias)):
        if other is not None and (other.dtype != weight.dtype or other.device != weight.device):
            raise RuntimeError(
                f"{name} is {other.dtype} on {other.device}, but linear_weight is {weight.dtype} "
                f"on {weight.device}"
            )
