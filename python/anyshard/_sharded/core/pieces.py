"""Moves a piece from one layout to another, differentiably. Call these within `as_pieces()`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut, Part
from anyshard._layouts.plan import Plan
from anyshard._layouts.segments import owners_of
from anyshard._sharded.core.caches import cached
from anyshard._sharded.core.spec import HALVES, Spec, spec_of
from anyshard._torch.compiler import never_compile


@never_compile
def redistribute(piece: Tensor, source: Spec, target: Spec) -> Tensor:
    """Gives `piece` itself where the layouts agree. Where the shapes differ, it reshapes too."""
    if source.shape != target.shape:
        flat = piece.clone(memory_format=torch.contiguous_format).view(-1)
        return redistribute(flat, _flattened(source), _flattened(target)).view(target.local_shape())
    if source.parts == target.parts:
        return piece
    if piece.is_sparse:
        if _entries_can_move(piece, source, target):
            return _move_entries(piece, source, target)
        return redistribute(piece.to_dense(), source, target).to_sparse(piece.sparse_dim())
    if piece.dtype in HALVES and sum(isinstance(part, str) for part in source.parts) > 1:
        # Several all-reduces follow. In float32 the result is rounded once, and not after each.
        return redistribute(piece.float(), source, target).to(piece.dtype)
    groups, parts = source.mesh.groups, list(source.parts)
    # Only sums commute with each other and with a move, so other partials are reduced first.
    only_sums = all(part == "sum" for part in parts if isinstance(part, str))
    for m, (old, new) in enumerate(zip(source.parts, target.parts, strict=True)):
        if isinstance(old, str) and not (only_sums and (new == old or type(new) is Cut)):
            piece, parts[m] = _C.all_reduce(groups[m], piece, old, "local", None, False), None
    shared = [m for m, new in enumerate(target.parts) if isinstance(new, str) and new != "sum"]
    wanted = [None if m in shared else new for m, new in enumerate(target.parts)]
    if parts != wanted:
        piece = _rearrange(piece, source.with_parts(parts), source.with_parts(wanted))
    return sum_grad(piece, source, shared)


@cached
def _flattened(spec: Spec) -> Spec:
    layout = spec.layout.view(-1)
    return spec_of(spec.mesh, layout.shape, layout._parts)


def sum_grad(piece: Tensor, spec: Spec, mesh_dims: Sequence[int]) -> Tensor:
    for m in mesh_dims:
        piece = _C.sum_grad(spec.mesh.groups[m], piece, True)
    return piece


def _rearrange(piece: Tensor, source: Spec, target: Spec) -> Tensor:
    changed = [m for m, part in enumerate(source.parts) if part != target.parts[m]]
    m = changed[0]
    old, new = source.parts[m], target.parts[m]
    cut, holder = (old, source) if new is None else (new, target)
    if (
        len(changed) > 1
        or type(cut) is not Cut
        or (type(old) is Cut and new is not None)
        or holder.cutting(cut.dim) != [m]
        or not source.mesh.ascending
        or piece.is_meta
    ):
        return by_plan(piece, (source, target), (target.of_gradient(), source.of_gradient()))
    # One mesh dimension starts or stops cutting a dimension that no other cuts: a plain collective.
    group, sizes, dim, repeat = source.mesh.groups[m], cut.runs.sizes(), cut.dim, cut.runs.repeat
    if repeat > 1:
        piece, dim = piece.unflatten(dim, (repeat, piece.shape[dim] // repeat)), dim + 1
    if new is None:
        piece = _C.all_gather(group, piece, dim, sizes, "local", None, False, False)
    elif old is None:
        piece = _C.split(group, piece, dim, sizes, True)
    else:
        piece = _C.reduce_scatter(group, piece, dim, sizes, "sum", None, False)
    return piece.flatten(dim - 1, dim) if repeat > 1 else piece


def by_plan(
    piece: Tensor, forward: tuple[Spec, Spec], backward: tuple[Spec, Spec] | None,
    caller: str = "redistribute",
) -> Tensor:  # fmt: skip
    """Moves `piece` between the specs `forward`, and its gradient between the specs `backward`."""
    needs_grad = piece.requires_grad and torch.is_grad_enabled()
    adjoint = _move(*backward, f"{caller}, backward") if backward and needs_grad else None
    return _C.move(piece, _move(*forward, caller), adjoint)


def _move(source: Spec, target: Spec, caller: str) -> tuple[_C.Plan, Any]:
    plan, settings = _plan(source, target)
    return plan.native, source.mesh.neighbours(plan.crossed, caller, settings)


@cached
def _plan(source: Spec, target: Spec) -> tuple[Plan, str]:
    plan = Plan(source.layout, target.layout, source.mesh.position)
    return plan, f"{source.layout} to {target.layout}" if plan.crossed else ""


def _entries_can_move(piece: Tensor, source: Spec, target: Spec) -> bool:
    """Whether a sparse tensor can move entry by entry: its dense dimensions must keep their cuts."""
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


def _move_entries(piece: Tensor, source: Spec, target: Spec) -> Tensor:
    _C.refuse_tracers("the move of a sparse tensor")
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
