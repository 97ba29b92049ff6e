"""Results that torch gives as views, but that have to be copies here.

A write to one raises. After a write to its base, it is made again the next time that it is read.
"""

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded import pieces
from anyshard._sharded.step import Step
from anyshard._sharded.tensor import ShardedTensor, alias, label
from anyshard._torch.tensors import as_pieces


class Copy:
    """The memory of such a result, which it and all its views share as their `_copy`."""

    def __init__(self, step: Step, base: ShardedTensor) -> None:
        self._step, self._grad_mode = step, torch.is_grad_enabled()
        # An alias, because a view does not follow `base.t_()` or an assignment to `base.data`.
        self._base, self._base_copy = alias(base) if self._grad_mode else base.detach(), base._copy
        self._state = _C.state_of(base)
        piece = self._make()
        if piece.untyped_storage() is base.untyped_storage():
            # It is a real view on this rank, but must behave as it does on the others.
            piece = piece.clone(memory_format=torch.contiguous_format)
        self.piece = _C.without_base(piece.contiguous())

    def _make(self) -> Tensor:
        step, piece = self._step, self._base
        for placed in step.placed:
            piece = pieces.redistribute(piece, placed.source, placed.target)
        return step.call(piece, *step.arguments or ()) if step.call else piece

    def refresh(self) -> None:
        with as_pieces():
            if self._base_copy:
                self._base_copy.refresh()
            if (state := _C.state_of(self._base)) == self._state:
                return
            inference = self.piece.is_inference()
            with torch.inference_mode(inference), torch.set_grad_enabled(self._grad_mode):
                # In place, so that its views follow, with their values and their history.
                self.piece.detach_().copy_(self._make())
            _C.count_write(self.piece)
            self._state = state


def copy_of(step: Step, base: ShardedTensor) -> ShardedTensor:
    """Runs a step of the kind COPY."""
    with as_pieces():
        copy = Copy(step, base)
        result = label(alias(copy.piece), step.result)
    result._copy = copy
    return result


def refresh(*tensors: object) -> None:
    for x in tensors:
        if type(x) is ShardedTensor and x._copy:
            x._copy.refresh()
