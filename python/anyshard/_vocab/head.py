"""The chunked head's place in autograd, eager and compiled.

The gradient of `input` is this rank's term alone: the caller sums it over the ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._operators import callers, losses
from anyshard._operators.library import define, no_backward, no_gradients
from anyshard._vocab import chunks
from anyshard._vocab.chunks import Head

# A total is the sum of picked * factors[0] + weighted * factors[1] over the rows that count.
Factors = tuple[Tensor, Tensor]


def terms(results: Sequence[Tensor], index: Tensor, factors: Sequence[Tensor]) -> Tensor:
    both = results[0].squeeze(1) * factors[0] + results[3] * factors[1]
    return both.masked_fill(index.squeeze(1) < 0, 0)


def _total(results: Sequence[Tensor], index: Tensor, factors: Sequence[Tensor]) -> Tensor:
    return terms(results, index, factors).sum()


def _seeds(factors: Sequence[Tensor]) -> list[Tensor]:
    zeros = torch.zeros_like(factors[0])
    return [factors[0].unsqueeze(1), zeros, zeros, factors[1]]


def _needs(head: Head) -> list[bool]:
    return [x is not None and x.requires_grad and torch.is_grad_enabled() for x in head[:3]]


def _works_ahead(head: Head) -> bool:
    """In float16 a gradient would underflow before the loss's scale was known."""
    return head.weight.dtype != torch.float16


def log_probs(head: Head, group: _C.Group, caller: callers.Caller) -> Any:
    """picked, lse, entropy and weighted."""
    return _Chunked.apply(*head, group, caller, None, [False] * 3)


def total(head: Head, factors: Factors, group: _C.Group, caller: callers.Caller) -> Any:
    ahead = [need and _works_ahead(head) for need in _needs(head)]
    return _Chunked.apply(*head, group, caller, factors, ahead)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        head, (group, caller, factors, ahead) = Head(*arguments[:6]), arguments[6:]
        ctx.options, ctx.meeting = head.options, (group, caller)
        ctx.factors, ctx.ready = factors, []
        if any(ahead):
            results, ctx.ready = chunks.log_probs_and_gradients(
                head, group, caller, _seeds(factors), ahead
            )
        else:
            results = chunks.log_probs(head, group, caller)
        ctx.save_for_backward(*head[:5], *losses.kept(results))
        return results[:4] if factors is None else _total(results, head.picks, factors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
        head = Head(*saved[:5], ctx.options)  # type: ignore[call-arg]
        ready, ctx.ready = ctx.ready, []  # handed over, not copied. Another backward starts anew.
        if ready and not torch.is_grad_enabled():
            return *[x if x is None else x.mul_(grads[0]) for x in ready], *[None] * 7
        seeds = grads if ctx.factors is None else _seeds([f * grads[0] for f in ctx.factors])
        if torch.is_grad_enabled():
            return *_differentiable_gradients(head, *ctx.meeting, seeds, needs), *[None] * 7  # type: ignore[call-arg]
        return *chunks.gradients(head, saved[5:], seeds, needs), *[None] * 7


def _differentiable_gradients(
    head: Head, group: _C.Group, caller: Any, grads: Sequence[Tensor], needs: Sequence[bool]
) -> chunks.Gradients:
    """For a second derivative, which does keep all the logits."""
    # Views, since one of these may be computed from another, as with tied weights.
    x, weight, bias = leaves = [t if t is None else t.view_as(t) for t in head[:3]]
    assert x is not None and weight is not None
    logits = F.linear(x, weight, bias)
    results = _C.log_probs(group, logits, head.picks, head.class_weight, head.options, caller)
    wanted: list[Any] = [leaf for leaf, need in zip(leaves, needs, strict=True) if need]
    found = iter(torch.autograd.grad(results[:4], wanted, grads, create_graph=True))
    return [next(found) if need else None for need in needs]


# Compiled. An operator cannot return None, so a gradient that is not needed is empty.

_HEAD = (
    f"Tensor input, Tensor weight, Tensor? bias, Tensor index, Tensor? classes, {losses.OPTIONS}"
)


def _head_of(arguments: Sequence[Any]) -> Head:
    return Head(*arguments[:5], tuple(arguments[5:10]))  # type: ignore[call-arg]


def _filled(gradients: chunks.Gradients, like: Tensor) -> list[Tensor]:
    return [like.new_empty(0) if g is None else g for g in gradients]


def _fake_gradients(arguments: Sequence[Any], needs: Sequence[bool]) -> list[Tensor]:
    shapes = [x.shape if need else 0 for x, need in zip(arguments[:3], needs, strict=True)]
    return [arguments[0].new_empty(shape) for shape in shapes]


@torch.no_grad()
def _run_log_probs(*arguments: Any) -> Any:
    return chunks.log_probs(_head_of(arguments), *losses.meeting(arguments[0], *arguments[10:]))


@torch.no_grad()
def _run_gradients(*arguments: Any) -> Any:
    return tuple(_filled(chunks.gradients(_head_of(arguments), *arguments[10:]), arguments[0]))


@torch.no_grad()
def _run_total(*arguments: Any) -> Any:
    head, factors, needs = _head_of(arguments), arguments[10], arguments[11]
    group, caller = losses.meeting(head.input, *arguments[12:])
    results, ready = chunks.log_probs_and_gradients(head, group, caller, _seeds(factors), needs)
    return _total(results, head.picks, factors), *_filled(ready, head.input)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options, ctx.others = inputs[5:10], no_gradients(inputs[3:])
    ctx.needs = [x is not None and x.requires_grad for x in inputs[:3]]
    ctx.mark_non_differentiable(*output[4:])
    ctx.save_for_backward(*inputs[:5], *losses.kept(output))


def _backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    found = _gradients(*saved[:5], *ctx.options, saved[5:], grads[:4], ctx.needs)
    return *[g if need else None for g, need in zip(found, ctx.needs, strict=True)], *ctx.others


def _keep_ready(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.needs, ctx.others = inputs[11], no_gradients(inputs[3:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _scale_ready(ctx: Any, g: Tensor, *_: Tensor) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        no_backward(ctx)
    ready = zip(ctx.saved_tensors, ctx.needs, strict=True)
    return *[x * g if need else None for x, need in ready], *ctx.others


_log_probs = define(
    f"linear_log_probs({_HEAD}, {callers.SCHEMA}) -> {losses.RESULTS}",
    _run_log_probs,
    lambda input, weight, bias, index, *_: losses.fake_results(input, index),
    _backward,
    _keep,
    ordered=True,
)

_gradients = define(
    f"linear_log_probs_gradients({_HEAD}, Tensor[] kept, Tensor[] grads, bool[] needs)"
    " -> (Tensor, Tensor, Tensor)",
    _run_gradients,
    lambda *arguments: tuple(_fake_gradients(arguments, arguments[12])),
)

_ahead = define(
    f"linear_total({_HEAD}, Tensor[] factors, bool[] needs, {callers.SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run_total,
    lambda *arguments: (arguments[10][0].new_empty(()), *_fake_gradients(arguments, arguments[11])),
    _scale_ready,
    _keep_ready,
    ordered=True,
)


def compiled_log_probs(head: Head, *meeting: Any) -> Any:
    return _log_probs(*head[:5], *head.options, *meeting)


def compiled_total(head: Head, factors: Factors, *meeting: Any) -> Any:
    if not _works_ahead(head):
        return _total(compiled_log_probs(head, *meeting), head.picks, factors)
    return _ahead(*head[:5], *head.options, list(factors), _needs(head), *meeting)[0]
