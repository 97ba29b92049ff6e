"""What the tests marked `gpu` run on: this machine's GPUs, or with STAND_IN=1 tests/support/stand_in."""

import contextlib
import os
import warnings

import pytest
import torch
import torch.distributed as dist

IS_STAND_IN = os.environ.get("STAND_IN") == "1"
if IS_STAND_IN:
    import stand_in

TYPE = stand_in.NAME if IS_STAND_IN else "cuda"
module = torch.get_device_module(TYPE)
COUNT = module.device_count()
BACKEND = os.environ.get("TEST_GPU_BACKEND", "nccl")
BACKENDS = f"cpu:gloo,{TYPE}:{BACKEND}"
needs_nccl = pytest.mark.skipif(BACKEND != "nccl", reason="Gloo makes the host wait")


def take_one():
    """Not the first where there are enough, since that is what a new thread takes by mistake."""
    module.set_device((dist.get_rank() + 1) % COUNT)
    if dist.get_world_size() > COUNT:
        # NCCL refuses two ranks of one host on one GPU, so each rank poses as a host of its own.
        os.environ.update(
            NCCL_HOSTID=f"rank{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket"
        )


def stall():
    """Keeps the current stream busy for a tenth of a second."""
    module._sleep(200_000_000)


@contextlib.contextmanager
def counting_waits():
    """Gives a function that counts how often the host has waited for the device so far. On CUDA that
    leaves out waits for an event, which torch does not report."""
    if IS_STAND_IN:
        before = stand_in.host_waits()
        with stand_in.lagging(5):  # so that a poll cannot be lucky
            yield lambda: stand_in.host_waits() - before
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("synchronizing CUDA operation" in str(x.message) for x in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")
