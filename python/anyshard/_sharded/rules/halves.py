"""Float16 on the CPU, where each rank's term of a sum can overflow though the total does not.

Such a sum is made in float32, forward and backward. Not on a GPU, where the wider product would take
many times as long.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from anyshard import _C
from anyshard._sharded.rules.fallback import call_again
from anyshard._sharded.step import Function, Kind, Operand, Step, composite


def _is_half(x: Operand) -> bool:
    return x.dtype == torch.float16 and x.device.type == "cpu"


def _with_summed_gradient(step: Step, operands: Sequence[Operand]) -> list[Operand]:
    shared = {each.operand for each in step.placed if each.shared and torch.is_grad_enabled()}
    return [x for x in operands if x.requires_grad and x.index in shared]


def for_product(step: Step, operands: Sequence[Operand]) -> Step:
    """Autocast gives a product its own dtype, unless an operand is in float64."""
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
    """For any other step. Unless it `narrows`, its results are right in float32."""
    if step.kind is not Kind.NEW or not any(map(_is_half, _with_summed_gradient(step, operands))):
        return step
    floats = [x for x in operands if x.ndim and (x.dtype.is_floating_point or x.dtype.is_complex)]
    return composite(functools.partial(_widened, narrows and all(map(_is_half, floats))))


def _widened(narrows: bool, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    wide = [x.float() if x.dtype == torch.float16 else x for x in _C.tensors_in((args, kwargs))]
    result = call_again(func, *_C.substituted((args, kwargs), wide))
    results = [
        y.half() if narrows and y.dtype == torch.float32 else y for y in _C.tensors_in(result)
    ]
    return _C.substituted(result, results)
