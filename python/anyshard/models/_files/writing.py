"""Streams a sharded model's weights into safetensors files on the first rank."""

import contextlib
import ctypes
import json
import re
import struct
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor

from anyshard._errors import GatherWarning
from anyshard._sharded import full_state_dict
from anyshard._sharded.core.mesh import Mesh
from anyshard.models._agreement import together

NAME = "anyshard.models.save"
_SLAB = 2**21  # bytes that are gathered at a time
# glibc seldom reuses the memory of a freed aligned tensor, so without this the process would grow
# with each block that it writes.
_release_free_memory = ctypes.CDLL(None).malloc_trim
_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8",
    torch.bool: "BOOL", torch.complex64: "C64", torch.uint16: "U16", torch.uint32: "U32",
    torch.uint64: "U64", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip
_Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def on_first_rank(state: dict[str, Tensor], mesh: Mesh | None) -> dict[str, Tensor]:
    return full_state_dict(state, group_dst=mesh.ranks[0] if mesh else None)


def _smallest_groups(probes: dict[str, Tensor], convert: _Convert) -> list[list[str]]:
    """Splits the weights into the smallest groups that can be converted: one tensor, unless a
    conversion joins several. A conversion may copy, so this bounds the memory."""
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


def write_weights(
    state: dict[str, Tensor],
    staging: Path | None,
    mesh: Mesh | None,
    as_saved: _Convert,
    options: Any,
) -> None:
    """safetensors' own writer wants a whole file's tensors in memory at once. Its format is a
    header of offsets and then the bytes, so here each slab goes to its place as it arrives."""

    places: dict[str, tuple[Path, int]] = {}

    def convert(part: dict[str, Tensor]) -> dict[str, Tensor]:
        with warnings.catch_warnings(action="ignore", category=GatherWarning):
            return as_saved(part)

    def write(part: dict[str, Tensor]) -> None:
        for name, x in part.items():
            rows = x if x.dim() else x[None]
            step, written = max(1, _SLAB * len(rows) // max(x.nbytes, 1)), 0
            for start in range(0, len(rows) if x.numel() else 0, step):
                slab = on_first_rank({name: rows[start : start + step]}, mesh)
                with together(mesh, NAME):
                    if staging:
                        with places[name][0].open("r+b") as file:
                            file.seek(places[name][1] + written)
                            written += file.write(
                                slab[name].flatten().view(torch.uint8).numpy().data
                            )
                        _release_free_memory(0)

    entries = zlib.crc32(repr([(name, x.shape, x.dtype) for name, x in state.items()]).encode())
    with together(mesh, NAME, f"({len(state)} entries, whose names have checksum {entries:08x})"):
        probes = {k: torch.empty(x.shape, dtype=x.dtype, device="meta") for k, x in state.items()}
        for name in (name for name, x in probes.items() if x.dtype not in _DTYPES):
            raise ValueError(f"safetensors cannot store {name!r}, of {probes[name].dtype}")
        groups = _smallest_groups(probes, convert)
        if staging:
            places |= _start_files(convert(probes), staging, options)
    for names in groups:
        write(convert({name: state[name] for name in names}))
        _release_free_memory(0)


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
    places: dict[str, tuple[Path, int]] = {}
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
