"""Each of the stand-in's traps catches a planted fault, and lets the mended program through."""

import ctypes
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import gpus
import jobs
from gpus import TYPE

stand_in = pytest.importorskip("stand_in") if gpus.IS_STAND_IN else None
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not stand_in, reason="tests the stand-in")]


def ones(length=4):
    return torch.ones(length, device=TYPE)


def test_each_thread_has_its_own_current_device():
    with torch.accelerator.device_index(3), ThreadPoolExecutor() as threads:
        assert (ones().device.index, threads.submit(ones).result().device.index) == (3, 0)


def test_each_device_has_its_own_generator():
    torch.manual_seed(0)
    first, second, other = (torch.rand(3, device=f"{TYPE}:{i}").tolist() for i in (1, 1, 2))
    assert first == other != second
    with pytest.raises(RuntimeError, match="device type for generator but found 'cpu'"):
        ones().normal_(generator=torch.Generator())


def test_backward_runs_on_autograds_own_thread():
    x, threads = ones().requires_grad_(), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    with torch.autograd.set_multithreading_enabled(True):
        x.sum().backward()
    assert len(threads) == 1 and threads != [threading.get_ident()]


def test_devices_do_not_mix():
    for other in (torch.ones(4), ones().to(f"{TYPE}:1")):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            ones() + other
    assert (ones() + torch.tensor(1))[torch.tensor([0])].tolist() == [2]


def test_the_host_cannot_read_its_memory():
    def read(pipe):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        for x in (torch.ones(4), ones()):
            pipe.send(ctypes.c_float.from_address(x.data_ptr()).value)

    with jobs.started(read, 1) as (pipe,):
        assert pipe.recv() == 1
        with pytest.raises(EOFError):
            pipe.recv()


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_wait_gives_a_wrong_value(waits):
    x, side = ones(), gpus.module.Stream()
    torch.accelerator.synchronize()
    with stand_in.lagging(5):
        with side:
            x.add_(1)
        if waits:
            torch.accelerator.current_stream().wait_stream(side)
        assert x.tolist() == [1 + waits] * 4
    side.synchronize()


@pytest.mark.parametrize("records", [False, True])
def test_a_block_that_is_freed_too_early_gives_a_wrong_value(records):
    x, side = ones(), gpus.module.Stream()
    torch.accelerator.synchronize()
    with stand_in.lagging(5):
        with side:
            y = x * 2
        if records:
            x.record_stream(side)
        del x
        assert torch.full((4,), 7.0, device=TYPE).sum().item() == 28
        with side:
            assert (y.tolist() == [2] * 4) == records


def test_pinned_memory_is_filled_late():
    pinned = torch.zeros(4).pin_memory()
    with stand_in.lagging(5):
        assert pinned.copy_(ones(), non_blocking=True).sum() == 0
        torch.accelerator.synchronize()
    assert pinned.sum() == 4


def test_a_kernels_error_comes_with_the_next_wait():
    y = ones()[torch.tensor([9], device=TYPE)]
    with pytest.raises(RuntimeError, match="device failed: index 9 is out of bounds"):
        y.item()


def poll(_):
    event = torch.accelerator.current_stream().record_event()
    while not event.query():
        pass


WAITS = {
    "arithmetic": (0, lambda x: (x @ x).exp().backward()),
    "a copy that does not block": (0, lambda x: torch.ones(2).to(x.device, non_blocking=True)),
    "a copy that does": (1, lambda x: torch.tensor([1, 2], device=x.device)),
    "item": (1, lambda x: x.sum().item()),
    "tolist": (1, torch.Tensor.tolist),
    "a mask": (1, lambda x: x[x > 0]),
    "nonzero": (1, torch.nonzero),
    "synchronize": (1, lambda _: torch.accelerator.synchronize()),
    "polling": (1, poll),
}


