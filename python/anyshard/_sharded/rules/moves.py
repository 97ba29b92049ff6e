"""Operations of anyshard's own that change a tensor's layout or history, but not its values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.registry import operation
from anyshard._sharded.spec import Spec
from anyshard._sharded.step import Kind, Operand, Step, at, view
from anyshard._sharded.tensor import ShardedTensor, alias


@operation
def _redistributed(x: Operand, target: Spec) -> Step:
    return Step(Kind.NEW, target, alias, (), [at(x, target, is_fresh=True)])


def to_spec(x: Tensor, target: Spec) -> Any:
    """`x` itself where it lies so already, and otherwise a new tensor."""
    if type(x) is ShardedTensor and (x._spec.mesh, x._spec.parts) == (target.mesh, target.parts):
        return x
    return _redistributed(x, target)


@operation
def as_copy(x: Operand, target: Spec, reason: str) -> Step:
    """`x` in another layout, for an operation that may give a view of it: see copies.py."""
    copy = target.viewed(target.shape, target.parts, target.global_strides(), reason)
    return Step(Kind.COPY, copy, placed=[at(x, target)])


def is_partial(x: Any) -> bool:
    return type(x) is ShardedTensor and x._spec.partial


def reduced(x: Any) -> Any:
    return to_spec(x, x._spec.reduced()) if is_partial(x) else x


def wide_total(x: Tensor) -> Any:
    """Reduced if it is a Partial, and in float32 or wider."""
    return reduced(x).to(torch.promote_types(x.dtype, torch.float32))


def exact_mean(x: Tensor, dims: Sequence[int]) -> Any:
    """To take off `x`. In float32 the terms' rounding would leave a spread where there is none."""
    wide = torch.promote_types(x.dtype, torch.float64)
    return reduced(x.mean(tuple(dims), True, dtype=wide)).to(x.dtype) if dims else x


def whole_of(x: Any) -> Any:
    return x.full_tensor() if type(x) is ShardedTensor else x


def in_terms(total: Tensor, like: Spec) -> Any:
    """`total` as a Partial again, with all of a sum on the first rank and zeros on the others.

    Terms can overflow or cancel where their total does not. So an operation that would round them
    more coarsely runs on the total, and ends with this.
    """
    return to_spec(total, like.dense())


def as_new(x: Tensor) -> Any:
    """For a composite that ends in a view of its own intermediate, where torch gives a new tensor."""
    return _without_base(x) if type(x) is ShardedTensor else x


@operation
def _without_base(x: Operand) -> Step:
    if x.is_copy:
        return Step(Kind.NEW, x.spec.dense(), Tensor.clone, ())
    return view(x.spec.dense(), lambda piece: _C.without_base(alias(piece).contiguous()))


@operation
def with_gradient_of(value: Operand, carrier: Operand) -> Step:
    """`value`, differentiated as `carrier` is. Their pieces have one shape."""
    return Step(Kind.NEW, value.spec.dense(), _C.with_gradient_of, ())
