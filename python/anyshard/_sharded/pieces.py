"""Moves a piece from one layout to another, differentiably. Only the executor, and the functions
that make a ShardedTensor or take one apart, call this, with torch functions off."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._layouts.plan import Plan
from anyshard._sharded import sparse_pieces
from anyshard._sharded.caches import cached
from anyshard._sharded.spec import HALVES, Spec, spec_of
from anyshard._torch.compiler import never_compile
from anyshard._torch.tensors import as_pieces


@never_compile
def redistribute(piece: Tensor, source: Spec, target: Spec) -> Tensor:
    """Gives `piece` itself where the layouts agree. Between two shapes it is a reshape."""
    if source.shape != target.shape:
        flat = piece.clone(memory_format=torch.contiguous_format).view(-1)
        return redistribute(flat, _flattened(source), _flattened(target)).view(target.local_shape())
    if source.parts == target.parts:
        return piece
    if piece.is_sparse:
        if sparse_pieces.can_move(piece, source, target):
            return sparse_pieces.redistribute(piece, source, target)
        return redistribute(piece.to_dense(), source, target).to_sparse(piece.sparse_dim())
    if piece.dtype in HALVES and sum(isinstance(part, str) for part in source.parts) > 1:
        # In float32, so as to round once and not after each sum.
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
        return _by_plan(piece, source, target)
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


def _by_plan(piece: Tensor, source: Spec, target: Spec) -> Tensor:
    backward = target.of_gradient(), source.of_gradient()
    return AdjointPair.apply(  # type: ignore[no-any-return]
        piece,
        lambda x: exchange(x, source, target, "redistribute"),
        lambda g: exchange(g, *backward, "redistribute, backward"),
    )


class AdjointPair(torch.autograd.Function):
    """A linear map and its adjoint, each the other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, adjoint: Any) -> Any:
        ctx.pair = adjoint, forward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        with as_pieces():
            return AdjointPair.apply(grad, *ctx.pair), None, None


@cached
def _route(source: Spec, target: Spec) -> tuple[Plan, _C.Group | None, list[int], str]:
    plan = Plan(source.layout, target.layout, source.mesh.position)
    if not plan.crossed:
        return plan, None, [], ""
    return plan, *source.mesh.spanning(plan.crossed), f"{source.layout} to {target.layout}"


def exchange(piece: Tensor, source: Spec, target: Spec, caller: str) -> Tensor:
    """Carries out the plan between two layouts, below autograd. Always a new tensor."""
    if piece.is_meta:
        return piece.new_empty(target.local_shape())
    _C.check_plain(piece, "an operand")
    plan, group, positions, settings = _route(source, target)
    if group is None:
        return plan.unpack(piece, plan.pack(piece)).detach()
    sends, receives = plan.sends, plan.receives
    to, come = ([sizes.get(p, 0) for p in positions] for sizes in (sends, receives))
    in_order = positions == sorted(positions)
    try:
        packed, room = plan.pack(piece), plan.room(piece)
        packed = packed if in_order else _reordered(packed, sends, positions)
    except Exception as error:  # out of memory, most likely, and the others would wait
        _C.refuse(group, error)
    arrived = _C.exchange(group, packed, to, come, caller, settings)
    del packed
    if not in_order:
        arrived = _reordered(arrived, dict(zip(positions, come, strict=True)), list(receives))
    return plan.unpack(piece, arrived, room).detach()


def _reordered(packed: Tensor, sizes: dict[int, int], order: list[int]) -> Tensor:
    parts = dict(zip(sizes, packed.split(list(sizes.values()) or [0]), strict=False))
    return torch.cat([packed[:0], *(parts[position] for position in order if position in parts)])