@pytest.mark.parametrize("name", WAITS)
def test_each_wait_of_the_host_is_counted(name):
    with gpus.counting_waits() as waits:
        WAITS[name][1](ones().requires_grad_())
        assert waits() == WAITS[name][0]
    torch.accelerator.synchronize()


def outcomes(body, ranks):
    """Each rank's result or its error's message. What would hang fails after a second."""

    def caught(rank):
        try:
            result = body(rank)
            torch.accelerator.synchronize()
            return result
        except RuntimeError as error:
            return str(error)

    return jobs.run_on_gpus(caught, ranks, timeout=1)


def batch(*messages):
    for work in dist.batch_isend_irecv([dist.P2POp(*each) for each in messages]):
        work.wait()


def test_a_communicator_is_made_at_first_use_by_all_ranks():
    def body(rank, prepared):
        x = ones() * rank
        if prepared:
            dist.all_reduce(ones())
        if rank < 2:
            batch((dist.irecv if rank else dist.isend, x, 1 - rank))
        return x.sum().item()

    *pair, third = outcomes(lambda rank: body(rank, False), 3)
    assert all("waits for rank 2 to make the communicator" in x for x in pair) and third == 8
    assert outcomes(lambda rank: body(rank, True), 3) == [0, 0, 8]


def test_a_first_send_holds_the_host_and_a_later_one_does_not():
    def ring(rank):
        dist.isend(ones(), (rank + 1) % 3)
        dist.recv(ones(), (rank - 1) % 3)

    def late_receiver(rank):
        dist.group.WORLD.set_timeout(dist.default_pg_timeout)
        dist.all_reduce(ones())  # a batch would have its communicator, but no connection yet
        held = []
        for _ in range(2):
            dist.barrier()
            time.sleep(0.6 * rank)
            start = time.monotonic()
            batch((dist.irecv if rank else dist.isend, ones(), 1 - rank))
            held.append(time.monotonic() - start > 0.3)
        return held

    assert all("holds the host" in x for x in outcomes(ring, 3))
    assert outcomes(late_receiver, 2)[0] == [True, False]


def test_launches_must_match_in_order():
    def collectives(rank):
        calls = [lambda: dist.all_reduce(ones()), lambda: dist.broadcast(ones(), 0)]
        dist.all_reduce(ones())
        for call in calls[:: -1 if rank else 1]:
            call()

    def both_send_first(rank):
        for send in (rank == 0, rank == 1):  # connects both directions
            (dist.send if send else dist.recv)(ones(), 1 - rank)
        dist.isend(ones(), 1 - rank)
        dist.recv(ones(), 1 - rank)

    def tags_do_not_count(rank):
        xs = [ones() * rank + tag for tag in range(2)]
        for tag in (1, 0) if rank else (0, 1):
            (dist.recv if rank else dist.send)(xs[tag], 1 - rank, tag=tag)
        return [x[0].item() for x in xs]

    assert any("the launches do not match" in x for x in outcomes(collectives, 2))
    assert all("NCCL would hang" in x for x in outcomes(both_send_first, 2))
    assert outcomes(tags_do_not_count, 2) == [[0, 1], [1, 0]]


def test_two_ranks_on_one_device_are_refused():
    def body(_):
        dist.all_reduce(torch.ones(1, device=f"{TYPE}:0"))

    assert all("Duplicate GPU detected: rank 0 and rank 1" in x for x in outcomes(body, 2))


def test_an_asynchronous_collective_needs_its_wait_and_reduces_as_nccl():
    def body(rank):
        x = ones()
        dist.all_reduce(x)
        with stand_in.lagging(5):
            work = dist.all_reduce(x, async_op=True)
            early = x[0].item()
            work.wait()
            late = x[0].item()
        dist.all_reduce(x.fill_(torch.nan if rank else 5), dist.ReduceOp.MAX)
        with pytest.raises(ValueError, match="data type is not supported"):
            dist.all_reduce(x.short())
        return early, late, x[0].item()

    assert outcomes(body, 2) == [(2, 4, 5)] * 2
