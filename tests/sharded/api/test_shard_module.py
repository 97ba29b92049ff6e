"""Sharding keeps each parameter's identity, hooks and gradient, and parametrizations work."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import anyshard
import jobs
from anyshard import Shard, ShardedTensor
from pool import mesh_of, on_ranks, seed_apart
from sharding import whole
from small_models import sample, small_model

jobs.preload("anyshard.models", "small_models")
PLAN = {"0.*": [Shard(0)], "2.weight": [Shard(1)]}


def networks():
    """Two equal ones and an input. On 3 ranks, the last has no hidden unit."""
    plain = nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 3)).double()
    x = torch.randn(5, 4).double()
    seed_apart()
    return copy.deepcopy(plain), plain, x


def assert_same_weights(model, plain, **tolerances):
    assert_close(anyshard.full_state_dict(model), plain.state_dict(), **tolerances)


@pytest.mark.internals
@on_ranks(3)
def test_an_optimizer_a_hook_and_a_gradient_from_before(group):
    model, plain, x = networks()
    for each in (model, plain):
        weight, optimizer = each[0].weight, torch.optim.Adam(each.parameters(), 0.1)
        reference, seen = weakref.ref(weight), []
        old_loss = each(x).sum()
        old_loss.backward()
        handle = weight.register_hook(lambda grad: grad - grad.mean())
        weight.register_post_accumulate_grad_hook(lambda p, seen=seen: seen.append(p.grad.shape))
        if each is model:
            anyshard.shard_module(model, mesh_of(group), PLAN)
            assert isinstance(weight, ShardedTensor) and isinstance(weight, nn.Parameter)
        assert each[0].weight is weight is reference()
        for _ in range(2):
            each(x).square().sum().backward()
            optimizer.step()
            handle.remove()
        assert seen == [(2, 4)] * 2
    assert_same_weights(model, plain)


@on_ranks(2, transports=["shm"])
def test_an_optimizer_from_before_shard(group):
    plain = small_model("LlamaForCausalLM").double()
    model = copy.deepcopy(plain)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, plain)]
    seed_apart()
    anyshard.models.shard(model, mesh_of(group))
    for each, optimizer in zip((model, plain), optimizers, strict=True):
        each(**sample(plain)).loss.backward()
        optimizer.step()
    assert_same_weights(model, plain, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("how", [{}, {"foreach": True}, {"fused": True}], ids=str)
@on_ranks(3, transports=["shm"])
def test_an_optimizer_that_has_state_already(group, how):
    model, plain, x = networks()
    optimizers = [torch.optim.Adam(each.parameters(), 0.1, **how) for each in (model, plain)]

    def step(each, optimizer):
        optimizer.zero_grad()
        each(x).square().sum().backward()
        optimizer.step()

    list(map(step, (model, plain), optimizers))
    anyshard.shard_module(model, mesh_of(group), PLAN)
    if how.get("fused"):
        with pytest.raises(anyshard.NoRuleError):
            step(model, optimizers[0])
    else:
        list(map(step, (model, plain), optimizers))
        assert_same_weights(model, plain)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight

    def right_inverse(self, weight):
        return weight / 2


PARAMETRIZATIONS = {
    "of one's own": lambda m: parametrize.register_parametrization(m, "weight", Doubled()),
    "with no inverse": lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh()),
    "weight_norm": parametrizations.weight_norm,
    "weight_norm by column": lambda m: parametrizations.weight_norm(m, dim=1),
}


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("name", PARAMETRIZATIONS)
@on_ranks(3, transports=["shm"])
def test_a_parametrized_weight(group, name, is_first):
    model, plain, x = networks()
    if not is_first:
        anyshard.shard_module(model, mesh_of(group), PLAN)
    for each in (model, plain):
        PARAMETRIZATIONS[name](each[0])
        if is_first and each is model:
            anyshard.shard_module(model, mesh_of(group), {"*.original*": [Shard(0)]})
        with parametrize.cached():
            each(x).square().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
        if name != "with no inverse":
            each[0].weight = each[0].weight.detach() * 3
    assert_same_weights(model, plain)
    for each in (model, plain):
        parametrize.remove_parametrizations(each[0], "weight")
    assert_same_weights(model, plain)
    assert model[0].weight.placements == (Shard(0),)


@pytest.mark.filterwarnings("ignore::anyshard.GatherWarning")
@on_ranks(2, transports=["shm"])
def test_parametrizations_that_draw_random_numbers(group):
    seed_apart()
    layers = [nn.Linear(4, 5).double() for _ in range(2)]
    for layer in layers:
        anyshard.shard_module(layer, mesh_of(group), {"weight": [Shard(0)]})
    parametrizations.spectral_norm(layers[0], n_power_iterations=100)
    assert_close(torch.linalg.matrix_norm(whole(layers[0].weight), 2).item(), 1.0)
    weight = whole(parametrizations.orthogonal(layers[1], use_trivialization=False).weight)
    assert_close(weight.T @ weight, torch.eye(4).double())
