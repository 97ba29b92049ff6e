"""Whatever the other rank of a pair does, nobody hangs. The times are promises of the API."""

import gc
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import jobs
import pool
from anyshard import comm
from test_faults import count_ranks, raises_within, segments_of, signal_self

KINDS = {"shm": ("shm", "gloo"), "c10d": ("c10d", "gloo"), "ours": ("shm", "anyshard")}
kinds = pytest.mark.parametrize("kind", KINDS)


def run(body, ranks, kind, **options):
    return jobs.run(body, ranks, KINDS[kind][0], backend=KINDS[kind][1], **options)


def greet(rank):
    comm.shift(torch.tensor(rank))


@kinds
@pytest.mark.parametrize("when", ["before any message", "before a call", "in the middle"])
def test_a_rank_is_gone(kind, when):
    def body(rank):
        x = torch.ones(1_000_000)
        if when != "before any message":
            greet(rank)
        if rank == 1:
            signal_self(signal.SIGKILL, 0.2)
            time.sleep(0 if when == "in the middle" else 9)
        with raises_within(2.2, match="rank 1 is gone|rank [02] was interrupted or failed"):
            while True:
                comm.shift(x)
        with raises_within(0.2, match="earlier call"):
            count_ranks()

    run(body, 3, kind, lost=[1])


@kinds
def test_a_small_send_to_a_dead_rank_is_an_error(kind):
    def body(rank):
        greet(rank)
        if rank == 1:
            time.sleep(0.05)
            os._exit(0)
        time.sleep(0.4)
        with raises_within(2, match="rank 1 is gone"):
            comm.send(torch.ones(1), group_dst=1)

    run(body, 2, kind, lost=[1])


@kinds
def test_a_rank_may_exit_as_soon_as_its_send_returns(kind):
    def body(rank):
        if rank == 0:
            comm.send(torch.ones(200_000), group_dst=1)
            comm.send(torch.arange(3), group_dst=1)
            os._exit(0)
        assert comm.recv(group_src=0).sum() == 200_000
        time.sleep(0.3)
        return comm.recv(group_src=0).tolist()

    assert run(body, 2, kind, lost=[0]) == [[0, 1, 2]]


@kinds
@pytest.mark.parametrize("first", [False, True], ids=["later call", "first call"])
def test_a_rank_that_stays_away_times_out(kind, first):
    def body(rank):
        if not first:
            greet(rank)
        if rank == 0:
            with raises_within(2, match="rank 1 did not arrive.* 0.5 s", after=0.4):
                comm.recv(group_src=1)
            with raises_within(0.2):
                comm.send(torch.ones(1), group_dst=1)

    run(body, 2, kind, timeout=0.5)


@kinds
def test_an_idle_channel_outlasts_the_timeout(kind):
    def body(rank):
        greet(rank)
        time.sleep(1.2)
        greet(rank)

    run(body, 2, kind, timeout=1)


