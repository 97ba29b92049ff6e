"""Calls that never reach `__torch_function__`, and would take a piece for the whole tensor.

From the first use of a mesh, each gives the right result or refuses. A call with no ShardedTensor
among its arguments behaves as before, and so does one whose ShardedTensors are all replicated.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._errors import NoRuleError
from anyshard._sharded.core import copies
from anyshard._sharded.core.mesh import on_first_mesh
from anyshard._sharded.core.tensor import ShardedTensor, sharded_in
from anyshard._sharded.interop import gradients
from anyshard._sharded.rules.tensor import sparse
from anyshard._torch import patches, tensors
from anyshard._torch.compiler import never_compile
from anyshard._torch.dispatching import Function
from anyshard._torch.tensors import as_pieces

_USE_THE_WHOLE = "Pass full_tensor() for the whole tensor, or to_local() for this rank's piece."
_FOR_COLLECTIVES = (
    "It spans the ranks already: item() and full_tensor() give its value on each, and redistribute "
    "moves it. To send this rank's piece, pass to_local()."
)


def _all_whole(*values: Any) -> bool:
    operands = sharded_in(values)
    copies.refresh(*operands)
    if is_whole := all(x._spec.replicated for x in operands):
        for x in operands:
            _C.hand_out(x)
    return is_whole


def _refusal(name: str, way_out: str = _USE_THE_WHOLE) -> Callable[..., Any]:
    @never_compile
    def refuse(*args: Any, **kwargs: Any) -> Any:
        if _all_whole(*args, *kwargs.values()):
            return NotImplemented
        raise NoRuleError(f"{name} would see only this rank's piece of a ShardedTensor. {way_out}")

    return refuse


@never_compile
def _convert(copy: bool | None, keeps_history: bool, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor`, `as_tensor` and `asarray` of a ShardedTensor. A list of them needs no help."""
    x = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    if type(x) is not ShardedTensor or _all_whole(x):
        return NotImplemented
    dtype, device = (*args[1:], None, None)[:2]
    copy, wants = kwargs.get("copy", copy), kwargs.get("requires_grad")
    source = x if keeps_history and wants is not False else x.detach()
    result = source.to(kwargs.get("device", device), kwargs.get("dtype", dtype), copy=bool(copy))
    if copy is False and result is not source:
        raise ValueError("cannot alias a tensor as another dtype or on another device")
    return result.requires_grad_() if wants else result


@never_compile
def _new_tensor(like: Tensor, data: Any, **kwargs: Any) -> Any:
    if type(like) is ShardedTensor or type(data) is not ShardedTensor or _all_whole(data):
        return NotImplemented
    return _C.dispatch(Tensor.new_tensor, like, data, **kwargs)


@never_compile
def _sparse_tensor(refuse: Function, skipped: int, /, *args: Any, **kwargs: Any) -> Any:
    """`sparse_coo_tensor` and a sparse tensor's `new`, as optimizers call them on its entries."""
    given = args[skipped:]
    if skipped and all(type(n) is int for n in given):  # `x.new(n)`, as in LBFGS, reads nothing
        with as_pieces():
            return args[0].new_empty(given or (0,), **kwargs)
    if kwargs or len(given) != 3 or type(given[0]) is not ShardedTensor or _all_whole(*args):
        return refuse(*args, **kwargs)
    return sparse.from_entries(*given[:2], tuple(given[2]))


@never_compile
def _set_plain_grad(x: Tensor, grad: ShardedTensor) -> None:
    x.grad = gradients.piece_of(grad, None)


@never_compile
def _whole_for_number(x: ShardedTensor) -> Tensor | None:
    """The tensor to read where torch takes `x` for a number, or None if its piece will do.

    Within a step a ShardedTensor stands for its piece, but one term of a sum is never meant.
    """
    spec = x._spec
    if tensors.rules_are_on():
        needed = not spec.replicated or x._copy is not None
    else:
        needed = spec.partial and not spec.shape
    with torch.no_grad():
        return x.full_tensor() if needed else None


def collective(func: Function, *args: Any, **kwargs: Any) -> Any:
    _refusal(f"torch.distributed.{func.__name__}", _FOR_COLLECTIVES)(*args, **kwargs)
    with as_pieces():
        return func(*args, **kwargs)


def _intercept() -> None:
    patches.intercept_numbers(_whole_for_number)
    patches.intercept_conversions(_convert, _new_tensor)
    patches.intercept_setters(
        _set_plain_grad, _refusal("a plain tensor's .data", "To shard a module, use shard_module.")
    )
    patches.intercept_memory_readers(_refusal, _sparse_tensor)
    patches.intercept_process_groups(lambda name: _refusal(name, _FOR_COLLECTIVES))
    patches.before_seeding_backward(gradients.plain_seeds)
    patches.zero_inputs_of_shape_inference()


on_first_mesh.append(_intercept)
