"""Native functions that never call `__torch_function__`, and shortcuts past those that do.

Each keeps its identity, and gets another call slot: see csrc/patches. A handler runs only for a call
that has a ShardedTensor among its arguments, and gives NotImplemented to let the original run.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._torch.dispatching import Function

_c10d = torch._C._distributed_c10d

# The method that torch hands to __torch_function__ for each of Python's operators.
OPERATOR_METHODS = {
    **{f"__{name}__": name for name in ("add", "sub", "mul", "matmul", "neg")},
    **{f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul")},
    "__truediv__": "div",
    "__getitem__": "__getitem__",
}
# The same for named methods and properties. Torch looks `is_contiguous` up in the operand's own
# class, so a subclass that had its own would hand that over.
NATIVE_METHODS = OPERATOR_METHODS | {
    name: name for name in dir(Tensor) if name[0] != "_" and name != "is_contiguous"
}


def _intercept(function: Any, handler: Function) -> None:
    """Another library may have wrapped the function, and a class holds its methods wrapped."""
    function = inspect.unwrap(function)
    _C.intercept(getattr(function, "__func__", function), handler)


def intercept_numbers(whole_of: Function) -> None:
    """Where torch takes a ShardedTensor `x` for a number, it reads `whole_of(x)` unless that is None."""
    _C.intercept_numbers(whole_of)


def intercept_conversions(convert: Function, new_tensor: Function) -> None:
    """`convert` first gets whether the function copies, and whether it keeps autograd's history."""
    _intercept(torch.tensor, functools.partial(convert, True, False))
    _intercept(torch.as_tensor, functools.partial(convert, None, True))
    _intercept(torch.asarray, functools.partial(convert, None, True))
    _intercept(Tensor.new_tensor, new_tensor)


def intercept_setters(of_grad: Function, of_data: Function) -> None:
    """For `plain.grad = sharded` and `plain.data = sharded`."""
    _intercept(Tensor.grad, of_grad)
    _intercept(Tensor.data, of_data)


def intercept_memory_readers(handler_for: Callable[[str], Function], sparse: Function) -> None:
    """`sparse` first gets the usual handler, and how many arguments come before the entries."""
    public: list[Any] = [Tensor, torch.autograd.Variable, Tensor.set_, Tensor.as_subclass]
    for kind in ("csr", "csc", "bsr", "bsc", "compressed"):
        public.append(getattr(torch, f"sparse_{kind}_tensor"))
    for name, reader in ({each.__name__: each for each in public} | _private_readers()).items():
        _intercept(reader, handler_for(name))
    for skipped, maker in enumerate([torch.sparse_coo_tensor, Tensor.new]):
        _intercept(maker, functools.partial(sparse, handler_for(maker.__name__), skipped))


def _private_readers() -> dict[str, Any]:
    """By the name of the public feature that calls each."""
    functorch, native = torch._C._functorch, torch._C
    return {
        "to_dlpack": native._to_dlpack,
        "Tensor._make_subclass": Tensor._make_subclass,
        "DTensor": Tensor._dtensor__new__,
        "nested_tensor": native._nested.nested_tensor,  # type: ignore[attr-defined]
        "vmap": functorch._add_batch_dim,
        "torch.func": functorch._wrap_for_grad,
        "functionalize": functorch._wrap_functional_tensor,
        "a TorchScript function": vars(native.ScriptFunction)["__call__"],
        "a TorchScript module": vars(native.ScriptMethod)["__call__"],
        "TorchScript": vars(native.ScriptObject)["setattr"],
        **{
            f"torch.cuda.comm.{name[1:]}": getattr(native, name)
            for name in ("_broadcast", "_broadcast_coalesced", "_scatter", "_gather")
            if hasattr(native, name)  # only a CUDA build has them. nn.DataParallel calls them.
        },
        **{kind.__module__ + "." + kind.__name__: kind for kind in torch._tensor_classes},
    }


def intercept_process_groups(handler_for: Callable[[str], Function]) -> None:
    """The collectives of ProcessGroup, and of the base of ProcessGroupGloo and its like."""
    starts = "all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv"
    for name, method in (*vars(_c10d.ProcessGroup).items(), *vars(_c10d.Backend).items()):
        if name.startswith(starts):
            _intercept(method, handler_for(f"ProcessGroup.{name}"))


def intercept_ddp(handler: Function) -> None:
    """The native functions by which DDP compares, overwrites and averages parameters."""
    _intercept(_c10d._verify_params_across_processes, handler)
    _intercept(_c10d._broadcast_coalesced, handler)
    _intercept(vars(_c10d.Reducer)["__init__"], handler)


def add_shortcuts(functions_of: Callable[[str], list[Function]]) -> None:
    """A call whose step is cached then skips torch's parsing of its arguments."""
    for name, known_as in NATIVE_METHODS.items():
        _C.add_shortcut(name, functions_of(f"Tensor.{known_as}")[0])
    common = F.linear, F.gelu, F.scaled_dot_product_attention
    for function in (*common, torch.addmm, torch.cat, torch.matmul, torch.rsqrt):
        _C.add_function_shortcut(function)
