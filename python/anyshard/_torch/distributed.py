"""Process groups and DTensor's placements."""

from typing import Any

import torch


def group_named(name: str) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def strided_shard_class() -> Any:
    """What DTensor uses where two mesh dimensions cut one dimension out of order."""
    from torch.distributed.tensor.placement_types import _StridedShard  # takes a second

    return _StridedShard
