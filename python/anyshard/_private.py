"""Every call into PyTorch's private API. tests/test_private.py checks each against its purpose."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._placements import Partial, Placement, Replicate, Shard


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

# What `Function.apply` ends in, and what makes the `ctx` of a custom Function.
FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction
CONTEXT: Any = torch.autograd.function.BackwardCFunction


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


def functions_named(prefix: str) -> list[Callable[..., Any]]:
    """The optimizers' `_foreach_` and `_fused_` functions."""
    return [getattr(torch, name) for name in dir(torch) if name.startswith(prefix)]


MODULE_CONVERSION_CHECK = torch._has_compatible_shallow_copy_type
