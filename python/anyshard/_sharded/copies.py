"""Results that torch gives as views, but that have to be copies here.

A write to one raises. After a write to its base, it is made again the next time that it is read.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from anyshard import _C
from anyshard._private import as_pieces
from anyshard._sharded import writes
from anyshard._sharded.spec import Spec
from anyshard._sharded.tensor import ShardedTensor, alias, label, label_new, label_view

Make = Callable[[ShardedTensor], Tensor]


class Copy:
    """The memory of such a result, which it and all its views share as their `_copy`."""

    def __init__(self, base: ShardedTensor, make: Make) -> None:
        self._grad_mode = torch.is_grad_enabled()
        # An alias, because a view does not follow `base.t_()` or an assignment to `base.data`.
        self._base = label_view(alias(base) if self._grad_mode else base.detach(), base._spec, base)
        self._make, self._state = make, writes.state_of(base)
        piece = make(self._base)
        if piece.untyped_storage() is base.untyped_storage():
            # It is a real view on this rank, but must behave as it does on the others.
            piece = piece.clone(memory_format=torch.contiguous_format)
        self.piece = _C.without_base(piece.contiguous())

    def refresh(self) -> None:
        with as_pieces():
            if self._base._copy:
                self._base._copy.refresh()
            if (state := writes.state_of(self._base)) == self._state:
                return
            inference = self.piece.is_inference()
            with torch.inference_mode(inference), torch.set_grad_enabled(self._grad_mode):
                # In place, so that its views follow, with their values and their history.
                self.piece.detach_().copy_(self._make(self._base))
            writes.count(self.piece)
            self._state = state


def copy_of(base: ShardedTensor, make: Make, spec: Spec) -> ShardedTensor:
    """`make` gives the result's piece from `base`, and is called on pieces."""
    with as_pieces():
        copy = Copy(base, make)
        result = label(alias(copy.piece), spec)
    result._copy = copy
    return result


def refresh(*tensors: object) -> None:
    for x in tensors:
        if type(x) is ShardedTensor and x._copy:
            x._copy.refresh()


def as_result(x: Tensor) -> Tensor:
    """For a rule that ends in a view of its own intermediate, where torch gives a new tensor."""
    if type(x) is not ShardedTensor:
        return x
    with as_pieces():
        return label_new(x.clone() if x._copy else alias(x), x._spec.with_parts(x._spec.parts))
