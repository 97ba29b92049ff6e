"""Starts ranks on this machine.

A rank is a fresh interpreter that gets its function pickled by value. So nothing imports the
caller's main module again, and a function from a REPL or a notebook works like any other.
"""

import importlib
import io
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from anyshard._errors import PeerError

_T = TypeVar("_T")

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from anyshard._ranks.spawn import _serve; _serve()"
# A rank that failed only because it lost a peer waits this many seconds, so that the peer's own
# error is reported first.
_WAIT_FOR_CAUSE = 1.0
_WAIT_FOR_EXIT = 10.0


class _Failure(NamedTuple):
    text: str
    lost_a_peer: bool = False


def spawn(
    fn: Callable[..., _T], world_size: int, *args: Any, timeout: float | timedelta | None = None
) -> list[_T]:
    """Runs `fn(*args)` in `world_size` processes, and returns their results in rank order.

    The ranks have a default Gloo group on loopback, and share this machine's cores. If one fails,
    the others are ended, and a `RuntimeError` gives its number and traceback. After `timeout`
    seconds all are ended, with a `TimeoutError`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"world_size must be a whole number of 1 or more, not {world_size!r}")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not seconds > 0:
        raise ValueError(f"timeout must be positive, not {timeout!r}")
    deadline = None if seconds is None else time.monotonic() + seconds
    job = _dumps((fn, args))

    # Given only a port, the store would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0), backlog=max(128, world_size))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    processes: list[subprocess.Popen[bytes]] = []
    pipes: list[Connection] = []
    try:
        for rank in range(world_size):
            pipe, far_end = Pipe()
            pipes.append(pipe)
            with far_end:
                processes.append(_start(rank, world_size, port, far_end.fileno()))
        for pipe in pipes:
            try:
                pipe.send(sys.argv)
                pipe.send_bytes(job)
            except OSError:
                break  # that rank is dead already, which is reported below
        results = _collect(processes, pipes, deadline)
        _let_exit(processes)
        return results
    finally:
        for process in processes:
            process.kill()
            process.wait()
        for pipe in pipes:
            pipe.close()
        del store


def _start(rank: int, world_size: int, port: int, fd: int) -> subprocess.Popen[bytes]:
    threads = max(1, len(os.sched_getaffinity(0)) // world_size)
    env = {
        "OMP_NUM_THREADS": str(threads),
        **os.environ,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, "-c", _BOOT, str(fd), *map(str, sys.path)]
    return subprocess.Popen(command, env=env, pass_fds=[fd], stdin=subprocess.DEVNULL)


def _collect(
    processes: list[subprocess.Popen[bytes]], pipes: list[Connection], deadline: float | None
) -> list[Any]:
    results: dict[int, Any] = {}
    failures: dict[int, _Failure] = {}
    give_up = None
    while running := [r for r in range(len(pipes)) if r not in results and r not in failures]:
        wait([pipes[rank] for rank in running], timeout=0.1)
        for rank in running:
            ended = processes[rank].poll() is not None  # its forked workers may hold the pipe open
            if ended or pipes[rank].poll():
                outcome = _read_outcome(processes[rank], pipes[rank])
                (failures if isinstance(outcome, _Failure) else results)[rank] = outcome
        if failures:
            give_up = give_up or time.monotonic() + _WAIT_FOR_CAUSE
            if time.monotonic() > give_up or not all(f.lost_a_peer for f in failures.values()):
                break
        elif deadline is not None and time.monotonic() > deadline and len(results) < len(pipes):
            late = ", ".join(f"rank {rank}" for rank in running if rank not in results)
            raise TimeoutError(f"spawn's timeout passed with these still running: {late}")
    if failures:
        rank = min(failures, key=lambda r: failures[r].lost_a_peer)
        raise RuntimeError(f"rank {rank} of {len(pipes)} {failures[rank].text}")
    return [results[rank] for rank in range(len(pipes))]


def _read_outcome(process: subprocess.Popen[bytes], pipe: Connection) -> Any:
    try:
        if pipe.poll():
            return _loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        pass
    code = process.wait()
    if code < 0:
        return _Failure(f"was killed by {signal.Signals(-code).name}")
    return _Failure(f"exited with code {code} before it returned")


def _let_exit(processes: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _WAIT_FOR_EXIT
    while time.monotonic() < deadline and any(p.poll() is None for p in processes):
        time.sleep(0.01)


def _serve() -> None:
    """The main function of a rank's process."""
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    sys.argv = pipe.recv()
    job = pipe.recv_bytes()
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    try:
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        # A rank that left while another is still connecting would fail that one.
        store.set(f"ready/{rank}", "")
        store.wait([f"ready/{peer}" for peer in range(world_size)])
        fn, args = _loads(job)
        outcome = _dumps(fn(*args))
    except BaseException as error:
        lost_a_peer = isinstance(error, PeerError) or "by peer" in str(error)
        outcome = _dumps(_Failure(f"failed:\n\n{traceback.format_exc()}", lost_a_peer))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(outcome)
    if dist.is_initialized():
        dist.destroy_process_group()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle knows only plain modules, and a function that merely says `model.config`
        # draws in torch.distributed.config, which is of a subclass.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


# Through torch.save, because plain pickle cannot carry every dtype.
def _dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler))
    return buffer.getvalue()


def _loads(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)
