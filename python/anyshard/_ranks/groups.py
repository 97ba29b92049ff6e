"""Finds the native state of a process group, and releases it with the group."""

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import TypeAlias

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._ranks.rendezvous import Rendezvous
from anyshard._torch.compiler import never_compile
from anyshard._torch.distributed import DEFAULT_GROUP_AT, backend_for, group_named

GroupLike: TypeAlias = dist.ProcessGroup | DeviceMesh | None

# Each is called with a process group and its native state, when that is made.
on_new_group: list[Callable[[dist.ProcessGroup, _C.Group], None]] = []
_process_groups = weakref.WeakValueDictionary[int, dist.ProcessGroup]()
_registering = threading.RLock()
_STAND_IN, _UNNAMED, _numbers = _C.Group.stand_in().name, "unnamed-", itertools.count()


class _NoGroup:
    """Stands for the one rank that there is without a process group."""


_alone = _NoGroup()


@never_compile
def native(group: object) -> _C.Group:
    return _C.group_of(group)


def describe(group: GroupLike) -> tuple[str, int, int]:
    """For `torch.compile` to trace: a name that `named` takes, this rank, and how many there are."""
    if isinstance(group, DeviceMesh):
        group = group.get_group()
    elif group is None:
        if not dist.is_initialized():
            return "", 0, 1
        group = dist.group.WORLD
    assert group is not None
    return group.group_name, group.rank(), group.size()


@never_compile
def named(name: str) -> _C.Group:
    """The group whose `name` this is. That is torch's own name for it, where it has one."""
    if name == _STAND_IN:
        return _C.Group.stand_in()
    if name.startswith(_UNNAMED):
        return next(each for each in _C.known_groups().values() if each.name == name)
    return native(group_named(name) if name else _alone)


@never_compile
def _register(group: object) -> _C.Group:
    """The C++ calls this for a group that it does not know yet."""
    group = (dist.group.WORLD or _alone) if group is None else group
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
        if (state := _C.known_groups().get(id(group))) is None:
            state = _state_for(group)
            state.name = _name_of(group)
            _C.remember_group(group, state)
            weakref.finalize(group, _release, id(group))  # runs at exit too
            if isinstance(group, dist.ProcessGroup):
                _process_groups[id(group)] = group
                for visit in on_new_group:
                    visit(group, state)
        return state


def for_each_group(visit: Callable[[dist.ProcessGroup, _C.Group], None]) -> None:
    for key, state in _C.known_groups().items():
        if (group := _process_groups.get(key)) is not None:
            visit(group, state)


def _name_of(group: dist.ProcessGroup | _NoGroup) -> str:
    try:
        return "" if isinstance(group, _NoGroup) else group.group_name
    except RuntimeError:  # it was made by hand, as for some of a mesh's dimensions
        return f"{_UNNAMED}{next(_numbers)}"


def _state_for(group: dist.ProcessGroup | _NoGroup) -> _C.Group:
    if isinstance(group, _NoGroup) or group.size() == 1:
        return _C.Group()
    if (backend := backend_for(group, "cpu")) and (shared := _C.Group.of_backend(backend)):
        shared.attach(group)
        return shared
    return _C.Group(group, Rendezvous(group.get_group_store()))


def _release(key: int) -> None:
    state = _C.known_groups()[key]
    _C.forget_group(key)
    state.close()


_C.find_groups_with(_register, named, DEFAULT_GROUP_AT)
