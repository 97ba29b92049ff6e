"""DDP and FSDP on a model that has ShardedTensors."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import anyshard
from anyshard import Partial, Replicate, Shard
from pool import mesh_of, on_ranks
from sharding import TOKENS, both_models, loss_of, whole

pytestmark = pytest.mark.internals


def linear(mesh, placements):
    model = nn.Linear(1, 3)
    model.weight.data = torch.tensor([[1.0], [2], [3]])
    return anyshard.shard_module(model, mesh, {"weight": placements})


@on_ranks(2, 3)
def test_ddp_over_the_models_own_ranks(group):
    for placement in (Shard(0), Partial()):
        model = linear(mesh_of(group), [placement])
        for init_sync in (True, False):
            with pytest.raises(RuntimeError, match="overwrite or average different pieces"):
                DDP(model, process_group=group, init_sync=init_sync)
        assert model.weight.tolist() == [[1], [2], [3]]


@on_ranks(3, transports=["shm"])
def test_ddp_would_overwrite_buffers_and_frozen_parameters_too(group):
    frozen = linear(mesh_of(group), [Shard(0)])
    frozen.weight.requires_grad_(False)
    buffered = nn.Linear(1, 1)
    buffered.register_buffer("table", frozen.weight.detach())
    for model in (frozen, buffered):
        with pytest.raises(RuntimeError, match="different pieces"):
            DDP(model, process_group=group)
    DDP(frozen, process_group=group, init_sync=False)  # neither overwrites nor averages it
    assert frozen.weight.tolist() == [[1], [2], [3]]


@on_ranks(3, transports=["shm"])
def test_ddp_where_it_harms_no_piece(group):
    ignored, replicated = (linear(mesh_of(group), [p]) for p in (Shard(0), Replicate()))
    for model in (ignored, replicated):
        outer = nn.Sequential(model)
        outer._ddp_params_and_buffers_to_ignore = ["0.weight"] if model is ignored else []
        DDP(outer, process_group=group)(torch.ones(1)).sum().backward()
        assert (model.weight.tolist(), model.weight.grad.tolist()) == ([[1], [2], [3]], [[1]] * 3)


@pytest.mark.parametrize("flat", [True, False])
@on_ranks(4, transports=["shm"])
def test_ddp_on_the_other_mesh_dimension(group, flat):
    across, within = (mesh_of(group).get_group(m) for m in (0, 1))
    model, plain = both_models(dist.DeviceMesh.from_group(within, "cpu"))
    if not flat:
        plan = {"table.weight": [Replicate(), Shard(0)], "block.1.*": [Replicate(), Shard(0)]}
        model = anyshard.shard_module(both_models(mesh_of(group))[1], mesh_of(group), plan)
    with pytest.raises(RuntimeError, match="different pieces"):
        DDP(model, process_group=group)
    ddp = DDP(model, process_group=across)
    for _ in range(2):
        loss_of(ddp, TOKENS[across.rank()][None]).backward()
        loss_of(plain, TOKENS[:2]).backward()
    assert_close(*([whole(p.grad) for p in each.parameters()] for each in (model, plain)))


@pytest.mark.filterwarnings("ignore")
@on_ranks(2, transports=["shm"])
def test_fsdp_on_top(group):
    for wrap in (
        lambda model: fully_shard(model, mesh=mesh_of(group)),
        lambda model: FullyShardedDataParallel(model, group, device_id=torch.device("cpu")),
    ):
        model = linear(mesh_of(group), [Shard(0)])
        with pytest.raises(RuntimeError, match="FSDP cannot shard.*anyshard.fully_shard"):
            wrap(model)
        assert model.weight.tolist() == [[1], [2], [3]]
    model = linear(mesh_of(group), [Shard(0)])
    expected = model(torch.ones(1)).tolist()
    fully_shard(model, mesh=mesh_of(group), ignored_params={model.weight})
    assert model(torch.ones(1)).tolist() == expected
