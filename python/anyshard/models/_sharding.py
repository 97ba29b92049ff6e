"""Shards a model that is in memory, and finishes one that `load` has read."""

import atexit
import os
import warnings
import zlib
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard._fully_sharded.api import adopt, check_order_of_ranks
from anyshard._fully_sharded.team import settings_in
from anyshard._fully_sharded.weights import Settings
from anyshard._sharded import ShardedTensor, shard_module
from anyshard._sharded.core.mesh import mesh_of
from anyshard.models import _compiling, _foreign, _peft, _sequence
from anyshard.models._agreement import mark_as_agreed, together
from anyshard.models._files import saving
from anyshard.models._jobs import Jobs, MeshPlan, Parallel, Shares, names_in, read_jobs, tensor_plan
from anyshard.models._quantized.layers import packed_weights
from anyshard.models._quantized.quantizing import quantization_in
from anyshard.models._running import Runner, replace_method, runner_in, sharded_tensors
from anyshard.models._training import one_process

_M = TypeVar("_M", bound=nn.Module)
_NEGLIGIBLE = 0.01  # of the weights, as routers and small heads are


def mesh_of_all_ranks(**meeting: Any) -> DeviceMesh | None:
    """A 1-D mesh of the whole job, or None under plain `python`. `meeting` is for
    `init_process_group`."""
    if not (dist.is_initialized() or "RANK" in os.environ):
        return None
    gpu = torch.accelerator.current_accelerator(check_available=True)
    backend = dist.Backend.default_device_backend_map.get(gpu.type, "gloo") if gpu else "gloo"
    on_gpus = f"{gpu.type}:{backend}" if gpu and backend != "gloo" else None
    if not dist.is_initialized():
        gpus = torch.accelerator.device_count() if on_gpus else 0
        # NCCL refuses two ranks on one GPU.
        if has_gpu := gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
            torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        dist.init_process_group(f"cpu:gloo,{on_gpus}" if has_gpu else "gloo", **meeting)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    assert dist.group.WORLD is not None
    is_on_gpus = on_gpus in dist.get_backend_config().split(",")
    return DeviceMesh.from_group(dist.group.WORLD, gpu.type if gpu and is_on_gpus else "cpu")


def plan_on(
    model: nn.Module, device_mesh: DeviceMesh, jobs: Jobs, example_inputs: Any = None
) -> MeshPlan:
    """The tensor-parallel cuts. Every rank derives them, and they compare theirs."""
    mesh = mesh_of(device_mesh)
    with together(mesh, "anyshard.models"):
        if "sequence" in jobs.names:
            _sequence.backbone_of(model)
        if "data" in jobs.names:
            check_order_of_ranks(device_mesh)
        plan = tensor_plan(model, jobs, mesh.shape, example_inputs)
    weights = [(name, x.shape, x.dtype) for name, x in model.named_parameters()]
    digest = zlib.crc32(repr((weights, plan, jobs.names, sorted(jobs.shares.items()))).encode())
    settings = f"(configuration, jobs and shares with checksum {digest:08x})"
    with together(mesh, "anyshard.models", settings):
        return plan


def shard(
    model: _M, device_mesh: DeviceMesh | None = None, *, parallel: Parallel = None,
    shares: Shares = None, example_inputs: Any = None,
) -> _M:  # fmt: skip
    """Shards any module in place, and returns it. The first rank's values count.

    `parallel` gives each mesh dimension a job: "data", "sequence" or "tensor". `example_inputs` is a
    tuple or a dict for `forward`, for a module whose inputs cannot be guessed.
    """
    if (device_mesh := mesh_of_all_ranks() if device_mesh is None else device_mesh) is None:
        names_in(parallel)
        return model
    with together(mesh_of(device_mesh), "anyshard.models.shard"):
        jobs = read_jobs(parallel, shares, device_mesh.shape)
        if not isinstance(model, nn.Module):
            raise TypeError(f"expected a model, not {type(model).__name__}. For a name, use load.")
        if runner_in(model) or ShardedTensor in map(type, model.parameters()):
            raise ValueError("this model is sharded already")
        if packed_weights(model) or quantization_in(getattr(model, "config", None)):
            raise ValueError(
                "this model is quantized, and shard cannot cut its packed weights. Give its "
                "checkpoint to anyshard.models.load."
            )
        _foreign.check_layers(list(model.modules()))
    shard_module(model, device_mesh, plan_on(model, device_mesh, jobs, example_inputs))
    return finished(model, device_mesh, jobs)


