"""One pool of real processes for the whole suite.

    @on_ranks(3)
    def test_something(group): ...

runs the body on 3 ranks, once on each transport. A test that passes its tensors through `on_device`
can take `EVERYWHERE`, which adds the route that a GPU's tensors take: on the CPU, and on what
gpus.py finds. There the group's backend is NCCL, or what TEST_GPU_BACKEND names.
"""

import atexit
import contextlib
import functools
import inspect
import time
import traceback
from multiprocessing.connection import wait

import cloudpickle
import pytest
import torch
import torch.distributed as dist

import anyshard
import gpus
import jobs
from anyshard import _C
from anyshard._ranks import rendezvous

SIZE = 5
TRANSPORTS = ("shm", "c10d")
ROUTES = (*TRANSPORTS, "backend")
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
BACKENDS = ("backend", GPU)
EVERYWHERE = (*TRANSPORTS, *BACKENDS)
# Groups whose headers go as between hosts, so that calls go ahead of their comparison. In "hosts",
# CPU tensors stand in for a device's.
ACROSS_HOSTS = ("hosts", pytest.param("gpu hosts", marks=pytest.mark.gpu))
# Ranks that pose as the hosts below: they share memory within each, and use Gloo between them.
GATEWAYS = "gateways"
_HOSTS = "ababc"
# Groups whose backend is anyshard's own.
OURS = ("ours", "ours c10d", "ours gateways")
_WISHES = {"hosts": "c10d", "gpu": "shm", "gpu hosts": "c10d", GATEWAYS: "auto"}
_WISHES |= dict(zip(OURS, ["shm", "c10d", "auto"], strict=True))

_transport = "shm"


def transport():
    """That of the running test."""
    return _transport


def device():
    return gpus.TYPE if _transport.startswith("gpu") else "cpu"


def on_device(x):
    """`x` on the device of the running test. Its gradient comes back."""
    return x.to(device()) if isinstance(x, torch.Tensor) else x


@contextlib.contextmanager
def environment(**values):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setenv(name, value)
        yield


@contextlib.contextmanager
def posing(hosts):
    """Within it, each rank of the job says that it is on the host that has its letter."""
    with pytest.MonkeyPatch.context() as patch:
        if hosts:
            patch.setattr(rendezvous, "host", lambda: hosts[dist.get_rank()])
        yield


@contextlib.contextmanager
def _as_on(transport):
    wish, hosts = _WISHES.get(transport, transport), _HOSTS if GATEWAYS in transport else None
    with environment(ANYSHARD_TRANSPORT=wish), posing(hosts):
        yield


def new_group(ranks, transport, **options):
    """Every rank of the job calls this. Those outside `ranks` get None."""
    if transport.startswith("gpu"):
        options["backend"] = gpus.BACKENDS
    if transport in OURS:
        options["backend"] = "anyshard"
    wish = _WISHES.get(transport, transport)
    with _as_on(transport):
        group = dist.new_group(ranks, **options)
        if dist.get_rank() not in ranks:
            return None
        chosen = anyshard.comm.transport(group)
    assert chosen == wish or transport == "hosts" or (chosen == "c10d") == (len(ranks) > 1)
    return group


_meshes = {}


def mesh_of(group):
    """A DeviceMesh of the test's ranks: 2 x 2 where there are four, and 1-D otherwise."""
    if group not in _meshes:
        _meshes[group] = dist.DeviceMesh.from_group(group, device())
    return _meshes[group]


def _square_mesh(transport):
    on_gpu = transport.startswith("gpu")
    backends = [(gpus.BACKENDS if on_gpu else None, None)] * 2
    if transport in OURS:
        backends = [("anyshard", None)] * 2
    return dist.DeviceMesh(
        gpus.TYPE if on_gpu else "cpu", [[0, 1], [2, 3]], backend_override=backends
    )


_groups = {}


def _prepare(_, key):
    size, transport = key
    _groups[key] = new_group(list(range(size)), transport)
    if size == 4:
        _meshes[_groups[key]] = _square_mesh(transport)


def _serve(pipe):
    global _transport
    if gpus.COUNT:
        gpus.take_one()
    while True:
        job = pipe.recv_bytes()
        try:
            body, key, arguments = cloudpickle.loads(job)
            torch.manual_seed(0)
            _transport = key[1]
            _C.force_aten_kernels(_transport == "hosts")
            with _as_on(_transport):
                outcome = None, body(_groups.get(key), **arguments)
        except BaseException:
            outcome = f"on rank {dist.get_rank()}:\n{traceback.format_exc()}", None
        pipe.send_bytes(cloudpickle.dumps(outcome))


_running = contextlib.ExitStack()
_pipes, _prepared = [], set()
atexit.register(_running.close)


def run(body, size, transport, **arguments):
    """Gives body(group, **arguments) of each of the first `size` ranks."""
    if not _pipes:
        _pipes.extend(_running.enter_context(jobs.started(_serve, SIZE)))
        _running.callback(_pipes.clear)
        _running.callback(_prepared.clear)
    if (key := (size, transport)) not in _prepared:
        _run_on(_pipes, _prepare, (SIZE, "shm"), {"key": key})
        _prepared.add(key)
    return _run_on(_pipes[:size], body, key, arguments)


def _run_on(pipes, body, key, arguments):
    job = cloudpickle.dumps((body, key, arguments))
    waiting, deadline = list(pipes), time.monotonic() + jobs.PATIENCE
    failures, results = [], {}
    try:
        for pipe in waiting:
            pipe.send_bytes(job)
        while ready := waiting and wait(waiting, deadline - time.monotonic()):
            for pipe in ready:
                failure, results[pipe] = pipe.recv()
                waiting.remove(pipe)
                if failure:
                    failures.append(failure)
                    deadline = min(deadline, time.monotonic() + 1)
        if failures or waiting:
            raise AssertionError(failures[0]) if failures else jobs.hung(waiting)
    finally:
        if waiting or failures:  # the ranks may be out of step, so the next test gets new ones
            _running.close()
    return [results[pipe] for pipe in pipes]


def on_ranks(*sizes, transports=TRANSPORTS):
    def decorate(body):
        @functools.wraps(body)
        def test(ranks, transport, **arguments):
            run(body, ranks, transport, **arguments)

        names = ["ranks", "transport", *list(inspect.signature(body).parameters)[1:]]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        del test.__wrapped__
        test = pytest.mark.ranks(pytest.mark.parametrize("transport", transports)(test))
        return pytest.mark.parametrize("ranks", sizes)(test)

    return decorate


def seed_apart():
    """As under torchrun, where nothing seeds the ranks. Each test starts with the seed 0."""
    torch.manual_seed(100 + dist.get_rank())
