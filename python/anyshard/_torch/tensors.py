"""Tensors, torch functions and autograd."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

# Within this context a ShardedTensor is its local piece.
as_pieces = torch._C.DisableTorchFunctionSubclass
rules_are_on = torch._C._is_torch_function_enabled
# Within this context new tensors have a device but no data. Unlike meta tensors, they meet autocast.
without_data = FakeTensorMode

# The private attributes and methods of a tensor that torch's own Python code uses.
GRADIENT = "Tensor._grad"
HOOK_TABLES = "_backward_hooks _post_accumulate_grad_hooks"
FACTS = (
    f"_version _is_view _base _is_zerotensor torch._has_compatible_shallow_copy_type {HOOK_TABLES}"
)
GAMMA, DIRICHLET = "_standard_gamma", "_sample_dirichlet"
# The native functions behind those of these names, which get a call that passes one list.
MESHGRID, AT_LEAST = "_VF.meshgrid", "_VF.atleast_1d _VF.atleast_2d _VF.atleast_3d"
# Private forms of public operations, which decompositions and other libraries call.
SAFE_SOFTMAX = "ops.aten._safe_softmax.default"
SOFTMAX_BACKWARD = "_softmax_backward_data _log_softmax_backward_data"
ANTIALIASED = "_C._nn._upsample_bilinear2d_aa ops.aten._upsample_bilinear2d_aa"
ANY_OR_ALL = "_is_any_true _is_all_true"
LEGIT_BATCH_NORM = "_native_batch_norm_legit"
WEIGHT_NORM = "torch._weight_norm"
GROUPED_MM = "torch._grouped_mm"  # F.grouped_mm calls it
# What GradScaler calls on a list of gradients.
UNSCALE = "torch._amp_foreach_non_finite_check_and_unscale_"
# The entries of a sparse tensor, coalesced or not, as the optimizers read them.
SPARSE_ENTRIES = "Tensor._indices Tensor._values Tensor._nnz"
sparse_indices, sparse_values = Tensor._indices, Tensor._values

# The method that torch hands to __torch_function__ for each of Python's operators.
OPERATOR_METHODS = {
    **{f"__{name}__": name for name in "add sub mul matmul neg".split()},
    **{f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul")},
    "__truediv__": "div",
    "__getitem__": "__getitem__",
}
# The same for named methods and properties. Torch looks `is_contiguous` up in the operand's own
# class, so a subclass that had its own would hand that over.
NATIVE_METHODS = OPERATOR_METHODS | {
    name: name for name in dir(Tensor) if name[0] != "_" and name != "is_contiguous"
}


def _names_starting(*prefixes: str) -> str:
    return " ".join(f"torch.{name}" for name in dir(torch) if name.startswith(prefixes))


# What optimizers and gradient clipping call on lists of tensors.
FOREACH_PREFIX = "_foreach_"
FOREACH = _names_starting(FOREACH_PREFIX)
FUSED_OPTIMIZERS = _names_starting("_fused_adam", "_fused_sgd", "_fused_adagrad")

# The native `apply` behind every custom Function, and the attributes of its `ctx` that
# `save_for_backward` and `mark_dirty` set.
FUNCTION_APPLY: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"]
TO_SAVE = vars(torch._C._FunctionBase)["to_save"]
DIRTY_TENSORS = vars(torch._C._FunctionBase)["dirty_tensors"]


# The class of the node that adds to a leaf's `grad`.
LEAF_NODE: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def count_results(node: Any) -> int:
    """Of the forward call that an autograd node undoes."""
    return len(node._input_metadata)


def change_hooks(x: Tensor, change: Callable[[Any], Any]) -> None:
    """Replaces each hook that `register_hook` has added. Their handles still remove them."""
    hooks = x._backward_hooks or {}
    hooks.update({key: change(hook) for key, hook in hooks.items()})


def has_hooks(x: Tensor) -> bool:
    return any(getattr(x, table) for table in HOOK_TABLES.split())


def mark_as_parameter(x: Tensor) -> None:
    """A tensor of another class is then an instance of `nn.Parameter` too."""
    x._is_param = True


def context_class(function: Any) -> Any:
    """The class of a custom Function's `ctx`, which is also the `grad_fn` of its results."""
    return function._backward_cls


def run_backward(
    outputs: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any], **options: bool
) -> tuple[Any, ...]:
    """Starts the engine on tensors as they are, and leaves torch functions on for what it calls."""
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(seeds), inputs=tuple(inputs), **options
    )


def is_view(x: Tensor) -> bool:
    return x._is_view()


def version_of(x: Tensor) -> int:
    """How often it has been written to. An inference tensor keeps no count."""
    return 0 if x.is_inference() else x._version


@functools.cache
def past_dispatch(function: Any) -> Callable[..., Any]:
    """One of torch's Python functions, without the step that hands it to `__torch_function__`.

    What it calls still goes there. `torch.overrides.redispatch_function` is not in torch 2.11.
    """
    tests = [name for name in function.__globals__ if name.startswith("has_torch_function")]
    names = function.__globals__ | dict.fromkeys(tests, lambda *_: False)
    twin = types.FunctionType(function.__code__, names, None, function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def snapshot(x: Tensor) -> Tensor:
    """A differentiable copy, which costs nothing unless one of the two is written to."""
    if not (x.is_cpu or x.is_meta) and torch.accelerator.current_stream(x.device).stream_id:
        return x.clone()  # CUDA would make the lazy copy on the default stream
    try:
        return torch._lazy_clone(x)
    except RuntimeError:  # memory that torch's own allocators did not give, such as a mapped file
        return x.clone()
