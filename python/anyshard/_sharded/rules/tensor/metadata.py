"""What a tensor says of itself: its global shape and strides, and its values as Python objects."""

from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core import origins
from anyshard._sharded.core.step import Function, Operand, Step, constant
from anyshard._sharded.core.tensor import ShardedTensor


def fact(func: Function, x: Operand, *args: Any, **kwargs: Any) -> Step:
    return constant(func(x.spec.probe(x.dtype), *args, **kwargs))


def value(func: Function, x: ShardedTensor) -> Any:
    _C.refuse_tracers("reading a ShardedTensor's values into Python")
    if func is not Tensor.tolist and x.numel() != 1:  # raises as torch does, and gathers nothing
        func(torch.zeros(()).expand(x.shape))
    # The verdict comes last, when the host has waited for the GPU anyway.
    with torch.no_grad(), origins.verdict_at_end():
        return func(x.full_tensor().detach())


def as_text(func: Function, x: ShardedTensor, spec: str) -> str:
    """`format(x)`. Like `repr` it never communicates, unless it is given a format such as ".3f"."""
    if x.dim() > 0 or x.is_meta or not (spec or x._spec.replicated):
        return format(repr(x), spec)
    return format((x if spec else x.to_local()).item(), spec)


def equal(func: Function, input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


def allclose(func: Function, *args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())
