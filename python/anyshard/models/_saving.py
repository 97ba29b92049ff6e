"""Writes a sharded model as a folder that `from_pretrained` opens."""

import contextlib
import ctypes
import json
import os
import re
import shutil
import struct
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import Tensor

from anyshard._errors import GatherWarning
from anyshard._sharded import ShardedTensor, full_state_dict
from anyshard._sharded.mesh import Mesh, mesh_of
from anyshard.models import _private
from anyshard.models._agreement import together
from anyshard.models._running import runner_in

_NAME = "anyshard.models.save"
_SLAB = 2**21  # bytes that are gathered at a time
# glibc seldom reuses the hole that an aligned tensor leaves, so freed slabs would add up.
_release_free_memory = ctypes.CDLL(None).malloc_trim
_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8",
    torch.bool: "BOOL", torch.complex64: "C64",
}  # fmt: skip
_Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]
_Folder = str | os.PathLike[str]


def save(model: Any, folder: _Folder) -> None:
    """Every rank calls it, and the first writes. Of a PEFT model it saves the adapters."""
    if not hasattr(model, "save_pretrained"):
        raise TypeError(f"expected a transformers model, not {type(model).__name__}")
    save_with(model, folder)


def save_with(model: Any, folder: _Folder, **options: Any) -> None:
    if isinstance(model, transformers.PreTrainedModel):
        save_pretrained(model, folder, **options)
    elif (mesh := _mesh_of_model(model)) is None:
        model.save_pretrained(folder)
    else:
        import peft

        state = model.state_dict()
        adapters = (
            peft.get_peft_model_state_dict(model, state, each) for each in model.peft_config
        )
        wanted = {id(x) for adapter in adapters for x in adapter.values()}
        state |= _on_first_rank({k: x for k, x in state.items() if id(x) in wanted}, mesh)
        with _staged(Path(folder), mesh) as staging, together(mesh, _NAME):
            if staging:
                model.save_pretrained(staging, state_dict=state)


def _mesh_of_model(model: Any) -> Mesh | None:
    if runner := runner_in(model):
        runner.agree_on_new_weights()
        return mesh_of(runner.device_mesh)
    return next((x._spec.mesh for x in model.parameters() if type(x) is ShardedTensor), None)


def save_pretrained(
    model: Any, /, save_directory: _Folder, is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None, **options: Any,
) -> None:  # fmt: skip
    usual = type(model).save_pretrained
    is_whole = state_dict is not None and ShardedTensor not in map(type, state_dict.values())
    if is_whole or (mesh := _mesh_of_model(model)) is None:
        usual(model, save_directory, is_main_process, state_dict, **options)
        return
    with together(mesh, _NAME):
        for key in filter(options.get, ("push_to_hub", "distributed_checkpoint")):
            raise ValueError(
                f"a sharded model is saved without {key}. Save a folder, and upload that."
            )
    with _staged(Path(save_directory), mesh) as staging:
        has_adapters = _private.saves_adapters(model)
        with together(mesh, _NAME):
            if staging:  # the configurations, and adapters, which are plain tensors
                _private.save_here(
                    model, staging, model.state_dict() if has_adapters else {}, options
                )
        if not has_adapters:
            state = _private.weights_to_save(model)
            state = (
                state
                if state_dict is None
                else {k: state_dict[k] for k in state if k in state_dict}
            )
            _write_weights(model, state, staging, mesh, options)


@contextlib.contextmanager
def _staged(folder: Path, mesh: Mesh) -> Iterator[Path | None]:
    """A new folder for the first rank, whose files replace those in `folder` once all are whole."""
    staging = None
    try:
        with together(mesh, _NAME):
            if mesh.position == 0:
                folder.mkdir(parents=True, exist_ok=True)
                staging = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
        yield staging
        with together(mesh, _NAME):
            if staging:
                _move_files(staging, folder)
                shutil.rmtree(staging)
    finally:
        if staging:
            shutil.rmtree(staging, ignore_errors=True)


