"""Process groups of some of a job's ranks, made without `new_group`, which would need them all."""

import weakref
from collections.abc import Sequence

import torch.distributed as dist

from anyshard._torch.distributed import add_backend_like

_Key = tuple[tuple[int, ...], str]
_by_world: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[_Key, dist.ProcessGroup]]
_by_world = weakref.WeakKeyDictionary()


def subgroup(ranks: Sequence[int], like: dist.ProcessGroup, device_type: str) -> dist.ProcessGroup:
    """anyshard's own transports need only a store. For a `device_type` other than "", the group also
    gets a backend of the kind that `like` has for it."""
    world, key = dist.group.WORLD, (tuple(sorted(ranks)), device_type)
    assert world is not None
    if len(ranks) == world.size():
        return world
    known = _by_world.setdefault(world, {})
    if key not in known:
        store = dist.PrefixStore(f"anyshard-mesh-{key}", world.get_group_store())
        group = dist.ProcessGroup(store, key[0].index(dist.get_rank()), len(ranks))
        if device_type:
            add_backend_like(like, group, device_type)
        known[key] = group
    return known[key]


def ranks_of(group: dist.ProcessGroup) -> Sequence[int]:
    """Its ranks in the job, or none if it has been destroyed."""
    for known in _by_world.values():
        for (ranks, _), each in known.items():
            if each is group:
                return ranks
    try:
        return dist.get_process_group_ranks(group)
    except KeyError:
        return ()


def subgroups_to_end_with(world: dist.ProcessGroup) -> list[dist.ProcessGroup]:
    return list(_by_world.pop(world, {}).values())
