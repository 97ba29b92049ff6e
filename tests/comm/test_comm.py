"""What the collectives compute."""

import functools
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import anyshard
import oracle
import pool
from anyshard import comm
from oracle import Case

on_ranks = functools.partial(pool.on_ranks, transports=pool.ROUTES)
seeds = st.integers(0, 2**31)
NAN = float("nan")


@pytest.mark.parametrize("transport", pool.EVERYWHERE)
@pytest.mark.parametrize("name", Case.NAMES)
@given(seed=seeds, ranks=st.integers(1, 4), scale=st.sampled_from([1, 1, 1, 300, 9001]))
def test_values_and_two_derivatives_match_one_process(name, transport, seed, ranks, scale):
    def body(group):
        oracle.check_values(Case(name, seed, ranks, scale), group, torch.float32, strided=True)
        oracle.check_gradients(Case(name, seed, ranks, scale), group)

    pool.run(body, ranks, transport)


@pytest.mark.parametrize("name", Case.NAMES)
@pytest.mark.parametrize("check", ["0", "1"])
@on_ranks(3, transports=["shm"])
def test_the_path_of_other_devices(group, name, check):
    with oracle.aten_kernels(), pool.environment(ANYSHARD_CHECK=check):
        for seed in range(8):
            oracle.check_gradients(Case(name, seed, 3, scale=1 if seed else 9001), group)


@on_ranks(3)
def test_every_dtype_moves_bit_for_bit(group):
    dtypes = "bool uint8 int8 int16 uint16 int32 int64 float8_e4m3fn float8_e5m2 float16 bfloat16"
    rank, sizes = group.rank(), [3, 0, 2]
    for name in [*dtypes.split(), "float32", "float64", "complex64", "complex128"]:
        dtype = getattr(torch, name)
        bits = torch.randint(2 if name == "bool" else 256, (2, 5, dtype.itemsize)).byte()
        whole = bits.view(dtype).squeeze(-1)
        piece = comm.scatter(whole if rank == 1 else None, 1, sizes=sizes, group_src=1, group=group)
        swapped = comm.all_to_all(piece, 0, 1, sizes=[2, 0, 0], group=group)
        for result in (
            comm.all_gather(piece, 1, group=group),
            comm.all_gather(comm.split(whole, 1, group=group), 1, group=group),
            comm.broadcast(comm.gather(piece, 1, group=group), group=group),
            comm.all_gather_list(swapped, group=group)[0],
        ):
            assert result.dtype == dtype
            assert torch.equal(result.unsqueeze(-1).view(torch.uint8), bits)


@pytest.mark.parametrize("length", [37, 100_003])
@on_ranks(2, 3, transports=pool.TRANSPORTS)
def test_reductions_run_in_rank_order_and_in_float32(group, length):
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.complex64):
        xs = [torch.randn(length, dtype=dtype) for _ in range(group.size())]
        wide = torch.promote_types(dtype, torch.float32)
        expected = sum(x.to(wide) for x in xs).to(dtype)
        assert torch.equal(comm.all_reduce(xs[group.rank()], group=group), expected)


@on_ranks(3)
def test_integer_and_bool_reductions(group):
    for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool):
        xs = torch.randint(0 if dtype == torch.bool else -100, 100, (3, 700))
        xs = xs > 70 if dtype == torch.bool else xs.to(dtype)
        expected = {"sum": xs[0] + xs[1] + xs[2], "max": xs.amax(0), "min": xs.amin(0)}
        for op, values in expected.items():
            assert torch.equal(comm.all_reduce(xs[group.rank()], op, group=group), values)


@on_ranks(2)
def test_nan_propagates_from_either_rank(group):
    for op in oracle.OPS:
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
            for nan_rank in (0, 1):
                x = torch.tensor([NAN if group.rank() == nan_rank else 1.0], dtype=dtype)
                assert comm.all_reduce(x, op, group=group).isnan().all()


@on_ranks(2)
def test_a_reduce_op_serves_as_op(group):
    x = torch.tensor([1.0 + group.rank()])
    ops = dist.ReduceOp
    for op, value in [(ops.SUM, 3), (ops.AVG, 1.5), (ops.MAX, 2), (ops(ops.MIN), 1)]:
        assert comm.all_reduce(x, op, group=group).item() == value


@on_ranks(3)
def test_empty_pieces(group):
    rank = group.rank()
    assert comm.all_gather(torch.empty(0, 3), group=group).shape == (0, 3)
    x = torch.full((0 if rank == 1 else 1, 3), rank)
    assert comm.all_gather(x, group=group).tolist() == [[0, 0, 0], [2, 2, 2]]


