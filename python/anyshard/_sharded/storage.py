"""Copies, pickles and `torch.distributed.checkpoint`. There is no file format of anyshard's own."""

import collections
import contextlib
import contextvars
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._sharded import copies, origins
from anyshard._sharded.caches import cached
from anyshard._sharded.mesh import live_meshes, mesh_of
from anyshard._sharded.spec import Ints, Spec, spec_of
from anyshard._sharded.tensor import ShardedTensor, label
from anyshard._torch.tensors import as_pieces

# A snapshot for a checkpoint has this attribute, and a pickle this one with its origin.
_STAGED, _ORIGIN = "_anyshard_staged", "_anyshard_origin"
_OURS = "_label", "_copy"
_is_saving_pieces = contextvars.ContextVar("is_saving_pieces", default=False)


@contextlib.contextmanager
def saving_pieces() -> Iterator[None]:
    """Within it, a cut or partial tensor can be pickled. The result is only this rank's piece."""
    before = _is_saving_pieces.set(True)
    try:
        yield
    finally:
        _is_saving_pieces.reset(before)


def _attributes(x: ShardedTensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name not in _OURS}


def deep_copy(x: ShardedTensor, memo: dict[int, Any]) -> ShardedTensor:
    if not x.is_leaf:
        raise RuntimeError("only a leaf can be deep-copied. Use detach() or clone().")
    result: Any = x.detach().clone().requires_grad_(x.requires_grad)
    memo[id(x)] = result
    vars(result).update(copy.deepcopy(_attributes(x), memo))
    if x.grad is not None and not isinstance(x, torch.nn.Parameter):
        result.grad = copy.deepcopy(x.grad, memo)
    return result  # type: ignore[no-any-return]


def shallow_copy(x: ShardedTensor) -> ShardedTensor:
    result: Any = x.detach().requires_grad_(x.requires_grad)
    vars(result).update(_attributes(x))
    return result  # type: ignore[no-any-return]


def _groups(mesh: dist.DeviceMesh) -> list[str]:
    return [group.group_name for group in mesh.get_all_groups()]


def pickled(x: ShardedTensor) -> tuple[Any, ...]:
    if not (x._spec.replicated or _is_saving_pieces.get() or _STAGED in vars(x)):
        raise RuntimeError(
            f"to pickle this ShardedTensor of shape {tuple(x.shape)} would keep only rank "
            f"{dist.get_rank()}'s piece. For whole tensors, call anyshard.full_state_dict(state) on "
            "every rank and save that. To resume training, use distributed checkpoints "
            "(torch.distributed.checkpoint). To give each rank a file of its own pieces, save "
            "within `with anyshard.saving_pieces():`."
        )
    copies.refresh(x, is_alone=True)
    mesh, origin = x.device_mesh, origins.of(x)
    # One rank may save alone, so what is not compared yet waits for the piece to be loaded.
    attributes = _attributes(x) | {_ORIGIN: (origin.digest, origin.stored_claims())}
    parts = [(p.dim, p.runs.sizes(), p.runs.repeat) if type(p) is Cut else p for p in x._spec.parts]
    place = (
        dist.get_rank(),
        mesh.device_type,
        mesh.mesh.tolist(),
        mesh.mesh_dim_names,
        _groups(mesh),
    )
    with as_pieces():
        piece = x.detach().contiguous().requires_grad_(x.requires_grad)
    return rebuild, (piece, x._spec.shape, parts, place, attributes)


