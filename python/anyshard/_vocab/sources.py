"""Where a loss gets its logits: they are given, or a head computes them in chunks."""

import math
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._operators import losses
from anyshard._operators.library import check_plain, compiling
from anyshard._vocab import head
from anyshard._vocab.chunks import Head
from anyshard._vocab.vocabulary import Vocabulary


def check_scores(x: Tensor, name: str) -> None:
    check_plain(x, name)
    if x.dtype not in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        raise RuntimeError(f"{name} must be float32, float64, bfloat16 or float16, not {x.dtype}")
    if x.dim() == 0:
        raise ValueError(f"{name} needs a last dimension, but is 0-d")


def autocast(x: Any) -> Any:
    """As autocast would hand `x` to `F.linear`."""
    if x is None or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


class Logits:
    def __init__(self, logits: Tensor) -> None:
        self.shard = logits

    def check(self) -> tuple[int, ...]:
        """Gives the shape of the logits."""
        check_scores(self.shard, "logits")
        return tuple(self.shard.shape)

    def log_probs(self, vocabulary: Vocabulary, *arguments: Any) -> Any:
        index, weight, options = arguments
        if compiling():
            return losses.log_probs(self.shard, index, weight, *options, *vocabulary.meeting)
        return _C.log_probs(vocabulary.group, self.shard, index, weight, options, vocabulary.caller)


class Linear:
    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._input, self.shard, self._bias = input, weight, bias

    def check(self) -> tuple[int, ...]:
        check_scores(self._input, "input")
        check_scores(self.shard, "linear_weight")
        if self._bias is not None:
            check_scores(self._bias, "linear_bias")
        x, weight, bias = autocast(self._input), autocast(self.shard), autocast(self._bias)
        check_head(x, weight, bias)
        self._input, self.shard, self._bias = x, weight, bias
        return (*x.shape[:-1], weight.shape[0])

    def _head(self, vocabulary: Vocabulary, *arguments: Any) -> Head:
        x = self._input.reshape(math.prod(self._input.shape[:-1]), self._input.shape[-1])
        x, _ = vocabulary.collective("sum_grad", x, x.shape)
        return Head(x, self.shard, self._bias, *arguments)

    def log_probs(self, vocabulary: Vocabulary, *arguments: Any) -> Any:
        whole = self._head(vocabulary, *arguments)
        if compiling():
            return head.compiled_log_probs(whole, *vocabulary.meeting)
        return head.log_probs(whole, vocabulary.group, vocabulary.caller)

    def total(self, vocabulary: Vocabulary, factors: head.Factors, *arguments: Any) -> Any:
        whole = self._head(vocabulary, *arguments)
        if compiling():
            return head.compiled_total(whole, factors, *vocabulary.meeting)
        return head.total(whole, factors, vocabulary.group, vocabulary.caller)


def check_head(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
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
