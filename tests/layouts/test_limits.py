"""Past a stated limit the refusal is quick, and within it the cost follows the piece."""

import resource
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
import jobs
from anyshard import _C, Layout, MismatchError, PeerError, Replicate, Shard
from anyshard._layouts.plan import Plan
from anyshard._pictures import cli
from pool import TRANSPORTS, mesh_of, on_ranks

P, Q = 10_000_019, 10_000_079


def cap_memory(more):
    """Lets this process map only `more` bytes beyond what it has."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + more, resource.RLIM_INFINITY))


def capped(body, mebibytes):
    """Runs `body` in a process that is killed after 10 s of processor time."""

    def run(_):
        used = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
        resource.setrlimit(resource.RLIMIT_CPU, (int(used) + 10,) * 2)
        cap_memory(mebibytes << 20)
        return body()

    return jobs.run(run, 1)[0]


def repeated(*repeats, sizes=False):
    length = 2 * P * Q
    cuts = [Shard(0, (length // r // 2,) * 2 if sizes else None, r) for r in repeats]
    return Layout((length,), (2,) * len(cuts), cuts)


TOO_LARGE = {
    "ranks": (lambda: Layout((8,), (10**9,), [Shard(0)]), "1000000000 ranks.*limit is 1048576"),
    "dimensions": (lambda: Layout((8,), (2,) * 64, [Shard(0)] * 64), "64 dimensions.*limit is 32"),
    "two repeats": (lambda: repeated(P, Q), "limit of 10000000 runs"),
    "two repeats with sizes": (lambda: repeated(P, Q, sizes=True), "limit of 10000000 runs"),
    "a plan": (lambda: Plan(repeated(P), repeated(Q), 0), "limit of 10000000 runs"),
    "a slice": (lambda: _C.Runs([1, 1], 10**12, 2).sliced(0, 10**12 + 1, 1), "limit of 10000000"),
    "a cat": (
        lambda: _C.Runs([1, 1], 10**12, 2).joined(_C.Runs([2, 1], 1, 2)),
        "limit of 10000000",
    ),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_past_a_limit(name):
    def body():
        with pytest.raises(ValueError, match=TOO_LARGE[name][1]):
            TOO_LARGE[name][0]()

    capped(body, 64)


def test_the_command_line_names_the_limit():
    def body():
        sys.argv = "anyshard show --shape 8 --mesh 1000000000 --placements Shard(0)".split()
        with (
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(SystemExit, match="limit is 1048576"),
        ):
            patch.setattr(cli.argparse.ArgumentParser, "error", lambda _, text: sys.exit(text))
            cli.main()

    capped(body, 64)


def test_at_the_limits():
    def body():
        wide = Layout((2**21,), (2**20,), [Shard(0)])
        deep = Layout((2**21,), (2,) * 12 + (1,) * 20, [Shard(0)] * 32)
        return wide.local_shape(5), deep.local_shape(5), repeated(P).local_shape(1)

    assert capped(body, 512) == ((2,), (512,), (P * Q,))


@pytest.mark.parametrize("sizes", [(1, 1), (1, 1, 1, 1, 0, 2)])
def test_take_needs_about_the_piece(sizes):
    def body():
        layout = Layout(full.shape, (2,), [Shard(0, sizes, len(full) // sum(sizes))])
        return layout.take(full, 0)[:3].tolist()

    full = torch.arange(2_000_000 // sum(sizes) * sum(sizes)).float()  # 8 MB
    assert capped(body, 8) == [0, 2, 4 if len(sizes) == 2 else 6]


@on_ranks(2, transports=["shm"])
def test_lookups_in_more_runs_than_could_be_listed(group):
    rows = 6_000_000
    x = anyshard.from_local(torch.zeros(rows, 1, dtype=torch.uint8), mesh_of(group), [Shard(1)])
    x[-1, 1] = 7
    assert x.view(-1)[2:][torch.tensor([0, 2 * rows - 3])].tolist() == [0, 7]
    with pytest.raises(ValueError, match="limit of 10000000 runs"):
        x.view(-1)[1:]


@on_ranks(1, transports=["shm"])
def test_a_plan_costs_as_much_for_each_layer_however_many_there_are(group):
    def calls(layers):
        """Counts Python's function calls, which no other load on the machine changes."""
        model = nn.Sequential(*(nn.Linear(1, 1, device="meta") for _ in range(layers)))
        plan = {f"{i}.{'weight' if i % 2 else '*'}": [Shard(0)] for i in range(layers)}
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            anyshard.shard_module(model, mesh_of(group), plan)
        finally:
            sys.setprofile(None)
        assert model[-1].weight.placements == (Shard(0),)
        return len(events)

    calls(1000)  # compiles the globs
    assert calls(1000) < 11 * calls(100)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("target", [Shard(1), Replicate()], ids=str)
def test_one_rank_runs_out_of_memory_in_redistribute(target, transport):
    def body(rank):
        mesh = dist.init_device_mesh("cpu", (2,))
        x = anyshard.from_local(torch.ones(4096, 4096), mesh, [Shard(0)])
        if rank == 1:
            cap_memory(48 << 20)
        with pytest.raises(
            torch.OutOfMemoryError if rank else (MismatchError, PeerError)
        ) as caught:
            x.redistribute([target])
        if target == Shard(1):  # it was refused before anything moved, so the group lives on
            assert "could not allocate" in str(caught.value)
            assert x[:, 0].sum().item() == 8192

    jobs.run(body, 2, transport, timeout=600, patience=60)
