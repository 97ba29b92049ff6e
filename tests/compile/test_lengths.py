"""Few graphs serve many lengths, and each is right at all of them."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import anyshard
import pool
from anyshard import Shard
from compiling import Counting, only_on_shards
from pool import mesh_of, on_ranks
from sharding import both_models, compare, loss_of, sharded, whole

pytestmark = pytest.mark.internals
LENGTHS = [12, 30, *range(20, 1, -1), 1]


@pytest.mark.parametrize("dynamic", [None, True])
@on_ranks(3, 4, transports=["shm", pool.GPU])
def test_twenty_batch_sizes_and_lengths_take_two_graphs(group, dynamic):
    (model, plain), backend = both_models(mesh_of(group)), Counting()
    function = anyshard.compile(
        lambda t: loss_of(model, t), backend=backend, fullgraph=True, dynamic=dynamic
    )
    model.to(pool.device()), plain.to(pool.device())
    for n in range(3, 23):
        tokens = pool.on_device(torch.randint(7, (25 - n, n)))
        losses = function(tokens), loss_of(plain, tokens)
        grads = [
            torch.autograd.grad(y, list(m.parameters()))
            for y, m in zip(losses, (model, plain), strict=True)
        ]
        assert_close(whole([losses[0], *grads[0]]), [losses[1], *grads[1]])
    assert len(backend.graphs) <= 2 and backend.runs == 20


# Each takes (length, 5, 4), cut along the 5. The first are known to fit any length.
PROGRAMS = {
    "a mean": lambda x: x.mean((0, 1)) + x.mean() + x.softmax(0).sum(1),
    "slices that are clamped": lambda x: torch.cat([x[-10:], x[:7], x[3:-2], x[5::3], x[-1:]]),
    "a loss across the cut": lambda x: F.cross_entropy(
        x.flatten(0, 1), torch.ones(len(x) * 5).long()
    ),
    "a batch norm": lambda x: F.batch_norm(
        x.transpose(1, 2), *torch.ones(2, 4).to(x), training=True
    ),
    "heads for sequence": lambda x: F.scaled_dot_product_attention(
        *[x[:, None].repeat(1, 3, 1, 1)] * 3
    ),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3, is_causal=True),
    "the ring": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True),
    "a halo": lambda x: F.conv1d(x.transpose(1, 2), torch.ones(2, 4, 3).to(x), padding=1),
    "a roll and a pad": lambda x: F.pad(x.roll(9, 0), (0, 0, 1, 1, 2, 0)),
    "a variance": lambda x: x.var((0, 1)),
    "a move": lambda x: x.transpose(1, 2).reshape(len(x), 2, 10),
}


@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(3, transports=["shm"])
def test_a_graph_is_right_at_lengths_far_from_those_that_it_was_made_at(group, name):
    backend, program = Counting(), PROGRAMS[name]
    function = only_on_shards(anyshard.compile(program, backend=backend), program)
    for n in LENGTHS:
        compare(function, [torch.randn(n, 5, 4).double()], mesh_of(group), [[Shard(1, [3, 0, 2])]])
    if "clamped" not in name:  # a slice that changes its form takes another graph
        assert backend.runs == len(LENGTHS) and len(backend.graphs) <= 3


@on_ranks(2, transports=["shm"])
def test_inputs_that_are_views(group):
    mesh, backend, full = mesh_of(group), Counting(), torch.randn(5, 40, 3)
    x = sharded(full, mesh, [Shard(0)])
    function = anyshard.compile(lambda a, b: (a.sum(0), b @ b.mT), backend=backend, fullgraph=True)
    for n in range(2, 22):
        views = [(y[:, :n], y[:, :n].contiguous().transpose(1, 2)) for y in (x, full)]
        assert_close(whole(function(*views[0])), [views[1][0].sum(0), views[1][1] @ views[1][1].mT])
    assert len(backend.graphs) <= 3


@on_ranks(3, transports=["shm"])
def test_a_length_that_becomes_cut_is_right(group):
    mesh = mesh_of(group)

    def program(x):
        return (x.redistribute([Shard(0)]) if isinstance(x, anyshard.ShardedTensor) else x).cumsum(
            0
        )

    function = only_on_shards(anyshard.compile(program, backend=Counting()), program)
    with pytest.warns(UserWarning, match="all ranks run it eagerly"):
        for n in range(2, 16):
            compare(function, [torch.randn(n, 5).double()], mesh, [[Shard(1)]])
