"""Moves a sparse piece from one layout to another, differentiably. Only its entries travel."""

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut, Part
from anyshard._layouts.segments import owners_of
from anyshard._sharded.spec import Spec


def can_move(piece: Tensor, source: Spec, target: Spec) -> bool:
    """Not where a dense dimension changes its cut, or the terms are of anything but a sum."""
    changed = [
        part
        for pair in zip(source.parts, target.parts, strict=True)
        for part in pair
        if pair[0] != pair[1] and part not in (None, "sum")
    ]
    are_rows = all(type(part) is Cut and part.dim < piece.sparse_dim() for part in changed)
    return are_rows and source.mesh.ascending and source.shape == target.shape


def _is_own(part: Part, coordinate: int, indices: Tensor) -> Tensor:
    if type(part) is Cut:
        return owners_of(part.runs, indices[part.dim]) == coordinate
    return indices.new_full(indices.shape[1:], part == "sum" and coordinate == 0, dtype=torch.bool)


def redistribute(piece: Tensor, source: Spec, target: Spec) -> Tensor:
    piece, mesh, dims = piece.coalesce(), source.mesh, range(piece.sparse_dim())
    indices, values = piece.indices().clone(), piece.values()
    for d in dims:
        indices[d] = source.indices(d, piece.device)[indices[d]]
    for m, (old, new) in enumerate(zip(source.parts, target.parts, strict=True)):
        group, at = mesh.groups[m], mesh.coordinates[m]
        if old == new or (old and new == "sum"):
            continue
        own = _is_own(new, at, indices)
        if old is None:
            indices, values = indices[:, own], _C.sum_grad(group, values, True)[own]
            continue
        grad = "sum" if new else "local"
        theirs, sizes = _C.all_gather(group, indices[:, ~own], 1, None, None, None, True, False)
        sent = _C.all_gather(group, values[~own], 0, sizes, grad, None, False, False)
        wanted = _is_own(new, at, theirs) if new else slice(None)
        indices = torch.cat([indices[:, own], theirs[:, wanted]], 1)
        values = torch.cat([values[own][None], sent[wanted][None]], 1)[0]
    for d in dims:
        indices[d] = torch.searchsorted(target.indices(d, piece.device), indices[d])
    shape = target.local_shape()
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()
