"""`from_pretrained`, with each rank reading only its runs."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._layouts.placements import Placement
from anyshard._sharded import ShardedTensor, shard_module
from anyshard._sharded.core.mesh import Mesh, mesh_of
from anyshard._sharded.core.spec import spec_for
from anyshard._sharded.core.tensor import label
from anyshard.models import _foreign, _private
from anyshard.models._agreement import random_as_first_rank, together
from anyshard.models._files.replacing import INTERRUPTED
from anyshard.models._files.saving import save_pretrained
from anyshard.models._files.stored import Stored, read, sources_of, stored_in
from anyshard.models._jobs import Parallel, Shares, names_in, read_jobs, with_data_cuts
from anyshard.models._planning.families import PACKED
from anyshard.models._planning.plans import class_for
from anyshard.models._quantized.layers import dequantize
from anyshard.models._quantized.quantizing import Quantization, install
from anyshard.models._quantized.weights import read_parts
from anyshard.models._quiet import quiet
from anyshard.models._running import replace_method, set_tensor
from anyshard.models._sharding import finished, mesh_of_all_ranks, plan_on

_FOR_THE_HUB = (
    "cache_dir local_files_only proxies revision subfolder token trust_remote_code".split()
)
_REFUSED = {
    "device_map distributed_config tp_plan tp_size": "the mesh says where the weights go",
    "gguf_file": "a rank can read its part only of safetensors files",
    "state_dict": "for weights that are in memory, use anyshard.models.shard",
}


def load(
    name_or_path: str | os.PathLike[str], device_mesh: DeviceMesh | None = None, *,
    model_class: Any = None, parallel: Parallel = None, shares: Shares = None,
    **from_pretrained_arguments: Any,
) -> Any:  # fmt: skip
    """A model from the hub or a folder, on a mesh or on all ranks. `parallel` gives each mesh
    dimension a job: "data", "sequence" or "tensor". By default the last one is "tensor".

    Its class is the one that saved it, or `model_class`. Under plain `python` it is not sharded.
    """
    name, options = os.fspath(name_or_path), from_pretrained_arguments
    device_mesh = mesh_of_all_ranks() if device_mesh is None else device_mesh
    mesh, plan = None if device_mesh is None else mesh_of(device_mesh), dict[str, list[Placement]]()
    with together(mesh, "anyshard.models.load"):
        names_in(parallel)
        config = config_of(name, options)
        quantization = Quantization(config, options.pop("quantization_config", None))
        model_class = model_class or class_for(config)
    if mesh is None and not quantization:
        return model_class.from_pretrained(name, **options)

    def read_weights(model: nn.Module, files: Sequence[str], convert: Any) -> None:
        with together(mesh, "anyshard.models.load"):
            _foreign.check_layers(list(model.modules()))
            stored = {key: x for file in files for key, x in stored_in(file).items()}
            with quiet():
                mismatched = convert(quantization.as_floats(stored, model))
            if mismatched and not options.get("ignore_mismatched_sizes"):
                key, found, expected = min(mismatched)
                raise ValueError(
                    f"{key} has shape {tuple(found)} in {name}, but its configuration needs "
                    f"{tuple(expected)}. In all, {len(mismatched)} weights disagree."
                )
            quantization.mark_read(model)
        if device_mesh is None or mesh is None:
            _read_pieces(model, {}, None)
            return
        plan.update(plan_on(model, device_mesh, jobs))
        with together(mesh, "anyshard.models.load"):
            checksum = _read_pieces(model, with_data_cuts(plan, model, jobs, mesh.shape), mesh)
        # Compare checksums, since each rank has read its own copy of the files, and one host may
        # have another version.
        with together(mesh, "anyshard.models.load", f"(a checkpoint with checksum {checksum:x})"):
            pass

    with (
        # An adapter in the folder is initialised at random before it is loaded, and DoRA computes
        # its magnitudes from that.
        random_as_first_rank(mesh, "anyshard.models.load"),
        together(mesh, "anyshard.models.load"),
        quiet() if mesh and mesh.position else contextlib.nullcontext(),
    ):
        for keys, reason in _REFUSED.items():
            for key in (key for key in keys.split() if options.get(key) is not None):
                raise ValueError(f"anyshard.models.load takes no {key}: {reason}")
        if mesh:
            jobs = read_jobs(parallel, shares, mesh.shape)
        _foreign.refuse_foreign(options)
        options = _foreign.without_hub_kernels(options)
        with _private.reading_with(read_weights):
            result = model_class.from_pretrained(name, **options)
    model = result[0] if options.get("output_loading_info") else result
    if quantization:
        install(model)
        model.dequantize = functools.partial(dequantize, model)
        if quantization.dequantizes:
            dequantize(model)
    if device_mesh is None:
        replace_method(model, "save_pretrained", save_pretrained, model)
        return result
    # Each rank has just initialised for itself the weights that the checkpoint lacks, such as a new
    # head.
    plain = {
        n for n, x in model.named_parameters(remove_duplicate=False) if type(x) is not ShardedTensor
    }
    shard_module(model, device_mesh, {key: plan[key] for key in plan if key in plain})
    finished(model, device_mesh, jobs)
    return result


def config_of(name: str, options: dict[str, Any]) -> Any:
    if isinstance(given := options.get("config"), transformers.PreTrainedConfig):
        return given
    hub = {key: options[key] for key in _FOR_THE_HUB if key in options}
    folder = Path(name, hub.get("subfolder") or "")
    if not given and folder.is_dir() and not (folder / "config.json").exists():
        way_out = " It holds an adapter: load its base model, then use PeftModel.from_pretrained."
        is_adapter = (folder / "adapter_config.json").exists()
        raise FileNotFoundError(f"{folder} has no config.json.{way_out * is_adapter}")
    if folder.is_dir():
        for file in folder.glob("*config.json"):
            if file.read_bytes() == INTERRUPTED.encode():
                raise OSError(f"{folder} holds no whole model. {INTERRUPTED.strip()}")
    return transformers.AutoConfig.from_pretrained(given or name, **hub)


@torch.no_grad()
def _read_pieces(model: nn.Module, plan: dict[str, list[Placement]], mesh: Mesh | None) -> int:
    """Reads this rank's part of each weight. Gives a checksum of the replicated tensors."""
    checksum = 0
    found = {n: x for n, x in model.state_dict(keep_vars=True).items() if isinstance(x, Stored)}
    device, done = mesh.device if mesh else torch.device("cpu"), dict[int, Tensor]()

    def on_device(whole: Tensor) -> Tensor:
        nonlocal checksum
        checksum = _C.checksum(whole, checksum)
        return whole.to(device)

    for name, stored in transformers.logging.tqdm(found.items(), desc="Reading weights"):
        is_weight = isinstance(stored, nn.Parameter)
        for x in sources_of(stored) if is_weight and stored.is_floating_point() else ():
            if not x.dtype.is_floating_point or x.dtype.itemsize == 1:
                raise ValueError(
                    f"{name} is stored as {x.dtype}, so the checkpoint is quantized, but it has no "
                    "scales that its configuration explains"
                )
        if id(stored) not in done:
            spec = spec_for(mesh, stored.shape, plan[name]) if mesh and name in plan else None
            if packed := vars(stored).get(PACKED):
                for part, piece in read_parts(packed, spec).items():
                    piece = on_device(piece) if type(piece) is Tensor else piece
                    packed.parameters[part] = piece if piece is None else nn.Parameter(piece, False)
                # A placeholder, until `from_pretrained` has tied the weights and added adapters.
                value = torch.full((), torch.nan, dtype=stored.dtype, device=device).expand(
                    stored.shape
                )
            elif spec:
                runs = {d: spec.stretches(d) for d in range(stored.dim()) if spec.cutting(d)}
                value = label(read(stored, device, runs), spec)
            else:
                value = on_device(read(stored, "cpu"))
            done[id(stored)] = (
                nn.Parameter(value, value.is_floating_point()) if is_weight else value
            )
            _private.mark_as_loaded(done[id(stored)])
            if packed:
                vars(done[id(stored)])[PACKED] = packed
        set_tensor(model, name, done[id(stored)])
    return checksum
