"""Softmax and the losses, on the fused kernels where the classes are sharded."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard._sharded.registry import name_of
from anyshard._sharded.rules import gathering, roles
from anyshard._sharded.rules.criteria import reduction_of
from anyshard._sharded.rules.moves import as_new, reduced, whole_of, with_gradient_of
from anyshard._sharded.rules.reductions import Dims, dims_of, reducing
from anyshard._sharded.rules.vocabulary import ShardedVocabulary
from anyshard._sharded.spec import wrap_dim
from anyshard._sharded.step import Function, Operand, Step, composite
from anyshard._sharded.tensor import sharded_in
from anyshard._vocab import losses
from anyshard._vocab.scores import Options, Scores, check_floating


def _normalizer(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's greatest logit, and the log of the sum of exponentials after taking that off."""
    no_index = torch.empty((*x.shape[:-1], 0), dtype=torch.int64, device=x.device)
    vocabulary, options = ShardedVocabulary("logsumexp"), (0.0, 1.0, False, False)
    _, lse, _, _, top, log_sum, _ = vocabulary.log_probs(Scores(x), no_index, None, options)
    return top.unsqueeze(-1), with_gradient_of(log_sum, lse).unsqueeze(-1)


def softmax(
    func: Function, input: Operand, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 3
) -> Step:
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1  # torch's deprecated choice
    check_floating(torch.empty(0, dtype=dtype or input.dtype, device="meta"), "input")
    dim, every = wrap_dim(dim, input.ndim), tuple(range(input.ndim))
    if not input.spec.cutting(dim):
        return roles.step(roles.Signature((every,), every), [input])

    def across_ranks(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        rows = reduced(input.to(dtype or input.dtype)).movedim(dim, -1)
        top, log_sum = _normalizer(rows)
        result = rows - top - log_sum
        result = result if "log" in name_of(func) else result.exp()
        return as_new(result.to(rows.dtype).movedim(-1, dim))

    return composite(across_ranks)


def logsumexp(func: Function, input: Operand, dim: Dims, keepdim: bool = False) -> Step:
    if input.dtype.is_complex:
        return composite(gathering.gathered)
    dims = dims_of(dim, input.ndim)
    if not input.spec.cutting(*dims):
        return reducing(input, dims, keepdim)

    def across_ranks(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        x = reduced(input if input.is_floating_point() else input.to(torch.get_default_dtype()))
        dtype = x.dtype
        for d in dims:
            if x._spec.cutting(d):
                top, log_sum = _normalizer(x.movedim(d, -1))
                x = torch.where(top.isinf(), top, top + log_sum).movedim(-1, d)
            else:
                x = x.logsumexp(d, True)
        return (x if keepdim else x.squeeze(dims)).to(dtype, copy=True)

    return composite(across_ranks)


class _GivenLogProbs(ShardedVocabulary):
    """For nll_loss, whose scores are log-probabilities already."""

    def log_probs(self, scores: Scores, index: Tensor, class_weight: Any, options: Options) -> Any:
        return [scores.shard.gather(-1, index.clamp(min=0))]


def _as_torch_gives(loss: Tensor, like: Tensor) -> Tensor:
    return loss if torch.is_autocast_enabled(like.device.type) else loss.to(like.dtype)


def cross_entropy(
    func: Function, input: Tensor, target: Tensor, weight: Any = None, ignore_index: int = -100,
    reduction: str = "mean", label_smoothing: float = 0.0, **legacy: Any,
) -> Any:  # fmt: skip
    """And nll_loss."""
    reduction = reduction_of(legacy | {"reduction": reduction})
    name, weight = name_of(func), whole_of(weight)
    options: dict[str, Any] = {
        "weight": weight,
        "ignore_index": ignore_index,
        "reduction": reduction,
    }
    if not sharded_in((input, target)):
        smoothing = {"label_smoothing": label_smoothing} if label_smoothing else {}
        return func(input, target, **options | {"weight": weight.to(input.dtype)}, **smoothing)
    logits = input.movedim(min(1, input.dim() - 1), -1)
    if target.is_floating_point():
        if target.shape != input.shape or name == "nll_loss":
            raise RuntimeError(f"{name} expected class indices, but got {target.dtype}")
        soft = target.movedim(min(1, input.dim() - 1), -1)
        if torch.is_autocast_enabled(input.device.type):
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return _as_torch_gives(_soft_loss(logits, soft, weight, reduction, label_smoothing), input)
    if input.dim() == 1 and target.shape == (1,):
        target = target.squeeze(0)
    if target.shape != logits.shape[:-1]:
        raise ValueError(
            f"{name} expected a target of shape {tuple(logits.shape[:-1])}, not {tuple(target.shape)}"
        )
    kind = _GivenLogProbs if name == "nll_loss" else ShardedVocabulary
    options["label_smoothing"] = label_smoothing
    loss = losses.cross_entropy(kind(name, reduction), Scores(logits), target, **options)
    return _as_torch_gives(loss, input)


def _soft_loss(
    logits: Tensor, target: Tensor, weight: Any, reduction: str, smoothing: float
) -> Any:
    classes = logits.shape[-1]
    losses.check_options(reduction, smoothing)
    losses.check_class_weight(weight, classes)
    terms = logits.log_softmax(-1) * (target * (1 - smoothing) + smoothing / max(classes, 1))
    loss = -(terms if weight is None else terms * weight).sum(-1)
    if reduction == "mean":  # as in torch, the mean over no classes is NaN
        return reduced(loss.sum()) / (loss.numel() if classes else 0)
    return loss.sum() if reduction == "sum" else loss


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
