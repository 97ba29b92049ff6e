"""A step of examples/tensor_parallel.py and a generated token, against the same plan on DTensor."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import loss_parallel

import anyshard
from timing import Contender, Row, compare

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import tensor_parallel as example


def _on_dtensor(ours: Any, mesh: dist.DeviceMesh) -> Any:
    """The same pieces. Hooks reduce each partial sum at once, as DTensor's own styles do."""
    model, converted = copy.deepcopy(ours), {}
    for module in model.modules():
        for name, p in module.named_parameters(recurse=False):
            if p not in converted:
                x = p.detach()
                sharded = isinstance(x, anyshard.ShardedTensor)
                converted[p] = nn.Parameter(
                    x.to_dtensor() if sharded else distribute_tensor(x, mesh)
                )
            setattr(module, name, converted[p])
    for name, module in model.named_modules():
        if name.endswith(("wte", "c_proj")):
            module.register_forward_hook(lambda _, __, y: y.redistribute(placements=[Replicate()]))
    return model


def _step(model: Any, batch: Tensor, context: Any) -> Contender:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)

    def step() -> Any:
        with implicit_replication(), context():
            logits = model(batch[:, :-1], use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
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
            cache.crop(prompt.shape[1] - 1)
            return logits[:, -1].argmax(-1).full_tensor()

    return token


def beside_dtensor() -> Iterator[Row]:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    ours = example.shard(example.load("distilbert/distilgpt2"), mesh)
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
