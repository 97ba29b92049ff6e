"""Ranks that hold pieces of different tensors, or differ in an operand that counts as replicated."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import anyshard
import pool
from anyshard import MismatchError, Replicate, Shard, comm
from pool import mesh_of, on_ranks
from sharding import both_models, counting, loss_of

PAIRS = {
    "another operation": lambda x, y: (x.sum(), (100 * x).sum()),
    "another number": lambda x, y: ((2 * x).sum(), (3 * x).sum()),
    "another tensor": lambda x, y: (x.sum(), y.sum()),
    "another row": lambda x, y: (x[0], x[3]),
    "another part": lambda x, y: [half.sum() for half in x.chunk(2)],
    "a write": lambda x, y: (x.sum(), x.sum().mul_(2)),
    "shards": lambda x, y: (x, -x),
    "a gradient": lambda x, y: (x.requires_grad_().square().sum().backward() or x.grad, x),
}


@pytest.mark.parametrize("name", PAIRS)
@on_ranks(2)
def test_each_rank_reads_another_tensor(group, name):
    pair = PAIRS[name](*(counting(group, (4,), Shard(0)) for _ in range(2)))
    for read in (torch.Tensor.tolist, lambda t: t.redistribute([Replicate()]), torch.amax):
        with pytest.raises(MismatchError, match=r"All ranks must call item\(\)"):
            read(pair[dist.get_rank()])
    assert pair[0].tolist() == pair[0].full_tensor().tolist()  # the group lives on


@on_ranks(2)
def test_one_rank_alone_calls_item(group):
    s = counting(group, (4,), Shard(0)).sum()
    with pytest.raises(MismatchError, match=r"All ranks must call item\(\)"):
        s.item() if dist.get_rank() else comm.all_reduce(torch.ones(()), group=group)


@on_ranks(2)
def test_what_ranks_may_do_differently(group):
    x, rank = counting(group, (4,), Shard(0)), dist.get_rank()
    if rank == 0:
        (x * 5).sum(), x.exp()[1:]  # computed alone, and never read
        x[0] = 10
    x[2 * rank + 1 : 2 * rank + 2] = torch.tensor([20 + rank])
    s = x.sum()
    assert (s.item() if rank else float(s.detach().clone().to("cpu"))) == 54


LOOKUPS = {
    "embedding": lambda table, tokens: F.embedding(tokens, table),
    "brackets": lambda table, tokens: table[tokens],
    "index_select": lambda table, tokens: table.index_select(0, tokens),
    "gather": lambda table, tokens: table.gather(0, tokens[:, None].expand(2, 2)),
    "cross_entropy": lambda table, tokens: F.cross_entropy(table.T, tokens),
}


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", LOOKUPS)
@on_ranks(2)
def test_each_rank_passes_its_own_tokens(group, name, dim):
    table, own = counting(group, (4, 2), Shard(dim)), torch.tensor([dist.get_rank(), 3])
    for tokens in (own, anyshard.from_local(own, mesh_of(group), [Replicate()])):
        with pytest.raises(MismatchError, match="own tokens to from_local"):
            (LOOKUPS[name](table, tokens) * 2).tanh().sum().item()


MEETINGS = {
    "directly": lambda x, w: F.linear(x, w).sum().item(),
    "in backward": lambda x, w: F.linear(x, w).sum().backward(),
    "frozen": lambda x, w: F.linear(x, w.requires_grad_(False)).sum().item(),
    "as an adapter": lambda x, w: (x + F.linear(torch.ones(4, 2), w.T) * 0).sum().item(),
    "in place": lambda x, w: x.clone().add_(w[0]).sum().item(),
}


@pytest.mark.internals
@pytest.mark.parametrize("name", MEETINGS)
@on_ranks(2)
def test_a_plain_parameter_that_differs(group, name):
    x, weight = counting(group, (4, 2), Shard(0)), nn.Parameter(torch.ones(2, 2) + dist.get_rank())
    with pytest.raises(MismatchError, match="parameters that are added after sharding"):
        MEETINGS[name](x, weight)
    dist.broadcast(weight.data, 0, group=group)
    MEETINGS[name](x, weight)
    weight.data.add_(dist.get_rank())  # no version counter of its own sees this
    with pytest.raises(MismatchError, match="differs between ranks 0 and 1"):
        MEETINGS[name](x, weight)


@on_ranks(2)
def test_parameters_behind_a_collective_may_differ(group):
    own = nn.Parameter(torch.ones(2) + dist.get_rank())
    total = comm.all_reduce(own, grad="local", group=group)
    assert (counting(group, (4, 2), Shard(0)) * total).sum().item() == 108


@on_ranks(2, 4, transports=pool.EVERYWHERE)
def test_checking_names_the_operand_that_differs(group):
    mesh, last = mesh_of(group), dist.get_rank() == group.size() - 1
    own = pool.on_device(torch.ones(2) + last)
    whole = [Replicate()] * mesh.ndim
    x = anyshard.distribute(torch.ones(4, 2), mesh, [Shard(0), *whole[1:]])
    replica = anyshard.from_local(own, mesh, whole)
    with pool.environment(ANYSHARD_CHECK="1"):
        for call, message in [
            (lambda: x * own, r"operand 2 of mul, a plain tensor of shape \(2,\),"),
            (lambda: x.add_(own), "operand 2 of add_"),
            (lambda: F.linear(x, weight=replica[None]), "operand 2 of linear, a ShardedTensor"),
            (lambda: replica.exp(), "operand 1 of exp"),
            (lambda: anyshard.from_local(own, mesh, whole), "of from_local"),
            (lambda: anyshard.distribute(own, mesh, whole, src_data_rank=None), "of distribute"),
            (lambda: anyshard.local_map(torch.mul, x.placements)(x, own), r"local_map\(mul\)"),
            (lambda: x.clone().requires_grad_().sum(0).backward(own), "of backward"),
        ]:
            with pytest.raises(MismatchError, match=f"{message}.* differs between ranks"):
                call()
        assert x.sum().item() == 8


@on_ranks(3, 4, transports=["shm"])
def test_checking_passes_a_right_program(group):
    with pool.environment(ANYSHARD_CHECK="1"):
        losses = []
        for model in both_models(mesh_of(group)):
            optimizer = torch.optim.AdamW(model.parameters(), 0.1)
            loss_of(model).backward()
            optimizer.step()
            losses.append(loss_of(model).item())
        assert losses[0] == pytest.approx(losses[1])
        mesh = mesh_of(group)
        unfilled = anyshard.distribute(torch.zeros(3), mesh, [Replicate()] * mesh.ndim)
        unfilled.to_local().fill_(dist.get_rank())
        unfilled[:2] = 1
        assert unfilled[:2].sum().item() == 2
