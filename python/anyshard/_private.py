"""Every call into PyTorch's private API. tests/test_private.py checks each against its purpose."""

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
