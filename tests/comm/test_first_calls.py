"""What only a device can get wrong: a first call, which on NCCL connects the ranks and holds the
host until they come, and autograd's own thread."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import gpus
import jobs
from anyshard import MismatchError, comm, vocab

pytestmark = pytest.mark.gpu


def filled(length, value):
    return torch.full((length,), float(value), device=gpus.TYPE)


def until_connected(step):
    """Repeats `step` until it has left the host alone on all ranks, and then once more."""
    for _ in range(500):
        with gpus.counting_waits() as waits:
            check = step()
            count = torch.tensor([waits()])
        check()
        if comm.all_reduce(count).item() == 0:
            return step()()
        time.sleep(0.02)
    raise AssertionError("the messages still go through the host")


@gpus.needs_nccl
def test_a_shift_in_which_one_rank_neither_sends_nor_receives():
    def body(rank):
        def step():
            x = filled([3, 0, 0][rank], 7).requires_grad_()
            y = comm.shift(x)
            (y * 2).sum().backward()
            return lambda: assert_close((y, x.grad), (filled([0, 3, 0][rank], 7), x * 0 + 2))

        until_connected(step)

    jobs.run_on_gpus(body, 3)


@gpus.needs_nccl
@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_ring_of_asynchronous_sends_and_receives(ranks, is_eager):
    def body(rank):
        if is_eager:  # as `device_id` does
            device = filled(0, 0).device
            dist.group.WORLD._get_backend(device).eager_connect_single_device(device)

        def step():
            x = filled(100_000, rank)
            sending = comm.send(x, group_dst=(rank + 1) % ranks, async_op=True)
            receiving = comm.recv(group_src=(rank - 1) % ranks, async_op=True)
            sending.wait()
            x.fill_(-1)  # which must wait for no receiver, and spoil no message

            def check():
                assert x[0].item() == -1
                assert receiving.wait().eq((rank - 1) % ranks).all()

            return check

        until_connected(step)

    jobs.run_on_gpus(body, ranks)


@gpus.needs_nccl
def test_messages_keep_apart_from_the_users_own_and_outlive_their_sender():
    def body(rank):
        group = dist.new_group()

        def step():
            y = comm.shift(filled(3, rank), group=group)
            return lambda: assert_close(y, filled(3, 1 - rank))

        until_connected(step)
        if rank == 0:
            comm.send(filled(3, 1), group_dst=1, group=group)
            dist.send(filled(5, 2), 1, group=group)
            dist.destroy_process_group(group)
            return
        dist.recv(theirs := filled(5, 0), 0, group=group)
        time.sleep(0.5)
        assert_close((comm.recv(group_src=0, group=group), theirs), (filled(3, 1), filled(5, 2)))

    jobs.run_on_gpus(body, 2)


@gpus.needs_nccl
@pytest.mark.parametrize("for_the_cpu", ["", "cpu:anyshard,"], ids=["NCCL alone", "beside ours"])
def test_a_group_without_gloo(for_the_cpu):
    def body(rank):
        group = dist.new_group(backend=f"{for_the_cpu}{gpus.TYPE}:nccl")

        def step():
            y = comm.shift(filled(3, rank), group=group)
            return lambda: assert_close(y, filled(3, 1 - rank))

        until_connected(step)
        logits, own = filled(2, 0)[None].requires_grad_(), filled(1, rank).long()
        with pytest.raises(MismatchError, match="same indices"):
            vocab.cross_entropy(logits, own, group=group).backward()
        dist.destroy_process_group(group)

    jobs.run_on_gpus(body, 2)


def test_a_first_message_that_is_taken_after_its_sender_has_left():
    def body(rank):
        group = dist.new_group()
        assert comm.shift(torch.ones(1), group=group).item() == 1
        if rank == 0:
            comm.send(filled(3, 1), group_dst=1, group=group)
            dist.destroy_process_group(group)
            del group
        dist.barrier()
        return comm.recv(group_src=0, group=group).tolist() if rank else None

    assert jobs.run_on_gpus(body, 2) == [None, [1, 1, 1]]


def test_a_second_derivative_keeps_its_order_whatever_each_rank_did_before():
    @torch.enable_grad()
    def make_nodes(x, count):
        for _ in range(count):
            x.neg()

    def loss_of(x, total):
        first = total(x.sin()).square().sum()
        (grad,) = torch.autograd.grad(first, x, create_graph=True)
        return total(x.cos()[:2]).square().sum() + grad.square().sum()

    def body(rank):
        x, plain = filled(3, 1).requires_grad_(), torch.ones(3, requires_grad=True)
        # Each thread numbers its own nodes: on rank 1 autograd's gets ahead of this one.
        y = x.clone()
        y.register_hook(lambda _: make_nodes(x, 300 * rank))
        torch.autograd.grad(y.sum(), x)
        make_nodes(x, 100)
        loss_of(x, lambda y: comm.all_reduce(y, grad="sum") / 2).backward()
        loss_of(plain, lambda y: y).backward()
        assert_close(x.grad.cpu(), plain.grad)

    jobs.run_on_gpus(body, 2)


def waiting_backward(rank):
    x = filled(3, 1).requires_grad_()
    y = comm.all_reduce(x, grad="sum")
    if rank == 0:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    return x, y.sum()


@pytest.mark.parametrize("on_autograds_thread", [False, True])
def test_ctrl_c_reaches_a_backward_that_waits(on_autograds_thread):
    def body(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _, loss = waiting_backward(rank)
        torch.autograd.set_multithreading_enabled(on_autograds_thread)
        start = time.monotonic()
        if rank == 0:
            with pytest.raises(KeyboardInterrupt):
                loss.backward()
            took = time.monotonic() - start
            time.sleep(0.1)  # there is no second one
            return took

    assert 0.2 < jobs.run_on_gpus(body, 2)[0] < 1.3


def test_ctrl_c_in_a_backward_that_never_waits_comes_at_its_end():
    def body(_):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = filled(3, 1).requires_grad_()
        x.register_hook(lambda _: os.kill(os.getpid(), signal.SIGINT) or time.sleep(0.1))
        loss = comm.all_reduce(x, grad="local").sum()
        with pytest.raises(KeyboardInterrupt), torch.autograd.set_multithreading_enabled(True):
            loss.backward()
            for _ in range(100):
                time.sleep(0.01)
        return x.grad.tolist()

    assert jobs.run_on_gpus(body, 2) == [[1] * 3] * 2


@pytest.mark.parametrize("case", ["a handler of the user's", "a backward on another thread"])
def test_a_signal_that_is_not_for_the_backward_leaves_it_alone(case):
    def body(rank):
        heard, is_own = [], case.startswith("a handler")
        handler = (lambda *_: heard.append(True)) if is_own else signal.default_int_handler
        signal.signal(signal.SIGINT, handler)
        x, loss = waiting_backward(rank)
        torch.autograd.set_multithreading_enabled(True)
        time.sleep(rank)
        if is_own or rank:
            loss.backward()
        else:
            done = threading.Event()
            threading.Thread(target=lambda: (loss.backward(), done.set())).start()
            with pytest.raises(KeyboardInterrupt):
                done.wait()
            heard.append(done.wait(30))
        return x.grad.tolist(), heard

    assert jobs.run_on_gpus(body, 2) == [([2] * 3, [True]), ([2] * 3, [])]