def rebuild(
    piece: Tensor, shape: Ints, parts: list[Any], place: tuple[Any, ...], attributes: dict[str, Any]
) -> ShardedTensor:
    """Users' pickles name this function, so its module, name and arguments are fixed."""
    rank, device_type, ranks, names, groups = place
    if not dist.is_initialized() or dist.get_rank() != rank:
        here = f"rank {dist.get_rank()}" if dist.is_initialized() else "a process with no group"
        raise RuntimeError(
            f"this is rank {rank}'s piece of a ShardedTensor, and cannot be loaded by {here}. Save "
            "with torch.distributed.checkpoint, or save its full_tensor()."
        )
    # Of several meshes of the same ranks, the one that it was on, and otherwise the newest.
    known = sorted((m.device_mesh for m in live_meshes()), key=lambda m: _groups(m) == groups)[::-1]
    same = (m for m in known if (m.device_type, m.mesh.tolist(), m.mesh_dim_names) == place[1:4])
    mesh = mesh_of(next(same, None) or dist.DeviceMesh(device_type, ranks, mesh_dim_names=names))
    resolved = [
        Cut(part[0], _C.Runs(part[1], part[2], n)) if isinstance(part, tuple) else part
        for part, n in zip(parts, mesh.shape, strict=True)
    ]
    digest, claims = attributes.pop(_ORIGIN, (0, []))
    result = origins.adopted(piece, spec_of(mesh, shape, tuple(resolved)), "torch.load", digest)
    _C.set_origin(result, origins.of(result).with_stored(claims))
    vars(result).update(attributes)
    return result


torch.serialization.add_safe_globals([rebuild])


@cached
def _chunks(spec: Spec) -> dict[Ints, tuple[slice, ...]]:
    """One box for each run: where it starts in the whole, and where it lies in the piece."""
    if spec.partial:
        raise RuntimeError("a checkpoint holds no Partial. Call redistribute to reduce it first.")
    if 0 in spec.shape:  # the checkpoint should still have its name
        return {(0,) * len(spec.shape): tuple(slice(0, 0) for _ in spec.shape)}
    axes = []
    cuts = [cut.runs for cut in spec.layout._cuts if cut]
    _C.check_runs(math.prod(runs.repeat * len(runs.sizes()) / runs.ranks for runs in cuts))
    for dim in range(len(spec.shape)):
        stretches = spec.stretches(dim)
        ends = itertools.accumulate(length for _, length in stretches)
        axes.append(
            [(at, slice(end - n, end)) for (at, n), end in zip(stretches, ends, strict=True)]
        )
    return {tuple(a for a, _ in box): tuple(s for _, s in box) for box in itertools.product(*axes)}


def chunks_to_load(x: ShardedTensor) -> list[Any]:
    """A checkpoint asks for these before it overwrites the piece, which mends a mismatch too."""
    _C.set_origin(x, origins.of(x).restricted(0))
    return _chunk_list(x)


def _chunk_list(x: ShardedTensor) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return [
        ChunkStorageMetadata(torch.Size(offsets), torch.Size(s.stop - s.start for s in box))
        for offsets, box in _chunks(x._spec).items()
    ]


def write_items(x: ShardedTensor, name: str) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    copies.refresh(x)
    with as_pieces():
        properties = TensorProperties.create_from_tensor(x.detach())
    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, x.shape),
        )
        for chunk in _chunk_list(x)
    ]


def chunk_at(x: ShardedTensor, offsets: Any) -> Tensor:
    with as_pieces():
        return x.detach()[_chunks(x._spec)[tuple(offsets)]]


def staged(x: ShardedTensor, stage: Callable[[Tensor], Tensor]) -> ShardedTensor:
    """The snapshot that `async_save` takes. `stage` copies a plain tensor to the CPU."""
    copies.refresh(x)
    with as_pieces():
        snapshot = label(stage(x.detach().contiguous()), x._spec.dense())
    vars(snapshot)[_STAGED] = True
    return snapshot


def before_checkpointing(state: Any, ranks: Sequence[int]) -> None:
    """A snapshot is written on another thread, and its state has been compared already."""
    if not any(_STAGED in vars(x) for _, x in origins.entries_of(state)):
        origins.before_saving(state, "a distributed checkpoint", ranks)


def check_one_chunk_each(names: Sequence[str]) -> None:
    """In safetensors' format a rank stores one chunk under each name, and would drop the others."""
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise RuntimeError(
                f"this rank holds {name} in {count} runs, but a checkpoint in safetensors' format "
                "has room for one. Use the default format, or save anyshard.full_state_dict(state)."
            )