def _move_files(staging: Path, folder: Path) -> None:
    def kind(file: Path) -> str:
        """All files of one checkpoint have the same, however it is split."""
        return re.sub(r"-\d{5}-of-\d{5}|\.safetensors|\.index|\.json", "", file.name)

    new = sorted(file.relative_to(staging) for file in staging.rglob("*") if file.is_file())
    kinds = {kind(file) for file in new if ".safetensors" in file.name}
    for file in new:
        (folder / file).parent.mkdir(exist_ok=True)
        (staging / file).replace(folder / file)
    for file in folder.glob("*.safetensors*"):
        if kind(file) in kinds and Path(file.name) not in new:
            file.unlink()


def _on_first_rank(state: dict[str, Tensor], mesh: Mesh) -> dict[str, Tensor]:
    return full_state_dict(state, group_dst=mesh.ranks[0])


def _smallest_groups(probes: dict[str, Tensor], convert: _Convert) -> list[list[str]]:
    """A conversion may copy, so it gets few tensors at a time: one, unless it joins several."""
    expected = {name: x.shape for name, x in convert(probes).items()}
    for layer_of in (str, lambda name: re.sub(r"(\.\d+\.).*", r"\1", name)):
        groups: dict[str, list[str]] = {}
        for name in probes:
            groups.setdefault(layer_of(name), []).append(name)
        with contextlib.suppress(Exception):  # a conversion that misses one of its tensors
            parts = (convert({name: probes[name] for name in names}) for names in groups.values())
            if {name: x.shape for part in parts for name, x in part.items()} == expected:
                return list(groups.values())
    return [list(probes)]


def _write_weights(
    model: Any, state: dict[str, Tensor], staging: Path | None, mesh: Mesh, options: Any
) -> None:
    """safetensors' own writer wants a whole file's tensors in memory at once. Its format is a
    header of offsets and then the bytes, so here each slab goes to its place as it arrives."""

    def convert(part: dict[str, Tensor]) -> dict[str, Tensor]:
        with warnings.catch_warnings(action="ignore", category=GatherWarning):
            is_converted = options.get("save_original_format", True)
            return _private.as_first_saved(model, part) if is_converted else part

    def write(part: dict[str, Tensor]) -> None:
        for name, x in part.items():
            rows = x if x.dim() else x[None]
            step, written = max(1, _SLAB * len(rows) // max(x.nbytes, 1)), 0
            for start in range(0, len(rows), step):
                slab = _on_first_rank({name: rows[start : start + step]}, mesh)
                with together(mesh, _NAME):
                    if staging:
                        with places[name][0].open("r+b") as file:
                            file.seek(places[name][1] + written)
                            written += file.write(
                                slab[name].flatten().view(torch.uint8).numpy().data
                            )
                        _release_free_memory(0)

    with together(mesh, _NAME):
        probes = {k: torch.empty(x.shape, dtype=x.dtype, device="meta") for k, x in state.items()}
        groups = _smallest_groups(probes, convert)
        places = _start_files(convert(probes), staging, options) if staging else {}
    for names in groups:
        write(convert({name: state[name] for name in names}))
    with together(mesh, _NAME):
        for path in {path for path, _ in places.values()}:
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _start_files(
    probes: dict[str, Tensor], staging: Path, options: Any
) -> dict[str, tuple[Path, int]]:
    """Writes the headers and the index. Gives each tensor's file, and where in it its bytes go."""
    for empty in staging.glob("*.safetensors"):
        empty.unlink()
    variant = f".{options['variant']}" if options.get("variant") else ""
    split = huggingface_hub.split_torch_state_dict_into_shards(
        probes,
        filename_pattern=f"model{variant}{{suffix}}.safetensors",
        max_shard_size=options.get("max_shard_size", "50GB"),
    )
    places = {}
    for file, names in split.filename_to_tensors.items():
        entries, end = dict[str, Any](), 0
        for name in sorted(names, key=lambda name: -probes[name].itemsize):  # so each is aligned
            x, start = probes[name], end
            end += x.nbytes
            entries[name] = {
                "dtype": _DTYPES[x.dtype],
                "shape": x.shape,
                "data_offsets": [start, end],
            }
        header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
        header += b" " * (-len(header) % 8)
        first = (staging / file).write_bytes(struct.pack("<Q", len(header)) + header)
        places |= {
            name: (staging / file, first + entries[name]["data_offsets"][0]) for name in names
        }
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (staging / f"model.safetensors.index{variant}.json").write_text(json.dumps(index, indent=2))
    return places
