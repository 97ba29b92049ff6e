"""Random collectives, messages, shapes and delays, each checked against the oracle."""

import random
import time

import pytest
import torch

import jobs
import oracle
from anyshard import MismatchError, comm
from oracle import Case
from pool import GATEWAYS, TRANSPORTS, new_group
from test_backend import CALLS, Program


@pytest.mark.parametrize("transport", [*TRANSPORTS, GATEWAYS, "ours"])
@pytest.mark.parametrize(
    "calls", [600, pytest.param(100_000, marks=[pytest.mark.long, pytest.mark.timeout(3600)])]
)
def test_soak(transport, calls):
    def body(rank):
        shared, own, group = random.Random(0), random.Random(rank), new_group([0, 1, 2], transport)
        pending = []
        for seed in range(calls):
            name, kind = shared.choice(Case.NAMES), shared.random()
            case = Case(name, seed, 3, scale=shared.choice([1] * 96 + [100, 100, 1000, 9001]))
            if own.random() < 0.02:
                time.sleep(own.random() / 500)
            if kind < 0.02:
                with pytest.raises(MismatchError):
                    comm.all_reduce(torch.ones(shared.choice([1, 100_000]) + rank), group=group)
            elif kind < 0.07:
                oracle.check_gradients(case, group)
            elif kind < 0.27:
                by, scale = shared.randrange(3), shared.choice([1] * 20 + [100_001])
                xs = [case.values([shared.randrange(4) * scale]) for _ in range(3)]
                if kind < 0.17:
                    handle = comm.shift(xs[rank], by, group=group, async_op=True)
                    pending.append((handle, xs[rank - by]))
                else:
                    to, source = (rank + by) % 3, (rank - by) % 3
                    sent = comm.send(xs[rank], group_dst=to, group=group, async_op=True)
                    pending.append((sent, xs[rank].new_empty(0)))
                    assert torch.equal(comm.recv(group_src=source, group=group), xs[source])
            elif kind < 0.35 and transport == "ours":
                getattr(Program(group, seed, kind < 0.3), shared.choice(CALLS))()
            elif kind < 0.6 and name in (
                "all_gather",
                "all_reduce",
                "reduce_scatter",
                "all_to_all",
            ):
                xs = case.inputs()
                pending.append((case.call(xs[rank], group, async_op=True), case.expected(xs)[rank]))
            else:
                oracle.check_values(case, group, strided=kind > 0.8)
            while pending and (own.random() < 0.3 or seed == calls - 1):
                handle, expected = pending.pop(own.randrange(len(pending)))
                torch.testing.assert_close(handle.wait(), expected)

    jobs.run(body, 3, patience=3600)
