"""Moves a piece from one layout to another, differentiably. All of this works on pieces."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C, _private
from anyshard._layout import Cut
from anyshard._plan import Plan
from anyshard._sharded import writes
from anyshard._sharded.caches import cached
from anyshard._sharded.spec import Spec

HALVES = torch.float16, torch.bfloat16


def move(piece: Tensor, source: Spec, target: Spec) -> Tensor:
    """Gives `piece` itself where the layouts agree."""
    if source.parts == target.parts:
        return piece
    if piece.dtype in HALVES and sum(isinstance(part, str) for part in source.parts) > 1:
        return move(piece.float(), source, target).to(piece.dtype)  # round once, not after each sum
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


def sum_grad(piece: Tensor, spec: Spec, mesh_dims: Sequence[int]) -> Tensor:
    for m in mesh_dims:
        piece = _C.sum_grad(spec.mesh.groups[m], piece, True)
    return piece


def place(x: Any, source: Spec, target: Spec, shared: tuple[int, ...]) -> Tensor:
    """An operand, ready to be read: moved, with its gradient summed along `shared`."""
    if source.parts != target.parts:
        if source.partial and source.reduced().parts == target.parts:
            x = _once(x, source, "reduced", lambda x: move(x, source, target))
        else:
            x = move(x, source, target)
    if x.requires_grad:
        if shared and torch.is_grad_enabled():
            return _once(x, source, shared, lambda x: sum_grad(x, source, shared))
    elif type(x) is not Tensor and torch.is_grad_enabled():
        return x.detach()  # type: ignore[no-any-return]  # a hook on saved tensors must see a piece
    return x  # type: ignore[no-any-return]


def _once(x: Any, spec: Spec, what: object, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Remembers a tensor's reduction and its sum_grad, so that several uses share one collective.

    What is remembered must not differ between ranks, so it never depends on garbage collection. A
    leaf outlives its graph.
    """
    if (x.requires_grad and x.is_leaf) or x.is_inference() or type(x) is Tensor:
        return compute(x)
    state = writes.state_of(x), torch.is_grad_enabled(), x.requires_grad
    memo = x.__dict__.setdefault("_memo", {})
    if what not in memo or memo[what][0] != state:
        result = compute(x)
        if what == "reduced":  # so that it can remember its own sum_grad
            result.__class__, result._spec = type(x), spec.reduced()  # type: ignore[attr-defined]
        memo[what] = state, result
    return memo[what][1]  # type: ignore[no-any-return]


def _rearrange(piece: Tensor, source: Spec, target: Spec) -> Tensor:
    changed = [
        m
        for m, pair in enumerate(zip(source.parts, target.parts, strict=True))
        if pair[0] != pair[1]
    ]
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
        return by_plan(piece, source, target)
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


def by_plan(piece: Tensor, source: Spec, target: Spec) -> Tensor:
    backward = target.of_gradient(), source.of_gradient()
    return Linear.apply(  # type: ignore[no-any-return]
        piece,
        lambda x: carry(x, source, target, "redistribute"),
        lambda g: carry(g, *backward, "redistribute, backward"),
    )


class Linear(torch.autograd.Function):
    """A linear map and its adjoint, each the other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, adjoint: Any) -> Any:
        ctx.pair = adjoint, forward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        with _private.as_pieces():
            return Linear.apply(grad, *ctx.pair), None, None


class StandIn(torch.autograd.Function):
    """`value`, differentiated as `carrier` is, which is the same but for rounding or a constant."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, carrier: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


@cached
def _route(source: Spec, target: Spec) -> tuple[Plan, _C.Group | None, list[int], str]:
    plan = Plan(source.layout, target.layout, source.mesh.position)
    if not plan.crossed:
        return plan, None, [], ""
    return plan, *source.mesh.spanning(plan.crossed), f"{source.layout} to {target.layout}"


def carry(piece: Tensor, source: Spec, target: Spec, caller: str) -> Tensor:
    """The move itself, below autograd. Always a new tensor."""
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
        _C.refuse(group, error, piece.detach())
    arrived = _C.exchange(group, packed, to, come, (caller, settings, 0))
    del packed
    if not in_order:
        arrived = _reordered(arrived, dict(zip(positions, come, strict=True)), list(receives))
    return plan.unpack(piece, arrived, room).detach()


def _reordered(packed: Tensor, sizes: dict[int, int], order: list[int]) -> Tensor:
    parts = dict(zip(sizes, packed.split(list(sizes.values()) or [0]), strict=False))
    return torch.cat([packed[:0], *(parts[position] for position in order if position in parts)])
