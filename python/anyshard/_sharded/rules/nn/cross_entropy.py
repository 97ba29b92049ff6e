"""cross_entropy and nll_loss, on the fused kernel of vocab.py."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard._sharded.core.moves import whole_of
from anyshard._sharded.core.step import Function, Operand, Step, composite
from anyshard._sharded.core.tensor import sharded_in
from anyshard._sharded.rules.engine.decomposition import decomposed
from anyshard._sharded.rules.nn.losses import reduction_of
from anyshard._sharded.rules.nn.vocab import ShardedVocabulary
from anyshard._torch.dispatching import name_of
from anyshard._vocab import losses
from anyshard._vocab.scores import Options, Scores


class GivenLogProbs(ShardedVocabulary):
    """For nll_loss, whose scores are log-probabilities already."""

    def log_probs(self, scores: Scores, index: Tensor, class_weight: Any, options: Options) -> Any:
        return [scores.shard.gather(-1, index.clamp(min=0))]


def _as_torch_gives(loss: Tensor, like: Tensor) -> Tensor:
    return loss if torch.is_autocast_enabled(like.device.type) else loss.to(like.dtype)


def cross_entropy(func: Function, input: Operand, target: Operand, **options: Any) -> Step:
    has_probabilities = target.dtype.is_floating_point and target.shape == input.shape
    if has_probabilities:
        return decomposed(func, input, target, **options)
    return composite(partial(of_indices, kind=ShardedVocabulary))


def of_indices(
    func: Function, input: Tensor, target: Tensor, *, kind: type[ShardedVocabulary], weight: Any,
    ignore_index: int, label_smoothing: float = 0.0, **reducing: Any,
) -> Any:  # fmt: skip
    """cross_entropy and nll_loss, where `target` has the index of each row's class."""
    name, reduction, weight = name_of(func), reduction_of(reducing), whole_of(weight)
    options = {"weight": weight, "ignore_index": ignore_index, "reduction": reduction}
    if not sharded_in((input, target)):
        smoothing = {"label_smoothing": label_smoothing} if label_smoothing else {}
        return func(input, target, **options | {"weight": weight.to(input.dtype)}, **smoothing)
    logits = input.movedim(min(1, input.dim() - 1), -1)
    if target.is_floating_point():
        raise RuntimeError(f"{name} expected class indices, but got {target.dtype}")
    if input.dim() == 1 and target.shape == (1,):
        target = target.squeeze(0)
    if target.shape != logits.shape[:-1]:
        raise ValueError(
            f"{name} expected a target of shape {tuple(logits.shape[:-1])}, not {tuple(target.shape)}"
        )
    options["label_smoothing"] = label_smoothing
    loss = losses.cross_entropy(kind(name, reduction), Scores(logits), target, **options)
    return _as_torch_gives(loss, input)


def linear_cross_entropy(
    func: Function, input: Tensor, linear_weight: Tensor, target: Tensor, *,
    linear_bias: Tensor | None = None, ignore_index: int | None = None, options: Any = None,
    **rest: Any,
) -> Any:  # fmt: skip
    if input.dim() not in (1, 2) or linear_weight.dim() < 2:
        raise RuntimeError(
            "linear_cross_entropy expected an input of 1 or 2 dimensions and a linear_weight of 2 "
            f"or more, not {input.dim()} and {linear_weight.dim()}"
        )
    rest["ignore_index"] = -100 if ignore_index is None else ignore_index
    sharded = sharded_in((input, linear_weight, linear_bias, target))
    if linear_weight.dim() > 2 or target.is_floating_point() or input.dim() == 1 or not sharded:
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = F.linear(input, linear_weight.flatten(0, -2), bias)
        return F.cross_entropy(logits.unflatten(-1, linear_weight.shape[:-1]), target, **rest)
    rest["weight"] = whole_of(rest["weight"])
    vocabulary = ShardedVocabulary("linear_cross_entropy", rest["reduction"])
    head = Scores(input, linear_weight, linear_bias)
    return _as_torch_gives(losses.cross_entropy(vocabulary, head, target, **rest), input)
