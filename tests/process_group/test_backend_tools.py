"""PyTorch's tools, unmodified, on init_process_group("anyshard"), each against one process."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import jobs
import pool
from anyshard import comm
from pool import on_ranks

jobs.preload(
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
)
HERE_AND_APART = ["ours", "ours gateways"]


def network(width=7):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(5, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 2)
    )


def batch(step, rank=slice(None), ranks=3):
    return torch.randn(ranks, 4, 5, generator=torch.Generator().manual_seed(step))[rank]


def train(model, rank=slice(None), optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step, rank)).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


@pytest.mark.parametrize("hook", [None, "allreduce_hook", "fp16_compress_hook", "powerSGD_hook"])
@on_ranks(3, transports=HERE_AND_APART)
def test_ddp_with_its_hooks_on_several_buckets(group, hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    model = nn.parallel.DistributedDataParallel(
        network(40), process_group=group, bucket_cap_mb=1e-4
    )
    if hook == "powerSGD_hook":  # the batch has 12 rows, so gradients of rank 12 lose nothing
        options = {
            "start_powerSGD_iter": 2,
            "min_compression_rate": 1,
            "orthogonalization_epsilon": 1e-9,
        }
        state = powerSGD_hook.PowerSGDState(group, 12, **options)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif hook:
        model.register_comm_hook(group, getattr(default_hooks, hook))
    atol = 1e-6 if hook in (None, "allreduce_hook") else 2e-3
    assert_close(
        train(model, group.rank(), steps=5), train(network(40), steps=5), atol=atol, rtol=0
    )


@on_ranks(3, transports=["ours"])
def test_ddp_with_sparse_gradients_and_ranks_that_run_out_of_data(group):
    table = nn.Embedding(6, 2, sparse=True)
    model = nn.parallel.DistributedDataParallel(table, process_group=group)
    model(torch.tensor([group.rank(), 5])).sum().backward()
    assert_close(table.weight.grad.to_dense()[:, 0], torch.tensor([1, 1, 1, 0, 0, 3]) / 3)

    model = nn.parallel.DistributedDataParallel(network(), process_group=group)
    with model.join():
        train(model, group.rank(), steps=group.rank() + 1)
    biases = comm.all_gather(model.module[0].bias.detach()[None], group=group)
    assert_close(biases, biases[2].expand(3, -1))


@on_ranks(3, transports=HERE_AND_APART)
def test_zero_redundancy_optimizer(group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(network(), process_group=group)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, group, lr=0.1, momentum=0.9
    )
    assert_close(train(model, group.rank(), optimizer), train(network()))
    optimizer.consolidate_state_dict()
    assert group.rank() > 0 or len(optimizer.state_dict()["state"]) == 6


@pytest.mark.parametrize("divide", [None, 6.0])
@on_ranks(3, transports=HERE_AND_APART)
def test_fsdp2(group, divide):
    from torch.distributed.fsdp import fully_shard

    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=pool.mesh_of(group))
        if divide:  # by PREMUL_SUM
            module.set_gradient_divide_factor(divide)
    optimizer = torch.optim.SGD(model.parameters(), 0.2 if divide else 0.1, momentum=0.9)
    assert_close(train(model, group.rank(), optimizer), train(network()))


@on_ranks(4, transports=HERE_AND_APART)
def test_dtensor_between_all_placements_and_in_a_checkpoint(group, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh, whole = pool.mesh_of(group), torch.arange(35.0).view(5, 7).requires_grad_()
    x = distribute_tensor(whole.detach(), mesh, [Shard(0), Shard(1)]).requires_grad_()
    y = x.redistribute(mesh, [Shard(1), Shard(0)])
    (x @ y.T).redistribute(mesh, [Replicate(), Shard(0)]).full_tensor().square().sum().backward()
    (whole @ whole.T).square().sum().backward()
    assert_close(x.grad.full_tensor(), whole.grad)

    dcp.async_save({"x": x.detach()}, checkpoint_id=tmp_path, process_group=group).result()
    state = {"x": distribute_tensor(torch.zeros(5, 7), mesh, [Replicate(), Shard(0)])}
    dcp.load(state, checkpoint_id=tmp_path, process_group=group)
    assert_close(state["x"].full_tensor(), whole.detach())


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
@on_ranks(3, transports=HERE_AND_APART)
def test_pipelining(group, schedule):
    from torch.distributed import pipelining

    rank, whole, x = group.rank(), network(), batch(0).flatten(0, 1)
    own = copy.deepcopy([whole[:2], whole[2], whole[3]][rank])
    stage = pipelining.PipelineStage(own, rank, 3, torch.device("cpu"), group=group)
    steps = getattr(pipelining, schedule)(stage, 4, nn.functional.mse_loss)
    steps.step(*[x][: rank == 0], target=x[:, :2] if rank == 2 else None)
    nn.functional.mse_loss(whole(x), x[:, :2]).backward()
    expected = [whole[0], whole[2], whole[3]][rank]
    assert_close([p.grad for p in own.parameters()], [p.grad for p in expected.parameters()])


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)]
)
@on_ranks(2, transports=["ours"])
def test_functional_collectives_under_torch_compile(group, compiler):
    import torch.distributed._functional_collectives as functional

    def step(x):
        whole = functional.all_gather_tensor(functional.all_reduce(x, "avg", group), 0, group)
        swapped = functional.all_to_all_single(whole + x[0], None, None, group)
        return functional.reduce_scatter_tensor(swapped, "max", 0, group) + 1

    x = torch.tensor([2.0, 4.0]) * group.rank()
    assert (
        torch.compile(step, backend=compiler, fullgraph=True)(x).tolist()
        == [
            [2, 3],
            [4, 5],
        ][group.rank()]
    )


def test_accelerate_once_the_group_exists():
    def body(rank):
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1"
        )
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        loader = torch.utils.data.DataLoader(range(7), batch_size=2)
        model, loader = accelerator.prepare(network(), loader)
        assert isinstance(model, nn.parallel.DistributedDataParallel)
        assert_close(train(model, rank), train(network()))
        seen = [accelerator.gather_for_metrics(ids) for ids in loader]
        accelerator.wait_for_everyone()
        return dist.get_backend(), torch.cat(seen).tolist()

    assert jobs.run(body, 3, backend="anyshard") == [("anyshard", list(range(7)))] * 3


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_a_script_under_torchrun_may_end_without_destroying_its_group(debug, tmp_path):
    (tmp_path / "script.py").write_text("""
import anyshard, os, torch, torch.distributed as dist
dist.init_process_group("anyshard")
rank, x = dist.get_rank(), torch.ones(1)
dist.all_reduce(x)
dist.recv(x) if rank else dist.send(x + 1, 1)
os.write(1, f"{anyshard.comm.shift(x).item()} {anyshard.comm.transport()} ".encode())
dist.all_reduce(x, async_op=True).get_future().then(lambda future: future.value())
""")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "script.py"]
    environment = {**os.environ, "TORCH_DISTRIBUTED_DEBUG": debug, "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=100)
    assert sorted(output.split()) == ["2.0", "3.0", "shm", "shm"]


@pytest.mark.long
def test_pytorchs_own_tests_pass_as_on_gloo_except_those_that_the_docs_list():
    subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "censuses/torch_suite.py"], check=True
    )
