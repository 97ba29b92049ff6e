"""Finds the native state of a process group, and releases it with the group."""

import threading
import weakref
from typing import TypeAlias

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._ranks.rendezvous import Rendezvous
from anyshard._torch.compiler import never_compile
from anyshard._torch.distributed import DEFAULT_GROUP_AT, backend_for, group_named

GroupLike: TypeAlias = dist.ProcessGroup | DeviceMesh | None

# By id, which is quicker than a weak dictionary. An entry goes when its group does.
_native: dict[int, _C.Group] = {}
_registering = threading.RLock()


class _NoGroup:
    """Stands for the one rank that there is without a process group."""


_alone = _NoGroup()


@never_compile
def native(group: GroupLike | _C.Group) -> _C.Group:
    key = (dist.group.WORLD or _alone) if group is None else group
    return _native.get(id(key)) or _register(key)


def describe(group: GroupLike) -> tuple[str, int, int]:
    """For `torch.compile` to trace: a name that `_named` takes, this rank, and how many there are."""
    if isinstance(group, DeviceMesh):
        group = group.get_group()
    elif group is None:
        if not dist.is_initialized():
            return "", 0, 1
        group = dist.group.WORLD
    assert group is not None
    return group.group_name, group.rank(), group.size()


@never_compile
def _named(name: str) -> _C.Group:
    return native(group_named(name) if name else None)


def _register(group: object) -> _C.Group:
    if type(group) is _C.Group:
        return group
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"a DeviceMesh serves as a group only if it has one dimension, but this one has "
                f'{group.ndim}. Pick one, as in mesh["tp"] or mesh.get_group(0).'
            )
        if group.get_coordinate() is None:
            raise ValueError(f"rank {dist.get_rank()} is not in this DeviceMesh")
        return native(group.get_group())
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of this group")
    if not isinstance(group, dist.ProcessGroup | _NoGroup):
        kind = type(group).__name__
        raise TypeError(f"group must be a ProcessGroup, a 1-D DeviceMesh or None, not {kind}")
    with _registering:
        if id(group) not in _native:
            _native[id(group)] = _state_for(group)
            _C.remember_group(group, _native[id(group)])
            weakref.finalize(group, _release, id(group))  # runs at exit too
        return _native[id(group)]


def _state_for(group: dist.ProcessGroup | _NoGroup) -> _C.Group:
    if isinstance(group, _NoGroup) or group.size() == 1:
        return _C.Group()
    if (backend := backend_for(group, "cpu")) and (shared := _C.Group.of_backend(backend)):
        shared.attach(group)
        return shared
    return _C.Group(group, Rendezvous(group.get_group_store()))


def _release(key: int) -> None:
    state = _native.pop(key)
    _C.forget_group(state)
    state.close()


_C.find_groups_with(native, _named, DEFAULT_GROUP_AT)
