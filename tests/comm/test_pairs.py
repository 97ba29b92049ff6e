"""comm.shift, send and recv."""

import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import anyshard
import pool
from anyshard import MismatchError, comm
from oracle import scrambled
from pool import BACKENDS, GATEWAYS, TRANSPORTS, on_device, on_ranks

CHANNELS = (*TRANSPORTS, "ours")
ANYWHERE = (*CHANNELS, *BACKENDS)
LARGE = 300_001  # floats: several times what a channel holds


def values(shape, seed, dtype=torch.float64):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def shifted(xs, by, wrap):
    sources = [(rank - by) % len(xs) if wrap else rank - by for rank in range(len(xs))]
    return [xs[s] if 0 <= s < len(xs) else xs[0].new_empty(0) for s in sources]


@pytest.mark.parametrize("transport", [*ANYWHERE, GATEWAYS, "ours gateways"])
@given(
    shapes=st.lists(
        st.lists(st.integers(0, 3), max_size=3) | st.just([LARGE]), min_size=1, max_size=4
    ),
    by=st.integers(-5, 5),
    wrap=st.booleans(),
    async_op=st.booleans(),
)
def test_shift_and_its_two_derivatives(transport, shapes, by, wrap, async_op):
    def derivatives(xs, ys, weights):
        loss = sum((w * y**3).sum() for w, y in zip(weights, ys, strict=True))
        loss = loss + 0 * sum((x**3).sum() for x in xs)
        first = torch.autograd.grad(loss, xs, create_graph=True)
        return first, torch.autograd.grad(sum((g**2).sum() for g in first), xs)

    def body(group):
        rank = group.rank()
        xs = [values(shape, seed).requires_grad_() for seed, shape in enumerate(shapes)]
        ys = shifted(xs, by, wrap)
        weights = [values(y.shape, 9 + seed) for seed, y in enumerate(ys)]
        first, second = derivatives(xs, ys, weights)
        x = xs[rank].detach().requires_grad_()
        y = comm.shift(scrambled(on_device(x)), by, wrap=wrap, group=group, async_op=async_op)
        y = (y.wait() if async_op else y).cpu()
        own_first, own_second = derivatives([x], [y], [weights[rank]])
        assert_close((y, own_first[0], own_second[0]), (ys[rank], first[rank], second[rank]))

    pool.run(body, len(shapes), transport)


@on_ranks(3, transports=ANYWHERE)
def test_a_pipeline_equals_one_process_whatever_the_order_of_its_backwards(group):
    rank, widths = group.rank(), [4, 7, 2, 3]
    weights = [values(widths[i : i + 2], i).requires_grad_() for i in range(3)]
    batches = [values((rows, 4), rows) for rows in (5, 0, 20_000)]
    for x in batches:
        (x @ weights[0] @ weights[1] @ weights[2]).square().sum().backward()

    own, losses = weights[rank].detach().requires_grad_(), []
    for x in batches:
        x = comm.recv(group_src=rank - 1, group=group) if rank else on_device(x)
        y = x @ on_device(own)
        out = comm.send(y, group_dst=rank + 1, group=group) if rank < 2 else y.square()
        assert rank == 2 or out.shape == (0,)
        losses.append(out.sum())
    # One backward takes the batches from last to first. A channel lets the ranks differ in that.
    for loss in losses if rank > 0 and pool.transport() in CHANNELS else [sum(losses)]:
        loss.backward()
    assert_close(own.grad, weights[rank].grad)


@on_ranks(2, transports=ANYWHERE)
def test_every_dtype_and_shape_comes_with_the_message(group):
    dtypes = [torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]
    sent = [values(shape, 0, dtype) for dtype in dtypes for shape in [(), (0, 2), (3, 1, 2)]]
    sent.append(torch.tensor([1j, 2]).conj())
    for x in sent:
        if group.rank() == 0:
            comm.send(on_device(x), group_dst=1, group=group)
        else:
            y = comm.recv(group_src=0, group=group)
            assert y.device.type == pool.device()
            assert_close(y.cpu(), x, rtol=0, atol=0)


@on_ranks(2, transports=ANYWHERE)
def test_receives_match_sends_in_order_however_they_are_waited_for(group):
    xs = [torch.full((length,), float(i)) for i, length in enumerate([LARGE, 3, 3, LARGE, 0])]
    if group.rank() == 0:
        handles = [comm.send(on_device(x), group_dst=1, group=group, async_op=True) for x in xs]
    else:
        handles = [comm.recv(group_src=0, group=group, async_op=True) for _ in xs]
    results = [handle.wait().cpu() for handle in reversed(handles)][::-1]
    assert all(handle.is_completed() for handle in handles)
    assert handles[0].wait() is handles[0].wait()
    assert_close(results, xs if group.rank() else [torch.empty(0)] * 5)


@on_ranks(3, transports=ANYWHERE)
def test_a_ring_of_large_sends_goes_on_while_each_rank_waits_to_receive(group):
    rank = group.rank()
    x = torch.full((LARGE,), float(rank), device=pool.device(), requires_grad=True)
    sending = comm.send(x, group_dst=(rank + 1) % 3, group=group, async_op=True)
    y = comm.recv(group_src=(rank - 1) % 3, group=group)
    ((rank + 1) * y.sum() + sending.wait().sum()).backward()
    assert y.eq((rank - 1) % 3).all() and x.grad.eq((rank + 1) % 3 + 1).all()


