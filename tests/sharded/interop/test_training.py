"""A ShardedTensor as a parameter: each test trains a sharded model beside a plain one."""

import copy

import cloudpickle
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyshard
import jobs
import pool
from anyshard import Replicate, Shard, ShardedTensor
from pool import mesh_of, on_ranks
from sharding import TOKENS, Model, both_models, compare, loss_of, whole

X = torch.arange(12.0, dtype=torch.float64).view(4, 3).sin()


def assert_same(models, what, **tolerances):
    ours, theirs = ([whole(what(p)) for p in model.parameters()] for model in models)
    assert_close(ours, theirs, **tolerances)


OPTIMIZERS = {
    "SGD": lambda p, **how: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, **how),
    "AdamW": lambda p, **how: torch.optim.AdamW(p, 0.1, amsgrad=True, **how),
}


@pytest.mark.internals
@pytest.mark.parametrize("how", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(3, 4, transports=["shm"])
def test_optimizers_with_accumulation_and_clipping(group, name, how):
    models, norms = both_models(mesh_of(group)), []
    for model in models:
        optimizer = OPTIMIZERS[name](model.parameters(), **how)
        for step in range(3):
            for tokens in (TOKENS, TOKENS[:1]):
                loss_of(model, tokens).backward()
            clip = {"foreach": how.get("foreach"), "norm_type": [2, "inf", 1][step]}
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5, **clip).item())
            nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=how.get("foreach"))
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
    assert norms[:3] == pytest.approx(norms[3:])
    assert_same(models, lambda p: p.detach())


@on_ranks(4)
def test_clipping_over_plain_parameters_and_two_meshes(group):
    flat = dist.DeviceMesh.from_group(group, "cpu")
    tensors = [
        X.clone(),
        anyshard.distribute(X, flat, [Shard(1)]),
        anyshard.distribute(X, mesh_of(group), [Shard(0), Replicate()]),
    ]
    for foreach in (False, True, None):
        for x in tensors:
            x.requires_grad_().grad = x.detach().clone()
        norm = nn.utils.clip_grad_norm_(tensors, 1.0, foreach=foreach, error_if_nonfinite=True)
        assert norm.item() == pytest.approx(3**0.5 * X.norm().item())
        assert_close([whole(x.grad) for x in tensors], [X / norm.item()] * 3, rtol=1e-5, atol=0)


@on_ranks(3, 4)
def test_gradients_lie_as_their_parameters_do(group):
    models = both_models(mesh_of(group))
    assert models[0].head.weight is models[0].table.weight
    grads = [torch.autograd.grad(loss_of(model), list(model.parameters())) for model in models]
    assert_close(whole(grads[0]), list(grads[1]))
    loss_of(models[0]).backward()
    for p in models[0].parameters():
        assert isinstance(p, nn.Parameter) and type(p.grad) is type(p.detach())
        assert not isinstance(p, ShardedTensor) or p.grad.sharding == p.sharding
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(whole(loss_of(models[0])), loss_of(models[1]))


@pytest.mark.internals
@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(3, 4)
def test_activation_checkpointing(group, reentrant):
    models = [both_models(mesh_of(group))[0] for _ in range(2)]
    for model, wrap in zip(models, (True, False), strict=True):
        torch.manual_seed(dist.get_rank())

        def block(x, model=model):
            return model.block(F.dropout(x - x.mean()))

        x = model.table(TOKENS)
        for _ in range(2):
            x = checkpoint(block, x, use_reentrant=reentrant) if wrap else block(x)
        model.head(x).square().mean().backward()
    assert_same(models, lambda p: p.grad)


@on_ranks(3)
def test_autocast(group):
    models = [model.float() for model in both_models(mesh_of(group))]
    for model in models:
        for _ in range(2):
            with torch.autocast("cpu"):
                assert model(TOKENS).dtype == torch.bfloat16
                loss = loss_of(model)
            assert loss.dtype == torch.float32
            loss.backward()
    assert_same(models, lambda p: p.grad, atol=0.05, rtol=0.05)


class Centre(torch.autograd.Function):
    """Its backward is wrong on a piece alone."""

    @staticmethod
    def forward(ctx, x, weight):
        y = (x * weight).exp()
        ctx.save_for_backward(x, y)
        return y, x.sum(0)

    @staticmethod
    def backward(ctx, g, of_sum):
        x, y = ctx.saved_tensors
        return g - g.mean() + y.amax() + of_sum, (g * x).sum(0)


