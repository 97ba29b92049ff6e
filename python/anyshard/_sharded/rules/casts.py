"""Casts, copies, and new tensors like an old one."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from anyshard._sharded.rules import fallback
from anyshard._sharded.rules.moves import in_terms, reduced
from anyshard._sharded.spec import spec_of
from anyshard._sharded.step import Function, Kind, Operand, Step, at, composite
from anyshard._sharded.tensor import ShardedTensor


def detach(func: Function, input: Operand) -> Step:
    return Step(Kind.VIEW, fits_any_lengths=True)


def clone(func: Function, input: Operand, *, memory_format: Any = None) -> Step:
    strided = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
    return Step(Kind.NEW, input.spec.dense(), strided if input.spec.strides else Tensor.clone, ())


def same_values(func: Function, input: Operand) -> Step:
    return Step(Kind.NEW, input.spec.dense())


def contiguous(func: Function, x: Operand, **options: Any) -> Step:
    if options and x.spec.replicated and not x.is_copy:
        return fallback.on_replicas(func, (x,), options, [x])
    return clone(func, x) if x.spec.strides else Step(Kind.SAME)


def _is_narrower(dtype: torch.dtype, than: torch.dtype) -> bool:
    new, old = torch.finfo(dtype), torch.finfo(than)
    return new.max < old.max or new.eps > old.eps


def cast(func: Function, x: Operand, *args: Any, **kwargs: Any) -> Step:
    spec = x.own_spec
    if spec is None:
        return Step(Kind.PLAIN)
    if spec.partial:

        def empty(y: Any) -> Any:
            return (
                torch.empty([0] * y.ndim or 0, dtype=y.dtype, device=y.device)
                if type(y) is Operand
                else y
            )

        result = func(*map(empty, (x, *args)), **{key: empty(y) for key, y in kwargs.items()})
        dtype = getattr(result, "dtype", x.dtype)  # x.type() gives a name
        if dtype != x.dtype and not (dtype.is_floating_point and x.dtype.is_floating_point):
            return Step(Kind.NEW, spec.reduced(), placed=[at(x, spec.reduced())])
        if dtype != x.dtype and _is_narrower(dtype, x.dtype):
            return composite(lambda f, x, *a, **k: in_terms(f(reduced(x), *a, **k), spec))
    return Step(Kind.NEW, spec.dense())


def like(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Step:
    def call(*args: Any, **kwargs: Any) -> Any:
        return func(*args, **kwargs | {"memory_format": torch.contiguous_format})

    return Step(Kind.NEW, input.spec.reduced(), call)


def new(func: Function, x: Operand, *args: Any, **kwargs: Any) -> Step:
    """A tensor of x's own shape is sharded as x is, and any other is replicated."""
    count = 1 if func is Tensor.new_full or isinstance(args[0], list | tuple) else len(args)
    size = tuple(
        map(operator.index, args[0] if isinstance(args[0], list | tuple) else args[:count])
    )
    spec = x.spec.reduced() if size == x.shape else spec_of(x.mesh, size, x.mesh.whole)
    local_shape = spec.local_shape() if size == x.shape else size

    def call(piece: Tensor, *args: Any, **kwargs: Any) -> Any:
        return func(piece, local_shape, *args[count:], **kwargs)

    return Step(Kind.NEW, spec, call)


def new_tensor(func: Function, x: Tensor, data: Any, **kwargs: Any) -> Tensor:
    options: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
    options |= {name: value for name, value in kwargs.items() if value is not None}
    if type(data) is not ShardedTensor:
        return torch.tensor(data, **options)
    wants = options.pop("requires_grad", False)
    return data.detach().to(copy=True, **options).requires_grad_(wants)


def new_empty_strided(func: Function, x: Tensor, size: Any, stride: Any, **kwargs: Any) -> Tensor:
    """A plain tensor, since strides describe a whole one."""
    options: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
    options |= {name: value for name, value in kwargs.items() if value is not None}
    return torch.empty_strided(size, stride, **options)
