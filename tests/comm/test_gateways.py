"""Collectives among ranks that pose as several hosts. test_across_hosts.py has real ones."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import jobs
import oracle
import pool
from anyshard import MismatchError, comm
from oracle import Case
from pool import GATEWAYS, on_ranks
from test_faults import count_ranks, raises_within, segments_of, signal_self


@given(ranks=st.integers(3, 5), seed=st.integers(0, 2**31), scale=st.sampled_from([1, 300, 9001]))
def test_values_and_two_derivatives(ranks, seed, scale):
    def body(group):
        for name in Case.NAMES:
            oracle.check_gradients(Case(name, seed, ranks, scale), group)
            oracle.check_values(Case(name, seed + 1, ranks, scale), group, strided=True)

    pool.run(body, ranks, GATEWAYS)


@on_ranks(5, transports=[GATEWAYS])
def test_a_large_reduction_keeps_its_promises(group):
    rank = group.rank()
    # Ranks 0 and 2 are one host, whose own sum of 257 has no bfloat16.
    x = torch.full((40_000,), [256, 1, 1, 0, 0][rank], dtype=torch.bfloat16)
    assert comm.all_reduce(x, group=group).eq(258).all()
    assert comm.all_reduce(x, "avg", group=group).eq(torch.tensor(258 / 5).bfloat16()).all()
    x = torch.rand(40_000, generator=torch.Generator().manual_seed(rank))
    x[rank] = float("nan")
    assert comm.all_reduce(x, "max", group=group)[:5].isnan().all()
    for each in (x, x * 1j):
        totals = comm.all_gather(comm.all_reduce(each[5:], "avg", group=group)[None], group=group)
        assert totals.eq(totals[0]).all()
        torch.testing.assert_close(totals[0], comm.all_gather(each[None, 5:], group=group).mean(0))


@on_ranks(4, transports=[GATEWAYS])
def test_a_mismatch_that_one_rank_alone_can_see_is_explained_on_all(group):
    rank, x = group.rank(), torch.ones(4)
    with pytest.raises(MismatchError, match=r"recv_sizes \(1, 1, 1, 2\) on rank 3"):
        comm.all_to_all(x, recv_sizes=[1, 1, 1, 2] if rank == 3 else None, group=group)
    with pytest.raises(
        RuntimeError if rank == 2 else MismatchError, match=r"on rank 2, but its out"
    ):
        comm.all_to_all(x, out=torch.empty(4 + (rank == 2)), group=group)
    with pytest.raises(MismatchError, match=r"\(2, 0, 1, 1\) on rank 1"):
        comm.reduce_scatter(x, sizes=[2, 0, 1, 1] if rank == 1 else [1] * 4, group=group)
    assert count_ranks(group) == 4


def on_hosts(hosts, body, **options):
    def posed(rank):
        with pool.posing(hosts):
            count_ranks()
        return body(rank)

    return jobs.run(posed, len(hosts), **options)


def test_each_host_has_a_segment_unless_it_has_one_rank():
    held = on_hosts("aabcc", lambda rank: segments_of("self"))
    assert held[0] == held[1] != held[3] == held[4] and held[2] == [] and len(held[0]) == 1


@pytest.mark.parametrize("victim", [2, 3], ids=["gateway", "other"])
def test_a_rank_is_killed_in_the_middle(victim):
    def body(rank):
        x = torch.ones(1_000_000)
        if rank == victim:
            signal_self(signal.SIGKILL, 0.3)
        with raises_within(2.3, match=f"rank {victim} is gone" if rank > 1 else "is gone"):
            while True:
                comm.all_reduce(x)
        with raises_within(0.2, match="earlier call"):
            count_ranks()

    on_hosts("aabb", body, lost=[victim])


def test_a_stopped_host_times_out():
    def body(rank):
        if rank > 1:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGSTOP)
        with raises_within(3, match=["timeout of 1 s", "another host"][rank], after=0.8):
            count_ranks()

    on_hosts("aabb", body, timeout=1, lost=[2, 3])


@pytest.mark.parametrize("victim", [0, 1], ids=["gateway", "other"])
def test_ctrl_c_wakes_the_ranks_of_every_host(victim):
    def body(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if rank == victim:
            signal_self(signal.SIGINT, 0.2)
        if rank < 3:  # rank 3 stays away
            with raises_within(1.5, KeyboardInterrupt if rank == victim else RuntimeError):
                count_ranks()
        dist.barrier()

    on_hosts("aabc", body)
