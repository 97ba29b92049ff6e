"""torch.profiler shows each collective, with its bytes."""

import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from anyshard import Shard, comm
from pool import on_ranks
from sharding import counting

pytestmark = pytest.mark.internals


def events_of(profiler):
    ours = [event for event in profiler.events() if event.name.startswith("anyshard:")]
    ours.sort(key=lambda event: event.time_range.start)
    return [(e.name, e.kwinputs) for e in ours if not e.name.startswith("anyshard::")]


@on_ranks(2)
def test_forward_backward_and_asynchronous_calls(group):
    rank = group.rank()
    x, own = torch.ones(1 + 2 * rank, 5, requires_grad=True), 20 + 40 * rank
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        comm.all_gather(x, grad="sum", group=group).sum().backward()
        comm.all_reduce(torch.ones(3), group=group, async_op=True).wait()
    assert events_of(profiler) == [
        ("anyshard:all_gather", {"bytes": own, "ranks": 2}),
        ("anyshard:transfer", {"received_bytes": 80 - own}),
        ("anyshard:reduce_scatter", {"bytes": 80, "ranks": 2}),
        ("anyshard:transfer", {"received_bytes": own}),
        ("anyshard:all_reduce", {"bytes": 12, "ranks": 2}),
        ("anyshard:transfer", {"received_bytes": 12}),
    ]


@on_ranks(2, transports=["shm"])
def test_a_sharded_tensors_collectives_in_an_exported_trace(group, tmp_path):
    terms, path = counting(group, (4, 6), Shard(0)).sum(0), tmp_path / f"{group.rank()}.json"
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        terms.exp()
    profiler.export_chrome_trace(str(path))
    events = json.loads(path.read_text())["traceEvents"]
    assert [e["args"]["bytes"] for e in events if e["name"] == "anyshard:all_reduce"] == [24]
