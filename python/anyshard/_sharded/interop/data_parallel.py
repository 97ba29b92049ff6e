"""DDP and FSDP copy and average parameters below `__torch_function__`, piece against piece.

That is right for DDP among ranks that hold the same piece. Anything else is refused before it runs.
"""

import zlib
from typing import Any

import torch.distributed as dist

from anyshard import _C
from anyshard._ranks.groups import native
from anyshard._sharded.core import origins
from anyshard._sharded.core.mesh import on_first_mesh
from anyshard._sharded.core.tensor import ShardedTensor, sharded_in
from anyshard._torch import patches
from anyshard._torch.compiler import never_compile


def _which_piece(x: ShardedTensor) -> int:
    """A number that two ranks share if they hold the same part of their tensors."""
    spec = x._spec
    placements = zip(spec.parts, spec.layout.placements, strict=True)
    described = spec.shape, [p for part, p in placements if part], spec.place_of(spec.mesh.position)
    return zlib.crc32(repr(described).encode())


@never_compile
def _require_same_pieces(*args: Any, **kwargs: Any) -> Any:
    given = *args, *kwargs.values()
    group, tensors = next(x for x in given if isinstance(x, dist.ProcessGroup)), sharded_in(given)
    pieces = [_which_piece(x) for x in tensors]
    rows = _C.share(native(group), pieces, "DistributedDataParallel", "")
    ranks = dist.get_process_group_ranks(group)
    for x, column in zip(tensors, zip(*rows, strict=True), strict=True):
        if others := [
            rank for rank, piece in zip(ranks, column, strict=True) if piece != column[0]
        ]:
            raise RuntimeError(
                "DistributedDataParallel would overwrite or average different pieces of a "
                f"ShardedTensor: ranks {ranks[0]} and {others[0]} hold other parts of one of shape "
                f"{tuple(x.shape)}, placed as {list(x.placements)}. A sharded model needs no DDP "
                "over its own ranks. For data parallelism, shard along one dimension of a 2-D mesh, "
                "and give DDP the other's group as process_group. For a Trainer, use "
                "anyshard.models.Trainer."
            )
    for x in tensors:
        origins.mark_data_parallel(x, ranks)
    return NotImplemented


def _refuse_fsdp(parameters: Any) -> None:
    if sharded_in(list(parameters)):
        raise RuntimeError(
            "FSDP cannot shard a parameter that is a ShardedTensor already. Use "
            "anyshard.fully_shard in its place, or pass those as ignored_params."
        )


on_first_mesh.append(lambda: patches.intercept_ddp(_require_same_pieces))
on_first_mesh.append(lambda: patches.before_fsdp_takes(_refuse_fsdp))