@pytest.mark.parametrize("nothing", [None, torch.empty(0)], ids=["None", "empty"])
@on_ranks(3)
def test_a_rank_with_nothing_learns_dtype_and_shape(group, nothing):
    for idle in range(3):
        x = nothing if group.rank() == idle else torch.ones(2, 5, dtype=torch.int64)
        whole, sizes = comm.all_gather(x, return_sizes=True, group=group)
        assert_close(whole, torch.ones(4, 5, dtype=torch.int64))
        assert sizes == [0 if rank == idle else 2 for rank in range(3)]
        gathered = comm.gather(x, -1, group_dst=idle, group=group)
        assert gathered.shape == (2, 10 if group.rank() == idle else 0)


@on_ranks(3)
def test_scalars_gather_to_a_vector(group):
    x = torch.tensor(float(group.rank()), requires_grad=True)
    whole = comm.all_gather(x, grad="local", group=group)
    (whole * torch.tensor([5.0, 6.0, 7.0])).sum().backward()
    assert whole.tolist() == [0, 1, 2]
    assert_close(x.grad, torch.tensor(5.0 + group.rank()))


@on_ranks(2)
def test_a_list_of_unrelated_shapes(group):
    tensors = [torch.arange(6.0).view(2, 3), torch.arange(4.0).view(4, 1)]
    x = tensors[group.rank()].clone().requires_grad_()
    gathered = comm.all_gather_list(x, grad="sum", group=group)
    assert_close(gathered, tensors)
    gathered[1].sum().backward()
    assert_close(x.grad, torch.full_like(x, 2 * group.rank()))


@on_ranks(2)
def test_zigzag_runs(group):
    piece = comm.split(torch.arange(8), sizes=[2, 4, 2, 0], group=group)
    assert piece.tolist() == [[0, 1, 6, 7], [2, 3, 4, 5]][group.rank()]
    assert comm.all_gather(piece, sizes=[2, 4, 2, 0], group=group).tolist() == list(range(8))
    many = [1, 2] * 500  # more than a header holds
    whole = torch.arange(1500)
    assert_close(
        comm.all_gather(comm.split(whole, sizes=many, group=group), sizes=many, group=group), whole
    )


@on_ranks(2)
def test_all_to_all_returns_what_arrived(group):
    sizes = [[1, 3], [0, 2]][group.rank()]
    x = torch.arange(sum(sizes)) + 10 * group.rank()
    y, arrived = comm.all_to_all(x, sizes=sizes, return_sizes=True, group=group)
    assert (y.tolist(), arrived) == [([0], [1, 0]), ([1, 2, 3, 10, 11], [3, 2])][group.rank()]


@on_ranks(2)
def test_lazy_conjugates_and_negations_are_resolved(group):
    x = torch.tensor([1 + 2j])
    assert comm.all_gather(x.conj(), group=group).tolist() == [1 - 2j] * 2
    assert comm.all_reduce(x.conj().imag, group=group).tolist() == [-4]


@on_ranks(2)
def test_one_loss_on_both_ranks_gets_the_single_process_gradient(group):
    x = torch.tensor([1.0 + group.rank()], requires_grad=True)
    comm.all_reduce(x, grad="local", group=group).square().sum().backward()
    assert x.grad.tolist() == [6]


@on_ranks(3)
def test_backward_through_a_rank_that_passed_none(group):
    x = torch.arange(5.0, requires_grad=True) if group.rank() == 1 else None
    comm.scatter(x, group_src=1, group=group).square().sum().backward()
    comm.broadcast(x, group_src=1, grad="sum", group=group).sum().backward()
    comm.all_gather(x, grad="sum", group=group).sum().backward()
    comm.gather(x, group=group).sum().backward()
    if x is not None:
        assert_close(x.grad, 2 * x + 3 + 3 + 1)


@pytest.mark.parametrize("name", Case.NAMES)
@on_ranks(3)
def test_only_one_rank_needs_a_gradient(group, name):
    for seed in range(4):
        case, rank = Case(name, seed, 3), group.rank()
        xs = case.inputs()
        x = None if xs[rank] is None else xs[rank].clone().requires_grad_(rank == case.root)
        case.call(x, group).square().sum().backward()
        wanted = xs[case.root].requires_grad_()
        ys = case.expected(xs)
        sum(y.square().sum() for y in (ys[:1] if case.shared_loss else ys)).backward()
        if rank == case.root:
            assert_close(x.grad, wanted.grad)


