"""Cross-entropy and log-probabilities, from either source of logits."""

import math
from collections.abc import Sequence
from operator import index as as_int
from typing import Any

import torch
from torch import Tensor

from anyshard._groups import GroupLike
from anyshard._operators.library import check_plain, fixed
from anyshard._vocab.sources import Linear, Logits
from anyshard._vocab.vocabulary import Vocabulary, as_index


def cross_entropy(
    name: str, source: Logits | Linear, target: Tensor, weight: Tensor | None, ignore_index: int,
    reduction: str, smoothing: float, softcap: float | None, sizes: Sequence[int] | None,
    group: GroupLike,
) -> Tensor:  # fmt: skip
    vocabulary = Vocabulary(name, source.shard, sizes, group)
    with vocabulary:
        shape, shard = source.check(), source.shard
        dtype = torch.promote_types(shard.dtype, torch.float32)
        target = as_index(target, "target", shard)
        if target.shape != shape[:-1]:
            raise ValueError(
                f"logits of shape {shape} have their classes last, so target must "
                f"have shape {shape[:-1]}, but it has {tuple(target.shape)}"
            )
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
        if not 0.0 <= smoothing <= 1.0:
            raise RuntimeError(f"label_smoothing must be between 0 and 1, not {smoothing}")
        smoothing, ignore_index = fixed(float(smoothing)), as_int(ignore_index)
        cap = 0.0 if softcap is None else _positive("softcap", softcap)
        if weight is not None:
            check_plain(weight, "weight")
            if weight.requires_grad and torch.is_grad_enabled():
                raise RuntimeError("cross_entropy is not differentiable with respect to weight")
            weight = weight.to(shard.device, dtype)
        settings = (
            f"{shard.dtype}, reduction={reduction}, ignore_index={ignore_index}, "
            f"label_smoothing={smoothing}, softcap={cap or None}"
        )
    vocabulary.locate(shape[-1], settings, target, weight)
    with vocabulary:
        if weight is not None and weight.shape != (vocabulary.total,):
            raise RuntimeError(
                f"weight is global, so it must have shape ({vocabulary.total},), "
                f"but it has {tuple(weight.shape)}"
            )
    target = vocabulary.in_range("Target", target, ignore_index).flatten()

    own_weight = None
    if smoothing > 0:
        own_weight = (
            shard.new_ones(shape[-1], dtype=dtype)
            if weight is None
            else weight.narrow(0, vocabulary.start, shape[-1])
        )
    ignored = target == ignore_index
    index = target.masked_fill(ignored, -1).unsqueeze(1)
    arguments = index, own_weight, (vocabulary.start, cap, 1.0, False, True)
    counted = counts_of(target, ignored, weight)
    spread = smoothing / max(vocabulary.total, 1)
    if isinstance(source, Linear) and reduction != "none":
        factors, nan = factors_of(counted.to(dtype), ignored, smoothing, spread, reduction)
        return torch.add(source.total(vocabulary, factors, *arguments), nan)

    results = source.log_probs(vocabulary, *arguments)
    loss: Tensor = 0.0 - results[0].squeeze(1)
    if weight is not None:
        loss = loss * counted
    if smoothing > 0:
        loss = loss * (1 - smoothing) - results[3].masked_fill(ignored, 0) * spread
    if reduction == "none":
        return loss.view(shape[:-1])
    return loss.sum() if reduction == "sum" else loss.sum() / counted.sum()


def counts_of(target: Tensor, ignored: Tensor, weight: Tensor | None) -> Tensor:
    """How much each row counts in the loss."""
    if weight is None:
        return ~ignored
    return weight[target.masked_fill(ignored, 0)].masked_fill(ignored, 0)


def factors_of(
    counted: Tensor, ignored: Tensor, smoothing: float, spread: float, reduction: str
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The loss as a `head.total`, and a term that makes the mean of nothing NaN."""
    count = counted.sum() if reduction == "mean" else torch.ones((), dtype=counted.dtype)
    of_picked = counted * (smoothing - 1) / count
    of_weighted = torch.full_like(counted, -spread) / count
    return (of_picked.masked_fill(ignored, 0), of_weighted.masked_fill(ignored, 0)), 0 / count


def log_probs(
    name: str, source: Logits | Linear, index: Tensor, temperature: float, softcap: float | None,
    ignore_index: int, entropy: bool, lse: bool, sizes: Sequence[int] | None, group: GroupLike,
) -> Any:  # fmt: skip
    vocabulary = Vocabulary(name, source.shard, sizes, group)
    with vocabulary:
        shape = source.check()
        index, rows = as_index(index, "index", source.shard), shape[:-1]
        several = index.dim() == len(shape)
        if rows != (index.shape[:-1] if several else index.shape):
            raise ValueError(
                f"for logits of shape {shape}, index must have shape {rows}, "
                f"or that and one more dimension, but it has {tuple(index.shape)}"
            )
        temperature, ignore_index = _positive("temperature", temperature), as_int(ignore_index)
        cap = 0.0 if softcap is None else _positive("softcap", softcap)
        entropy, lse = bool(entropy), bool(lse)
        settings = (
            f"{source.shard.dtype}, {len(shape)}-D logits, ignore_index={ignore_index}, "
            f"temperature={temperature}, softcap={cap or None}, return_entropy={entropy}, "
            f"return_lse={lse}"
        )
    vocabulary.locate(shape[-1], settings, index)
    index = vocabulary.in_range("index", index, ignore_index)
    flat = index.masked_fill(index == ignore_index, -1)
    flat = flat.reshape(math.prod(rows), index.shape[-1] if several else 1)
    options = vocabulary.start, cap, 1 / temperature, entropy, not (entropy or lse)
    results = source.log_probs(vocabulary, flat, None, options)
    extras = [results[at].view(rows) for at, wanted in ((2, entropy), (1, lse)) if wanted]
    return (results[0].view(index.shape), *extras) if extras else results[0].view(index.shape)


def _positive(name: str, value: float) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} is a number and gets no gradient. Scale the logits to learn it.")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive, finite number, not {value}")
    return fixed(float(value))
