"""cumsum and the other scans along a sharded dimension, and prod.

Each rank scans its own piece, and shares the value at the end of each segment. csrc/kernels/scans.h
has the arithmetic.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._sharded.core.moves import as_new, reduced, to_spec
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import HALVES, Ints, dims_of, spec_of, wrap_dim
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at
from anyshard._sharded.rules.engine.roles import reducing

_OPS = _C.ScanOp.__members__


def scan(func: Function, input: Tensor, dim: int, *, dtype: Any = None, op: str) -> Any:
    """`op` is "sum", "prod", "max", "min" or "logsumexp"."""
    x = reduced(input)
    dim, wanted, dtype = wrap_dim(dim, x.dim()), dtype, x.dtype
    if op in ("sum", "prod"):  # integers widen, and so may halves under autocast
        nothing = torch.empty(0, dtype=dtype, device=x.device)
        dtype = func(nothing, 0, dtype=wanted).dtype
    is_extreme = op in ("max", "min")
    wide = torch.float32 if dtype in HALVES and not is_extreme else dtype
    if op == "prod" and (dtype.is_floating_point or dtype.is_complex):
        wide = torch.promote_types(dtype, torch.float64)
    own = _own_scan(x.to(dtype).to(wide), dim, op)
    result = _joined(own, _ends(own, dim), dim, op)
    return getattr(torch.return_types, f"cum{op}")(result) if is_extreme else result[0].to(dtype)


def _headroom(x: Operand, dim: int) -> int:
    """A rank's own sum can overflow though no running total does. Divided by this it cannot, since
    each segment's sum is the difference of two running totals."""
    return 2 << len(x.spec.segments(dim).lengths).bit_length()


@operation
def _own_scan(x: Operand, dim: int, op: str) -> Step:
    spec, headroom = x.spec, _headroom(x, dim)

    def call(piece: Tensor) -> list[Tensor]:
        return _C.scan_piece(_OPS[op], piece, dim, spec.indices(dim, piece.device), headroom)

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


@operation
def _joined(own: list[Operand], ends: list[Operand], dim: int, op: str) -> Step:
    spec, cutting = own[0].spec, tuple(own[0].spec.cutting(dim))
    segments = spec.segments(dim)
    latest = segments.latest_before_own()
    lengths, headroom = segments.lengths[segments.own], _headroom(own[0], dim)

    def call(*pieces: Tensor) -> list[Tensor]:
        scanned, shared = pieces[: len(own)], pieces[len(own) :]
        return _C.finish_scan(_OPS[op], scanned, shared, dim, latest, lengths, headroom)

    everywhere = ends[0].spec.without_cuts(dim)
    placed = [*(at(y, spec) for y in own), *(at(y, everywhere, cutting) for y in ends)]
    return Step(Kind.NEW, spec, call, (), placed)


@operation
def _own_products(x: Operand, dims: Ints) -> Step:
    """The ranks' own products, stacked along a new dimension for each mesh dimension that cuts
    `dims`. A product of floats is given as a mantissa and an exponent."""
    step, cutting = reducing(x, dims, True), x.spec.cutting(*dims)
    ranks = [x.mesh.shape[m] for m in cutting]
    parts = [
        Cut(cutting.index(m), _C.Runs([1] * x.mesh.shape[m], 1, x.mesh.shape[m]))
        if m in cutting
        else part and Cut(part.dim + len(cutting), part.runs)
        for m, part in enumerate(step.result.parts)
    ]

    result = spec_of(x.mesh, (*ranks, *step.result.shape), tuple(parts))
    shape, last = result.local_shape(), tuple(range(-len(dims), 0))

    def call(piece: Tensor) -> list[Tensor]:
        rows = piece.movedim(dims, last).flatten(last[0])
        # With fewer than two factors torch's derivative takes a shortcut, and the ranks' graphs differ.
        rows = F.pad(rows, (2, 0), value=1)
        running = _C.scan_piece(_OPS["prod"], rows, rows.dim() - 1, None, 1)
        return [each[..., -1].reshape(shape) for each in running]

    return step._replace(result=result, call=call, arguments=())


@operation
def _scaled(x: Operand, exponents: Operand) -> Step:
    return Step(Kind.NEW, x.spec.dense(), _C.times_power_of_two, ())


def prod(
    func: Function, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    dtype = torch.empty(0, dtype=x.dtype, device=x.device).prod(dtype=dtype).dtype
    dims, is_inexact = dims_of(dim, x.dim()), dtype.is_floating_point or dtype.is_complex
    wide = torch.promote_types(dtype, torch.float64) if is_inexact else dtype
    own = _own_products(x.to(dtype).to(wide), dims)
    added = range(own[0].dim() - x.dim())
    factors, *exponents = (
        to_spec(y, y._spec.without_cuts(*added)).flatten(0, added[-1]) for y in own
    )
    total = _scaled(factors.prod(0), exponents[0].sum(0)) if exponents else factors.prod(0)
    return total.to(dtype) if keepdim else as_new(total.to(dtype).squeeze(dims))
