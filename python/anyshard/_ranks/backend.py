"""Registers `init_process_group("anyshard")`. The backend itself is in csrc/process_group."""

import atexit
from datetime import timedelta

import torch.distributed as dist

from anyshard import _C
from anyshard._ranks.rendezvous import Rendezvous
from anyshard._torch.patches import register_backend


def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> object:
    """Makes the backend. Like Gloo, it returns once all ranks have connected."""
    group = _C.Group(rank, size, timeout, Rendezvous(store, of_backend=True))
    if size > 1:
        group.transport()
    return group.as_backend()


def register() -> None:
    register_backend("anyshard", create)
    atexit.register(_C.close_backends)  # their threads may need the GIL, which is about to go
