"""The server's processes: one for HTTP, and the ranks. Whichever was started first starts the others,
so that the HTTP process outlives any rank and can answer for it."""

import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch
import tqdm
from transformers.cli.serving import utils

from anyshard._errors import PeerError
from anyshard.models._serving import engine, server
from anyshard.models._serving.client import Ranks
from anyshard.models._sharding import mesh_of_all_ranks

_processes = multiprocessing.get_context("spawn")


def serve(options: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        (_within_a_job if "RANK" in os.environ else _with_own_ranks)(options)


def _with_own_ranks(options: argparse.Namespace) -> None:
    near, far = _processes.Pipe()
    ranks: list[Any] = []
    with server.bound(options) as listener, tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(options.ranks):
                arguments = _own_rank, options, rank, folder, None if rank else far
                process = _processes.Process(target=utils.run_until_parent_exits, args=arguments)
                process.start()
                ranks.append(process)
            far.close()
            server.run(options, listener, Ranks(near, ranks))
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.join()


def _own_rank(options: argparse.Namespace, rank: int, folder: str, connection: Any) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(options.ranks))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    tqdm.tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leave
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // options.ranks, 1))
    meeting = {"init_method": f"file://{folder}/store", "rank": rank, "world_size": options.ranks}
    _run_rank(options, connection, meeting)


def _run_rank(options: argparse.Namespace, connection: Connection | None, meeting: Any) -> None:
    """A failed rank leaves at once, since its group may wait for the others."""
    try:
        engine.run(options, mesh_of_all_ranks(**meeting), connection)
    except Exception as error:
        is_users = isinstance(error, OSError | ValueError)
        if connection is not None and is_users:
            with contextlib.suppress(OSError):
                connection.send(str(error))
                connection.poll(10)  # the HTTP process reports it, and ends
        elif "_is_shared" in vars(error) and connection is None:
            time.sleep(10)  # the first rank has the error too, and reports it
        elif not isinstance(error, PeerError):
            traceback.print_exc()
        os._exit(1)


def _within_a_job(options: argparse.Namespace) -> None:
    if int(os.environ["RANK"]):
        return _run_rank(options, None, {})
    near, far = _processes.Pipe()
    with server.bound(options) as listener:
        (http := _processes.Process(target=_http, args=(options, listener, far))).start()
    far.close()
    try:
        _run_rank(options, near, {})
    finally:
        near.close()
        http.terminate()
        http.join()
    if http.exitcode not in (0, -signal.SIGTERM):
        raise RuntimeError(f"the HTTP process has ended with code {http.exitcode}")


def _http(options: argparse.Namespace, listener: Any, connection: Connection) -> None:
    try:
        with contextlib.suppress(KeyboardInterrupt):
            server.run(options, listener, Ranks(connection, []))
    except utils.EngineDeadError as error:
        sys.exit(f"error: {error}")
