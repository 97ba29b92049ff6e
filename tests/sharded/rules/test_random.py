"""Replicas agree and shards differ, however the ranks were seeded."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import anyshard
from anyshard import Replicate, Shard, comm
from pool import mesh_of, on_ranks

DRAWS = {
    "dropout": lambda x: F.dropout(x),
    "Dropout in place": lambda x: nn.Dropout(inplace=True)(x),
    "normal_": lambda x: x.normal_(),
    "a generator": lambda x: x.uniform_(generator=torch.Generator().manual_seed(dist.get_rank())),
    "rand_like": torch.rand_like,
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "attention": lambda x: F.scaled_dot_product_attention(
        x[:, None], x[:, None], x[:, None], dropout_p=0.5
    ),
    **{
        name: getattr(nn.init, name)
        for name in """
            normal_ uniform_ trunc_normal_ kaiming_uniform_ kaiming_normal_ xavier_uniform_
            xavier_normal_
        """.split()
    },
}


@pytest.mark.parametrize("name", DRAWS)
@on_ranks(4, transports=["shm", "backend"])
def test_draws(group, name):
    for seed in (0, dist.get_rank()):
        torch.manual_seed(seed)
        full = torch.ones(400, 50)
        x = anyshard.distribute(full, mesh_of(group), [Shard(0), Replicate()])
        y, expected = DRAWS[name](x.clone()), DRAWS[name](full)
        pieces = comm.all_gather_list(y.to_local(), group=group)
        assert torch.equal(pieces[0], pieces[1]) and torch.equal(pieces[2], pieces[3])
        assert not torch.equal(pieces[0], pieces[2])
        assert y.std().item() == pytest.approx(expected.std().item(), rel=0.05)
        assert name == "a generator" or not torch.equal(DRAWS[name](x.clone()), y)


@pytest.mark.parametrize(
    "name", ["dropout", "normal_", "rand_like", "bernoulli", "trunc_normal_", "attention"]
)
@on_ranks(3)
def test_a_replicated_result_is_what_the_first_rank_would_draw_alone(group, name):
    x = anyshard.distribute(full := torch.ones(7, 5), mesh_of(group), [Replicate()])
    torch.manual_seed(0)
    expected, after = DRAWS[name](full.clone()), torch.get_rng_state()
    before = torch.manual_seed(group.rank()).get_state()
    assert torch.equal(DRAWS[name](x.clone()).to_local(), expected)
    assert torch.equal(torch.get_rng_state(), before if group.rank() else after)


@on_ranks(3)
def test_the_other_initialisers(group):
    for name in ("zeros_", "ones_", "eye_", "orthogonal_", "dirac_"):
        full = torch.full((4, 6, 1) if name == "dirac_" else (4, 6), 7.0)
        torch.manual_seed(dist.get_rank())
        x = getattr(nn.init, name)(
            anyshard.distribute(full, mesh_of(group), [Shard(1)])
        ).full_tensor()
        if name == "orthogonal_":
            torch.testing.assert_close(x @ x.T, torch.eye(4))
        else:
            assert torch.equal(x, getattr(nn.init, name)(full))
    torch.manual_seed(0)  # sparse_ picks its zeros with a plain tensor
    x = anyshard.distribute(torch.ones(10, 3), mesh_of(group), [Shard(0)])
    assert (nn.init.sparse_(x, 0.3) == 0).sum(0).tolist() == [3, 3, 3]
    assert nn.init.constant_(x, 2).sum().item() == 60
