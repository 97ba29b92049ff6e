"""Operations that change a tensor's layout or history, but not its values."""

from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.step import Kind, Operand, Step, at, view
from anyshard._sharded.core.tensor import ShardedTensor, alias
from anyshard._torch.tensors import is_view


def redistributed(x: Operand, target: Spec) -> Step:
    return Step(Kind.NEW, target, alias, (), [at(x, target, is_fresh=True)])


_redistributed = operation(redistributed, keeps_values=True)


def to_spec(x: Tensor, target: Spec) -> Any:
    """`x` in the layout of `target`: itself if it has that already, and otherwise a new tensor."""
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


def whole_of(x: Any) -> Any:
    return x.full_tensor() if type(x) is ShardedTensor else x


def as_tensor_like(value: Any, x: Tensor) -> Tensor:
    is_tensor = isinstance(value, Tensor)
    return value if is_tensor else torch.full((), value, dtype=x.dtype, device=x.device)


def as_new(x: Tensor) -> Any:
    """Hides that a composite's result is a view of an intermediate, where torch gives a new tensor."""
    return _without_base(x) if type(x) is ShardedTensor and (x._copy or is_view(x)) else x


@operation
def _without_base(x: Operand) -> Step:
    if x.is_copy:
        return Step(Kind.NEW, x.spec.dense(), Tensor.clone, ())
    return view(x.spec.dense(), lambda piece: _C.without_base(alias(piece).contiguous()))


@operation
def with_gradient_of(value: Operand, carrier: Operand) -> Step:
    """`value`, differentiated as `carrier` is. Their pieces have one shape."""
    return Step(Kind.NEW, value.spec.dense(), _C.with_gradient_of, ())
