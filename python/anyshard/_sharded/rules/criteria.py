"""Losses that have one value for each element or each row, and then reduce those."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard._sharded.arguments import peeked
from anyshard._sharded.registry import name_of
from anyshard._sharded.rules import batched, gathering, pointwise
from anyshard._sharded.rules.indices import check_index
from anyshard._sharded.rules.moves import reduced
from anyshard._sharded.rules.reductions import positions
from anyshard._sharded.step import Function, Operand, Step, composite

_LEGACY = {"size_average": None, "reduce": None}


def reduction_of(options: dict[str, Any]) -> str:
    """`size_average` and `reduce` are deprecated, but override `reduction`."""
    average, reduces = options.get("size_average"), options.get("reduce")
    if average is None and reduces is None:
        return str(options.get("reduction", "mean"))
    return "none" if reduces is False else "sum" if average is False else "mean"


def _check(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")


def _reduce(loss: Tensor, reduction: str) -> Any:
    _check(reduction)
    return loss if reduction == "none" else getattr(loss, reduction)()


def _then_reduced(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    reduction = reduction_of(kwargs)
    unreduced = {key: _LEGACY.get(key, x) for key, x in kwargs.items()} | {"reduction": "none"}
    if reduction == "batchmean" and func is F.kl_div:
        return func(*args, **unreduced).sum() / (len(args[0]) if args[0].dim() else 1)
    _check(reduction)  # before the operands, as torch does
    return _reduce(func(*args, **unreduced), reduction)


def by_element(func: Function, input: Any, target: Any, *args: Any, **kwargs: Any) -> Step:
    if name_of(func).startswith("binary") and input.shape != target.shape:
        raise ValueError(f"Target size ({target.shape}) must be the input size ({input.shape})")
    if kwargs.get("reduction") != "none" or reduction_of(kwargs) != "none":
        return composite(_then_reduced)
    return pointwise.elementwise(func, input, target, *args, **kwargs)


def by_row(notation: str, parameters: str, across: Function | None = None) -> Function:
    """`across` gives the rows' losses where the input's last dimension is sharded. It is called
    with `reduction="none"`."""
    unreduced = batched.by_notation(notation, parameters)

    def rule(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Step:
        if kwargs.get("reduction") != "none" or reduction_of(kwargs) != "none":
            return composite(_then_reduced)
        if across and input.spec.cutting(input.ndim - 1):
            return composite(across)
        return unreduced(func, input, *args, **kwargs)  # type: ignore[no-any-return]

    return rule


def distance(func: Function, input: Tensor, target: Tensor, **options: Any) -> Any:
    """mse_loss and l1_loss."""
    loss = (input - target).square() if func is F.mse_loss else (input - target).abs()
    reduction, weight = reduction_of(options), options.get("weight")
    if weight is None:
        return _reduce(loss, reduction)
    if weight.shape != input.shape:
        raise ValueError("Weights and input must have the same size.")
    if reduction == "mean":
        return (loss * weight).sum() / weight.sum()
    return _reduce(loss * weight, reduction)


def cosine_embedding(
    func: Function,
    x: Tensor,
    y: Tensor,
    target: Tensor,
    *,
    margin: float,
    size_average: None,
    reduce: None,
    reduction: str,
) -> Any:
    squares = (x.square().sum(-1) + 1e-12) * (y.square().sum(-1) + 1e-12)
    cosine = (x * y).sum(-1) / squares.sqrt()
    apart = torch.where(target == -1, (cosine - margin).clamp(min=0), 0)
    return torch.where(target == 1, 1 - cosine, apart)


def multi_margin(
    func: Function,
    input: Tensor,
    target: Tensor,
    p: int,
    margin: float,
    weight: Any,
    *,
    size_average: None,
    reduce: None,
    reduction: str,
) -> Any:
    if p not in (1, 2):
        raise ValueError("only p == 1 and p == 2 supported")
    if weight is not None and weight.dim() != 1:
        raise ValueError("weight must be one-dimensional")
    x, index = reduced(input), target.reshape(*input.shape[:-1], 1)
    check_index(index, x.shape[-1])
    terms = (margin - x.gather(-1, index) + x).relu().pow(p)
    loss = terms.masked_fill(positions(x, x.dim() - 1) == index, 0).mean(-1)
    loss = loss if weight is None else loss * weight[index].squeeze(-1)
    return loss.reshape(target.shape) if input.dim() == 1 else loss


def triplet_margin(func: Function, *triplet: Tensor, p: float, eps: float, **options: Any) -> Any:
    return F.triplet_margin_with_distance_loss(
        *triplet, distance_function=functools.partial(F.pairwise_distance, p=p, eps=eps),
        margin=options["margin"], swap=options["swap"], reduction=reduction_of(options),
    )  # fmt: skip


def ctc(func: Function, *args: Any, **kwargs: Any) -> Step:
    given = peeked("log_probs targets input_lengths target_lengths", args, kwargs)
    log_probs, targets, *lengths = list(given.values())[:4]
    if log_probs.ndim != 3 or targets.ndim != 2:
        return composite(gathering.gathered)
    if kwargs["reduction"] != "none" or not all(type(each) is Operand for each in lengths):
        return composite(_ctc_by_row)
    return batched.notated(func, "_ b _, b _, b, b -> b", list(given.values()), (args, kwargs))


def _ctc_by_row(func: Function, log_probs: Any, targets: Any, *lengths: Any, **options: Any) -> Any:
    of_inputs, of_targets = map(torch.as_tensor, lengths)
    loss = func(log_probs, targets, of_inputs, of_targets, **options | {"reduction": "none"})
    if options["reduction"] == "mean":
        loss = loss / of_targets.to(loss.device).clamp(min=1)
    return _reduce(loss, options["reduction"])
