"""Casts, copies, fills, and new tensors like an old one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard._sharded.core.moves import as_tensor_like, to_spec
from anyshard._sharded.core.spec import ints_of, spec_of
from anyshard._sharded.core.step import (
    Kind,
    Operand,
    Step,
    at,
    calling,
    check_fits,
    composite,
    with_operands,
    write,
)
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._sharded.rules.engine import gathering, replicated, roles
from anyshard._torch.dispatching import Function


def detach(func: Function, input: Operand) -> Step:
    return Step(Kind.VIEW, fits_any_lengths=True, is_tracked=False)


def clone(func: Function, input: Operand, *, memory_format: Any = None) -> Step:
    strided = partial(Tensor.clone, memory_format=torch.contiguous_format)
    return Step(Kind.NEW, input.spec.dense(), strided if input.spec.strides else Tensor.clone, ())


def contiguous(func: Function, x: Operand, **options: Any) -> Step:
    if options and x.spec.replicated and not x.is_copy:
        return replicated.on_replicas(func, (x,), options, [x])
    return clone(func, x) if x.spec.strides else Step(Kind.SAME)


def _empty_like(x: Operand) -> Tensor:
    return torch.empty([0] * x.ndim or 0, dtype=x.dtype, device=x.device)


def _is_wider(dtype: torch.dtype, than: torch.dtype) -> bool:
    if not (dtype.is_floating_point and than.is_floating_point):
        return False
    new, old = torch.finfo(dtype), torch.finfo(than)
    return new.max >= old.max and new.eps <= old.eps


def cast(func: Function, x: Operand, *args: Any, **kwargs: Any) -> Step:
    spec = x.own_spec
    if spec is None:
        return Step(Kind.PLAIN)
    if spec.partial:
        args, kwargs = with_operands(((x, *args), kwargs), _empty_like)
        dtype = getattr(func(*args, **kwargs), "dtype", x.dtype)  # x.type() gives a name
        if dtype != x.dtype and not _is_wider(dtype, x.dtype):  # so round the total, not the terms
            return Step(Kind.NEW, spec.reduced(), placed=[at(x, spec.reduced())])
    return Step(Kind.NEW, spec.dense())


def to_copy(
    func: Function, x: Tensor, *, dtype: Any = None, device: Any = None, **options: Any
) -> Any:
    if options.get("layout") not in (None, torch.strided):
        return gathering.gathered(func, x, dtype=dtype, device=device, **options)
    return x.to(device, dtype, bool(options.get("non_blocking")), copy=True)


def like(func: Function, input: Operand, *args: Any, **kwargs: Any) -> Step:
    def call(*args: Any, **kwargs: Any) -> Any:
        return func(*args, **kwargs | {"memory_format": torch.contiguous_format})

    return Step(Kind.NEW, input.spec.reduced(), call)


def new(func: Function, x: Operand, *args: Any, **kwargs: Any) -> Step:
    """A tensor of x's own shape is sharded as x is, and any other is replicated."""
    count = 1 if isinstance(args[0], list | tuple) else len(args)
    size = ints_of(args[:count])
    spec = x.spec.reduced() if size == x.shape else spec_of(x.mesh, size, x.mesh.whole)
    local_shape = spec.local_shape() if size == x.shape else size

    def call(piece: Tensor, *args: Any, **kwargs: Any) -> Any:
        return func(piece, local_shape, *args[count:], **kwargs)

    return Step(Kind.NEW, spec, call)


def new_tensor(func: Function, x: Tensor, data: Any, **kwargs: Any) -> Tensor:
    given = {name: value for name, value in kwargs.items() if value is not None}
    options: dict[str, Any] = {"dtype": x.dtype, "device": x.device} | given
    if type(data) is not ShardedTensor:
        return torch.tensor(data, **options)
    wants = options.pop("requires_grad", False)
    return data.detach().to(copy=True, **options).requires_grad_(wants)


def copy_(func: Function, x: Operand, other: Any, non_blocking: bool = False) -> Step:
    if type(other) is not Operand:
        return calling(lambda x: x.copy_(as_tensor_like(other, x)))
    signature = roles.broadcasting((x.ndim, other.ndim), False, True)
    decision = roles.decide(signature, (x.spec.reduced(), other.spec))
    placed = at(other, decision.targets[1], decision.shared[1])
    step = write(x, [at(other, other.spec) if x.spec.partial else placed])
    check_fits(x.spec, decision.output.shape)
    alike = (other.shape, other.dtype, other.spec.parts) == (x.shape, x.dtype, x.spec.parts)
    return composite(_copy_into_terms) if x.spec.partial and not alike else step


def _copy_into_terms(func: Function, x: Any, other: Tensor, non_blocking: bool = False) -> Any:
    return x.copy_(to_spec(other.to(x.dtype).expand(x.shape), x._spec.dense()), non_blocking)


def fill_(func: Function, input: Operand, value: Any) -> Step:
    if type(value) is Operand and value.ndim > 0:
        raise RuntimeError(f"fill_ takes a number or a 0-d tensor, but got a {value.ndim}-D one")
    return composite(lambda _, input, value: input.copy_(value))


def zero_(func: Function, input: Operand) -> Step:
    return write(input)
