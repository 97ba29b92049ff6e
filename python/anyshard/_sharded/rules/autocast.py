"""Autocast, for a function that is computed here from others, or from pieces of other lengths.

Left on, it would choose dtypes for those and not for the user's call. So the operands get the
dtype that torch gives the whole call, and the rest runs with autocast off.
"""

import functools
from typing import Any

import torch

from anyshard import _C
from anyshard._sharded.rules.fallback import call_again
from anyshard._sharded.step import Function, Kind, Operand, composite, operands_within
from anyshard._torch.tensors import without_data


def following(rule: Function, always: bool) -> Function:
    """Unless `always`, it only widens, and only for a composite: other steps are torch's own."""

    def with_autocast(func: Function, /, *args: Any, **kwargs: Any) -> Any:
        device = operands_within((args, kwargs))[0].device.type
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        if is_on and (always or rule(func, *args, **kwargs).kind is Kind.COMPOSITE):
            dtype = _dtype_of(func, args, kwargs)
            if dtype is not None:
                casts = dtype.is_floating_point if always else dtype == torch.float32
                return composite(functools.partial(_cast, device, dtype if casts else None))
        return rule(func, *args, **kwargs)

    return with_autocast


def _dtype_of(func: Function, args: Any, kwargs: Any) -> Any:
    with without_data():
        args, kwargs = _like(args), {name: _like(x) for name, x in kwargs.items()}
        try:
            return _C.tensors_in(func(*args, **kwargs))[0].dtype.to_real()
        except Exception:  # a tensor stands for a number, or the rule has its own error to give
            return None


def _like(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_like(each) for each in x]
    return torch.empty(x.shape, dtype=x.dtype, device=x.device) if type(x) is Operand else x


def _cast(device: str, dtype: Any, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    operands = [
        x.to(dtype) if dtype and x.is_floating_point() and x.dtype != torch.float64 else x
        for x in _C.tensors_in((args, kwargs))
    ]
    with torch.autocast(device, enabled=False):
        return call_again(func, *_C.substituted((args, kwargs), operands))
