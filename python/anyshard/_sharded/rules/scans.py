"""Scans along a sharded dimension, in any runs.

Each rank scans its own piece, and shares the value at the end of each segment. An element's result
is then its own scan, joined with the latest value that each other rank had reached before it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._sharded.arguments import bound
from anyshard._sharded.registry import name_of, operation
from anyshard._sharded.rules.moves import reduced
from anyshard._sharded.spec import HALVES, wrap_dim
from anyshard._sharded.step import Function, Kind, Operand, Step, at

Scan = Sequence[Tensor]  # the values, and for cummax and cummin their indices


def scan(func: Function, *args: Any, **kwargs: Any) -> Any:
    given, name = bound("input dim dtype", args, kwargs), name_of(func)
    x = reduced(given["input"])
    dim, dtype = wrap_dim(given["dim"], x.dim()), x.dtype
    if name in ("cumsum", "cumprod"):  # integers widen, and so may halves under autocast
        nothing = torch.empty(0, dtype=dtype, device=x.device)
        dtype = getattr(torch, name)(nothing, 0, dtype=given["dtype"]).dtype
    is_extreme = name in ("cummax", "cummin")
    wide = torch.float32 if dtype in HALVES and not is_extreme else dtype
    if name == "cumprod" and (dtype.is_floating_point or dtype.is_complex):
        # A rank's own product may overflow, though the factors before it are tiny or zero.
        wide = torch.promote_types(dtype, torch.float64)
    own = _own_scan(x.to(dtype).to(wide), dim, name)
    result = _joined(own, _ends(own, dim), dim, name)
    return getattr(torch.return_types, name)(result) if is_extreme else result[0].to(dtype)


@operation
def _own_scan(x: Operand, dim: int, name: str) -> Step:
    spec, scanning = x.spec, getattr(torch, name)

    def call(piece: Tensor) -> Scan:
        if name in ("cumsum", "cumprod"):
            return [scanning(piece, dim, dtype=piece.dtype)]
        if name == "logcumsumexp":
            return [scanning(piece, dim)]
        # Torch's own derivative has another graph for an empty piece, and `gather`'s has not.
        indices = scanning(piece.detach(), dim).indices
        return [piece.gather(dim, indices), spec.indices(dim, piece.device)[indices]]

    return Step(Kind.NEW, spec.dense(), call, (), [at(x, spec)])


@operation
def _ends(own: list[Operand], dim: int) -> Step:
    spec = own[0].spec
    segments = spec.segments(dim)
    last = segments.lengths[segments.own].cumsum(0) - 1
    result = spec.recut(dim, len(segments.lengths), segments.resized(segments.lengths.sign()))
    return Step(
        Kind.NEW, result, lambda *ys: [y.index_select(dim, last.to(y.device)) for y in ys], ()
    )


def _join(name: str, a: Scan, b: Scan, counts: Tensor) -> Scan:
    """`a` joined with `b` wherever `counts`. Elsewhere `b` may be anything finite."""
    if name == "cumsum":
        return [a[0].add_(b[0].masked_fill(~counts, 0))]
    if name == "cumprod":
        return [a[0] * b[0].masked_fill(~counts, 1)]
    if name == "logcumsumexp":
        return [torch.where(counts, torch.logaddexp(a[0], b[0]), a[0])]
    # As in torch, NaN wins, and of equals the later.
    beats = (b[0] > a[0] if name == "cummax" else b[0] < a[0]) | (b[0].isnan() & ~a[0].isnan())
    ties = (b[0] == a[0]) | (b[0].isnan() & a[0].isnan())
    wins = counts & (beats | (ties & (b[1] > a[1])))
    return [torch.where(wins, theirs, ours) for ours, theirs in zip(a, b, strict=True)]


@operation
def _joined(own: list[Operand], ends: list[Operand], dim: int, name: str) -> Step:
    spec, cutting = own[0].spec, tuple(own[0].spec.cutting(dim))
    segments, trailing = spec.segments(dim), [1] * (len(spec.shape) - 1 - dim)
    holders = torch.stack(list(segments.owners.values()), 1)
    here = torch.tensor([spec.mesh.coordinates[m] for m in cutting], device="cpu")
    numbers = torch.arange(len(holders), device="cpu")
    # For each holder, its latest segment before each of this rank's, or -1. This rank is among
    # them, with none, so that all ranks build the same graph.
    latest = [
        torch.where((holders == holder).all(1) & (holder != here).any(), numbers, -1)
        .cummax(0)
        .values[segments.own]
        for holder in holders.unique(dim=0)
    ] if len(holders) else [numbers]  # fmt: skip
    lengths = segments.lengths[segments.own]

    def call(*pieces: Tensor) -> Scan:
        scanned, shared, device = pieces[: len(own)], pieces[len(own) :], pieces[0].device
        carry: Scan = []
        for where in latest:
            where = where.to(device)
            has = (where >= 0).view(-1, *trailing)
            theirs = [y.index_select(dim, where.clamp(min=0)).masked_fill(~has, 0) for y in shared]
            if not carry:
                carry, seen = theirs, has
                continue
            both = zip(_join(name, [y.clone() for y in carry], theirs, has), theirs, strict=True)
            carry, seen = [torch.where(seen, *pair) for pair in both], seen | has
        if len(lengths) != 1:
            spread = torch.repeat_interleave(lengths).to(device)
            carry, seen = [y.index_select(dim, spread) for y in carry], seen[spread]
        return _join(name, scanned, carry, seen)

    everywhere = ends[0].spec.without_cuts(dim)
    placed = [*(at(y, spec) for y in own), *(at(y, everywhere, cutting) for y in ends)]
    return Step(Kind.NEW, spec, call, (), placed)
