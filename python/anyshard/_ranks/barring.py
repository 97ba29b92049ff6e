"""Refuses collectives among ranks that are doing different work. Such a call would wait for ranks
that may never make it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch.distributed as dist

from anyshard import _C
from anyshard._ranks import groups
from anyshard._ranks.subgroups import ranks_of
from anyshard._torch import patches

_apart: list[set[int]] = []


def _is_barred(group: dist.ProcessGroup) -> bool:
    return any(len(each.intersection(ranks_of(group))) > 1 for each in _apart)


def _mark(group: dist.ProcessGroup, native: _C.Group) -> None:
    native.is_barred = _is_barred(group)


def _check(group: dist.ProcessGroup) -> None:
    if _apart and _is_barred(group):
        barred = _C.Group()
        barred.is_barred = True
        barred.check_not_barred()


@functools.cache
def _watch_groups() -> None:
    patches.before_collectives(_check)
    groups.on_new_group.append(_mark)


@contextlib.contextmanager
def barring(ranks: Iterable[int]) -> Iterator[None]:
    """Within it, a call on any group that has two of these ranks raises."""
    _watch_groups()
    _apart.append(set(ranks))
    try:
        groups.for_each_group(_mark)
        yield
    finally:
        _apart.pop()
        groups.for_each_group(_mark)
