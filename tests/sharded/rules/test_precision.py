"""Terms of a sum that overflow or cancel where their total does not, and sums in half precision."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import anyshard
import pool
from anyshard import Partial, Replicate, Shard, ops, vocab
from pool import mesh_of, on_device, on_ranks

HALVES = [torch.float16, torch.bfloat16]


def vector(group, values, dtype):
    return anyshard.distribute(torch.tensor(values, dtype=dtype), mesh_of(group), [Shard(0)])


@on_ranks(2, transports=pool.EVERYWHERE)
def test_a_partial_is_reduced_before_it_is_narrowed(group):
    y = vector(group, [6e4, 6e4, -6e4, -59000], torch.float32).sum().half()
    assert (y.item(), y.placements) == (1000, (Replicate(),))
    assert y.to_local().item() == 1000
    assert vector(group, [2.0**140, 0, -(2.0**140), 0], torch.float64).sum().float().item() == 0
    assert vector(group, [256, 1, -256, 0], torch.float32).sum().bfloat16().item() == 1


@on_ranks(2, transports=pool.EVERYWHERE)
def test_reductions_in_half_precision(group):
    x = vector(group, [6e4, 6e4, -6e4, -59008], torch.float16)
    results = x.sum(), x.nansum(), x[None].sum(1), x.float().sum(dtype=torch.float16), x.mean()
    assert [y.item() for y in results] == [992, 992, 992, 992, 248]
    assert all((y.dtype, y.placements) == (torch.float16, (Replicate(),)) for y in results)
    assert vector(group, [256, 1, -256, 0], torch.bfloat16).sum().item() == 1


@on_ranks(2)
def test_float16_products_on_the_cpu(group):
    x, ones = vector(group, [6e4, 6e4, -6e4, -59008], torch.float16), torch.ones(4).half()
    results = x @ ones, x.dot(ones), F.linear(x, ones[None]), torch.einsum("i,i", x, ones)
    assert [y.item() for y in results] == [992] * 4


@on_ranks(2, transports=pool.EVERYWHERE)
def test_float16_terms_are_added_before_they_could_grow(group):
    def partial():
        term = on_device(torch.tensor([[6e4], [-59008]][dist.get_rank()]).half())
        return anyshard.from_local(term, mesh_of(group), [Partial()])

    p = partial()
    results = p * 2, p / 0.5, p + p, p.expand(2).sum(), partial().mul_(2), partial().add_(p)
    assert [y.item() for y in results] == [1984] * 6
    assert [y.placements[0] for y in results] == [Replicate()] * 4 + [Partial()] * 2


@on_ranks(4)
def test_two_mesh_dimensions_round_once(group):
    term = torch.tensor([6e4, -6e4, 6e4, -59008][dist.get_rank()]).half()
    assert anyshard.from_local(term, mesh_of(group), [Partial()] * 2).item() == 992


@on_ranks(2)
def test_integer_terms_are_added_before_they_become_floats(group):
    p = vector(group, [2**40 + 1, 0, -(2**40), 0], torch.int64).sum()
    assert [(y.item(), y.placements) for y in (p * 1.0, 1.0 * p, p / 1)] == [
        (1, (Replicate(),))
    ] * 3
    with anyshard.trace() as trace:
        tripled = p * 3
    assert not trace.calls and tripled.item() == 3


@pytest.mark.parametrize("rows", [5, 10_000])  # a float32 table, and a slot for each index
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@on_ranks(2, transports=pool.EVERYWHERE)
def test_the_gradient_of_one_index_used_4096_times(group, dtype, rows):
    table = anyshard.distribute(torch.ones(rows, 2, dtype=dtype), mesh_of(group), [Shard(0)])
    index, expected = on_device(torch.full((4096,), rows - 1)), torch.zeros(rows, 2)
    expected[-1] = 4096
    for lookup in (
        lambda: table.index_select(0, index),
        lambda: table.gather(0, index[:, None].expand(-1, 2)),
        lambda: table[index],
        lambda: F.embedding(index, table),
        lambda: vocab.embedding(index, table.to_local(), group=group),
    ):
        table.requires_grad_().grad = None
        y = lookup()
        y.backward(torch.ones_like(y))
        assert table.grad.tolist() == expected.tolist()
    ones = torch.ones(4096, 2, dtype=dtype, device=index.device)
    added = torch.zeros_like(table).scatter_add(0, index[:, None].expand(-1, 2), ones)
    assert added.tolist() == expected.tolist()


@pytest.mark.parametrize("length", [6, 500])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_gradients_are_float64_rounded(kernels, dtype, length):
    index = torch.randint(8, (3, 100))
    for lookup, shape in (
        (lambda x: ops.masked_gather(x, 1, index, 2), (3, length)),
        (lambda x: ops.masked_gather(x, 0, index.T.int(), 2), (length, 3)),
        (lambda x: ops.masked_embedding(index[:2], x, 2), (length, 3)),
    ):
        tables = [torch.zeros(shape, dtype=t, requires_grad=True) for t in (dtype, torch.float64)]
        seed = torch.randint(100, lookup(tables[0]).shape)
        ours, exact = (torch.autograd.grad(lookup(x), x, seed.to(x.dtype))[0] for x in tables)
        assert_close(ours, exact.to(dtype), rtol=0, atol=0)


@on_ranks(2, 3, transports=pool.EVERYWHERE)
def test_products_and_scans_whose_pieces_overflow(group):
    assert vector(group, range(60), torch.float32).prod().item() == 0
    for dtype in (torch.float32, torch.float64):
        assert vector(group, range(400), dtype).cumprod(0)[-1].item() == 0
        assert vector(group, range(400), dtype).prod().item() == 0
        big = torch.finfo(dtype).max
        swings = [1 / big, 1, 1, 1, big / 2, 4]
        assert_close(vector(group, swings, dtype).prod().item(), 2.0, rtol=1e-5, atol=0)
        assert_close(vector(group, swings, dtype).cumprod(0)[-1].item(), 2.0, rtol=1e-5, atol=0)
        assert vector(group, [-big, 0, 0, 0, big, big], dtype).cumsum(0)[-1].item() == big


@on_ranks(2, transports=pool.EVERYWHERE)
def test_float16_terms_under_autocast_and_in_a_gradient(group):
    large = (
        300.0 if pool.device() == "cpu" else 30.0
    )  # a GPU's terms stay in float16, as documented
    mesh, row = mesh_of(group), torch.tensor([[large, 1, -large, 1]])
    x = anyshard.distribute(row, mesh, [Shard(1)])
    with torch.autocast(pool.device(), torch.float16):
        y = x @ on_device(row.abs().T)
    assert (y.item(), y.dtype) == (2, torch.float16)
    batch = anyshard.distribute(row.T.half(), mesh, [Shard(0)])
    for function in (F.linear, torch.matmul, torch.mul):
        weight = on_device(torch.ones(1, 1).half()).requires_grad_()
        function(batch, weight).backward(on_device(row.abs().T.half()))
        if function is not torch.mul:  # there torch's own products overflow
            assert weight.grad.item() == 2


@on_ranks(2, 3)
def test_logcumsumexp_at_minus_infinity(group):
    x = vector(group, [1, 2, -torch.inf, 3], torch.float64).requires_grad_()
    x.logcumsumexp(0)[3].backward()
    assert_close(x.grad.full_tensor(), x.detach().full_tensor().softmax(0))


@on_ranks(2, 3)
def test_a_norm_of_a_large_constant(group):
    x = anyshard.distribute(torch.full((2, 3, 50), 1000.1), mesh_of(group), [Shard(2)])
    for y in (F.layer_norm(x, (50,)), F.layer_norm(x, (3, 50))):
        assert not y.full_tensor().any()
    for y in (F.group_norm(x, 1), F.batch_norm(x, None, None, training=True), F.instance_norm(x)):
        assert y.full_tensor().abs().max() < 1e-3
    assert not x.var(2).full_tensor().any()
