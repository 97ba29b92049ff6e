"""What a tensor says of itself: global where that differs from its piece."""

import math
from typing import Any

import torch
from torch import Tensor

from anyshard._sharded import origins
from anyshard._sharded.spec import wrap_dim
from anyshard._sharded.step import Function, Operand, Step, constant
from anyshard._sharded.tensor import ShardedTensor


def size(func: Function, x: Operand, dim: int | None = None) -> Step:
    return constant(torch.Size(x.shape) if dim is None else x.shape[wrap_dim(dim, x.ndim)])


def stride(func: Function, x: Operand, dim: int | None = None) -> Step:
    strides = x.spec.global_strides()
    return constant(strides if dim is None else strides[wrap_dim(dim, x.ndim)])


def numel(func: Function, input: Operand) -> Step:
    return constant(math.prod(input.shape))


def nbytes(func: Function, x: Operand) -> Step:
    return constant(math.prod(x.shape) * x.dtype.itemsize)


def length(func: Function, x: Operand) -> Step:
    if not x.shape:
        raise TypeError("len() of a 0-d tensor")
    return constant(x.shape[0])


def is_contiguous(func: Function, x: Operand, memory_format: Any = torch.contiguous_format) -> Step:
    if memory_format == torch.contiguous_format:
        return constant(x.spec.strides is None)
    return constant(func(x.spec.probe(), memory_format=memory_format))


def dim_order(func: Function, x: Operand, **options: Any) -> Step:
    return constant(func(x.spec.probe(), **options))


def is_same_size(func: Function, input: Operand, other: Operand) -> Step:
    return constant(input.shape == other.shape)


def value(func: Function, x: ShardedTensor) -> Any:
    if func is not Tensor.tolist and x.numel() != 1:  # raises as torch does, and gathers nothing
        func(torch.zeros(()).expand(x.shape))
    with torch.no_grad(), origins.verdict_at_end():  # when the host has waited anyway
        return func(x.full_tensor().detach())


def as_text(func: Function, x: ShardedTensor, spec: str) -> str:
    """Without a format it communicates no more than `repr` does."""
    if x.dim() > 0 or x.is_meta or not (spec or x._spec.replicated):
        return format(repr(x), spec)
    return format((x if spec else x.to_local()).item(), spec)


def equal(func: Function, input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


def allclose(func: Function, *args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())
