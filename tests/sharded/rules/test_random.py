"""A random value depends on its global index, and not on the layout or the other ranks' seeds."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import anyshard
from anyshard import Replicate, Shard, comm
from pool import mesh_of, on_ranks, run

DRAWS = {
    "dropout": lambda x: F.dropout(x),
    "Dropout in place": lambda x: nn.Dropout(inplace=True)(x),
    "normal_": lambda x: x.normal_(),
    "a generator": lambda x: x.uniform_(generator=torch.Generator().manual_seed(dist.get_rank())),
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, -3, 40),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "normal": lambda x: torch.normal(x, 2 * x),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "exponential_": lambda x: x.exponential_(3),
    "geometric_": lambda x: x.geometric_(0.2),
    "log_normal_": lambda x: x.log_normal_(0, 0.3),
    "cauchy_": lambda x: x.cauchy_(1, 2).atan(),
    "random_": lambda x: x.long().random_().double(),
    "complex": lambda x: x.cfloat().normal_().real,
    "bfloat16": lambda x: x.bfloat16().uniform_(-1, 3).float(),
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
        spread = 0.3 if name == "attention" else 0.05  # which has only one draw in a row
        assert abs(y.mean().item() - expected.mean().item()) < spread * expected.std().item()
        assert name == "a generator" or not torch.equal(DRAWS[name](x.clone()), y)


def _all_draws(group, placements):
    x = anyshard.distribute(torch.ones(11, 6), mesh_of(group), placements)
    torch.manual_seed(dist.get_rank())
    return {name: draw(x.clone()).full_tensor() for name, draw in DRAWS.items()}


@pytest.mark.ranks
def test_values_are_the_same_in_every_layout():
    expected = run(_all_draws, 2, "shm", placements=[Shard(0)])[0]
    for ranks, placements in [
        (5, [Shard(0)]),
        (5, [Shard(1, (2, 0, 1, 0, 0), 2)]),
        (4, [Shard(1), Shard(0)]),
        (3, [Replicate()]),
        (1, [Shard(0)]),
    ]:
        found = run(_all_draws, ranks, "shm", placements=placements)[-1]
        for name, values in found.items():
            rounding = 1e-6 * (name in ("attention", "cauchy_"))
            torch.testing.assert_close(values, expected[name], rtol=0, atol=rounding, msg=name)


@on_ranks(3)
def test_attention_drops_the_same_scores_in_every_layout(group):
    full, results = torch.randn(2, 3, 9, 4), []
    for placement in (Replicate(), Shard(0), Shard(1), Shard(2)):
        x = anyshard.distribute(full, mesh_of(group), [placement]).requires_grad_()
        torch.manual_seed(dist.get_rank())
        y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.4, is_causal=True)
        y.square().sum().backward()
        results.append((y.full_tensor(), x.grad.full_tensor()))
        torch.testing.assert_close(results[-1], results[0])


@on_ranks(2)
def test_torch_checks_the_arguments(group):
    x = anyshard.distribute(torch.ones(1), mesh_of(group), [Shard(0)])
    for call in (lambda: x.normal_(0, -1), lambda: x.uniform_(2, 1), lambda: x.long().normal_()):
        with pytest.raises(RuntimeError):
            call()
    assert torch.rand_like(x, requires_grad=True).requires_grad


@on_ranks(3)
def test_what_is_not_drawn_by_key_is_the_first_ranks_where_it_is_replicated(group):
    x = anyshard.distribute(full := torch.full((7, 5), 9.0), mesh_of(group), [Replicate()])
    expected = torch.poisson(full, torch.manual_seed(0))
    torch.manual_seed(group.rank())
    assert torch.equal(torch.poisson(x).to_local(), expected)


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
