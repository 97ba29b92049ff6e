"""torch.distributed's calls and PyTorch's trainers on a group of anyshard's, and on one of Gloo's."""

import copy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from collectives import GLOO
from timing import Contender, Row, compare, rewriting, size_text

sys.path.append(str(Path(__file__).parents[1] / "tools"))
import hosts

NO_CALLS = "one process, with no communication"


def _on_both(
    work: str, make: Callable[[Any], Contender], target: float | None, **options: Any
) -> list[Row]:
    ours, gloo = (dist.new_group(backend=name) for name in ("anyshard", "gloo"))
    rows = compare(work, make(ours), {GLOO: make(gloo)}, {GLOO: target}, **options)
    for group in (ours, gloo):
        dist.destroy_process_group(group)
    return rows


def _all_reduce(size: int, target: float, where: str = "") -> list[Row]:
    x = torch.randint(100, (size // 4,)).float()  # any order of sums gives the same
    return _on_both(
        f"dist.all_reduce {size_text(size)}{where}",
        lambda group: lambda: dist.all_reduce(x, group=group) or x,
        target,
        before_each=rewriting(x),
        rounds=31,
    )


def _all_gather(size: int, target: float) -> list[Row]:
    x, out = torch.rand(size // 4 // dist.get_world_size()), torch.zeros(size // 4)
    return _on_both(
        f"dist.all_gather_into_tensor {size_text(size)}",
        lambda group: lambda: dist.all_gather_single(out, x, group) or out,
        target,
        before_each=rewriting(x, out),
    )


def _there_and_back(size: int, target: float | None) -> list[Row]:
    x, back, rank = torch.rand(size // 4), torch.zeros(size // 4), dist.get_rank()

    def trip(group: Any) -> Tensor:
        if rank == 0:
            dist.send(x, group=group, group_dst=1)
        dist.recv(back, group=group, group_src=1 - rank)
        if rank == 1:
            dist.send(back, group=group, group_dst=0)
        return back

    return _on_both(
        f"dist.send and recv {size_text(size)}, there and back",
        lambda group: lambda: trip(group),
        target,
        before_each=rewriting(x, back),
    )


def calls() -> Iterator[Row]:
    for measure in (_all_reduce, _all_gather):
        yield from measure(4 << 10, 10)
        yield from measure(4 << 20, 4)
    yield from _there_and_back(4 << 10, 5)
    yield from _there_and_back(4 << 20, None)


def _step(model: nn.Module, loss_of: Callable[[nn.Module], Tensor]) -> Contender:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> Tensor:
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step()  # so that the loss that is compared depends on the gradients' reduction
    return step


def _fsdp(whole: nn.Module, layers: Callable[[Any], Any], group: Any) -> nn.Module:
    model, mesh = copy.deepcopy(whole), dist.DeviceMesh.from_group(group, "cpu")
    for module in (*layers(model), model):
        fully_shard(module, mesh=mesh)
    return model


def training() -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    x, tokens = torch.randn(32, 768), torch.randint(50_257, (2, 64))
    torch.manual_seed(0)
    stack = nn.Sequential(*(nn.Linear(768, 768) for _ in range(8)))

    def stack_loss(model: nn.Module) -> Any:
        return model(x).square().mean()

    yield from _on_both(
        "FSDP2, a step of 8 layers of 768 x 768 on 32 rows",
        lambda group: _step(_fsdp(stack, list, group), stack_loss),
        1.8, tolerance=1e-5, limits={NO_CALLS: _step(copy.deepcopy(stack), stack_loss)}, rounds=15,
    )  # fmt: skip

    gpt = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()  # without dropout
    wrappers: dict[str, Callable[[Any], nn.Module]] = {
        "FSDP2": lambda group: _fsdp(gpt, lambda model: model.transformer.h, group),
        "DDP": lambda group: nn.parallel.DistributedDataParallel(
            copy.deepcopy(gpt), process_group=group
        ),
    }
    for name, wrap in wrappers.items():
        yield from _on_both(
            f"{name}, a step of DistilGPT2 on 2 x 64 tokens",
            lambda group, wrap=wrap: _step(wrap(group), lambda model: model(tokens, labels=tokens).loss),  # type: ignore[misc]
            None, tolerance=1e-5, rounds=13,
        )  # fmt: skip


def _bytes_per_all_reduce(backend: str, size: int, interfaces: list[str]) -> float:
    """Summed over both hosts."""
    group, x, calls = dist.new_group(backend=backend), torch.zeros(size // 4), 20

    def sent() -> int:
        dist.barrier()
        count = sum(map(hosts.bytes_sent, interfaces))
        dist.barrier()
        return count

    before = sent()
    for _ in range(calls):
        dist.all_reduce(x, group=group)
    total = torch.tensor(float(sent() - before))
    dist.all_reduce(total)
    return total.item() / calls / (dist.get_world_size() / 2)  # each rank has counted its host's


def across_hosts() -> Iterator[Row]:
    where = " on 2 hosts of 2 ranks"
    yield from _all_reduce(4 << 20, 1.3, where)
    yield from _all_reduce(4 << 10, 1, where)
    for what, interfaces in {
        "on the cable": [hosts.CABLE],
        "through sockets": [hosts.CABLE, "lo"],
    }.items():
        ours, gloo = (
            _bytes_per_all_reduce(name, 4 << 20, interfaces) for name in ("anyshard", "gloo")
        )
        yield Row(f"its bytes {what}, for 4 MiB", GLOO, ours, gloo, 2, "bytes")
