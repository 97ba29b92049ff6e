"""Process groups and DTensor's placements."""

from typing import Any

import torch
import torch.distributed as dist

# Where the default group is kept: a dict, an entry of it, and that entry's attribute.
DEFAULT_GROUP_AT = vars(dist.distributed_c10d), "_world", "_default_pg"


def group_named(name: str) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def backend_for(group: dist.ProcessGroup, device_type: str) -> Any:
    """None if the group has none for such devices."""
    device = torch.device(device_type)
    if device not in group._device_types:
        return None
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL


def backend_like(like: Any, store: dist.Store, rank: int, size: int) -> Any:
    """A new backend of the same kind as the given one, with the same timeout."""
    like = getattr(like, "wrapped_pg", like)
    return type(like)(store, rank, size, like.options._timeout)


def add_backend_like(model: dist.ProcessGroup, group: dist.ProcessGroup, device_type: str) -> None:
    """Gives a bare `group` a backend of the kind that `model` has for such devices.

    Only the group's own ranks take part. `new_group` needs the whole job if that was started with
    `device_id`, because it then splits the default group's NCCL communicator.
    """
    device = torch.device(device_type)
    store = dist.PrefixStore(device_type, group.get_group_store())
    backend = backend_like(backend_for(model, device_type), store, group.rank(), group.size())
    group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, backend)


def strided_shard_class() -> Any:
    """What DTensor uses where two mesh dimensions cut one dimension out of order."""
    from torch.distributed.tensor.placement_types import _StridedShard  # takes a second

    return _StridedShard


def enclosing_mesh(one: dist.DeviceMesh, other: dist.DeviceMesh) -> dist.DeviceMesh | None:
    """The mesh with the dimensions of both, if they are different slices of one."""
    root, names = one._get_root_mesh(), (one.mesh_dim_names or (), other.mesh_dim_names or ())
    if root != other._get_root_mesh() or set(names[0]) & set(names[1]):
        return None
    return root[tuple(name for name in root.mesh_dim_names or () if name in names[0] + names[1])]
