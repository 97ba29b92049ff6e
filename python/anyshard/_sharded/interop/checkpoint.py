"""`torch.distributed.checkpoint`. There is no file format of anyshard's own."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core import copies, origins
from anyshard._sharded.core.caches import cached
from anyshard._sharded.core.mesh import on_first_mesh
from anyshard._sharded.core.spec import Ints, Spec
from anyshard._sharded.core.tensor import ShardedTensor, label
from anyshard._torch import patches
from anyshard._torch.tensors import as_pieces

STAGED = "_anyshard_staged"  # the attribute that marks a snapshot taken by `async_save`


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
    """Called before a load overwrites the piece, which clears its unchecked claims."""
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
    vars(snapshot)[STAGED] = True
    return snapshot


def before_checkpointing(state: Any, ranks: Sequence[int]) -> None:
    """Compares replicas, unless this is the snapshot of `async_save`, whose source was compared."""
    if not any(STAGED in vars(x) for _, x in origins.entries_of(state)):
        origins.before_saving(state, "a distributed checkpoint", ranks)


def check_one_chunk_each(names: Sequence[str]) -> None:
    """In safetensors' format a rank stores one chunk under each name, and would drop the others."""
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise RuntimeError(
                f"this rank holds {name} in {count} runs, but a checkpoint in safetensors' format "
                "has room for one. Use the default format, or save anyshard.full_state_dict(state)."
            )


on_first_mesh.append(lambda: patches.stage_for_checkpoints(ShardedTensor, staged))
on_first_mesh.append(lambda: patches.before_checkpointing(before_checkpointing))
on_first_mesh.append(lambda: patches.before_writing_safetensors(check_one_chunk_each))
