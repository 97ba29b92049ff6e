"""DeepSpeed's shared-memory all-reduce, which it compiles on first use."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


@contextlib.contextmanager
def all_reduce() -> Iterator[Any]:
    """Gives the all-reduce in place, or None where it does not build."""
    job = [os.getpid()]
    dist.broadcast_object_list(job)
    # It opens no connection: the address and port only name its files in /dev/shm.
    name = {"MASTER_ADDR": "anyshard-bench", "MASTER_PORT": str(job[0])}
    os.environ.update(name, DS_ACCELERATOR="cpu", LOCAL_SIZE=str(dist.get_world_size()))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

            module = ShareMemCommBuilder().load(verbose=False)
    except (ImportError, RuntimeError) as error:
        print(f"DeepSpeed is left out: {str(error)[:200]}", file=sys.stderr)
        yield None
        return
    try:
        module.initialize(dist.get_world_size(), dist.get_rank())
        dist.barrier()
        yield torch.ops.deepspeed.inference_all_reduce_.default
    finally:
        for file in Path("/dev/shm").glob(f"deepspeed_*_anyshard-bench_{job[0]}_*"):
            file.unlink(missing_ok=True)
