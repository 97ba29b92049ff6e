"""Results that torch gives as views, but that have to be copies here.

A write to one raises. After a write to its base, it is made again the next time that it is read.
"""

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core import pieces
from anyshard._sharded.core.step import Step
from anyshard._sharded.core.tensor import ShardedTensor, alias, label
from anyshard._torch.tensors import as_pieces, identity_of_storage

# How the base has changed: by a write that only a checksum shows, or by one that was counted.
_UNSEEN, _SEEN = 1, 2
_CALLER = "the use of a view that is a copy"


class Copy:
    """The memory of such a result, which it and all its views share as their `_copy`."""

    def __init__(self, step: Step, base: ShardedTensor) -> None:
        self._step, self._grad_mode = step, torch.is_grad_enabled()
        # An alias, because a view does not follow `base.t_()` or an assignment to `base.data`.
        self._base, self._base_copy = alias(base) if self._grad_mode else base.detach(), base._copy
        self._state, self._content = _C.state_of(base), _C.content_of(base)
        moves = step.communicates or any(
            (each.source.shape, each.source.parts) != (each.target.shape, each.target.parts)
            for each in step.placed
        )
        pairs = zip(base._spec.mesh.groups, base._spec.parts, strict=True)
        self._groups = [group for group, part in pairs if part and moves]
        piece = self._make()
        if piece.untyped_storage() is base.untyped_storage():
            # It is a real view on this rank, but must behave as it does on the others.
            piece = piece.clone(memory_format=torch.contiguous_format)
        self.piece = _C.without_base(piece.contiguous())
        self._is_handed_out = bool(self._greatest(bool(self._content)))

    def _greatest(self, flag: int) -> int:
        """The greatest flag among the ranks that make this copy together."""
        for group in self._groups:
            flag = _C.greatest_flag(group, flag, _CALLER)
        return flag

    def storages_of_bases(self) -> set[int]:
        """The memory whose writes it follows. Call it within `as_pieces()`."""
        earlier = self._base_copy.storages_of_bases() if self._base_copy else set()
        return {identity_of_storage(self._base), *earlier}

    def _make(self) -> Tensor:
        step, piece = self._step, self._base
        for placed in step.placed:
            piece = pieces.redistribute(piece, placed.source, placed.target)
        return step.call(piece, *step.arguments or ()) if step.call else piece

    def refresh(self, origin: _C.Origin, is_alone: bool) -> None:
        """Makes the copy again if its base has changed. After `to_local()`, that may be true on
        another rank only, so the ranks ask each other, unless this call `is_alone` on its rank."""
        with as_pieces():
            if self._base_copy:
                self._base_copy.refresh(origin, is_alone)
            state, content = _C.state_of(self._base), _C.content_of(self._base)
            change = _SEEN if state != self._state else _UNSEEN * (content != self._content)
            if change or (not is_alone and (self._is_handed_out or content)):
                change = self._greatest(change)
            if not change:
                return
            for group in self._groups:  # all ranks must have made the same writes to the base
                origin.compare(group, self._step.result.mesh.native.dims, _CALLER)
            with torch.inference_mode(self.piece.is_inference()):
                if change == _SEEN:
                    with torch.set_grad_enabled(self._grad_mode):
                        # In place, so that its views follow, with their values and their history.
                        self.piece.detach_().copy_(self._make())
                    _C.count_write(self.piece)
                else:  # autograd would not have noticed this write to a view either
                    with torch.no_grad():
                        self.piece.data.copy_(self._make())
                    _C.hand_out(self.piece)
            self._state, self._content = state, content


def copy_of(step: Step, base: ShardedTensor) -> ShardedTensor:
    """Runs a step of the kind COPY."""
    with as_pieces():
        copy = Copy(step, base)
        result = label(alias(copy.piece), step.result)
    result._copy = copy
    _C.share_origin(result, base)
    return result


def refresh(*tensors: object, is_alone: bool = False) -> None:
    for x in tensors:
        if type(x) is ShardedTensor and x._copy:
            x._copy.refresh(_C.origin_of(x, x._spec.mesh.native, x._spec.spanned), is_alone)
