"""Programs with DDP's habits, on ranks that are seeded apart, are right or raise on every rank."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import anyshard
import jobs
import pool
from anyshard import MismatchError, Replicate, Shard
from pool import mesh_of, on_ranks, seed_apart
from sharding import TOKENS, both_models, counting, loss_of, whole
from small_models import sample, sharded_copy, small_model

jobs.preload("anyshard.models", "small_models")


def llama(group, class_name="LlamaForCausalLM"):
    plain = small_model(class_name)
    model = sharded_copy(group, plain)
    seed_apart()
    return model, plain, sample(plain)["input_ids"]


@on_ranks(2)
def test_a_vit_on_shuffled_batches(group):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, image_size=8, patch_size=4)
    plain, images = transformers.ViTForImageClassification(config).eval(), torch.randn(16, 3, 8, 8)
    model = sharded_copy(group, plain)
    seed_apart()
    batch = next(iter(torch.utils.data.DataLoader(images, 4, shuffle=True)))
    with pytest.raises(MismatchError, match="DataLoader that shuffles"):
        model(batch).logits.tolist()
    assert_close(whole(model(images).logits), plain(images).logits)


OWN_INPUTS = {
    "inputs_embeds": lambda ids, rank: {"inputs_embeds": torch.randn(2, 9, 64)},
    "attention_mask": lambda ids, rank: {
        "input_ids": ids,
        "attention_mask": (torch.arange(9) > rank).expand(2, 9).long(),
    },
    "position_ids": lambda ids, rank: {
        "input_ids": ids,
        "position_ids": torch.arange(9)[None] * (1 + rank),
    },
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OWN_INPUTS)
@on_ranks(2, transports=["shm"])
def test_each_rank_passes_its_own_input(group, name, mode):
    model, _, ids = llama(group)
    with mode(), pytest.raises(MismatchError, match="differs between ranks 0 and 1"):
        model(**OWN_INPUTS[name](ids, dist.get_rank())).logits.tolist()


@pytest.mark.parametrize("noise", [nn.Dropout(), torch.randn_like], ids=["dropout", "randn_like"])
@on_ranks(2, 3, transports=pool.ROUTES)
def test_noise_before_a_sharded_layer(group, noise):
    layer = anyshard.shard_module(nn.Linear(16, 2), mesh_of(group), {"*": [Shard(0)]})
    seed_apart()
    with pytest.raises(
        MismatchError, match=r"operand 1 of linear, a plain tensor of shape \(4, 16"
    ):
        layer(noise(torch.ones(4, 16))).sum().backward()
        layer.weight.grad.tolist()


@on_ranks(2)
def test_a_new_head(group):
    model, plain, ids = llama(group, "LlamaModel")
    head = nn.Linear(64, 3)
    for hidden in (lambda x: x, whole):
        with pytest.raises(MismatchError, match="differs between ranks 0 and 1"):
            head(hidden(model(ids).last_hidden_state)).square().sum().backward()
            model.embed_tokens.weight.grad.tolist()
        model.zero_grad()
    anyshard.shard_module(head, mesh_of(group), {})
    for each in (model, plain):
        head(each(ids).last_hidden_state).square().sum().backward()
    assert_close(*(whole(m.embed_tokens.weight.grad) for m in (model, plain)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()], ids=str)
@on_ranks(2)
def test_a_plain_layer_that_differs_under_no_grad(group, placement, rows):
    x = counting(group, (rows, 200), placement)
    seed_apart()
    with torch.no_grad(), pytest.raises(MismatchError, match="seeded apart"):
        nn.Linear(200, 100)(x).tolist()


def trained(model, optimizer, steps=2, tokens=TOKENS):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
    return loss.item()


ON_ONE_RANK = {
    "scheduler": lambda model, scheduler: scheduler.step(),
    "load_state_dict": lambda model, _: model.load_state_dict(
        {name: torch.ones(x.shape) for name, x in model.state_dict().items()}
    ),
    "a sharded layer is reset": lambda model, _: nn.init.ones_(model.block[1].weight),
    "a plain layer is reset": lambda model, _: model.block[0].reset_parameters(),
    "a plain weight is written": lambda model, _: model.block[3].bias.data.numpy().fill(3),
}


@pytest.mark.parametrize("how", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("name", ON_ONE_RANK)
@on_ranks(2, transports=["shm"])
def test_one_rank_changes_the_model(group, name, how):
    model, _ = both_models(mesh_of(group))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, **how)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    trained(model, optimizer)
    if dist.get_rank() == 0:
        ON_ONE_RANK[name](model, scheduler)
    with pytest.raises(MismatchError, match="on one rank only"):
        trained(model, optimizer)


@on_ranks(2)
def test_one_rank_updates_a_norms_buffers(group):
    norm = anyshard.shard_module(nn.BatchNorm1d(2), mesh_of(group), {})
    x = counting(group, (5, 2), Shard(0))
    if dist.get_rank() == 0:
        norm(torch.randn(5, 2) + 3)
    with pytest.raises(MismatchError, match=r"'running_mean'.* a buffer that one rank has updated"):
        norm.eval()(x).tolist()


def assigned(x, index, value):
    x[index] = value
    return x


OWN_VALUES = {
    "from_local": lambda x, own: x + anyshard.from_local(own, x.device_mesh, [Replicate()]),
    "from_local alone": lambda x, own: anyshard.from_local(own, x.device_mesh, [Replicate()]),
    "distribute": lambda x, own: anyshard.distribute(
        own, x.device_mesh, [Shard(0)], src_data_rank=None
    ),
    "assignment": lambda x, own: assigned(x, slice(None), own),
    "assignment to a view": lambda x, own: (assigned(x[:, 0], slice(None), own), x)[1],
    "assignment of a number": lambda x, own: assigned(x, slice(None), own[0].item()),
    "copy_": lambda x, own: x.copy_(own),
    "a mask": lambda x, own: x[own > own.median()],
    "a mask that writes": lambda x, own: assigned(x, own > own.median(), 0),
    "where": lambda x, own: torch.where(own > 0, x, 0),
    "a number": lambda x, own: x * own[0].item(),
    "a NumPy number": lambda x, own: x * own.numpy()[0],
    "a list": lambda x, own: x[own.argsort().tolist()],
}


@pytest.mark.parametrize("name", OWN_VALUES)
@on_ranks(3)
def test_each_rank_has_its_own_values(group, name):
    x = counting(group, (16, 16), Shard(0))
    seed_apart()
    with pytest.raises(MismatchError):
        OWN_VALUES[name](x, torch.randn(16)).tolist()


@on_ranks(2)
def test_what_is_meant_to_differ(group):
    mesh, own = mesh_of(group), torch.full((2,), 1.0 + dist.get_rank())
    assert anyshard.distribute(own, mesh, [Shard(0)]).tolist() == [1, 1]
    x = anyshard.from_local(own, mesh, [Shard(0)]).requires_grad_()
    assert x.tolist() == [1, 1, 2, 2]
    (x.full_tensor(grad="sum") * own[0]).sum().backward()
    (x.to_local() * own).sum().backward()
    assert x.grad.tolist() == [4, 4, 5, 5]
    with anyshard.trace() as trace:
        (x * own[0]).to_local()
    assert not trace.calls


@on_ranks(2)
def test_own_gradients_of_a_partial_result(group):
    bias = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    y = counting(group, (4, 3), Shard(0)).sum(0)
    y[1:] = bias[1:]
    with pytest.raises(MismatchError, match="a gradient"):
        y.backward(torch.full_like(bias, 1 + group.rank()))
    assert bias.grad is None
    y.backward(torch.ones_like(bias))
    assert bias.grad.tolist() == [0, 1, 1]


@on_ranks(2)
def test_a_write_of_each_ranks_own_reaches_no_copy(group):
    x = counting(group, (1,), Shard(0)) + 1
    repeated = x.expand(2, 3)
    x *= 2 + group.rank()
    for read in (repeated.to_local, repeated.tolist):
        with pytest.raises(MismatchError, match="a write by"):
            read()
    x.fill_(4)
    assert repeated.tolist() == [[4] * 3] * 2


@on_ranks(2)
def test_to_overwrite_a_tensor_mends_it(group):
    x, own = counting(group, (4,), Shard(0)), torch.full((4,), 1.0 + dist.get_rank())
    with pytest.raises(MismatchError, match="operand 2 of mul_"):
        x.mul_(own).tolist()
    assert x.copy_(torch.ones(4)).tolist() == [1] * 4
    assert own.copy_(x).tolist() == torch.add(x, 0, out=own * own[0]).tolist() == [1] * 4


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.half, torch.bfloat16], ids=str
)
@pytest.mark.parametrize("length", [1, 7, 5000])
@on_ranks(2, transports=["shm"])
def test_rounding_passes_and_a_real_difference_does_not(group, dtype, length):
    x, values = counting(group, (2, 1), Shard(0)).to(dtype), torch.randn(length).to(dtype)
    seed_apart()
    rounded = torch.nextafter(values, torch.randn(length).to(dtype))
    assert_close((x * rounded).full_tensor()[0], values, rtol=0.02, atol=1e-6)
    others = [values * 1.25, -values, values.index_fill(0, torch.tensor(0), torch.nan)]
    others += (
        [values.flip(0), values.index_fill(0, torch.tensor(3), -torch.inf)] if length > 1 else []
    )
    for other in others:
        with pytest.raises(MismatchError):
            (x * (other if dist.get_rank() else values)).tolist()


@on_ranks(2, transports=["shm"])
def test_a_mask_of_the_least_float_hides_no_difference(group):
    x, least = counting(group, (2, 3), Shard(0)), torch.finfo().min
    for masks in ([[least, 0, 0], [0, least, 0]], [[least, 0, 1], [least, 1, 0]]):
        with pytest.raises(MismatchError):
            (x + torch.tensor(masks[dist.get_rank()])).tolist()


@on_ranks(2, transports=["shm"])
def test_replicas_that_drift_by_rounding_raise_no_alarm(group):
    x, weight = counting(group, (2, 64), Shard(0)), nn.Parameter(torch.randn(64))
    for _ in range(2000):
        weight.data.mul_(1 + dist.get_rank() * torch.finfo().eps)
        (x * weight).sum().item()
    with pytest.raises(MismatchError):
        (x * weight.clone()).sum().item()  # they are now further apart than rounding explains


@on_ranks(2, transports=["shm"])
def test_a_difference_is_remembered_through_a_long_chain(group):
    ones = torch.ones(4)
    for first in (ones, ones + dist.get_rank()):
        x = counting(group, (4,), Shard(0)) * first
        for _ in range(3000):
            x = x * ones
        if first is ones:
            assert x.tolist() == [1, 2, 3, 4]
    with pytest.raises(MismatchError, match="one of many operands"):
        x.tolist()


@pytest.mark.parametrize("with_ddp", [False, True])
@on_ranks(4)
def test_a_batch_for_each_replica(group, with_ddp, tmp_path):
    mesh = mesh_of(group)
    plan = {"0.*": [Replicate(), Shard(0)], "2.weight": [Replicate(), Shard(1)]}
    plain = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    model = anyshard.shard_module(copy.deepcopy(plain), mesh, plan)
    batches = torch.randn(2, 3, 4)
    seed_apart()
    ddp = nn.parallel.DistributedDataParallel
    wrapped = ddp(model, process_group=mesh.get_group(0)) if with_ddp else model

    def train(model, batch):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    saves = (
        anyshard.full_state_dict,
        lambda m: dcp.save(m.state_dict(), checkpoint_id=tmp_path, process_group=group),
    )
    if with_ddp:
        train(wrapped, batches[mesh.get_local_rank(0)])
        train(plain, batches)
        assert_close(saves[0](model), plain.state_dict())
        saves[1](model)
        return
    train(model, batches[mesh.get_local_rank(0)])
    for save in saves:
        with pytest.raises(MismatchError, match="differs between ranks"):
            save(model)
    assert not list(tmp_path.iterdir())


@on_ranks(4)
def test_only_the_ranks_of_the_operands_mesh_are_compared(group):
    mesh = mesh_of(group)
    row = dist.DeviceMesh.from_group(mesh.get_group(1), "cpu")
    x = anyshard.distribute(torch.ones(3), row, [Shard(0)])
    assert (x * torch.tensor(mesh.get_local_rank(0))).sum().item() == 3 * mesh.get_local_rank(0)


@pytest.mark.internals
@on_ranks(4, transports=["c10d"])
def test_a_pipeline_stage_infers_its_shapes(group):
    from torch.distributed import pipelining

    mesh, x = mesh_of(group), torch.randn(8, 4)
    blocks = [nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)) for _ in range(2)]
    stage, row = mesh.get_local_rank(0), dist.DeviceMesh.from_group(mesh.get_group(1), "cpu")
    plan = {"0.*": [Shard(0)], "2.weight": [Shard(1)]}
    own = anyshard.shard_module(copy.deepcopy(blocks[stage]), row, plan)
    own.register_forward_hook(lambda _, __, y: y.full_tensor())
    seed_apart()
    [torch.randn(2, 4) for _ in range(100)]  # what unfilled tensors would then hold
    piped = pipelining.PipelineStage(own, stage, 2, torch.device("cpu"), group=mesh.get_group(0))
    pipelining.ScheduleGPipe(piped, 4, F.mse_loss).step(*[x][: stage == 0], target=x)
    F.mse_loss(nn.Sequential(*blocks)(x), x).backward()
    assert_close(own[0].weight.grad.full_tensor(), blocks[stage][0].weight.grad)