@pytest.mark.parametrize("name", ["all_gather", "all_reduce", "reduce_scatter", "all_to_all"])
@on_ranks(1, 3)
def test_out_and_async(group, name):
    for seed in range(12):
        case = Case(name, seed, group.size(), scale=9001 if seed < 3 else 1)
        xs = case.inputs()
        x, expected = xs[group.rank()], case.expected(xs)[group.rank()]
        plain, strided = torch.empty_like(expected), oracle.scrambled(torch.empty_like(expected))
        handles = [case.call(x, group, out=out, async_op=True) for out in (None, plain, strided)]
        direct = torch.empty_like(expected)
        assert case.call(x, group, out=direct) is direct
        assert all(handle.is_completed() for handle in handles)  # calls finish in order
        assert handles[2].wait() is strided
        assert handles[1].wait() is handles[1].wait() is plain
        assert_close([handles[0].wait(), plain, strided, direct], [expected] * 4)

        def through_out(x, group, case=case, expected=expected):
            return Case.call(case, x, group, out=torch.empty_like(expected), async_op=True).wait()

        case.call = through_out
        oracle.check_gradients(case, group)


@pytest.mark.parametrize("length", [5, 200_001])
@on_ranks(2, 3)
def test_out_may_overlap_x(group, length):
    ranks, rank = group.size(), group.rank()
    x = torch.arange(float(length)) + rank
    version = x._version
    assert comm.all_reduce(x, "max", out=x, group=group) is x
    assert x._version > version
    assert_close(x, torch.arange(float(length)) + ranks - 1)
    whole = torch.arange(float(ranks * length)) * (rank + 1)
    comm.all_gather(whole[:length], out=whole, group=group)
    assert_close(whole, torch.cat([torch.arange(float(length)) * (r + 1) for r in range(ranks)]))


@on_ranks(2)
def test_an_in_place_maximum_is_differentiable(group):
    x = torch.tensor([[1.0, 5.0, 2.0], [3.0, 4.0, 2.0]][group.rank()], requires_grad=True)
    y = x * 1
    comm.all_reduce(y, "max", grad="local", out=y, group=group)
    y.sum().backward()
    assert x.grad.tolist() == [[0, 1, 0.5], [1, 0, 0.5]][group.rank()]


@on_ranks(2, transports=pool.TRANSPORTS)
def test_async_returns_before_the_peer_arrives(group):
    if group.rank() == 1:
        dist.barrier(group)
    handle = comm.all_gather(
        torch.ones(1 + group.rank()), return_sizes=True, async_op=True, group=group
    )
    if group.rank() == 0:
        time.sleep(0.05)
        assert not handle.is_completed()
        dist.barrier(group)
    assert handle.wait()[1] == [1, 2]


@on_ranks(2)
def test_backward_follows_the_order_issued_and_not_the_order_awaited(group):
    xs = [torch.ones(n, requires_grad=True) for n in (1, 2)]
    handles = [comm.all_reduce(x, grad="sum", async_op=True, group=group) for x in xs]
    sum(handle.wait().sum() for handle in handles[:: 1 if group.rank() else -1]).backward()
    assert [x.grad.tolist() for x in xs] == [[2], [2, 2]]


@on_ranks(2)
def test_async_keeps_the_callers_modes(group):
    x = torch.ones(3, requires_grad=True)
    with torch.no_grad():
        quiet = comm.all_reduce(x, async_op=True, group=group)
    with torch.inference_mode():
        out = torch.empty(6)
        assert comm.all_gather(torch.ones(3), out=out, async_op=True, group=group).wait() is out
        assert comm.all_reduce(out, async_op=True, group=group).wait().is_inference()
    assert not quiet.wait().requires_grad


@on_ranks(3)
def test_calls_mix_with_torch_distributed_and_ddp(group):
    model = torch.nn.Linear(4, 4)
    ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    batches = [torch.randn(n, 4) for n in (2, 1, 3)]
    for step in range(10):
        handle = comm.all_reduce(torch.full((50_000,), step), async_op=True, group=group)
        theirs = torch.ones(50_000)
        dist.all_reduce(theirs, group=group)
        ddp.zero_grad()
        comm.all_gather(
            ddp(batches[group.rank()]), grad="sum", group=group
        ).square().sum().backward()
        assert theirs.eq(3).all() and handle.wait().eq(3 * step).all()
    weight = model.weight.detach().requires_grad_()
    torch.nn.functional.linear(
        torch.cat(batches), weight, model.bias.detach()
    ).square().sum().backward()
    assert_close(model.weight.grad, weight.grad)