@on_ranks(2, transports=ANYWHERE)
def test_two_ranks_may_both_send_first(group):
    other = 1 - group.rank()
    comm.send(on_device(torch.full((LARGE,), other)), group_dst=other, group=group)
    assert comm.recv(group_src=other, group=group).eq(group.rank()).all()


@on_ranks(2, transports=CHANNELS)
def test_a_send_goes_on_while_its_rank_does_something_else(group):
    if group.rank() == 0:
        handle = comm.send(torch.ones(10 * LARGE), group_dst=1, group=group, async_op=True)
        assert not handle.is_completed()
    group.barrier().wait()
    if group.rank() == 1:
        assert comm.recv(group_src=0, group=group).sum() == 10 * LARGE
    group.barrier().wait()  # rank 0 is in here for the whole transfer
    if group.rank() == 0:
        while not handle.is_completed():
            time.sleep(0.001)


@pytest.mark.parametrize("transport", CHANNELS)
def test_only_the_two_ranks_take_part_even_in_a_groups_first_call(transport):
    def body(_):
        with pool.environment(ANYSHARD_TRANSPORT=transport.replace("ours", "shm")):
            backend = "anyshard" if transport == "ours" else None
            group = torch.distributed.new_group([0, 1, 2], backend=backend)
            rank = torch.distributed.get_rank()
            if rank == 1:
                comm.send(torch.arange(3), group_dst=2, group=group)
            result = comm.recv(group_src=1, group=group).tolist() if rank == 2 else None
            torch.distributed.barrier()
            torch.distributed.destroy_process_group(group)
            return result

    assert pool.run(body, 5, "shm") == [None, None, [0, 1, 2], None, None]


@on_ranks(3, transports=ANYWHERE)
def test_a_rank_whose_input_needs_no_gradient_still_returns_anothers(group):
    x = on_device(torch.ones(2)).requires_grad_(group.rank() == 0)
    y = comm.shift(x, group=group)
    assert y.requires_grad == (group.rank() < 2)
    if y.requires_grad:
        (y * (group.rank() + 4)).sum().backward()
    assert group.rank() > 0 or x.grad.tolist() == [5, 5]


@on_ranks(2, transports=["shm"])
def test_a_second_derivative_through_recv_is_refused_and_not_wrong(group):
    if group.rank() == 1:
        comm.recv(group_src=0, group=group).pow(3).sum().backward(create_graph=True)
        return
    x = torch.ones(2, requires_grad=True)
    sent = comm.send(x, group_dst=1, group=group)
    (g,) = torch.autograd.grad(sent.sum(), x, create_graph=True)
    assert g.tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="second derivative"):
        g.sum().backward()


@on_ranks(2, transports=ANYWHERE)
def test_an_invalid_argument_reaches_the_other_rank_and_the_two_stay_in_step(group):
    rank, x = group.rank(), on_device(torch.tensor(group.rank()))
    error, message = [(TypeError, "must be a tensor"), (MismatchError, "rank 0.*not list")][rank]
    with pytest.raises(error, match=message):
        comm.shift(x if rank else [1], group=group)
    with pytest.raises(error, match=message):
        comm.recv(group_src=0, group=group) if rank else comm.send([1], group_dst=1, group=group)
    with pytest.raises(ValueError, match="group_dst is 2, but the group has 2 ranks"):
        comm.send(x, group_dst=2, group=group)
    with pytest.raises(TypeError, match="group_src must be an int"):
        comm.recv(group_src=None, group=group)
    assert comm.shift(x, group=group).item() == 1 - rank


@on_ranks(2, transports=["shm"])
def test_a_gradient_that_could_never_arrive_is_an_error(group):
    if group.rank() == 1:
        comm.shift(torch.ones(1, dtype=torch.int64), group=group)
        return
    with pytest.raises(MismatchError, match="dtype that has no gradient"):
        comm.shift(torch.ones(1, requires_grad=True), group=group)


@on_ranks(2, transports=["shm"])
def test_traces_the_profiler_devices_and_compiled_callers(group):
    x = torch.ones(3 + group.rank(), requires_grad=True)
    with anyshard.trace() as t, torch.profiler.profile() as profiler:
        comm.shift(x, group=group).sum().backward()
    sizes = [16, 12][:: 1 - 2 * group.rank()]
    assert [(call.name, call.received_bytes) for call in t.calls] == [("shift", n) for n in sizes]
    assert [event.name for event in profiler.events()].count("anyshard:shift") == 2
    doubled = torch.compile(lambda x: comm.shift(2 * x, group=group) + 1, backend="eager")
    assert doubled(x).tolist() == [3] * (4 - group.rank())
    comm.send(x.detach(), group_dst=1 - group.rank(), group=group)
    assert comm.recv(group_src=1 - group.rank(), device="meta", group=group).is_meta


def test_without_a_process_group_a_rank_is_its_own_neighbour():
    x = torch.rand(LARGE, requires_grad=True)
    y = comm.shift(x)
    assert torch.equal(x, y) and y.data_ptr() != x.data_ptr()
    comm.send(2 * y, group_dst=0, async_op=True)
    assert torch.equal(comm.recv(group_src=0), 2 * x)
    (y.sum() + comm.shift(x, wrap=False).sum()).backward()
    assert x.grad.eq(1).all()
