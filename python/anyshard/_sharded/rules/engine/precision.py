"""Which dtype a step computes in.

Autocast would choose dtypes for the parts of a composite, and not for the user's call. So the
operands get the dtype that torch gives the whole call, and the parts run with autocast off.

In float16, a rank's term of a sum can overflow though the total does not. So the CPU makes such a
sum in float32, forward and backward. A GPU does not, since its product would be many times slower.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.moves import reduced
from anyshard._sharded.core.step import (
    Kind,
    Operand,
    Step,
    composite,
    operands_within,
    with_operands,
)
from anyshard._sharded.core.tensor import call_again
from anyshard._torch import tensors
from anyshard._torch.dispatching import Function


def under_autocast(
    func: Function, args: Any, kwargs: Any, only_widens: bool = False
) -> Step | None:
    """None if autocast is off, or torch refuses the call."""
    device = operands_within((args, kwargs))[0].device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return None
    dtype = _dtype_of(func, args, kwargs)
    with torch.autocast(device, enabled=False):
        is_cast = dtype != _dtype_of(func, args, kwargs)
    is_cast &= dtype == torch.float32 or not only_widens
    return dtype and composite(partial(_cast, device, dtype if is_cast else None))


def _dtype_of(func: Function, args: Any, kwargs: Any) -> Any:
    with tensors.without_data():
        args, kwargs = with_operands(
            (args, kwargs), lambda x: torch.empty(x.shape, dtype=x.dtype, device=x.device)
        )
        try:
            return _C.tensors_in(func(*args, **kwargs))[0].dtype.to_real()
        except Exception:  # a tensor stands for a number, or the rule has its own error to give
            return None


def _cast(device: str, dtype: Any, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    operands = [
        x.to(dtype) if dtype and x.is_floating_point() and x.dtype != torch.float64 else x
        for x in _C.tensors_in((args, kwargs))
    ]
    with torch.autocast(device, enabled=False):
        return call_again(func, *_C.substituted((args, kwargs), operands))


def _is_half(x: Operand) -> bool:
    return x.dtype == torch.float16 and x.device.type == "cpu"


def _with_summed_gradient(step: Step, operands: Sequence[Operand]) -> list[Operand]:
    shared = {each.operand for each in step.placed if each.shared and torch.is_grad_enabled()}
    return [x for x in operands if x.requires_grad and x.index in shared]


def for_product(step: Step, operands: Sequence[Operand]) -> Step:
    """Widens a product that would be computed in float16, by its operands or by autocast."""
    if torch.is_autocast_enabled("cpu"):
        is_cast = all(x.dtype.is_floating_point and x.dtype.itemsize < 8 for x in operands)
        is_half = is_cast and torch.get_autocast_dtype("cpu") == torch.float16
    else:
        is_half = all(x.dtype == torch.float16 for x in operands)
    has_terms = step.result.partial or _with_summed_gradient(step, operands)
    is_on_cpu = all(x.device.type == "cpu" for x in operands)
    return composite(_product) if is_half and is_on_cpu and has_terms else step


def _product(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    wide = [x.half().float() for x in _C.tensors_in((args, kwargs))]
    with torch.autocast("cpu", enabled=False):
        return call_again(func, *_C.substituted((args, kwargs), wide)).half()


def for_gradients(step: Step, operands: Sequence[Operand], narrows: bool) -> Step:
    """Widens any other step that all-reduces a float16 gradient. `narrows` casts its results back."""
    if step.kind is not Kind.NEW or not any(map(_is_half, _with_summed_gradient(step, operands))):
        return step
    floats = [x for x in operands if x.ndim and (x.dtype.is_floating_point or x.dtype.is_complex)]
    return composite(partial(_widened, narrows and all(map(_is_half, floats))))


def _widened(narrows: bool, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    wide = [x.float() if x.dtype == torch.float16 else x for x in _C.tensors_in((args, kwargs))]
    result = call_again(func, *_C.substituted((args, kwargs), wide))
    results = [
        y.half() if narrows and y.dtype == torch.float32 else y for y in _C.tensors_in(result)
    ]
    return _C.substituted(result, results)


def wide_total(x: Tensor) -> Any:
    """`x` with any Partial reduced, in float32 or wider."""
    return reduced(x).to(torch.promote_types(x.dtype, torch.float32))


def exact_mean(x: Tensor, dims: Sequence[int]) -> Any:
    """The mean, summed in float64. In float32, a constant `x` would get a variance above zero."""
    wide = torch.promote_types(x.dtype, torch.float64)
    return reduced(x.mean(tuple(dims), True, dtype=wide)).to(x.dtype) if dims else x
