"""One pool of real processes for the whole suite.

    @on_ranks(3)
    def test_something(group): ...

runs the body on 3 ranks, once on each transport. A test that passes its tensors through `on_device`
can take `EVERYWHERE`, which adds NCCL where there is a GPU.
"""

import atexit
import contextlib
import functools
import inspect
import os
import signal
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import Client, Listener, wait

import cloudpickle
import pytest
import torch
import torch.distributed as dist

import anyshard

SIZE = 5
PATIENCE = float(os.environ.get("PATIENCE", 300))  # seconds until a test counts as hung
TRANSPORTS = ("shm", "c10d")
GPUS = torch.cuda.device_count()
needs_gpu = pytest.mark.skipif(GPUS == 0, reason="needs a GPU")
EVERYWHERE = (*TRANSPORTS, pytest.param("nccl", marks=needs_gpu))

_transport = "shm"


def transport():
    """That of the running test."""
    return _transport


def device():
    return "cuda" if _transport == "nccl" else "cpu"


def on_device(x):
    """`x` on the device of the running test. Its gradient comes back."""
    return x.to(device()) if isinstance(x, torch.Tensor) else x


@contextlib.contextmanager
def environment(**values):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setenv(name, value)
        yield


def new_group(ranks, transport, **options):
    """Every rank of the job calls this. Those outside `ranks` get None."""
    group = dist.new_group(ranks, **options)
    if dist.get_rank() not in ranks:
        return None
    with environment(ANYSHARD_TRANSPORT=transport):
        chosen = anyshard.comm.transport(group)
    assert chosen == transport
    return group


_meshes = {}


def mesh_of(group):
    """A DeviceMesh of the test's ranks: 2 x 2 where there are four, and 1-D otherwise."""
    if group not in _meshes:
        _meshes[group] = dist.DeviceMesh.from_group(group, device())
    return _meshes[group]


def _add_gpu_groups(groups):
    torch.cuda.set_device(dist.get_rank() % GPUS)
    if GPUS < SIZE:
        # NCCL refuses two ranks of one host on one GPU, so each rank poses as a host of its own.
        os.environ.update(
            NCCL_HOSTID=f"rank{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket"
        )
    for size in range(1, SIZE + 1):
        groups[size, "nccl"] = dist.new_group(list(range(size)), backend="nccl")
    # This mesh's groups take the job's backend, so on it Gloo carries the CUDA tensors.
    _meshes[groups[4, "nccl"]] = dist.DeviceMesh("cuda", [[0, 1], [2, 3]])


def _serve(address):
    global _transport
    torch.set_num_threads(1)
    groups = {
        (size, transport): new_group(list(range(size)), transport)
        for size in range(1, SIZE + 1)
        for transport in TRANSPORTS
    }
    for transport in TRANSPORTS:
        _meshes[groups[4, transport]] = dist.DeviceMesh("cpu", [[0, 1], [2, 3]])
    if GPUS:
        _add_gpu_groups(groups)
    with Client(address) as pipe:
        pipe.send((dist.get_rank(), os.getpid()))
        while job := pipe.recv_bytes():
            try:
                body, key, arguments = cloudpickle.loads(job)
                torch.manual_seed(0)
                _transport = key[1]
                with environment(ANYSHARD_TRANSPORT=key[1].replace("nccl", "auto")):
                    pipe.send((None, body(groups[key], **arguments)))
            except BaseException:
                pipe.send((f"on rank {dist.get_rank()}:\n{traceback.format_exc()}", None))


class Pool:
    idle = True
    killed = False

    def __init__(self):
        with (
            tempfile.TemporaryDirectory() as folder,
            Listener(f"{folder}/pool", backlog=SIZE) as ear,
        ):
            self.thread = threading.Thread(target=self._host, args=(ear.address,), daemon=True)
            self.thread.start()
            arrivals = sorted((*pipe.recv(), pipe) for pipe in [ear.accept() for _ in range(SIZE)])
        _, self.pids, self.pipes = zip(*arrivals, strict=True)

    def _host(self, address):
        try:
            anyshard.spawn(_serve, SIZE, address)
        except RuntimeError:
            if not self.killed:
                raise

    def run(self, body, size, transport, arguments):
        job = cloudpickle.dumps((body, (size, transport), arguments))
        waiting, failures, deadline = list(self.pipes[:size]), [], time.monotonic() + PATIENCE
        self.idle, results = False, {}
        for pipe in waiting:
            pipe.send_bytes(job)
        while ready := waiting and wait(waiting, deadline - time.monotonic()):
            for pipe in ready:
                waiting.remove(pipe)
                failure, results[pipe] = pipe.recv()
                if failure:
                    failures.append(failure)
                    deadline = min(deadline, time.monotonic() + 1)
        self.idle = not waiting
        if failures or waiting:
            raise AssertionError(failures[0] if failures else "the ranks hung")
        return [results[pipe] for pipe in self.pipes[:size]]

    def close(self):
        for pipe in self.pipes:
            pipe.send_bytes(b"")
        self.thread.join()

    def kill(self):
        self.killed = True
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.thread.join()


_pools = []
atexit.register(lambda: [pool.close() for pool in _pools])


def run(body, size, transport, **arguments):
    if not _pools:
        _pools.append(Pool())
    try:
        return _pools[0].run(body, size, transport, arguments)
    finally:
        if not _pools[0].idle:
            _pools.pop().kill()


def on_ranks(*sizes, transports=TRANSPORTS):
    def decorate(body):
        @functools.wraps(body)
        def test(ranks, transport, **arguments):
            run(body, ranks, transport, **arguments)

        names = ["ranks", "transport", *list(inspect.signature(body).parameters)[1:]]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        del test.__wrapped__
        test = pytest.mark.parametrize("transport", transports)(test)
        return pytest.mark.parametrize("ranks", sizes)(test)

    return decorate