@kinds
@pytest.mark.parametrize("where", ["call", "backward", "wait", "a collective"])
def test_ctrl_c(kind, where):
    def body(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        count_ranks()
        y = comm.shift(torch.ones((), requires_grad=True))
        if rank == 0:
            signal_self(signal.SIGINT, 0.2)
            with raises_within(1.2, KeyboardInterrupt):
                if where == "backward":
                    y.backward()
                if where == "a collective":
                    count_ranks()
                handle = comm.recv(group_src=1, async_op=where == "wait")
                handle.wait()
        if where != "wait":
            with raises_within(2):
                comm.recv(group_src=1 - rank)
        elif rank == 0:  # only the wait was interrupted, and the call goes on
            comm.send(torch.tensor(7), group_dst=1)
            assert handle.wait() == 7
        else:
            comm.send(comm.recv(group_src=0), group_dst=0)

    run(body, 2, kind)


@pytest.mark.parametrize("transport", ["shm", "c10d"])
@pytest.mark.parametrize("call", ["all_reduce", "send", "recv from any"])
def test_the_backend_names_a_death_and_fails_at_once_afterwards(transport, call):
    def body(rank):
        greet(rank)
        if rank == 1:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        x = torch.ones(1)
        with raises_within(2, match="is gone|was interrupted or failed"):
            if call == "all_reduce":
                dist.all_reduce(x, async_op=True).get_future().wait()
            dist.send(x, 1) if call == "send" else dist.recv(x)
        with raises_within(0.2, match="earlier call"):
            dist.barrier()

    jobs.run(body, 3, transport, lost=[1], backend="anyshard")


def test_the_backend_notices_a_death_on_another_host_before_any_message():
    def body(rank):
        with pool.posing("aabb"):
            group = dist.new_group(backend="anyshard")
            dist.barrier()
            if rank == 3:
                time.sleep(0.1)
                os._exit(0)
            if rank == 1:
                with raises_within(2, match="rank 3 is gone"):
                    dist.recv(torch.ones(1), 3, group)

    jobs.run(body, 4, lost=[3])


def test_the_backends_timeouts_and_ctrl_c():
    def body(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        groups = [dist.new_group(timeout=timedelta(seconds=s)) for s in (0.3, 60, 60, 60, 60)]
        if rank == 1:
            return
        with raises_within(1.5, match="rank 1 did not arrive", after=0.25):
            dist.broadcast(torch.ones(1), 1, groups[0])
        with raises_within(1.5, match="0.2 s"):
            groups[1].barrier(timeout=timedelta(seconds=0.2)).wait()
        with raises_within(1.5, match="0.2 s"):
            dist.irecv(torch.ones(1), 1, groups[2]).wait(timedelta(seconds=0.2))
        for call in (
            lambda: dist.barrier(groups[3]),
            lambda: dist.recv(torch.ones(1), 1, groups[4]),
        ):
            signal_self(signal.SIGINT, 0.1)
            with raises_within(1.1, KeyboardInterrupt):
                call()

    jobs.run(body, 2, backend="anyshard")


def test_on_the_backend_a_channel_needs_no_store_and_a_stated_amount_of_memory():
    def body(rank):
        def held():
            (name,) = segments_of("self")
            paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
            path = next(p for p in paths if os.path.exists(p) and os.readlink(p) == name)
            return os.stat(path).st_blocks * 512

        store = dist.group.WORLD.get_group_store()
        before, keys = held(), store.num_keys()
        dist.barrier()
        if rank < 2:
            x = torch.ones(5_000_000)
            dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        dist.barrier()
        return held() - before, store.num_keys() - keys

    assert jobs.run(body, 3, "shm", backend="anyshard") == [(516 << 10, 0)] * 3


@pytest.mark.internals
@kinds
def test_channels_leave_no_descriptor_or_thread(kind):
    def usage():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def body(rank):
        for step in range(8):
            if step == 2:
                before = usage()
            group = dist.new_group()
            comm.shift(torch.ones(100_000), group=group)
            dist.barrier()
            dist.destroy_process_group(group)
            del group
        assert all(now <= then for now, then in zip(usage(), before, strict=True))

    run(body, 2, kind)


@kinds
def test_destroying_a_group_ends_its_pending_receives_and_a_forked_worker_is_no_rank(kind):
    def body(rank):
        group = dist.new_group()
        comm.shift(torch.ones(1), group=group)
        if (child := os.fork()) == 0:
            try:
                comm.shift(torch.ones(1), group=group)
            except RuntimeError as error:
                os._exit("forked process" not in str(error))
        assert os.waitpid(child, 0)[1] == 0
        if rank == 0:
            handle = comm.recv(group_src=1, group=group, async_op=True)
            dist.destroy_process_group(group)
            del group
            with pytest.raises(RuntimeError, match="destroyed"):
                handle.wait()
        dist.barrier()

    run(body, 2, kind)
