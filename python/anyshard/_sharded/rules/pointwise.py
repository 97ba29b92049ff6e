"""Operations on corresponding elements, with broadcasting, in place too."""

import cmath
import functools
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.registry import name_of
from anyshard._sharded.rules import roles
from anyshard._sharded.rules.fallback import on_total
from anyshard._sharded.rules.moves import in_terms, reduced, to_spec
from anyshard._sharded.spec import Ints, Spec
from anyshard._sharded.step import Function, Kind, Operand, Step, at, composite, operands_in, write

_SUMS = {"add", "sub", "subtract", "neg", "negative", "radd", "iadd", "isub"}
_SCALINGS = {"mul", "multiply", "rmul", "imul"}
_DIVISIONS = {"div", "divide", "true_divide", "truediv", "idiv", "itruediv"}


def _is_linear(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the operation may run on the terms of a partial sum."""
    name, x = name_of(func).strip("_"), args[0] if args else None
    if type(x) is not Operand or not x.spec.partial or set(kwargs) - {"alpha"}:
        return False
    exact = x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.int64
    if name in _SUMS:
        return exact and all(type(y) is Operand and y.dtype == x.dtype for y in args)
    if len(args) != 2 or not isinstance(args[1], int | float | complex):
        return False
    scales = name in _SCALINGS or (name in _DIVISIONS and args[1] != 0)
    return exact and scales and cmath.isfinite(args[1])


def _endangers_terms(func: Function, args: tuple[Any, ...]) -> bool:
    """Of a linear operation: whether terms may overflow, or lose digits, where their total won't."""
    name, dtype = name_of(func).strip("_"), args[0].dtype
    if dtype == torch.int64:
        return name in _DIVISIONS or (name in _SCALINGS and not isinstance(args[1], int))
    if dtype != torch.float16 or len(args) == 1:
        return False
    return name in _SUMS or (abs(args[1]) > 1 if name in _SCALINGS else abs(args[1]) < 1)


def elementwise(func: Function, *args: Any, **kwargs: Any) -> Step:
    if kwargs.get("inplace"):
        return in_place(func, *args, **kwargs)
    if func is torch.where and len(args) + len(kwargs) == 1:
        return Step(Kind.COMPOSITE, None, lambda x: x.nonzero(as_tuple=True), ())
    operands = operands_in(*args, *kwargs.values())
    spec, call = operands[0].spec, None
    if torch.is_grad_enabled() and any(x.requires_grad and _may_be_permuted(x) for x in operands):
        call = functools.partial(_copied, func)
    if not spec.partial and all(x.own_spec is spec for x in operands):
        dense = spec.dense()
        result = None if dense is spec else dense
        stay = [at(x, spec) for x in operands]
        return Step(Kind.NEW, result, call, placed=stay, fits_any_lengths=result is None)
    signature = roles.broadcasting(roles.ndims(operands), _is_linear(func, args, kwargs), False)
    step = roles.step(signature, operands)
    if step.result.partial and _endangers_terms(func, args):
        return composite(lambda f, *a, **k: in_terms(f(*map(reduced, a), **k), step.result))
    return step._replace(call=call) if call else step


def _may_be_permuted(x: Operand) -> bool:
    pairs = zip(x.shape, x.spec.strides or (), strict=False)
    strides = [stride for length, stride in pairs if length > 1 and stride]
    return x.is_copy or strides != sorted(strides, reverse=True)


def _copied(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's result is then permuted too, so `contiguous()` gives a copy that may be written to.
    Ours is contiguous, and must not be what autograd has saved on the ranks where it came out so."""
    result = func(*args, **kwargs)
    copies = [y.clone(memory_format=torch.contiguous_format) for y in _C.tensors_in(result)]
    return _C.substituted(result, copies)


def in_place(func: Function, *args: Any, **kwargs: Any) -> Step:
    operands = operands_in(*args, *kwargs.values())
    x, linear = operands[0], _is_linear(func, args, kwargs)
    step = roles.step(roles.broadcasting(roles.ndims(operands), linear, True), operands)
    result = write(x, step.placed[1:])
    check_fits(x.spec, step.result.shape)
    if step.result.parts != x.spec.parts:
        return composite(_add_to_terms if _adds_exactly(func, args, kwargs) else on_total)
    if linear and x.dtype == torch.float16 and _endangers_terms(func, args):
        return composite(lambda f, x, *a, **k: x.copy_(f(*map(reduced, (x, *a)), **k)))
    return result


def _adds_exactly(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether what is added to a partial sum may go to one of its terms, with no collective."""
    if len(args) != 2 or name_of(func).strip("_") not in _SUMS or set(kwargs) - {"alpha"}:
        return False
    x, other = args
    is_alike = other.dtype == x.dtype if type(other) is Operand else type(other) in (int, float)
    are_terms = all(part == "sum" for part in x.spec.parts if isinstance(part, str))
    return is_alike and are_terms and x.dtype in (torch.float32, torch.float64)


def _add_to_terms(func: Function, x: Any, other: Any, **options: Any) -> Any:
    if not isinstance(other, Tensor):
        other = torch.full((), other, dtype=x.dtype, device=x.device)
    return func(x, to_spec(other.expand(x.shape), x._spec.dense()), **options)


def check_fits(target: Spec, shape: Ints) -> None:
    """Torch checks the piece, and so would raise only on the ranks that have one."""
    if shape != target.shape:
        raise RuntimeError(
            f"output with shape {target.shape} doesn't match the broadcast shape {shape}"
        )
    if any(n > 1 and step == 0 for n, step in zip(shape, target.strides or (), strict=False)):
        raise RuntimeError("more than one element of the written-to tensor is one memory location")


def copy_(func: Function, x: Operand, other: Any, non_blocking: bool = False) -> Step:
    if type(other) is not Operand:
        return composite(_copy_number)
    signature = roles.broadcasting((x.ndim, other.ndim), False, True)
    decision = roles.decide(signature, (x.spec.reduced(), other.spec))
    placed = at(other, decision.targets[1], decision.shared[1])
    step = write(x, [at(other, other.spec) if x.spec.partial else placed])
    check_fits(x.spec, decision.output.shape)
    alike = (other.shape, other.dtype, other.spec.parts) == (x.shape, x.dtype, x.spec.parts)
    return composite(_copy_into_terms) if x.spec.partial and not alike else step


def _copy_number(func: Function, x: Tensor, other: Any, non_blocking: bool = False) -> Tensor:
    return x.copy_(torch.full((), other, dtype=x.dtype, device=x.device))


def _copy_into_terms(func: Function, x: Any, other: Tensor, non_blocking: bool = False) -> Any:
    return x.copy_(to_spec(other.to(x.dtype).expand(x.shape), x._spec.dense()), non_blocking)


def fill_(func: Function, input: Operand, value: Any) -> Step:
    if type(value) is Operand and value.ndim > 0:
        raise RuntimeError(f"fill_ takes a number or a 0-d tensor, but got a {value.ndim}-D one")
    return composite(lambda _, input, value: input.copy_(value))


def zero_(func: Function, input: Operand) -> Step:
    return write(input)
