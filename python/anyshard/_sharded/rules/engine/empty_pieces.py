"""Many kernels refuse an empty batch, or leave it out of autograd's graph. Its rank would then miss
the collectives of backward. So that rank computes one row of dummy values, and drops the result."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.step import Function, Placed
from anyshard._sharded.core.tensor import call_again


def emptied(spec: Spec) -> list[int]:
    """The dimensions that are empty on this rank, though not in the whole tensor."""
    return [d for d, own in enumerate(spec.local_shape()) if own == 0 < spec.shape[d]]


def or_zeros(piece: Tensor, leading: Sequence[int]) -> Tensor:
    """`piece`, or if its first lengths are not `leading`, such zeros with its autograd history."""
    shape = (*leading, *piece.shape[len(leading) :])
    return piece if piece.shape == shape else piece.sum(dtype=piece.dtype).expand(shape)


def cropped(y: Tensor, shape: Sequence[int]) -> Tensor:
    return y if list(y.shape) == shape else y[tuple(map(slice, shape))]


def on_one_row(func: Function, placed: Sequence[Placed], outputs_at: list[list[int]]) -> Function:
    """Calls `func` on a row of ones, and drops that from the dimensions `outputs_at` of each result."""
    inputs_at = {each.operand: emptied(each.target) for each in placed}

    def call(*args: Any, **kwargs: Any) -> Any:
        pieces = _C.tensors_in((args, kwargs))
        for i, dims in inputs_at.items():
            if dims:
                zeros = or_zeros(pieces[i], _resized(pieces[i], dims, 1)).contiguous()
                pieces[i] = zeros + 1 if zeros.is_floating_point() or zeros.is_complex() else zeros
            elif pieces[i].requires_grad:  # that row may give NaN, which must not reach a weight
                never = pieces[i].new_zeros((), dtype=torch.bool)
                pieces[i] = torch.where(never, pieces[i], pieces[i].detach())
        args, kwargs = _C.substituted((args, kwargs), pieces)
        result = func(*args, **kwargs)
        pairs = zip(_C.tensors_in(result), itertools.cycle(outputs_at))
        return _C.substituted(result, [cropped(y, _resized(y, dims, 0)) for y, dims in pairs])

    return call


def _resized(x: Tensor, dims: Sequence[int], length: int) -> list[int]:
    return [length if d in dims else n for d, n in enumerate(x.shape)]


def refusing_alike(func: Function, placed: Sequence[Placed]) -> Function:
    """A solver checks its dtype only if it gets a matrix. So a rank with none first tries one."""
    inputs_at = {each.operand: emptied(each.target) for each in placed}

    def call(*args: Any, **kwargs: Any) -> Any:
        given = enumerate(_C.tensors_in((args, kwargs)))
        ones = [x.new_ones(_resized(x, inputs_at[i], 1)) for i, x in given]
        with contextlib.suppress(torch.linalg.LinAlgError):
            call_again(func, *_C.substituted((args, kwargs), ones))
        return func(*args, **kwargs)

    return call if any(inputs_at.values()) else func
