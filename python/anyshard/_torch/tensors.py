"""Tensors, torch functions and autograd."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree

# Within this context a ShardedTensor is its local piece.
as_pieces = torch._C.DisableTorchFunctionSubclass
rules_are_on = torch._C._is_torch_function_enabled
# Within this context new tensors have a device but no data. Unlike meta tensors, they are cast by
# autocast.
without_data = FakeTensorMode
tree_map_only = _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten

# Private attributes that torch's own Python reads or sets, and that are the same for a piece.
_HOOK_TABLES = ["_backward_hooks", "_post_accumulate_grad_hooks"]
PRIVATE_FACTS = ["_version", "_is_view", "_base", "_is_zerotensor", *_HOOK_TABLES]
PRIVATE_FACTS += [
    "torch._has_compatible_shallow_copy_type",
    *(f"Tensor.{x}=" for x in _HOOK_TABLES),
]
# The entries of a sparse tensor, whether or not it is coalesced.
sparse_indices, sparse_values = Tensor._indices, Tensor._values

FUSED_OPTIMIZERS = [
    f"torch.{name}"
    for name in dir(torch)
    if name.startswith(("_fused_adam", "_fused_sgd", "_fused_adagrad"))
]


def foreach_functions() -> dict[str, Callable[..., Any]]:
    """The name of each function on lists of tensors, and the function that does so to one tensor."""
    unlike: dict[str, Any] = {"norm": torch.linalg.vector_norm, "pow": torch.pow}
    unlike |= {"maximum_": Tensor.clamp_min_, "minimum_": Tensor.clamp_max_}
    names = (name.removeprefix("_foreach_") for name in dir(torch) if name.startswith("_foreach_"))
    found = {n: unlike.get(n) or getattr(Tensor, n, None) or getattr(torch, n, None) for n in names}
    return {f"torch._foreach_{name}": single for name, single in found.items() if single}


# The modules and functions that ask for an address only to compare it: BlockingAsyncStager, the
# check for aliases among an RNN's weights, and `allow_mutation_on_saved_tensors`.
COMPARERS_OF_ADDRESSES = {
    ("torch.distributed._state_dict_utils", "tensor_func"),
    *(("torch.nn.modules.rnn", name) for name in ("flatten_parameters", "<setcomp>")),
    *(("torch.autograd.graph", name) for name in ("_get_tid", "_get_sid")),
}


def identity_of_storage(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


# The class of the node that adds to a leaf's `grad`.
LEAF_NODE: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def count_results(node: Any) -> int:
    """The number of results of the forward call that this autograd node belongs to."""
    return len(node._input_metadata)


def change_hooks(x: Tensor, change: Callable[[Any], Any]) -> None:
    """Replaces each hook that `register_hook` has added. Their handles still remove them."""
    hooks = x._backward_hooks or {}
    hooks.update({key: change(hook) for key, hook in hooks.items()})


def has_hooks(x: Tensor) -> bool:
    return any(getattr(x, table) for table in _HOOK_TABLES)


def mark_as_parameter(x: Tensor) -> None:
    """Makes `isinstance(x, nn.Parameter)` true for a tensor of another class."""
    x._is_param = True


def context_class(function: Any) -> Any:
    """The class of a custom Function's `ctx`, which is also the `grad_fn` of its results."""
    return function._backward_cls


def run_backward(
    outputs: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any], **options: bool
) -> tuple[Any, ...]:
    """Runs autograd's engine directly, with no conversion of its arguments, and leaves
    `__torch_function__` on for hooks."""
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(seeds), inputs=tuple(inputs), **options
    )


def base_of(x: Tensor) -> Tensor | None:
    return x._base


def is_view(x: Tensor) -> bool:
    return x._is_view()


def version_of(x: Tensor) -> int:
    """How often the tensor has been written to. An inference tensor keeps no count, and gives 0."""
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
    """A differentiable copy-on-write clone, which costs nothing unless one of the two is written
    to."""
    if not (x.is_cpu or x.is_meta) and torch.accelerator.current_stream(x.device).stream_id:
        return x.clone()  # CUDA would make the lazy copy on the default stream
    try:
        return torch._lazy_clone(x)
    except RuntimeError:  # memory that torch's own allocators did not give, such as a mapped file
        return x.clone()


no_torch_function: Any = torch._C._disabled_torch_function_impl

# The id of the running backward pass, or -1.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_for_saved_tensors() -> Any:
    """The innermost pair of `saved_tensors_hooks`, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_end_of_recomputation(error: BaseException) -> bool:
    """Activation checkpointing raises this once it has all that backward needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)
