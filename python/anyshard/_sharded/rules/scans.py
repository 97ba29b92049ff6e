"""Scans along a sharded dimension, in any runs.

Each rank scans its own piece, and shares the value at the end of each segment. An element's result
is then its own scan, joined with the latest value that each other rank had reached before it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._sharded.registry import name_of, operation
from anyshard._sharded.rules.exponents import running_product, times_power_of_two
from anyshard._sharded.rules.moves import reduced
from anyshard._sharded.spec import HALVES, wrap_dim
from anyshard._sharded.step import Function, Kind, Operand, Step, at

Scan = Sequence[
    Tensor
]  # the values, and then cummax's and cummin's indices, or cumprod's exponents


def scan(func: Function, input: Tensor, dim: int, *, dtype: Any = None) -> Any:
    x, name = reduced(input), name_of(func)
    dim, wanted, dtype = wrap_dim(dim, x.dim()), dtype, x.dtype
    if name in ("cumsum", "cumprod"):  # integers widen, and so may halves under autocast
        nothing = torch.empty(0, dtype=dtype, device=x.device)
        dtype = getattr(torch, name)(nothing, 0, dtype=wanted).dtype
    is_extreme = name in ("cummax", "cummin")
    wide = torch.float32 if dtype in HALVES and not is_extreme else dtype
    if name == "cumprod" and _is_inexact(dtype):
        wide = torch.promote_types(dtype, torch.float64)
    own = _own_scan(x.to(dtype).to(wide), dim, name)
    result = _joined(own, _ends(own, dim), dim, name)
    return getattr(torch.return_types, name)(result) if is_extreme else result[0].to(dtype)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _headroom(x: Operand, dim: int) -> int:
    """A segment's sum is the difference of two running totals. So divided by this, a rank's own
    sums stay finite wherever the running totals do."""
    return 2 << len(x.spec.segments(dim).lengths).bit_length()


@operation
def _own_scan(x: Operand, dim: int, name: str) -> Step:
    spec, scanning, headroom = x.spec, getattr(torch, name), _headroom(x, dim)

    def call(piece: Tensor) -> Scan:
        if name == "cumsum" and _is_inexact(piece.dtype):
            return [(piece / headroom).cumsum_(dim)]
        if name == "cumprod" and _is_inexact(piece.dtype):
            return running_product(piece, dim)
        if name in ("cumsum", "cumprod"):
            return [scanning(piece, dim, dtype=piece.dtype)]
        if name == "logcumsumexp":
            return [_logcumsumexp(piece, dim)]
        # Torch's own derivative has another graph for an empty piece, and `gather`'s has not.
        indices = scanning(piece.detach(), dim).indices
        return [piece.gather(dim, indices), spec.indices(dim, piece.device)[indices]]

    return Step(Kind.NEW, spec.dense(), call, (), [at(x, spec)])


def _logcumsumexp(piece: Tensor, dim: int) -> Tensor:
    """Torch's derivative is NaN where a row starts with -inf, as a piece may where its row does not."""
    if not piece.is_floating_point():
        return piece.logcumsumexp(dim)
    is_nothing = (piece != -math.inf).cumsum(dim) == 0
    finite = piece.masked_fill(is_nothing, torch.finfo(piece.dtype).min)
    return finite.logcumsumexp(dim).masked_fill(is_nothing, -math.inf)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """The same, for two of -inf."""
    is_nothing = (a == -math.inf) & (b == -math.inf)
    return torch.logaddexp(a.masked_fill(is_nothing, 0), b).masked_fill(is_nothing, -math.inf)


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
        exponents = [a[1] + b[1].masked_fill(~counts, 0)] if len(a) > 1 else []
        return [a[0] * b[0].masked_fill(~counts, 1), *exponents]
    if name == "logcumsumexp":
        return [torch.where(counts, _logaddexp(a[0], b[0]), a[0])]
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
    lengths, headroom = segments.lengths[segments.own], _headroom(own[0], dim)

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
        result = _join(name, scanned, carry, seen)
        if name == "cumsum" and _is_inexact(result[0].dtype):
            return [result[0].mul_(headroom)]
        return [times_power_of_two(*result)] if name == "cumprod" and len(result) > 1 else result

    everywhere = ends[0].spec.without_cuts(dim)
    placed = [*(at(y, spec) for y in own), *(at(y, everywhere, cutting) for y in ends)]
    return Step(Kind.NEW, spec, call, (), placed)
