"""Ranks for tests. They are forked from a server that has done the imports, so they start at once."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
import weakref
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist

import gpus

# Imports may start CUDA, which does not survive a fork.
_is_real = gpus.COUNT and not gpus.IS_STAND_IN
_context = multiprocessing.get_context("spawn" if _is_real else "forkserver")
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # the server does not get this process's path
_preloaded = ["torch", "gpus", "anyshard", "pytest", "torch.distributed.tensor", "torch._dynamo"]
# What the first use of a mesh imports.
_preloaded += ["torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"]
_context.set_forkserver_preload(_preloaded)


_ranks_behind = weakref.WeakKeyDictionary()  # by pipe
PATIENCE = float(os.environ.get("PATIENCE", 300))  # seconds until a test counts as hung
HUNG = "the ranks hung"


def hung(pipes):
    """The error for ranks that have not answered. They print where they are."""
    for pipe in pipes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(_ranks_behind[pipe].pid, signal.SIGUSR2)
        time.sleep(0.1)
    return AssertionError(HUNG)


def preload(*modules):
    """For a test file to call when it is imported: one import then serves all of its ranks."""
    _preloaded.extend(modules)
    _context.set_forkserver_preload(_preloaded)


def _main(body, rank, ranks, port, backend, environment, pipe):
    gc.freeze()  # else each collection walks, and so copies, all that the server imported
    faulthandler.register(signal.SIGUSR2)
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    dist.barrier()
    cloudpickle.loads(body)(pipe)


def _new_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())


@contextlib.contextmanager
def started(body, ranks, backend="gloo", **environment):
    """Runs body(pipe) on each rank of a new job, and gives the pipes' other ends. Then kills all."""
    store = _new_store()
    pipes, processes, pickled = [], [], cloudpickle.dumps(body)
    try:
        for rank in range(ranks):
            pipe, far_end = _context.Pipe()
            arguments = pickled, rank, ranks, store.port, backend, environment, far_end
            processes.append(_context.Process(target=_main, args=arguments))
            processes[-1].start()
            far_end.close()
            pipes.append(pipe)
            _ranks_behind[pipe] = processes[-1]
        yield pipes
    finally:
        for process in processes:
            process.kill()
            process.join()
        del store


def run(body, ranks, transport="auto", *, timeout=60, lost=(), patience=None, backend="gloo"):
    """Runs body(rank) on throwaway ranks, and gives the results of those that are not to be `lost`."""

    def report(pipe):
        rank = dist.get_rank()
        dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
        try:
            outcome = body(rank)
        except BaseException:
            outcome = AssertionError(f"on rank {rank}:\n{traceback.format_exc()}")
        pipe.send_bytes(cloudpickle.dumps(outcome))
        pipe.recv()  # stays alive, so that only the faults that a test makes are seen

    with started(report, ranks, backend, ANYSHARD_TRANSPORT=transport) as pipes:
        deadline, results = time.monotonic() + (patience or min(120, PATIENCE)), {}
        waiting = {pipes[rank]: rank for rank in range(ranks) if rank not in lost}
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            if not ready:
                raise hung(waiting)
            for pipe in ready:
                results[waiting.pop(pipe)] = outcome = pipe.recv()
                if isinstance(outcome, AssertionError):
                    raise outcome
        return [results[rank] for rank in sorted(results)]


def run_on_gpus(body, ranks, **options):
    """Each rank has set its device, and the default group has yet to use one."""
    return run(lambda rank: gpus.take_one() or body(rank), ranks, backend=gpus.BACKENDS, **options)


def as_under_torchrun(rank):
    ranks = str(dist.get_world_size())
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", OMP_NUM_THREADS="1")


def run_script(text, ranks):
    """Each rank starts as torchrun would leave it: with a store to join, and no process group."""
    store = _new_store()

    def body(rank, port=store.port):
        as_under_torchrun(rank)
        os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
        dist.barrier()
        dist.destroy_process_group()
        exec(text, {"__name__": "__main__"})

    run(body, ranks)
