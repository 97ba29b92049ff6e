"""Into a ShardedTensor, between layouts, to and from DTensor, and out again."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import tensor as theirs
from torch.testing import assert_close

import anyshard
import pool
from anyshard import Layout, MismatchError, Partial, Replicate, Shard, comm
from anyshard._torch.distributed import strided_shard_class
from layouts import held, layouts, numbered, shapes
from pool import TRANSPORTS, mesh_of, on_ranks
from sharding import compare, random_placements, sharded

X = numbered((4, 6)).double()


def _moves(group, source, target):
    mesh, rank, full = mesh_of(group), dist.get_rank(), numbered(source.shape).double()
    x = anyshard.distribute(full, mesh, source.placements)
    assert torch.equal(x.to_local(), source.take(full, rank))
    with anyshard.trace() as trace:
        y = x.redistribute(target.placements)
    assert y.sharding == target
    assert torch.equal(y.full_tensor(), full)
    if not any(isinstance(p, Partial) for p in (*source.placements, *target.placements)):
        lacks = ~torch.isin(held(target, rank), held(source, rank))
        assert trace.received_bytes == 8 * lacks.sum()
    compare(lambda x: _moved(x, target.placements) ** 2, [full], mesh, [source.placements])


def _moved(x, placements):
    return x.redistribute(placements) if isinstance(x, anyshard.ShardedTensor) else x


@pytest.mark.parametrize("transport", TRANSPORTS)
@given(st.data(), shapes, st.sampled_from([(2,), (3,), (2, 2), (2, 2)]))
def test_redistribute_between_any_two_layouts(transport, data, shape, mesh):
    source, target = (data.draw(layouts(shape, mesh, ("sum", "avg"))) for _ in range(2))
    pool.run(_moves, torch.Size(mesh).numel(), transport, source=source, target=target)


@on_ranks(5, transports=["shm"])
def test_meshes_whose_ranks_are_out_of_order_or_only_some(group):
    for ranks in ([4, 0, 2], [[3, 1], [0, 4]], [[[1], [2]], [[3], [4]]]):
        mesh, rng = dist.DeviceMesh("cpu", ranks), random.Random(0)
        if mesh.get_coordinate() is None:
            with pytest.raises(ValueError, match="not in this DeviceMesh"):
                anyshard.distribute(X, mesh, [Replicate()] * mesh.ndim)
            continue
        at = mesh.mesh.flatten().tolist().index(dist.get_rank())
        for _ in range(25):
            source, target = (
                [
                    rng.choice([Replicate(), Shard(0), Shard(1), Shard(1, repeat=2)])
                    for _ in mesh.shape
                ]
                for _ in range(2)
            )
            x = anyshard.distribute(X + at, mesh, source, src_data_rank=1)
            y = x.redistribute(mesh, target)
            assert torch.equal(y.to_local(), y.sharding.take(X + 1, at))
            assert anyshard.from_local(y.to_local(), mesh, y.placements).sharding == y.sharding
            assert_close(y.log_softmax(1).full_tensor(), X.log_softmax(1))
            assert y.topk(2).indices.tolist() == [[5, 4]] * 4


@on_ranks(3)
def test_max_and_min_partials(group):
    terms = torch.tensor([[1.0, 5.0], [3.0, 5.0], [2.0, 0.0]])
    local = terms[dist.get_rank()].clone().requires_grad_()
    x = anyshard.from_local(local, mesh_of(group), [Partial("max")])
    assert (x * -1).tolist() == [-3, -5]
    assert x.sum().item() == 8
    x.redistribute([Shard(0)]).sum().backward()
    assert local.grad.tolist() == [[0, 0.5], [1, 0.5], [0, 0]][dist.get_rank()]


@on_ranks(4)
def test_from_local_discovers_ragged_pieces_on_two_mesh_dimensions(group):
    for placements in (
        [Shard(0, (3, 1)), Shard(1, (0, 6))],
        [Shard(1, (5, 1)), Shard(1, (1, 4, 0, 1))],
        [Replicate(), Shard(0, (1, 3))],
    ):
        piece = Layout(X.shape, (2, 2), placements).take(X, dist.get_rank())
        unsized = [Shard(p.dim) if isinstance(p, Shard) else p for p in placements]
        x = anyshard.from_local(piece, mesh_of(group), unsized)
        assert torch.equal(x.full_tensor(), X)
        assert x.to_local().data_ptr() == piece.data_ptr()


@on_ranks(3)
def test_bad_pieces_are_an_error_on_every_rank(group):
    mesh, rank = mesh_of(group), dist.get_rank()
    with pytest.raises(MismatchError, match=r"\(2, 1\) on rank 0"):
        anyshard.from_local(torch.ones(2, 1 + rank), mesh, [Shard(0)])
    with pytest.raises(MismatchError, match="dimensions"):
        anyshard.from_local(torch.ones([2] * (1 + rank)), mesh, [Shard(0)])
    with pytest.raises(MismatchError, match="float64"):
        anyshard.from_local(torch.ones(2, dtype=X.dtype if rank else None), mesh, [Shard(0)])
    with pytest.raises(MismatchError if rank else TypeError):
        anyshard.from_local(torch.ones(2) if rank else None, mesh, [Shard(0)])
    with pytest.raises(MismatchError):
        anyshard.distribute(torch.ones(3 + rank), mesh, [Shard(0)])
    assert anyshard.from_local(torch.ones(rank), mesh, [Shard(0)]).shape == (3,)


@on_ranks(2)
def test_only_one_rank_needs_a_gradient(group):
    local = torch.ones(1 + dist.get_rank(), requires_grad=dist.get_rank() == 1)
    anyshard.from_local(local, mesh_of(group), [Shard(0)]).softmax(0)[1].backward()
    assert_close(local.grad, torch.tensor([2 / 9, -1 / 9]) if dist.get_rank() else None)


@on_ranks(2)
def test_to_local_of_a_replica_asks_which_gradient(group):
    x = sharded(X, mesh_of(group), [Replicate()]).requires_grad_()
    with pytest.raises(RuntimeError, match='grad="sum"'):
        x.to_local().sum().backward()
    for how, expected in (("local", 24), ("sum", 48)):
        for local in (x.to_local(grad=how), x.redistribute([Shard(0)]).full_tensor(grad=how)):
            assert torch.autograd.grad(local.sum(), x)[0].sum().item() == expected


@on_ranks(3)
def test_local_map_sums_the_gradient_of_a_replicated_argument(group):
    def scaled(x, w):
        return (x * w).cumsum(1), x.sum(0)

    def mapped(x, w):
        return anyshard.local_map(scaled, [[Shard(0)], [Partial()]])(x, w=w)

    for weight in ([Replicate()], None):
        compare(mapped, [X, X[0]], mesh_of(group), [[Shard(0, (3, 0, 1))], weight])


@on_ranks(2)
def test_what_has_no_rule(group):
    x = sharded(X, mesh_of(group), [Shard(1)])
    with pytest.raises(TypeError, match="to_local"):
        comm.all_reduce(x, group=group)
    for array in (x.numpy(), np.asarray(x), (x * 1).sum(1, keepdim=True).expand_as(x).numpy()):
        with pytest.raises(ValueError, match="read-only"):  # a write would not reach the pieces
            array[0] = 0
    assert x.numpy().tolist() == np.array(x).tolist() == X.tolist()
    with pytest.raises(RuntimeError, match="a storage has no layout"):
        x.set_(X.untyped_storage())
    assert x.new_tensor(x).shape == X.shape

    def softest(x, dim):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(softest, (x,), x, dim)
        return x.logcumsumexp(dim)

    @anyshard.register_rule(softest)
    def _(x, dim):
        rows = x.redistribute([Shard(1 - dim)])
        return anyshard.local_map(softest, rows.placements)(rows, dim)

    with warnings.catch_warnings(action="error"):
        compare(lambda x: softest(x, 1), [X], mesh_of(group), [[Shard(1)]])
        compare(lambda x: softest(x, 1), [X], mesh_of(group), [[Replicate()]])


@on_ranks(4, transports=["shm"])
def test_meshes_do_not_mix(group):
    x = sharded(X, mesh_of(group), [Shard(0), Shard(1)])
    y = sharded(X, dist.DeviceMesh.from_group(group, "cpu"), [Shard(0)])
    with pytest.raises(ValueError, match="different meshes"):
        x + y
    with pytest.raises(TypeError, match="from_dtensor"):
        x.add(x.to_dtensor())


@on_ranks(3)
def test_repr_and_pictures_never_communicate(group):
    x = sharded(X, mesh_of(group), [Shard(1, (5, 0, 1))])
    with anyshard.trace() as trace:
        assert "shape=(4, 6)" in repr(x) and "Partial" in f"{x.sum()!r}"
        anyshard.visualize(x)
    assert not trace.calls
    assert (x.sum().item(), bool(x.max() > 22), f"{x.mean():.1f}") == (276, True, "11.5")


@pytest.mark.internals
@on_ranks(4)
def test_dtensors_share_memory_and_gradients(group):
    mesh = mesh_of(group)
    kinds = [theirs.Replicate(), theirs.Shard(0), theirs.Shard(1)]
    strided = [strided_shard_class()(1, split_factor=2), theirs.Shard(1)]
    full = numbered((5, 8)).double()
    for placements in [*itertools.product(kinds, kinds), strided]:
        dtensor = theirs.distribute_tensor(full, mesh, placements, src_data_rank=None)
        x = anyshard.from_dtensor(dtensor.requires_grad_())
        back = (x * x).to_dtensor()
        assert torch.equal(x.full_tensor(), full)
        assert x.to_dtensor().to_local().data_ptr() == dtensor.to_local().data_ptr()
        assert torch.equal(back.to_local(), dtensor.to_local() ** 2)
        back.to_local().sum().backward()
        assert torch.equal(dtensor.grad.to_local(), 2 * dtensor.to_local())


@on_ranks(2)
def test_dtensors_own_partials_are_not_sums(group):
    mesh, index = mesh_of(group), torch.tensor([3, 0])
    table = theirs.distribute_tensor(X, mesh, [theirs.Shard(0)], src_data_rank=None)
    rows = F.embedding(theirs.DTensor.from_local(index, mesh), table)
    assert torch.equal(anyshard.from_dtensor(rows).full_tensor(), X[index])
    assert_close(anyshard.from_dtensor(table.norm()).full_tensor(), X.norm())
    compare(lambda x: _through_dtensor(x.sum(0)), [X], mesh, [[Shard(0)]])
    with pytest.raises(ValueError, match=r"redistribute\(\[Shard\(0\)\]\)"):
        sharded(X, mesh, [Shard(0, (3, 1))]).to_dtensor()


def _through_dtensor(x):
    return anyshard.from_dtensor(x.to_dtensor()) if isinstance(x, anyshard.ShardedTensor) else x


@pytest.mark.internals
@on_ranks(4, transports=["shm"])
def test_second_derivatives(group):
    rng = random.Random(1)

    def penalty(x, w):
        loss = F.cross_entropy(F.linear(x, w).tanh(), torch.tensor([0, 3, 1, 2]))
        return [g.square().sum() for g in torch.autograd.grad(loss, (x, w), create_graph=True)]

    for _ in range(20):
        placements = [random_placements(rng, X.shape, mesh_of(group)) for _ in range(2)]
        compare(penalty, [X.sin(), X.cos()], mesh_of(group), placements)
