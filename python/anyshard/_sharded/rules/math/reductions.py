"""Reductions over any dimensions, right also with NaN and with a rank that holds nothing."""

import math
from typing import Any

import torch
from torch import Tensor

from anyshard._errors import OutOfRangeError
from anyshard._sharded.core.moves import as_new, reduced, with_gradient_of
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import HALVES, Dims, Ints, dims_of
from anyshard._sharded.core.step import Function, Operand, Step, calling
from anyshard._sharded.rules.engine.indices import positions
from anyshard._sharded.rules.engine.roles import reducing
from anyshard._sharded.rules.math.topk import best_along
from anyshard._torch.dispatching import name_of


def sum_or_mean(
    func: Function, input: Operand, dim: Dims = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None, is_mean: bool = False,
) -> Step:  # fmt: skip
    own, dims = dtype or input.dtype, dims_of(dim, input.ndim)
    exact = own.is_floating_point or own == torch.int64
    step = reducing(input, dims, keepdim, linear=exact and dtype is None)
    if is_mean and not (own.is_floating_point or own.is_complex):
        raise RuntimeError(f"mean() needs a floating point or complex dtype, but got {own}")
    if not step.result.partial or (not is_mean and own not in HALVES):
        return step._replace(fits_any_lengths=not (step.result.shape or input.spec.partial))
    # Terms in half precision are made in float32, and the cast adds them up before it rounds.
    wide = torch.promote_types(own, torch.float32)
    count = math.prod(input.shape[d] for d in dims) if is_mean else 1

    def terms(piece: Tensor) -> Any:
        return piece.to(own).sum(dims, keepdim, dtype=wide) / count

    return step._replace(call=terms, arguments=(), then=lambda total: total.to(own))


def any_or_all(
    func: Function, input: Operand, dim: Dims = None, keepdim: bool = False, *, op: str
) -> Step:
    dims = () if dim in ((), []) else dims_of(dim, input.ndim)
    step, call = reducing(input, dims, keepdim, op), Tensor.any if op == "max" else Tensor.all
    return step._replace(call=call, arguments=(dims, keepdim), then=reduced)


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


def extreme(
    func: Function, input: Operand, dim: Dims = None, keepdim: bool = False, *, op: str,
    gives_index: bool = False,
) -> Step:  # fmt: skip
    """amax, amin, argmax and argmin."""
    name, dims = name_of(func), dims_of(dim, input.ndim)
    if any(input.shape[d] == 0 for d in dims):
        raise OutOfRangeError(f"{name}(): expected the reduced dimensions to have non-zero size")
    if input.dtype.is_complex:
        raise NotImplementedError(f"{name}(): complex numbers have no order")
    if not input.spec.cutting(*dims):
        return reducing(input, dims, keepdim)
    return calling(_first_winner if gives_index else _best_value, dims, keepdim, op)


def _best_value(input: Tensor, dims: Ints, keepdim: bool, op: str) -> Any:
    x = reduced(input)
    best = _extreme(x.detach(), dims, True, op)
    if x.requires_grad and torch.is_grad_enabled():  # as in torch, ties share the gradient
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


def max_or_min(
    func: Function, input: Any, dim: Any = None, keepdim: bool = False, *, op: str
) -> Any:
    if isinstance(dim, Tensor):  # the form with two tensors
        return getattr(torch, f"{op}imum")(input, dim)
    if dim is None:
        return getattr(torch, f"a{op}")(input)
    x = reduced(input)
    index = getattr(x, f"arg{op}")(dim, True)
    pair = reduced(x.gather(dim, index)), index
    return getattr(torch.return_types, op)([y if keepdim else as_new(y.squeeze(dim)) for y in pair])