def shard_like(model: nn.Module, other: nn.Module) -> None:
    """Cuts each weight as the one of the same name and shape in `other` is cut."""
    if saving.is_peft(other):
        other = other.get_base_model()  # type: ignore[operator]
    theirs = {name.replace(".base_layer", ""): x for name, x in sharded_tensors(other).items()}
    plan = {
        name: theirs[name].placements
        for name, x in model.named_parameters()
        if name in theirs and x.shape == theirs[name].shape
    }
    if plan:
        device_mesh, runner = next(iter(theirs.values())).device_mesh, runner_in(other)
        _foreign.check_layers(list(model.modules()))
        shard_module(model, device_mesh, plan)
        jobs = runner.jobs if runner else read_jobs(None, None, device_mesh.shape)
        finished(model, device_mesh, jobs, settings_in(other))


def finished(
    model: _M, device_mesh: DeviceMesh, jobs: Jobs, settings: Settings | None = None
) -> _M:
    if not any(x.is_meta for x in model.parameters()):
        model.to(mesh_of(device_mesh).device)
    _foreign.avoid_packages(model)
    _peft.wrap_peft()
    _compiling.prepare_libraries()
    one_process.remember_given_arguments()
    mark_as_agreed(model)
    each: Any
    for each in dict.fromkeys([model, *_outermost_pretrained(model)]):
        Runner(each, device_mesh, jobs)
        if isinstance(each, transformers.PreTrainedModel):
            replace_method(each, "save_pretrained", saving.save_pretrained, each)
        elif saving.is_peft(each):
            replace_method(each, "save_pretrained", saving.save_adapters, each)
        elif hasattr(type(each), "save_pretrained"):
            replace_method(each, "save_pretrained", saving.save_wrapper, each)
    if (m := jobs.dim_of("tensor")) is not None and device_mesh.shape[m] > 1:
        _warn_of_replicated(model, m)
    if (m := jobs.dim_of("sequence")) is not None:
        _sequence.deal_tokens(model, device_mesh, m, jobs.shares.get("sequence"))
    if (m := jobs.dim_of("data")) is not None:
        settings = settings or Settings(device_mesh, m, jobs.shares.get("data"))
    if settings:
        adopt(model, settings)
    return model


def _outermost_pretrained(module: nn.Module) -> list[nn.Module]:
    """The outermost `transformers` models within a wrapper such as PEFT's. They are the ones that
    generate and save."""
    if isinstance(module, transformers.PreTrainedModel):
        return [module]
    return [each for child in module.children() for each in _outermost_pretrained(child)]


def _warn_of_replicated(model: nn.Module, mesh_dim: int) -> None:
    """Warns if much of the model stays replicated. Norms, biases that follow an all-reduce, and the
    scales of whole rows are replicated by design and do not count."""
    weights: dict[str, torch.Tensor] = dict(model.named_parameters())
    whole = {
        n: x.nbytes
        for n, x in weights.items()
        if x.dim() > 1
        and not n.endswith(("_scales", "_zeros", "_order"))
        and not (type(x) is ShardedTensor and x._spec.parts[mesh_dim])
    }
    size, total = sum(whole.values()), sum(x.nbytes for x in weights.values())
    if size > _NEGLIGIBLE * total:
        largest = ", ".join(sorted(whole, key=whole.__getitem__, reverse=True)[:3])
        warnings.warn(
            f"{size / total:.1%} of the weights of {type(model).__name__} ({size:,} bytes) stay "
            f"replicated, since no cut was found for them. The largest: {largest}.",
            stacklevel=4,
        )
