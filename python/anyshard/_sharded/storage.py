"""Copies and pickles. Users' files name `rebuild` in this module, so it stays here."""

import contextlib
import contextvars
import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._sharded.core import copies, origins
from anyshard._sharded.core.contexts import holding
from anyshard._sharded.core.mesh import live_meshes, mesh_of
from anyshard._sharded.core.spec import Ints, spec_of
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._sharded.interop.checkpoint import STAGED
from anyshard._torch.tensors import as_pieces

_ORIGIN = "_anyshard_origin"  # the attribute under which a pickle keeps a tensor's origin
_OURS = "_label", "_copy"
_is_saving_pieces = contextvars.ContextVar("is_saving_pieces", default=False)


@contextlib.contextmanager
def saving_pieces() -> Iterator[None]:
    """Within it, a cut or partial tensor can be pickled. The result is only this rank's piece."""
    with holding(_is_saving_pieces, True):
        yield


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
    if not (x._spec.replicated or _is_saving_pieces.get() or STAGED in vars(x)):
        raise RuntimeError(
            f"to pickle this ShardedTensor of shape {tuple(x.shape)} would keep only rank "
            f"{dist.get_rank()}'s piece. For whole tensors, call anyshard.full_state_dict(state) on "
            "every rank and save that. To resume training, use distributed checkpoints "
            "(torch.distributed.checkpoint). To give each rank a file of its own pieces, save "
            "within `with anyshard.saving_pieces():`."
        )
    copies.refresh(x, is_alone=True)
    mesh, origin = x.device_mesh, origins.of(x)
    # One rank may save alone, so nothing can be compared now. The open claims go into the pickle.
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
    # If several meshes have these ranks, prefer the one with the same groups, and then the newest.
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
