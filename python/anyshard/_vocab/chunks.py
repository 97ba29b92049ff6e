"""A head and its log-softmax, a chunk of rows at a time, so that the logits never exist whole."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard import _C
from anyshard._operators.callers import Caller
from anyshard._operators.losses import Options, kept

# A chunk has a sixteenth of the rows, within these bounds. Fewer rows slow the products down.
_FEWEST_ROWS, _MOST_ROWS = 128, 4096
_CLASSES_AT_ONCE = 4096

Gradients = list[Any]  # of input, weight and bias, and None where one is not needed


class Head(NamedTuple):
    input: Tensor  # (rows, hidden)
    weight: Tensor  # (classes, hidden)
    bias: Tensor | None
    picks: Tensor  # (rows, k) indices, negative where ignored
    class_weight: Tensor | None
    options: Options


def log_probs(head: Head, group: _C.Group, caller: Caller) -> tuple[Tensor, ...]:
    """The results of `_C.log_probs`, in one collective for each chunk."""
    return log_probs_and_gradients(head, group, caller, (), [False] * 3)[0]


def gradients(
    head: Head, results: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    """Computes the logits again. `results` are the `kept` ones. It communicates nothing."""
    sums = _Sums(head, needs)
    for rows, logits in _chunks(head):
        sums.add(rows, logits, [x[rows] for x in results], [g[rows] for g in grads])
    return sums.result()


def log_probs_and_gradients(
    head: Head, group: _C.Group, caller: Caller, grads: Sequence[Tensor], needs: Sequence[bool]
) -> tuple[tuple[Tensor, ...], Gradients]:
    """Where the results' gradients are known beforehand, which saves a quarter of the work."""
    sums, parts = _Sums(head, needs), []
    for rows, logits in _chunks(head):
        part = _C.log_probs(
            group, logits, head.picks[rows], head.class_weight, head.options, caller
        )
        parts.append(part)
        if any(needs):
            sums.add(rows, logits, kept(part), [g[rows] for g in grads])
    return tuple(torch.cat(column) for column in zip(*parts, strict=True)), sums.result()


def _chunks(head: Head) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's logits, in one buffer. No rows are one chunk, so that the ranks still meet."""
    count = len(head.input)
    step = min(max(-(-count // 16), _FEWEST_ROWS), _MOST_ROWS)
    buffer = _C.new_output(head.input, (min(step, count), len(head.weight)))
    for first in range(0, max(count, 1), step):
        x = head.input[first : first + step]
        if head.bias is None:
            logits = torch.mm(x, head.weight.T, out=buffer[: len(x)])
        else:
            logits = torch.addmm(head.bias, x, head.weight.T, out=buffer[: len(x)])
        yield slice(first, first + step), logits


class _Sums:
    """Adds up the chunks' gradients, in float32 where the head has half precision."""

    def __init__(self, head: Head, needs: Sequence[bool]) -> None:
        self._head = head
        self._wide = torch.promote_types(head.weight.dtype, torch.float32)
        like = head.weight.new_empty(0, dtype=self._wide)
        self._input = _C.new_output(head.input, head.input.shape) if needs[0] else None
        self._weight = _C.new_output(like, head.weight.shape).zero_() if needs[1] else None
        self._bias = like.new_zeros(len(head.weight)) if needs[2] else None

    def add(
        self, rows: slice, logits: Tensor, results: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> None:
        head = self._head
        g = _C.log_probs_gradient(
            logits, head.picks[rows], head.class_weight, head.options, results, grads, True
        )
        if self._input is not None:
            torch.mm(g, head.weight, out=self._input[rows])
        if self._weight is not None and g.dtype == self._wide:
            self._weight.addmm_(g.T, head.input[rows])
        elif self._weight is not None:
            blocks = self._weight.split(_CLASSES_AT_ONCE), g.split(_CLASSES_AT_ONCE, 1)
            for total, block in zip(*blocks, strict=True):
                total += torch.mm(block.T, head.input[rows], out=g.new_empty(total.shape))
        if self._bias is not None:
            self._bias += g.sum(0)

    def result(self) -> Gradients:
        sums = self._input, self._weight, self._bias
        return [None if total is None else total.to(self._head.weight.dtype) for total in sums]
