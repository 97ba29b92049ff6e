"""Tensors, torch functions and autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Within this context a ShardedTensor is its local piece.
as_pieces = torch._C.DisableTorchFunctionSubclass
rules_are_on = torch._C._is_torch_function_enabled

# The private attributes and methods of a tensor that torch's own Python code uses.
GRADIENT = "Tensor._grad"
HOOK_TABLES = "_backward_hooks _post_accumulate_grad_hooks"
FACTS = (
    f"_version _is_view _base _is_zerotensor torch._has_compatible_shallow_copy_type {HOOK_TABLES}"
)
SAMPLERS = "_standard_gamma _sample_dirichlet"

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

# Torch 2.11 has none.
LINEAR_CROSS_ENTROPY = "F.linear_cross_entropy" * hasattr(
    torch.nn.functional, "linear_cross_entropy"
)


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


def snapshot(x: Tensor) -> Tensor:
    """A differentiable copy, which costs nothing unless one of the two is written to."""
    try:
        return torch._lazy_clone(x)
    except RuntimeError:  # memory that torch's own allocators did not give, such as a mapped file
        return x.clone()
