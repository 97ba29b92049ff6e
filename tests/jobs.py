"""Throwaway ranks, for tests that kill, stop or interrupt them.

They are forked from a server that has torch imported, so a job starts in a fraction of a second.
"""

import multiprocessing
import os
import socket
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "anyshard", "pytest", "torch.distributed.tensor"])


def _main(body, rank, ranks, port, transport, timeout, pipe):
    os.environ.update(ANYSHARD_TRANSPORT=transport, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
    try:
        outcome = cloudpickle.loads(body)(rank)
    except BaseException:
        outcome = AssertionError(f"on rank {rank}:\n{traceback.format_exc()}")
    pipe.send(outcome)
    pipe.recv()  # stays alive, so that only the faults that a test makes are seen


def run(body, ranks, transport="auto", *, timeout=60, lost=(), patience=120):
    """Runs body(rank), and gives the results of the ranks that are not to be `lost`."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())
    pipes, processes, results = [], [], {}
    try:
        for rank in range(ranks):
            pipe, far_end = _context.Pipe()
            arguments = cloudpickle.dumps(body), rank, ranks, port, transport, timeout, far_end
            processes.append(_context.Process(target=_main, args=arguments))
            processes[-1].start()
            far_end.close()
            pipes.append(pipe)
        deadline = time.monotonic() + patience
        waiting = {pipes[rank]: rank for rank in range(ranks) if rank not in lost}
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            assert ready, f"ranks {list(waiting.values())} hung"
            for pipe in ready:
                results[waiting.pop(pipe)] = outcome = pipe.recv()
                if isinstance(outcome, AssertionError):
                    raise outcome
        return [results[rank] for rank in sorted(results)]
    finally:
        for process in processes:
            process.kill()
            process.join()
        del store
