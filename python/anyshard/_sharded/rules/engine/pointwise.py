"""Operations on corresponding elements, with broadcasting, in place too."""

import cmath
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.moves import as_tensor_like, reduced, to_spec
from anyshard._sharded.core.step import (
    Kind,
    Operand,
    Step,
    at,
    calling,
    check_fits,
    composite,
    operands_in,
    write,
)
from anyshard._sharded.rules.engine import roles
from anyshard._sharded.rules.engine.writes import on_total
from anyshard._torch.dispatching import Function, is_in_place

# The operations that are linear, so that they may run on the terms of a partial sum.
Linear = Literal["add", "multiply", "divide"] | None


def _runs_on_terms(linear: Linear, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    x = args[0] if args else None
    if not linear or type(x) is not Operand or not x.spec.partial or set(kwargs) - {"alpha"}:
        return False
    exact = x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.int64
    if linear == "add":
        return exact and all(type(y) is Operand and y.dtype == x.dtype for y in args)
    is_scaling = len(args) == 2 and isinstance(args[1], int | float | complex)
    return exact and is_scaling and cmath.isfinite(args[1]) and (linear, args[1]) != ("divide", 0)


def _endangers_terms(linear: Linear, args: tuple[Any, ...]) -> bool:
    """Whether the terms may overflow, or lose digits, where their total would not."""
    if args[0].dtype == torch.int64:
        return linear == "divide" or (linear == "multiply" and not isinstance(args[1], int))
    if args[0].dtype != torch.float16 or len(args) == 1:
        return False
    return linear == "add" or (abs(args[1]) > 1 if linear == "multiply" else abs(args[1]) < 1)


def elementwise(func: Function, *args: Any, linear: Linear = None, **kwargs: Any) -> Step:
    if is_in_place(func, kwargs):
        return _in_place(func, linear, args, kwargs)
    if func is torch.where and len(args) + len(kwargs) == 1:
        return calling(partial(Tensor.nonzero, as_tuple=True))
    operands = operands_in(*args, *kwargs.values())
    spec, call = operands[0].spec, None
    if torch.is_grad_enabled() and any(x.requires_grad and _may_be_permuted(x) for x in operands):
        call = partial(_copied, func)
    if not spec.partial and all(x.own_spec is spec for x in operands):
        dense = spec.dense()
        result = None if dense is spec else dense
        stay = [at(x, spec) for x in operands]
        return Step(Kind.NEW, result, call, placed=stay, fits_any_lengths=result is None)
    on_terms = _runs_on_terms(linear, args, kwargs) and not _endangers_terms(linear, args)
    step = roles.step(roles.broadcasting(roles.ndims(operands), on_terms, False), operands)
    return step._replace(call=call) if call else step


def _may_be_permuted(x: Operand) -> bool:
    pairs = zip(x.shape, x.spec.strides or (), strict=False)
    strides = [stride for length, stride in pairs if length > 1 and stride]
    return x.is_copy or strides != sorted(strides, reverse=True)


def _copied(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For a permuted operand, torch's result is permuted too, and a program may write to its
    `contiguous()` copy. Our result is contiguous already, so it must not be the one autograd saved."""
    result = func(*args, **kwargs)
    copies = [y.clone(memory_format=torch.contiguous_format) for y in _C.tensors_in(result)]
    return _C.substituted(result, copies)


def _in_place(func: Function, linear: Linear, args: Any, kwargs: dict[str, Any]) -> Step:
    operands = operands_in(*args, *kwargs.values())
    x, on_terms = operands[0], _runs_on_terms(linear, args, kwargs)
    step = roles.step(roles.broadcasting(roles.ndims(operands), on_terms, True), operands)
    result = write(x, step.placed[1:])
    check_fits(x.spec, step.result.shape)
    if step.result.parts != x.spec.parts:
        adds = linear == "add" and _adds_exactly(args, kwargs)
        return composite(_add_to_terms if adds else on_total)
    if on_terms and x.dtype == torch.float16 and _endangers_terms(linear, args):
        return composite(lambda f, x, *a, **k: x.copy_(f(*map(reduced, (x, *a)), **k)))
    return result


def _adds_exactly(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether what is added to a partial sum may go to one of its terms, with no collective."""
    if len(args) != 2 or set(kwargs) - {"alpha"}:
        return False
    x, other = args
    is_alike = other.dtype == x.dtype if type(other) is Operand else type(other) in (int, float)
    are_terms = all(part == "sum" for part in x.spec.parts if isinstance(part, str))
    return is_alike and are_terms and x.dtype in (torch.float32, torch.float64)


def _add_to_terms(func: Function, x: Any, other: Any, **options: Any) -> Any:
    terms = to_spec(as_tensor_like(other, x).expand(x.shape), x._spec.dense())
    return func(x, terms, **options)
