"""A graph that make_fx records of a sharded program is right on other values, or is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import anyshard
import pool
from anyshard import MismatchError, NoRuleError, Replicate, Shard, comm
from pool import mesh_of, on_ranks
from sharding import TOKENS, both_models, compare, counting, loss_of, sharded

pytestmark = pytest.mark.internals

PROGRAMS = {
    "a planned move": lambda x: x.reshape(6, 5, 4),
    "a halo": lambda x: F.conv2d(x, torch.ones(2, 3, 3, 3).to(x), padding=1),
    "a norm": lambda x: F.batch_norm(x, None, None, training=True),
    "a ring": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "a softmax": lambda x: x.softmax(2),
    "a scan": lambda x: x.cumsum(2),
    "a gradient alias": lambda x: x.amax(2),
    "a write": lambda x: x.clone().index_fill_(2, torch.tensor([0, 4], device=x.device), 7),
}


@pytest.mark.parametrize("placement", [Shard(2), Shard(2, [4, 0, 1])], ids=str)
@on_ranks(3, transports=["shm", "c10d", pool.GPU])
def test_values_and_gradients_on_fresh_values(group, placement):
    mesh, stale = mesh_of(group), pool.on_device(torch.randn(2, 3, 5, 4).double())
    for program in PROGRAMS.values():
        graph = make_fx(program)(sharded(stale.requires_grad_(), mesh, [placement]))

        def replayed(x, program=program, graph=graph):
            return (graph if isinstance(x, anyshard.ShardedTensor) else program)(x)

        compare(replayed, [torch.randn(2, 3, 5, 4).double()], mesh, [[placement]])


@on_ranks(3, 4)
def test_a_training_step_with_its_backward(group):
    model, plain = both_models(mesh_of(group))

    def gradients(tokens, model=model):
        return torch.autograd.grad(loss_of(model, tokens), list(model.parameters()))

    graph, fresh = make_fx(lambda tokens: gradients(tokens))(TOKENS), TOKENS.flip(1)
    with torch.no_grad():
        for parameter in (*model.parameters(), *plain.parameters()):
            parameter.mul_(0.5)
    found = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in graph(fresh)]
    assert_close(found, gradients(fresh, plain))


@on_ranks(3)
def test_collectives_on_plain_tensors_with_discovered_lengths(group):
    def program(x):
        return comm.all_reduce(comm.all_gather(x, group=group), group=group)

    lengths = [2, 0, 1]
    graph = make_fx(program)(torch.zeros(lengths[group.rank()]))
    assert graph(torch.tensor([1.0, 2, 3]).split(lengths)[group.rank()]).tolist() == [3, 6, 9]


@on_ranks(2, transports=["shm"])
def test_dropout_draws_anew_and_replicas_agree(group):
    pool.seed_apart()
    x = counting(group, (200,), Replicate())
    graph = make_fx(lambda x: F.dropout(x))(x)
    first, second = (graph(x).to_local() for _ in range(2))
    assert not torch.equal(first, second) and 60 < first.count_nonzero() < 140
    assert torch.equal(*comm.all_gather_list(first, group=group))


@on_ranks(2, transports=["shm"])
def test_a_graph_checks_its_inputs(group):
    x = counting(group, (4, 4), Shard(0))
    graph = make_fx(lambda x, y: x * y)(x, torch.ones(4))
    with pytest.raises(ValueError, match="traced for"):
        graph(x.redistribute([Shard(1)]), torch.ones(4))
    with pytest.raises(RuntimeError, match="needs no gradient"):
        graph(x, torch.ones(4, requires_grad=True))
    with pytest.raises(MismatchError):
        graph(x, torch.ones(4) + group.rank())
    assert graph(x, torch.full((4,), 2.0)).sum().item() == 272


@on_ranks(2, transports=["shm"])
def test_what_would_become_a_constant_is_refused(group):
    x = counting(group, (4,), Shard(0))
    for program in (
        lambda x: x * x.sum().item(),
        lambda x: x[x > 2],
        torch.poisson,
        lambda x: comm.all_reduce(x.to_local(), group=group, async_op=True).wait(),
    ):
        with pytest.raises(NoRuleError, match="trace"):
            make_fx(program)(x)
    assert x.sum().item() == 10
    graph = make_fx(lambda x: torch.randn_like(x))(x)
    assert not torch.equal(graph(x), graph(x))


@on_ranks(3, transports=["shm"])
def test_any_dispatch_mode_sees_pieces_in_backward(group):
    model, plain = both_models(mesh_of(group))
    with FlopCounterMode(display=False) as counter:
        loss_of(model).backward()
    loss_of(plain).backward()
    assert counter.get_total_flops() > 0
    assert_close(model.table.weight.grad.full_tensor(), plain.table.weight.grad)
