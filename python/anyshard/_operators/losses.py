"""The fused log-softmax, and the check of the indices that go into a sharded vocabulary."""

from typing import Any

import torch
from torch import Tensor

from anyshard import _C, _groups, _private
from anyshard._operators import callers
from anyshard._operators.library import define, no_gradients

# (start, softcap, scale, entropy, skip_ignored), as in kernels/row_options.h
Options = tuple[int, float, float, bool, bool]
OPTIONS = "SymInt start, float softcap, float scale, bool entropy, bool skip_ignored"
# picked, lse, entropy and weighted, then max, log_sum and weight_sum, as in autograd/loss_rows.h
RESULTS = f"({', '.join(['Tensor'] * 7)})"


def check_range(index: Tensor, total: int, ignored: int | None, what: str, may_wait: bool) -> None:
    outside = (index < 0) | (index >= total)
    if ignored is not None:
        outside &= index != ignored
    bounds = f"out of bounds for a vocabulary of {total}"
    if not may_wait:
        _private.assert_on_device(~outside.any(), f"{what} is {bounds}")
    elif outside.any():
        raise IndexError(f"{what} {index[outside][0].item()} is {bounds}")


def _checked_index(index: Tensor, total: int, ignored: int | None, what: str, group: str) -> Tensor:
    try:
        check_range(index, total, ignored, what, callers.is_checked(index))
    except IndexError as error:
        _C.refuse(_groups.named(group), error, index)
    return index.clone(memory_format=torch.contiguous_format)


checked_index = define(
    "checked_index(Tensor index, SymInt total, SymInt? ignored, str what, str group) -> Tensor",
    _checked_index,
    lambda index, *_: index.new_empty(index.shape),
    ordered=True,
)


def meeting(x: Tensor, group: str, *caller: Any) -> tuple[_C.Group, callers.Caller]:
    """From the arguments in `callers.SCHEMA`."""
    name, settings, shared = caller
    return _groups.named(group), callers.caller_of(name, settings, shared, callers.is_checked(x))


def fake_results(like: Tensor, index: Tensor) -> tuple[Tensor, ...]:
    dtype = torch.promote_types(like.dtype, torch.float32)
    shapes = [index.shape, *[index.shape[:1]] * 6]
    return tuple(like.new_empty(shape, dtype=dtype) for shape in shapes)


def kept(results: Any) -> tuple[Tensor, ...]:
    """What the gradient needs of the results."""
    return results[2], *results[4:]


def _log_probs(logits: Tensor, index: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    group, caller = meeting(logits, *rest[5:])
    with torch.no_grad():
        results = _C.log_probs(group, logits, index, weight, rest[:5], caller)
    return tuple(result.contiguous() for result in results)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options, ctx.others = inputs[3:8], no_gradients(inputs[1:])
    ctx.mark_non_differentiable(*output[4:])
    ctx.save_for_backward(*inputs[:3], *kept(output))


def _backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
    logits, index, weight, *results = ctx.saved_tensors
    return _gradient(logits, index, weight, results, grads[:4], *ctx.options), *ctx.others


log_probs = define(
    f"log_probs(Tensor logits, Tensor index, Tensor? weight, {OPTIONS}, {callers.SCHEMA})"
    f" -> {RESULTS}",
    _log_probs,
    lambda logits, index, *_: fake_results(logits, index),
    _backward,
    _keep,
    ordered=True,
)

_gradient = define(
    "log_probs_gradient(Tensor logits, Tensor index, Tensor? weight, Tensor[] kept,"
    f" Tensor[] grads, {OPTIONS}) -> Tensor",
    lambda logits, index, weight, kept, grads, *options: _C.log_probs_gradient(
        logits, index, weight, options, kept, grads, False
    ).contiguous(),
    lambda logits, *_: logits.new_empty(logits.shape),
)
