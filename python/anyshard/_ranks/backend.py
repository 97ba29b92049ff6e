"""Registers `init_process_group("anyshard")`. The backend itself is in csrc/backend."""

import atexit
from datetime import timedelta

import torch.distributed as dist

from anyshard import _C
from anyshard._ranks.rendezvous import Rendezvous


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> object:
    """As with Gloo, it returns once all ranks have connected."""
    group = _C.Group(rank, size, timeout, Rendezvous(store, with_channels=True))
    if size > 1:
        group.transport()
    return group.as_backend()


def register() -> None:
    dist.Backend.register_backend("anyshard", _create, devices=["cpu"])
    atexit.register(_C.close_backends)  # their threads may need the GIL, which is about to go
