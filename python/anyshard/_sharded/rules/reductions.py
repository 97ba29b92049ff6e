"""Reductions over any dimensions, right also with NaN and with a rank that holds nothing."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._errors import OutOfRangeError
from anyshard._layouts.layout import Cut, Part
from anyshard._sharded.registry import name_of, operation
from anyshard._sharded.rules.moves import as_new, reduced, with_gradient_of
from anyshard._sharded.rules.vocabulary import best_along
from anyshard._sharded.spec import HALVES, Ints, spec_of, wrap_dim
from anyshard._sharded.step import Function, Kind, Operand, Placed, Step, at

Dims = int | Sequence[int] | None


def dims_of(dim: Dims, ndim: int) -> Ints:
    if dim is None or (isinstance(dim, Sequence) and not dim):
        return tuple(range(ndim))
    dims = [wrap_dim(d, ndim) for d in (dim if isinstance(dim, Sequence) else [dim])]
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"a dim appears more than once in {dim}")
    return tuple(dims) if ndim else ()


def reducing(x: Operand, dims: Ints, keepdim: bool, op: str = "sum", linear: bool = False) -> Step:
    """A cut along `dims` leaves terms of `op`. If `linear`, a partial sum need not be reduced."""
    spec = x.spec
    kept = [d for d in range(x.ndim) if keepdim or d not in dims]
    source = [p if type(p) is Cut or (linear and p in ("sum", "avg")) else None for p in spec.parts]
    parts: list[Part] = [
        p if type(p) is not Cut else op if p.dim in dims else Cut(kept.index(p.dim), p.runs)
        for p in source
    ]
    shape = tuple([1 if d in dims else x.shape[d] for d in kept])
    target = spec.with_parts(source) if spec.partial else spec
    return Step(
        Kind.NEW, spec_of(x.mesh, shape, tuple(parts)), placed=[Placed(x.index, spec, target)]
    )


def sum_or_mean(
    func: Function, input: Operand, dim: Dims = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None,
) -> Step:  # fmt: skip
    name, own = name_of(func), dtype or input.dtype
    dims = dims_of(dim, input.ndim)
    exact = own.is_floating_point or own == torch.int64
    step = reducing(input, dims, keepdim, linear=exact and dtype is None and name != "nansum")
    if name == "mean" and not (own.is_floating_point or own.is_complex):
        raise RuntimeError(f"mean() needs a floating point or complex dtype, but got {own}")
    if not step.result.partial or (name != "mean" and own not in HALVES):
        return step._replace(fits_any_lengths=not (step.result.shape or input.spec.partial))
    # Terms in half precision are made in float32, and the cast adds them up before it rounds.
    wide, add = torch.promote_types(own, torch.float32), getattr(torch, name.replace("mean", "sum"))
    count = math.prod(input.shape[d] for d in dims) if name == "mean" else 1

    def terms(piece: Tensor) -> Any:
        return add(piece.to(own), dims, keepdim, dtype=wide) / count

    return step._replace(call=terms, arguments=(), then=lambda total: total.to(own))


def any_or_all(func: Function, input: Operand, dim: Dims = None, keepdim: bool = False) -> Step:
    dims = () if dim in ((), []) else dims_of(dim, input.ndim)
    call, op = (Tensor.any, "max") if "any" in name_of(func) else (Tensor.all, "min")
    return reducing(input, dims, keepdim, op)._replace(
        call=call, arguments=(dims, keepdim), then=reduced
    )


@operation
def _extreme(x: Operand, dims: Ints, keepdim: bool, op: str) -> Step:
    """The greatest or least values of a tensor that needs no gradient."""
    step = reducing(x, dims, keepdim, op)
    if x.dtype.is_floating_point or x.dtype == torch.bool:
        least, most = (False, True) if x.dtype == torch.bool else (-math.inf, math.inf)
    else:
        least, most = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    if all(step.placed[0].target.local_shape()[d] for d in dims):
        return step._replace(
            call=getattr(Tensor, f"a{op}"), arguments=(dims, keepdim), then=reduced
        )
    neutral = step.result.local_shape(), least if op == "max" else most
    return step._replace(call=Tensor.new_full, arguments=neutral, then=reduced)


@operation
def positions(x: Operand, dim: int) -> Step:
    """Each element's global index along `dim`, to be broadcast against `x`."""
    spec = x.spec
    parts = tuple(part if m in spec.cutting(dim) else None for m, part in enumerate(spec.parts))
    result = spec_of(x.mesh, tuple(n if d == dim else 1 for d, n in enumerate(x.shape)), parts)
    shape = result.local_shape()
    return Step(Kind.NEW, result, lambda piece: spec.indices(dim, piece.device).view(shape), ())


def extreme(func: Function, input: Operand, dim: Dims = None, keepdim: bool = False) -> Step:
    """amax, amin, argmax and argmin."""
    name, dims = name_of(func), dims_of(dim, input.ndim)
    if any(input.shape[d] == 0 for d in dims):
        raise OutOfRangeError(f"{name}(): expected the reduced dimensions to have non-zero size")
    if input.dtype.is_complex:
        raise NotImplementedError(f"{name}(): complex numbers have no order")
    if not input.spec.cutting(*dims):
        return reducing(input, dims, keepdim)
    body = _first_winner if name.startswith("arg") else _best_value
    return Step(Kind.COMPOSITE, None, body, (dims, keepdim, name[-3:]))


def _best_value(input: Tensor, dims: Ints, keepdim: bool, op: str) -> Any:
    x = reduced(input)
    best = _extreme(x.detach(), dims, True, op)
    if x.requires_grad and torch.is_grad_enabled():  # all the winners share it, on whichever rank
        wins = (x.detach() == best) | x.detach().isnan()
        best = with_gradient_of(
            best, torch.where(wins, x, 0).sum(dims, True) / wins.sum(dims, True)
        )
    return best if keepdim else as_new(best.squeeze(dims))


def _first_winner(input: Tensor, dims: Ints, keepdim: bool, op: str) -> Any:
    x, index = reduced(input.detach()), 0
    if len(dims) == 1 and x.is_floating_point():  # as in decoding: one collective, and one pass
        best = best_along(x if op == "max" else -x, 1, dims[0], True)[1]
        return best if keepdim else as_new(best.squeeze(dims))
    wins = (x == _extreme(x, dims, True, op)) | x.isnan()
    for d in dims:
        index = index * x.shape[d] + positions(x, d)
    return _extreme(torch.where(wins, index, x.numel()), dims, keepdim, "min")


def max_or_min(func: Function, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    op = name_of(func)
    if isinstance(dim, Tensor):  # the form with two tensors
        return getattr(torch, f"{op}imum")(input, dim)
    if dim is None:
        return getattr(torch, f"a{op}")(input)
    x = reduced(input)
    index = getattr(x, f"arg{op}")(dim, True)
    pair = reduced(x.gather(dim, index)), index
    return getattr(torch.return_types, op)([y if keepdim else as_new(y.squeeze(dim)) for y in pair])


def topk(
    func: Function, input: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Step:
    dim, k, spec = wrap_dim(dim, input.ndim), operator.index(k), input.spec.reduced()
    if input.ndim and not 0 <= k <= input.shape[dim]:
        raise RuntimeError(f"selected index k={k} out of range for a length of {input.shape[dim]}")
    if spec.cutting(dim):
        return Step(
            Kind.COMPOSITE, None, best_along, (k, dim, largest), then=torch.return_types.topk
        )
    result = spec.dense(tuple(k if d == dim else n for d, n in enumerate(input.shape)))
    return Step(Kind.NEW, result, placed=[at(input, spec)])
