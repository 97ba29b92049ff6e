"""Casts, copies, and new tensors like an old one."""

import operator
from typing import Any

import torch
from torch import Tensor

from anyshard._private import as_pieces
from anyshard._sharded import moving, precision
from anyshard._sharded.registry import ALWAYS, Function, rule
from anyshard._sharded.spec import replicated_like
from anyshard._sharded.tensor import ShardedTensor, label, label_new, label_view


@rule("detach Tensor.data", ALWAYS)
def _detach(func: Function, input: ShardedTensor) -> ShardedTensor:
    with as_pieces():
        return label_view(func(input), input._spec, input)


@rule("clone")
def _clone(func: Function, input: ShardedTensor, *, memory_format: Any = None) -> ShardedTensor:
    spec = input._spec
    return label(input.clone(memory_format=torch.contiguous_format), spec.with_parts(spec.parts))


@rule("Tensor.contiguous")
def _contiguous(func: Function, x: ShardedTensor, memory_format: Any = None) -> ShardedTensor:
    return x if x._spec.strides is None else _clone(func, x)


_CASTS = "to type type_as cpu cuda float double half bfloat16 long int short char byte bool cfloat"


@rule(" ".join(f"Tensor.{name}" for name in f"{_CASTS} cdouble".split()))
def _cast(func: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    piece = func(x, *args, **kwargs)
    if piece is x or type(x) is not ShardedTensor or not isinstance(piece, Tensor):
        return piece
    spec = x._spec
    if spec.partial and piece.dtype != x.dtype:
        if not (piece.dtype.is_floating_point and x.dtype.is_floating_point):
            spec = spec.reduced()
            piece = func(moving.move(x, x._spec, spec), *args, **kwargs)
        elif precision.is_narrower(piece.dtype, x.dtype):
            piece = func(precision.settled(x, spec), *args, **kwargs)
    return label_new(piece, spec.with_parts(spec.parts))


@rule("empty_like zeros_like ones_like full_like")
def like(func: Function, input: ShardedTensor, *args: Any, **kwargs: Any) -> ShardedTensor:
    kwargs["memory_format"] = torch.contiguous_format
    return label(func(input, *args, **kwargs), input._spec.reduced())


@rule("new_empty new_zeros new_ones new_full")
def _new(func: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> ShardedTensor:
    """A tensor of x's own shape is sharded as x is, and any other is replicated."""
    count = (
        1 if func is Tensor.new_full or not args or isinstance(args[0], list | tuple) else len(args)
    )
    size = kwargs.pop("size") if "size" in kwargs else args[:count]
    size = tuple(size[0]) if size and isinstance(size[0], list | tuple) else tuple(size)
    size = tuple(map(operator.index, size))
    if size == x._spec.shape:
        return label(func(x, x.shape, *args[count:], **kwargs), x._spec.reduced())
    piece = func(x, size, *args[count:], **kwargs)
    return label(piece, replicated_like(x._spec.mesh, piece))


@rule("new_tensor", ALWAYS)
def _new_tensor(func: Function, x: Tensor, data: Any, **kwargs: Any) -> Tensor:
    options: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
    options |= {name: value for name, value in kwargs.items() if value is not None}
    if type(data) is not ShardedTensor:
        return torch.tensor(data, **options)
    wants = options.pop("requires_grad", False)
    return data.detach().to(copy=True, **options).requires_grad_(wants)