class Same(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return g / g.norm()


@pytest.mark.internals
@on_ranks(3)
def test_custom_functions_and_hooks_see_global_gradients(group):
    def hooked(x, _):
        y = x * 2
        y.register_hook(lambda g: g - g.mean())
        module = nn.Tanh()
        module.register_full_backward_hook(lambda _, ins, outs: (ins[0] / outs[0].norm(),))
        return module(y)

    for placement in (Shard(0), Shard(1, (2, 0, 1)), Replicate(), anyshard.Partial()):
        for function in (Centre.apply, lambda x, _: Same.apply(x), hooked):
            compare(function, [X, X[0]], mesh_of(group), [[placement], None])


@on_ranks(3)
def test_hooks_on_a_leaf(group):
    x, seen = anyshard.distribute(X, mesh_of(group), [Shard(0)]).requires_grad_(), []
    x.register_hook(lambda g: g / g.sum())
    x.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum().item()))
    y = x * 1
    y.retain_grad()
    y.sum().backward()
    assert seen == [pytest.approx(1)]
    assert y.grad.tolist() == torch.ones(4, 3).tolist()


@on_ranks(3)
def test_a_model_from_the_meta_device(group):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 50), nn.Linear(50, 4, bias=False))
    plan = {"0.*": [Shard(0)], "1.weight": [Shard(1)]}
    anyshard.shard_module(model, mesh_of(group), plan, outputs={"1": [Replicate()]})
    model.to_empty(device="cpu")
    for layer in model:
        layer.reset_parameters()
    assert model[0].weight.to_local().shape == ([17, 17, 16][dist.get_rank()], 4)
    assert 0.4 < model[0].weight.max().item() <= 0.5
    y = model(torch.ones(4))
    y.sum().backward()
    assert y.placements == (Replicate(),)
    assert_close(model[0].bias.grad.full_tensor(), model[1].weight.full_tensor().sum(0))


@on_ranks(3)
def test_state_dict_and_deepcopy(group):
    model, plain = both_models(mesh_of(group))
    twin = copy.deepcopy(model)
    assert twin.head.weight is twin.table.weight
    for source in (model, plain):
        for p in twin.parameters():
            nn.init.zeros_(p)
        twin.load_state_dict(source.state_dict())
        assert_same([twin, plain], lambda p: p.detach())
    assert_same([model, plain], lambda p: p.detach())


@on_ranks(2, transports=["shm"])
def test_a_bad_plan(group):
    for plan, outputs, message in [
        ({"tabel.*": [Shard(0)]}, {}, "'tabel.*' in plan matches no parameter"),
        ({}, {"haed": [Shard(0)]}, "'haed' in outputs matches no submodule"),
        ({"table.weight": [Shard(0)], "head.weight": [Shard(1)]}, {}, "is tied to"),
        ({"table.weight": [Shard(0, unit=2)]}, {}, "table.weight: .* does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            anyshard.shard_module(Model(), mesh_of(group), plan, outputs=outputs)


@on_ranks(1, 2, transports=pool.EVERYWHERE)
def test_a_step_on_each_device(group):
    model, plain = both_models(pool.mesh_of(group))
    model.block[0] = model.block[0].to(pool.on_device(TOKENS).device)  # the plan leaves these out
    model.block[3].bias.data = pool.on_device(model.block[3].bias.data)
    losses = loss_of(model, pool.on_device(TOKENS)), loss_of(plain)
    grads = [
        torch.autograd.grad(y, m.table.weight) for y, m in zip(losses, (model, plain), strict=True)
    ]
    assert_close(whole([losses[0], *grads[0]]), [losses[1], *grads[1]], check_device=False)


@pytest.mark.internals
def test_an_apply_that_was_bound_before_the_first_mesh():
    def body():
        class Late(Same):
            @classmethod
            def forward(cls, x):
                return x * 2

            @staticmethod
            def backward(ctx, g):
                return g - g.mean()

        apply = Late.apply
        compare(apply, [X], dist.init_device_mesh("cpu", (2,)), [[Shard(0)]])
        x = X.clone().requires_grad_()
        eager = Same.apply(x).sin()  # its forward is wrapped from here on, and still compiles
        traced = torch.compile(lambda x: Same.apply(x).sin(), backend="aot_eager", fullgraph=True)
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (eager, traced(x))))

    jobs.run(lambda _: body(), 2)


@pytest.mark.internals
@on_ranks(2, transports=["shm"])
def test_a_custom_function_that_has_run_can_be_pickled(group):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, g):
            return g - g.mean()

    compare(Double.apply, [X], mesh_of(group), [[Shard(0)]])
    assert_close(cloudpickle.loads(cloudpickle.dumps(Double)).apply(X), X * 2)
    compare(Double.apply, [X], mesh_of(group), [[Shard(0)]])


@pytest.mark.internals
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_checkpointing_under_hooks_for_saved_tensors_keeps_the_layout(group, reentrant):
    full = torch.arange(5.0, requires_grad=True)
    x = anyshard.distribute(full.detach(), mesh_of(group), [Shard(0)]).requires_grad_()
    for each in (x, full):
        with torch.autograd.graph.save_on_cpu():
            y = checkpoint(lambda x: x.softmax(0).square(), each * 1, use_reentrant=reentrant)
        y.sum().backward()
    torch.testing.assert_close(x.grad.full_tensor(), full.grad)
