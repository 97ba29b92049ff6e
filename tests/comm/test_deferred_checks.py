"""Calls on a device that are launched before their headers are compared: asynchronous ones, and
those whose ranks are on several hosts."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import anyshard
import gpus
import jobs
import oracle
from anyshard import _C, MismatchError, PeerError, Shard, comm
from oracle import Case
from pool import ACROSS_HOSTS, BACKENDS, GPU, on_device, on_ranks

EVERY_BACKEND = (*BACKENDS, *ACROSS_HOSTS)


@pytest.mark.internals
@pytest.mark.parametrize("name", Case.NAMES)
@on_ranks(3, transports=ACROSS_HOSTS)
def test_values_and_two_derivatives(group, name):
    for seed in range(8):
        oracle.check_gradients(Case(name, seed, 3, scale=1 if seed else 9001), group)


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2, transports=EVERY_BACKEND)
def test_a_rank_whose_input_needs_no_gradient_still_joins_backward(group, async_op):
    x = on_device(torch.ones(1)).requires_grad_(group.rank() == 0)
    y = comm.all_reduce(x, grad="sum", async_op=async_op, group=group)
    (y.wait() if async_op else y).sum().backward()
    # A rank that skipped backward would add its 100 to the other's gradient.
    assert comm.all_reduce(on_device(torch.full((1,), 100.0)), group=group).item() == 200
    assert group.rank() == 1 or x.grad.item() == 2


@on_ranks(2, transports=EVERY_BACKEND)
def test_an_async_maximum_in_place_learns_in_time_that_another_rank_needs_a_gradient(group):
    x = on_device(torch.tensor([[5.0, 2.0], [1.0, 2.0]][group.rank()]))
    y = x.requires_grad_(group.rank() == 0) * 1
    comm.all_reduce(y, "max", grad="local", out=y, async_op=True, group=group).wait()
    y.sum().backward()
    assert group.rank() == 1 or x.grad.tolist() == [1, 0.5]


@on_ranks(2, transports=ACROSS_HOSTS)
def test_the_host_waits_for_no_other_until_many_calls_are_unreviewed(group):
    x, waits = on_device(torch.ones(2)), []
    with torch.no_grad():
        for call in range(2):
            if group.rank() == 1:
                time.sleep(1)
            start = time.monotonic()
            for _ in range([1, 70][call] * 2):
                comm.split(x, group=group)  # it has a header, and needs no backend to finish
                waits.append(time.monotonic() - start)
    if group.rank() == 0:
        assert min(waits[0], waits[1] - waits[0]) < 0.5 < waits[-1]


@pytest.mark.internals
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(3, transports=EVERY_BACKEND)
def test_async_returns_and_computes_before_the_peer_arrives(group, dtype):
    x = on_device(torch.ones(3, 2, dtype=dtype))

    def issue():
        return [
            comm.all_reduce(x, "avg", async_op=True, group=group),
            comm.all_gather(x[: 2 - group.rank()], sizes=[2, 1, 0], async_op=True, group=group),
            comm.reduce_scatter(x, async_op=True, group=group),
            comm.all_to_all(x, recv_sizes=[1] * 3, async_op=True, group=group),
        ]

    for handle in issue():  # NCCL connects, and CUDA loads a kernel, on first use
        (handle.wait() * 2).sum().item()
    if group.rank() == 1:
        time.sleep(1.5)
    start, handles = time.monotonic(), issue()
    if group.rank() == 0:
        assert (x * 2).sum().item() == 12
        assert time.monotonic() - start < 1 and not any(h.is_completed() for h in handles)
    while not all(handle.is_completed() for handle in handles):
        time.sleep(0.01)
    assert_close([handle.wait() for handle in handles], [x, x, 3 * x[:1], x])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(3, transports=EVERY_BACKEND)
def test_large_async_calls_mix_with_the_users_own(group, dtype):
    for step in range(4):
        x = on_device(torch.full((200_001,), step + group.rank(), dtype=dtype))
        handles = [comm.all_reduce(x, op, async_op=True, group=group) for op in ("sum", "max")]
        theirs = on_device(torch.ones(50_000))
        dist.all_reduce(theirs, group=group)
        comm.all_reduce(x.clone(), async_op=True, group=group)  # its handle and input are dropped
        assert handles[1].wait().eq(step + 2).all() and handles[0].wait().eq(3 * step + 3).all()
        assert theirs.eq(3).all()


@on_ranks(3, transports=[GPU])
def test_wait_orders_the_stream_that_calls_it(group):
    producer, consumer = gpus.module.Stream(), gpus.module.Stream()
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.zeros(1 << 22, dtype=dtype, device=gpus.TYPE)
        gpus.module.synchronize()
        with gpus.module.stream(producer):
            gpus.stall()
            handle = comm.all_reduce(x.fill_(1), async_op=True, group=group)
        with gpus.module.stream(consumer):
            assert handle.wait().eq(3).all().item()


def across_hosts(body, ranks=2, **options):
    """On ranks of their own, since these leave their group unusable."""

    def as_a_device(rank):
        comm.transport()
        _C.force_aten_kernels(True)
        return body(rank)

    return jobs.run(as_a_device, ranks, "c10d", **options)


def test_a_rank_that_skips_backward_is_an_error_on_both():
    def body(rank):
        x = torch.ones(1, requires_grad=True)
        y = comm.all_reduce(x, grad="sum")
        with pytest.raises(MismatchError, match="all_reduce in the backward of call 1 on rank 0"):
            y.sum().backward() if rank == 0 else comm.all_reduce(100 * x, grad="sum")
        return x.grad

    assert across_hosts(body) == [None, None]


def test_backward_does_not_return_a_gradient_from_calls_that_disagree():
    def body(rank):
        x = torch.ones(1, requires_grad=True)
        both = [comm.sum_grad(x), comm.sum_grad(x)]
        loss = comm.all_reduce(both[rank], grad="sum").sum()  # the first call of backward agrees
        with pytest.raises(MismatchError, match="backward of call 1 on rank 0, and .* 2 on rank 1"):
            loss.backward()

    across_hosts(body)


def test_item_never_gives_a_mixture_of_two_tensors():
    def body(rank):
        x = anyshard.distribute(torch.arange(4.0), dist.DeviceMesh("cpu", [0, 1]), [Shard(0)])
        with pytest.raises(MismatchError, match=r"All ranks must call item\(\)"):
            (x.sum(), (100 * x).sum())[rank].item()

    across_hosts(body)


def test_a_disagreement_is_raised_by_a_later_call_and_retires_the_group():
    def body(rank):
        with torch.no_grad(), pytest.raises(MismatchError, match="unusable.*dim to agree"):
            comm.split(torch.ones(2, 2), rank)
            comm.all_gather(torch.ones(1))
        with pytest.raises(MismatchError, match="unusable"):
            comm.all_reduce(torch.ones(1))

    across_hosts(body)


@pytest.mark.parametrize("fault", ["op", "own sizes", "length"])
def test_wait_raises_a_disagreement_on_every_rank(fault):
    def body(rank):
        odd = {"op": {"op": "max"}, "own sizes": {"sizes": [1, 2]}, "length": {}}[fault]
        x = torch.ones(2000 if rank and fault == "length" else 2, dtype=torch.int64)
        comm.transport()
        handle = comm.reduce_scatter(x, async_op=True, **(odd if rank else {}))
        with pytest.raises(MismatchError, match="max on rank 1|sizes|shape to agree"):
            handle.wait()
        with pytest.raises(MismatchError, match="unusable"):
            comm.all_reduce(x)

    jobs.run(body, 2, "backend")


def test_with_check_on_nothing_goes_ahead_and_the_group_lives():
    def body(rank):
        os.environ["ANYSHARD_CHECK"] = "1"
        handle = comm.all_reduce(torch.ones(1 + rank), async_op=True)
        with pytest.raises(MismatchError, match="shape to agree"):
            handle.wait()
        return comm.all_reduce(torch.ones(())).item()

    assert across_hosts(body) == [2, 2]


@pytest.mark.parametrize("async_op", [False, True])
def test_a_dead_peer_ends_the_wait(async_op):
    def body(rank):
        comm.all_gather(torch.ones(1))
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        start = time.monotonic()
        with torch.no_grad(), pytest.raises(PeerError, match="gone"):
            result = comm.all_reduce(torch.ones(1), async_op=async_op)
            result.wait()
        return time.monotonic() - start

    assert across_hosts(body, lost=[1])[0] < 5
