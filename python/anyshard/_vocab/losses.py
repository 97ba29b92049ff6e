"""The losses and log-probabilities, for `vocab` and for the rules of ShardedTensor alike."""

import math
from operator import index as as_int

import torch
from torch import Tensor

from anyshard._ranks import calls
from anyshard._vocab.scores import Scores, check_scores
from anyshard._vocab.vocabulary import Vocabulary, as_index


def cross_entropy(
    vocabulary: Vocabulary, scores: Scores, target: Tensor, *, weight: Tensor | None,
    ignore_index: int, reduction: str, label_smoothing: float, softcap: float | None = None,
) -> Tensor:  # fmt: skip
    with vocabulary:
        scores = scores.checked(vocabulary.check_tensor)
        shape, shard = scores.shape(), scores.shard
        dtype = torch.promote_types(shard.dtype, torch.float32)
        target = as_index(vocabulary, target, "target", shard)
        if target.shape != shape[:-1]:
            raise ValueError(
                f"logits of shape {shape} have their classes last, so target must "
                f"have shape {shape[:-1]}, but it has {tuple(target.shape)}"
            )
        check_options(reduction, label_smoothing)
        smoothing, ignore_index = calls.fixed(float(label_smoothing)), as_int(ignore_index)
        cap = 0.0 if softcap is None else _positive("softcap", softcap)
        if weight is not None:
            vocabulary.check_tensor(weight, "weight")
            if weight.requires_grad and torch.is_grad_enabled():
                raise RuntimeError("cross_entropy is not differentiable with respect to weight")
            weight = weight.to(shard.device, dtype)
        settings = (
            f"{shard.dtype}, reduction={reduction}, ignore_index={ignore_index}, "
            f"label_smoothing={smoothing}, softcap={cap or None}"
        )
    classes = vocabulary.locate(shape[-1], settings, target, weight)
    with vocabulary:
        check_class_weight(weight, classes)
    target = vocabulary.in_range("Target", target, ignore_index)

    # A row's loss is a multiple of its target's log p, plus, with smoothing, a multiple of the
    # weighted sum of all its log p.
    ignored = target == ignore_index
    present = (~ignored).to(dtype)
    counted = present if weight is None else weight[target.masked_fill(ignored, 0)]
    count = counted.masked_fill(ignored, 0).sum() if reduction == "mean" else 1.0
    of_picked = (counted * (smoothing - 1) / count).masked_fill(ignored, 0)
    of_weighted = (present * (-smoothing / max(classes, 1)) / count).masked_fill(ignored, 0)

    if smoothing == 0:
        weight = None
    elif weight is None:
        weight = torch.ones(classes, dtype=dtype, device=shard.device)
    index, options = target.masked_fill(ignored, -1).unsqueeze(-1), (cap, 1.0, False, True)
    if scores.is_head and reduction != "none":
        loss = vocabulary.total(scores, index, weight, options, (of_picked, of_weighted))
    else:
        results = vocabulary.log_probs(scores, index, weight, options)
        loss = results[0].squeeze(-1) * of_picked
        if smoothing > 0:
            loss = loss + results[3] * of_weighted
        loss = loss.masked_fill(ignored, 0)
        loss = loss if reduction == "none" else loss.sum()
    return loss + 0 / count if reduction == "mean" else loss  # the mean of no rows is NaN


def check_options(reduction: str, label_smoothing: float) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    if not 0.0 <= label_smoothing <= 1.0:
        raise RuntimeError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")


def check_class_weight(weight: Tensor | None, classes: int) -> None:
    if weight is not None and weight.shape != (classes,):
        raise RuntimeError(
            f"weight is global, so it must have shape ({classes},), "
            f"but it has {tuple(weight.shape)}"
        )


def log_probs(
    vocabulary: Vocabulary, scores: Scores, index: Tensor, *, temperature: float,
    softcap: float | None, ignore_index: int, return_entropy: bool, return_lse: bool,
) -> Tensor | tuple[Tensor, ...]:  # fmt: skip
    with vocabulary:
        scores = scores.checked(vocabulary.check_tensor)
        shape, index = scores.shape(), as_index(vocabulary, index, "index", scores.shard)
        several = index.dim() == len(shape)
        if shape[:-1] != (index.shape[:-1] if several else index.shape):
            raise ValueError(
                f"for logits of shape {shape}, index must have shape {shape[:-1]}, "
                f"or that and one more dimension, but it has {tuple(index.shape)}"
            )
        temperature, ignore_index = _positive("temperature", temperature), as_int(ignore_index)
        cap = 0.0 if softcap is None else _positive("softcap", softcap)
        entropy, lse = bool(return_entropy), bool(return_lse)
        settings = (
            f"{scores.shard.dtype}, {len(shape)}-D logits, ignore_index={ignore_index}, "
            f"temperature={temperature}, softcap={cap or None}, return_entropy={entropy}, "
            f"return_lse={lse}"
        )
    vocabulary.locate(shape[-1], settings, index)
    index = vocabulary.in_range("index", index, ignore_index)
    index = index.masked_fill(index == ignore_index, -1)
    options = cap, 1 / temperature, entropy, not (entropy or lse)
    results = vocabulary.log_probs(scores, index if several else index.unsqueeze(-1), None, options)
    picked = results[0] if several else results[0].squeeze(-1)
    extras = [results[at] for at, wanted in ((2, entropy), (1, lse)) if wanted]
    return (picked, *extras) if extras else picked


def kl_div(
    vocabulary: Vocabulary, logits: Tensor, target: Tensor, *, temperature: float, reduction: str
) -> Tensor:
    with vocabulary:
        check_scores(logits, "logits", vocabulary.check_tensor)
        check_scores(target, "target_logits", vocabulary.check_tensor)
        if logits.shape != target.shape or logits.device != target.device:
            raise ValueError(
                f"logits have shape {tuple(logits.shape)} on {logits.device}, but target_logits "
                f"have {tuple(target.shape)} on {target.device}"
            )
        check_options(reduction, 0.0)
        temperature = _positive("temperature", temperature)
        dtype = torch.promote_types(logits.dtype, target.dtype)
    settings = f"{dtype}, temperature={temperature}, reduction={reduction}"
    rows = vocabulary.divergences(logits.to(dtype), target.to(dtype), 1 / temperature, settings)
    # Backward reads the rows' losses, so the caller gets a copy that it may write to.
    return (
        rows.clone() if reduction == "none" else rows.sum() if reduction == "sum" else rows.mean()
    )


def _positive(name: str, value: float) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} is a number and gets no gradient. Scale the logits to learn it.")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive, finite number, not {value}")
    return calls.fixed(float(value))
