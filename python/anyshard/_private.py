"""Calls into PyTorch's private API. tests/test_private.py checks each against its purpose."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from anyshard._placements import Partial, Placement, Replicate, Shard

_F = TypeVar("_F", bound=Callable[..., Any])


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails when the device gets there, without making the host wait."""
    torch._assert_async(condition, message)


def read_placement(placement: object) -> tuple[Placement, int]:
    """One of PyTorch's placements as ours, and the `split_factor` of a `_StridedShard`."""
    from torch.distributed.tensor import placement_types as theirs  # a second's work

    if isinstance(placement, theirs._StridedShard):
        return Shard(placement.dim), int(placement.split_factor)
    if isinstance(placement, theirs.Shard):
        return Shard(placement.dim), 1
    if isinstance(placement, theirs.Replicate):
        return Replicate(), 1
    if type(placement) is theirs.Partial:
        return Partial(placement.reduce_op), 1
    if isinstance(placement, theirs.Partial):
        raise ValueError(f"the pieces of {placement!r} are not plain terms. Reduce them first.")
    raise TypeError(f"a placement is a Shard, Replicate or Partial, not {placement!r}")


def strided_shard(dim: int, split_factor: int) -> Any:
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=split_factor)


# Within this context a ShardedTensor is its local piece.
as_pieces = torch._C.DisableTorchFunctionSubclass
rules_are_on = torch._C._is_torch_function_enabled

# What makes the `ctx` of a custom Function.
CONTEXT: Any = torch.autograd.function.BackwardCFunction


def function_of(ctx: Any) -> Any:
    return ctx._forward_cls


def version_of(tensor: Tensor) -> int:
    return tensor._version


def run_backward(
    outputs: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any], **options: bool
) -> tuple[Any, ...]:
    """Starts the engine on tensors as they are, and leaves torch functions on for what it calls."""
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(seeds), inputs=tuple(inputs), **options
    )


def hide_from_dynamo(kind: type) -> None:
    import torch._dynamo

    torch._dynamo.config.nontraceable_tensor_subclasses.add(kind)


def inline_only(function: _F, recursive: bool = True) -> _F:
    """`torch.compile` may trace it as a part of its caller, but else runs it eagerly."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    strategy = frames._FrameExecStrategy(skip, skip if recursive else frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compile(function: _F) -> _F:
    """`torch.compiler.disable`, without its second of imports and its cost on each call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return inline_only(function)


def constant_result(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without its imports."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


assume = torch._check  # tells the compiler a fact about a number that depends on data


def leave_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def keep_in_order(library: torch.library.Library, operator: str) -> None:
    library._register_effectful_op(operator, torch._library.effects.EffectType.ORDERED)


def keep_in_order_in_inductor(operator: Any) -> None:
    """Call it while tracing. It does nothing unless Inductor is loaded.

    Inductor files the order of effects under buffers' names but looks it up by operations' names.
    It then orders each rank's collectives to suit that rank's memory, and the ranks disagree.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or operator in lowering.lowerings:
        return

    def lower(*args: Any, **kwargs: Any) -> Any:
        graph, first = lowering.V.graph, len(lowering.V.graph.operations)
        result = lowering.fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)
        for previous in graph.effectful_ops.values():
            for made in graph.operations[first:]:
                if isinstance(made, lowering.ir.FallbackKernel):
                    graph.additional_star_deps[made.get_operation_name()].add(previous.get_name())
        return result

    lowering.lowerings[operator] = lower


def group_named(name: str) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def functions_named(prefix: str) -> list[Callable[..., Any]]:
    """The optimizers' `_foreach_` and `_fused_` functions."""
    return [getattr(torch, name) for name in dir(torch) if name.startswith(prefix)]


MODULE_CONVERSION_CHECK = torch._has_compatible_shallow_copy_type


def snapshot(x: Tensor) -> Tensor:
    """A differentiable copy, which costs nothing unless one of the two is written to."""
    try:
        return torch._lazy_clone(x)
    except RuntimeError:  # memory that torch's own allocators did not give, such as a mapped file
        return x.clone()
