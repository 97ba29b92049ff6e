"""A step of examples/tensor_parallel.py and a generated token, against the same plan on DTensor."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import loss_parallel

import anyshard
from timing import Contender, Row, compare

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import tensor_parallel as example

# DTensor can only cut as torch.chunk does, so both get this plan rather than a derived one.
PLAN = {
    "*.wte.weight": [anyshard.Shard(0)],
    "*.attn.c_attn.*": [anyshard.Shard(-1, repeat=3, unit=64)],
    "*.attn.c_proj.weight": [anyshard.Shard(0, unit=64)],
    "*.mlp.c_fc.*": [anyshard.Shard(-1)],
    "*.mlp.c_proj.weight": [anyshard.Shard(0)],
}


def _on_dtensor(ours: Any, mesh: dist.DeviceMesh) -> Any:
    """The same pieces, used as ColwiseParallel and RowwiseParallel use them.

    Between the sharded layers all is plain tensors, which is DTensor's fastest form, and its only
    one for attention on the CPU.
    """
    model = copy.deepcopy(ours)
    converted: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, p in module.named_parameters(recurse=False):
            if isinstance(p, anyshard.ShardedTensor):
                cut: Any = p.placements[0]
                piece, placements = p.to_local().detach(), [Shard(cut.dim)]
                x = DTensor.from_local(piece, mesh, placements, shape=p.shape, stride=p.stride())
                setattr(module, name, converted.setdefault(p, nn.Parameter(x)))

    def wrap(module: nn.Module, placement: Any, unwrap: Callable[[Any], Any]) -> None:
        module.register_forward_pre_hook(lambda _, x: DTensor.from_local(x[0], mesh, [placement]))
        module.register_forward_hook(lambda _, __, y: unwrap(y))

    for name, module in model.named_modules():
        if name.endswith(("c_attn", "c_fc")):
            wrap(module, Replicate(), DTensor.to_local)
        elif name.endswith(("wte", "c_proj")):
            wrap(module, Replicate() if name.endswith("wte") else Shard(2), DTensor.full_tensor)
        elif name.endswith(".attn"):
            module.split_size //= mesh.size()
    return model


def _step(model: Any, batch: Tensor, context: Any) -> Contender:
    plain = [p for p in model.parameters() if not isinstance(p, DTensor)]
    groups = [plain, [p for p in model.parameters() if isinstance(p, DTensor)]]
    optimizer = torch.optim.AdamW([{"params": g} for g in groups if g], lr=2e-5, fused=True)

    def step() -> Any:
        with implicit_replication(), context():
            hidden = model.base_model(batch[:, :-1], use_cache=False)[0].flatten(0, 1)
            head = model.lm_head.weight
            if isinstance(head, DTensor):
                hidden = DTensor.from_local(hidden, head.device_mesh)
            loss = F.linear_cross_entropy(hidden, head, batch[:, 1:].flatten())
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def _token(model: Any, prompt: Tensor) -> Contender:
    with torch.no_grad(), implicit_replication():
        cache = model(prompt[:, :-1]).past_key_values

    def token() -> Any:
        with torch.no_grad(), implicit_replication():
            logits = model(prompt[:, -1:], past_key_values=cache).logits
            cache.crop(-1)
            if isinstance(logits, DTensor):  # its argmax fails on uneven shards
                return logits.full_tensor()[:, -1].argmax(-1)
            return logits[:, -1].argmax(-1)

    return token


def beside_dtensor() -> Iterator[Row]:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    plain = example.load("distilbert/distilgpt2")
    ours = anyshard.shard_module(plain, mesh, PLAN)
    theirs, peer = _on_dtensor(ours, mesh), "DTensor"
    torch.manual_seed(0)
    batch = torch.randint(50_257, (example.BATCH, example.LENGTH + 1))
    yield from compare(
        "DistilGPT2, a generated token",
        _token(ours, batch[:1]),
        {peer: _token(theirs, batch[:1])},
        {peer: 1},
    )
    yield from compare(
        f"DistilGPT2, a step on {example.BATCH} x {example.LENGTH} tokens",
        _step(ours, batch, contextlib.nullcontext), {peer: _step(theirs, batch, loss_parallel)},
        {peer: 1}, tolerance=1e-4, rounds=5,
    )  # fmt: skip
