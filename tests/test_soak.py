"""Random collectives, shapes and delays, one after another, each checked against the oracle."""

import random
import time

import pytest
import torch
import torch.distributed as dist

import jobs
import oracle
from anyshard import MismatchError, comm
from oracle import Case
from pool import TRANSPORTS


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    "calls", [600, pytest.param(100_000, marks=[pytest.mark.by_hand, pytest.mark.timeout(3600)])]
)
def test_soak(transport, calls):
    def body(rank):
        shared, own, group = random.Random(0), random.Random(rank), dist.group.WORLD
        pending = []
        for seed in range(calls):
            name, kind = shared.choice(Case.NAMES), shared.random()
            case = Case(name, seed, 3, scale=shared.choice([1] * 96 + [100, 100, 1000, 9001]))
            if own.random() < 0.02:
                time.sleep(own.random() / 500)
            if kind < 0.02:
                with pytest.raises(MismatchError):
                    comm.all_reduce(torch.ones(shared.choice([1, 100_000]) + rank))
            elif kind < 0.07:
                oracle.check_gradients(case, group)
            elif kind < 0.5 and name in (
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

    jobs.run(body, 3, transport, patience=3600)
