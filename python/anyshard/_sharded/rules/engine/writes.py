"""Writes that are made of a call that gives a new tensor, and a `copy_`."""

from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.moves import reduced, whole_of
from anyshard._sharded.core.step import Function, check_not_copied
from anyshard._sharded.core.tensor import ShardedTensor, call_again
from anyshard._torch.dispatching import name_of


def on_total(func: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An operation in place on a Partial. It runs on the total, which then becomes the first rank's
    term, beside zeros. So `x` stays a Partial, and its aliases stay right."""
    check_not_copied(x._spec)
    total = reduced(x)
    call_again(func, (total, *args), kwargs)
    return x.copy_(total)


def through_out(func: Function, /, *args: Any, out: Any, **kwargs: Any) -> Any:
    if isinstance(out, Tensor) and not _C.tensors_in((args, kwargs)):  # no input gives a dtype
        kwargs["out"] = torch.empty(0, dtype=out.dtype, device=out.device)
    result = call_again(func, args, kwargs)
    if out is None:
        return result
    for target, value in (
        [(out, result)] if isinstance(out, Tensor) else zip(out, result, strict=True)
    ):
        if target.shape != value.shape and target.numel() == 0:  # torch resizes such an `out`
            is_sharded = type(target) is ShardedTensor
            target.data = (value if is_sharded else whole_of(value)).to(target.dtype, copy=True)
        if target.shape != value.shape or not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(
                f"{name_of(func)} gives {tuple(value.shape)}, {value.dtype}, "
                f"but out is {tuple(target.shape)}, {target.dtype}"
            )
        target.copy_(value)
    return out


def from_new(func: Function, x: Tensor, /, *args: Any, method: Function, **kwargs: Any) -> Tensor:
    """An in-place method, as `method`, which gives a new tensor, and a copy."""
    source = x.clone() if torch.is_grad_enabled() and x.requires_grad else x
    result = method(source, *args, **kwargs)
    if result.shape != x.shape or not torch.can_cast(result.dtype, x.dtype):
        raise RuntimeError(
            f"{name_of(func)} gives {tuple(result.shape)}, {result.dtype}, which cannot be "
            f"written to {tuple(x.shape)}, {x.dtype}"
        )
    return x.copy_(result)
