"""Shards a model that is in memory, and finishes one that `load` has read."""

import atexit
import os
import warnings
import zlib
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard._layouts.placements import Placement, Replicate
from anyshard._sharded import ShardedTensor, shard_module
from anyshard._sharded.mesh import mesh_of
from anyshard.models import _saving
from anyshard.models._agreement import together
from anyshard.models._plans import plan_for
from anyshard.models._running import Runner, replace_method, runner_in

_M = TypeVar("_M", bound=nn.Module)
_NEGLIGIBLE = 0.01  # of the weights, as routers and small heads are


def mesh_of_all_ranks() -> DeviceMesh | None:
    """None under plain `python`."""
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            return None
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(
        dist.group.WORLD, "cuda" if "nccl" in dist.get_backend_config() else "cpu"
    )


def plan_on(
    model: nn.Module, device_mesh: DeviceMesh, shares: Iterable[float] | None
) -> dict[str, list[Placement]]:
    """Cuts along the mesh's last dimension. Every rank derives the plan, and they compare theirs."""
    mesh = mesh_of(device_mesh)
    with together(mesh, "anyshard.models"):
        plan = plan_for(model, mesh.shape[-1], shares=shares)
    weights = [(name, x.shape, x.dtype) for name, x in model.named_parameters()]
    digest = zlib.crc32(repr((weights, plan)).encode())
    with together(
        mesh, "anyshard.models", f"(configuration and shares with checksum {digest:08x})"
    ):
        return {name: [*[Replicate()] * (len(mesh.shape) - 1), *plan[name]] for name in plan}


def shard(
    model: _M, device_mesh: DeviceMesh | None = None, *, shares: Iterable[float] | None = None
) -> _M:
    """Shards a model in place, and returns it. The first rank's values count."""
    if (device_mesh := mesh_of_all_ranks() if device_mesh is None else device_mesh) is None:
        return model
    with together(mesh_of(device_mesh), "anyshard.models.shard"):
        if not isinstance(model, nn.Module):
            raise TypeError(f"expected a model, not {type(model).__name__}. For a name, use load.")
        if runner_in(model) or ShardedTensor in map(type, model.parameters()):
            raise ValueError("this model is sharded already")
        refuse_quantized(getattr(model, "config", None))
    shard_module(model, device_mesh, plan_on(model, device_mesh, shares))
    return finished(model, device_mesh)


def refuse_quantized(config: Any) -> None:
    text = config.get_text_config() if hasattr(config, "get_text_config") else None
    for each in filter(None, (getattr(x, "quantization_config", None) for x in (config, text))):
        method = each.get("quant_method") if isinstance(each, dict) else each.quant_method
        raise ValueError(
            f"this model is quantized ({method}), and packed weights cannot be cut by index. Use "
            "a checkpoint in float32, float16 or bfloat16."
        )


def finished(model: _M, device_mesh: DeviceMesh) -> _M:
    if not any(x.is_meta for x in model.parameters()):
        model.to(device_mesh.device_type)
    # Within PEFT's wrapper, it is the model inside that generates and saves.
    inner = next((x for x in model.modules() if isinstance(x, transformers.PreTrainedModel)), model)
    Runner(inner, device_mesh)
    if hasattr(inner, "save_pretrained"):
        replace_method(inner, "save_pretrained", _saving.save_pretrained, inner)
    if device_mesh.shape[-1] > 1:
        _warn_of_replicated(model)
    return model


def _warn_of_replicated(model: nn.Module) -> None:
    """Norms and the biases after a sum are replicated by design, and are left out."""
    weights: dict[str, torch.Tensor] = dict(model.named_parameters())
    whole = {
        n: x.nbytes for n, x in weights.items() if x.dim() > 1 and type(x) is not ShardedTensor
    }
    size, total = sum(whole.values()), sum(x.nbytes for x in weights.values())
    if size > _NEGLIGIBLE * total:
        largest = ", ".join(sorted(whole, key=whole.__getitem__, reverse=True)[:3])
        warnings.warn(
            f"{size / total:.1%} of the weights of {type(model).__name__} ({size:,} bytes) stay "
            f"replicated, since no cut was found for them. The largest: {largest}.",
            stacklevel=4,
        )
