"""Losses that have one value for each element or each row, and then reduce those."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard._sharded.core.moves import reduced
from anyshard._sharded.core.step import Function, Operand, Step, composite
from anyshard._sharded.rules.engine import batched, gathering
from anyshard._torch.arguments import peeked


def reduction_of(options: dict[str, Any], *more: str) -> str:
    """`size_average` and `reduce` are deprecated, but override `reduction`."""
    average, reduces = options.get("size_average"), options.get("reduce")
    if average is not None or reduces is not None:
        return "none" if reduces is False else "sum" if average is False else "mean"
    if (reduction := str(options.get("reduction", "mean"))) not in ("none", "mean", "sum", *more):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return reduction


def _reduce(loss: Tensor, reduction: str) -> Any:
    return loss if reduction == "none" else getattr(loss, reduction)()


def _then_reduced(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    reduction = reduction_of(kwargs, *["batchmean"] * (func is F.kl_div))
    unreduced = (
        kwargs | dict.fromkeys({"size_average", "reduce"} & set(kwargs)) | {"reduction": "none"}
    )
    if reduction == "batchmean":
        return func(*args, **unreduced).sum() / (len(args[0]) if args[0].dim() else 1)
    return _reduce(func(*args, **unreduced), reduction)


def reduced_after(
    func: Function, input: Any, target: Any, *args: Any, rule: Function, same_shape: bool = False,
    **kwargs: Any,
) -> Step:  # fmt: skip
    """`rule` serves the call with `reduction="none"`, and any other reduction follows that."""
    if same_shape and input.shape != target.shape:
        raise ValueError(f"Target size ({target.shape}) must be the input size ({input.shape})")
    if kwargs.get("reduction") != "none" or reduction_of(kwargs) != "none":
        return composite(_then_reduced)
    return rule(func, input, target, *args, **kwargs)  # type: ignore[no-any-return]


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
    return _reduce(loss, reduction_of(options))


def multi_margin(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Step:
    return composite(_multi_margin if input.ndim in (1, 2) else gathering.gathered)


def _multi_margin(
    func: Function, input: Tensor, target: Tensor, p: int, margin: float, weight: Any, **_: Any
) -> Any:
    """Torch's decomposition has another gradient where a class is exactly at the margin."""
    if p not in (1, 2) or (weight is not None and weight.dim() != 1):
        raise ValueError("multi_margin_loss takes p == 1 or p == 2, and a weight of 1 dimension")
    x, index = reduced(input), target.reshape(*input.shape[:-1], 1)
    terms = (margin - x.gather(-1, index) + x).relu().pow(p)
    loss = terms.masked_fill(torch.arange(x.shape[-1], device=x.device) == index, 0).mean(-1)
    loss = loss if weight is None else loss * weight[index].squeeze(-1)
    return loss.reshape(target.shape) if input.dim() == 1 else loss