@on_ranks(2)
def test_activation_checkpointing(group):
    for reentrant in (False, True):
        x = torch.full((1 + group.rank(),), 2.0, requires_grad=True)

        def block(x):
            return comm.all_gather(x.square(), grad="local", group=group).square()

        torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant).sum().backward()
        assert x.grad.eq(32).all()


@on_ranks(pool.SIZE)
def test_overlapping_groups_and_meshes(group):
    rank = dist.get_rank()
    members = [[0, 2, 4], [4, 1], [1, 2, 3, 4], [3]]
    groups = [dist.new_group(ranks) for ranks in members]
    mine = [(sorted(ranks), g) for ranks, g in zip(members, groups, strict=True) if rank in ranks]
    handles = [comm.all_gather(torch.tensor(rank), group=g, async_op=True) for _, g in mine]
    for (ranks, g), handle in zip(mine, handles, strict=True):
        assert handle.wait().tolist() == ranks
        last = comm.broadcast(torch.tensor(rank), group_src=len(ranks) - 1, group=g)
        assert (last.item(), comm.transport(g)) == (ranks[-1], comm.transport(group))
        dist.destroy_process_group(g)
    if rank != 3:
        with pytest.raises(ValueError, match="not a member"):
            comm.all_reduce(torch.ones(1), group=groups[3])
    mesh = dist.DeviceMesh.from_group(group, "cpu")
    assert comm.all_reduce(torch.ones(()), group=mesh).item() == pool.SIZE


def test_without_a_process_group_there_is_one_rank():
    x = torch.arange(3.0, requires_grad=True)
    y = comm.all_reduce(comm.all_gather(x, grad="sum"), "avg", grad="local", async_op=True).wait()
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist(), comm.transport()) == ([0, 1, 2], [1, 1, 1], "shm")


@on_ranks(2)
def test_trace_counts_what_arrives(group):
    x = torch.ones(1 + 2 * group.rank(), 2, requires_grad=True)
    theirs, mine = 8 * (3 - 2 * group.rank()), x.numel() * 4
    with anyshard.trace() as outer:
        y = comm.all_gather(comm.sum_grad(x[:1], group=group).expand_as(x), grad="sum", group=group)
        with anyshard.trace() as inner:
            y.sum().backward()
    comm.all_reduce(y.detach(), group=group)
    assert inner.calls == [("reduce_scatter", mine), ("all_reduce", 8)]
    assert outer.calls == [("all_gather", theirs), *inner.calls]
    assert outer.received_bytes == theirs + mine + 8


def test_large_results_never_share_memory_while_they_live():
    kept = []
    for step in range(40):
        kept.append((step, comm.all_gather(torch.full((600_000 * (1 + step % 3),), step))))
        if step % 4 == 0:
            del kept[::2]
    assert all(tensor.eq(step).all() for step, tensor in kept)
    grown = kept[-1][1].resize_(5_000_000)
    assert grown[0] == 39


@pytest.mark.long
@on_ranks(2)
def test_a_piece_over_2_gib(group):
    length = 2**28 + 12_345
    x = torch.arange(length) if group.rank() == 0 else torch.tensor([length])
    whole = comm.all_gather(x, group=group)
    del x
    assert torch.equal(whole, torch.arange(length + 1))
    piece = comm.reduce_scatter(whole, sizes=[1, length], op="max", group=group)
    assert torch.equal(piece, whole[1:] if group.rank() else whole[:1])
    del piece
    assert torch.equal(
        comm.all_reduce(whole, "min", out=whole, group=group), torch.arange(length + 1)
    )


@pytest.mark.parametrize("single_copy", ["1", "0"])
@on_ranks(pool.SIZE, transports=["shm"])
def test_middling_pieces_are_right_by_either_route(group, single_copy):
    # A new group tries both routes in its first calls. One rank's wish binds them all.
    with pool.environment(ANYSHARD_SINGLE_COPY=single_copy if group.rank() == 1 else "1"):
        fresh = pool.new_group([0, 1, 2], "shm")
        for call in range(20 if fresh else 0):
            xs = [torch.randn(n) for n in (90_000, 17_000 * (call % 3), 40_000)]
            whole = comm.all_gather(xs[fresh.rank()], group=fresh)
            assert torch.equal(whole, torch.cat(xs))
            assert torch.equal(comm.all_reduce(whole, "max", out=whole, group=fresh), torch.cat(xs))
