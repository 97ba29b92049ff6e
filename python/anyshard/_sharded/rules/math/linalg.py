"""Solvers, factorizations, FFTs and quantiles whose batch dimensions depend on their arguments."""

from typing import Any

from torch import Tensor

from anyshard._sharded.core.moves import as_new
from anyshard._sharded.core.spec import dims_of, wrap_dim
from anyshard._sharded.core.step import Function, Operand, Step, composite
from anyshard._sharded.rules.engine import batched, gathering
from anyshard._torch.arguments import peeked


def solve(
    func: Function, A: Operand, B: Operand, *, with_info: bool = False, **options: Any
) -> Step:
    """Torch tells a batch of vectors from a matrix by the shapes, and a piece's might mislead it."""
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return composite(_solve_for_vectors if options.get("left", True) else gathering.gathered)
    if B.ndim < A.ndim:
        return composite(lambda f, A, B, **options: f(A, B[None], **options))
    if with_info:  # that second result has the batch of A alone
        notation = "... _ _, ... _ _ -> ..." if A.shape[:-2] == B.shape[:-2] else "->"
    elif options.get("left", True):
        notation = "... _ _, ... _ k -> ... _ k"
    else:
        notation = "... _ _, ... k _ -> ... k"
    return batched.notated(func, notation, (A, B), (A, B), pads=False)


def _solve_for_vectors(func: Function, A: Tensor, B: Tensor, **options: Any) -> Any:
    result = func(A, B[(*[None] * (A.dim() - 1 - B.dim()), ..., None)], **options)
    if isinstance(result, Tensor):
        return as_new(result.squeeze(-1))
    return type(result)((as_new(result[0].squeeze(-1)), result[1]))


def lu_unpack(
    func: Function, LU_data: Operand, LU_pivots: Operand, unpack_data: bool = True,
    unpack_pivots: bool = True,
) -> Step:  # fmt: skip
    """A result that is not asked for is an empty vector, with no batch."""
    notation = "... _ _, ... _ -> ..." if unpack_data and unpack_pivots else "->"
    return batched.notated(func, notation, (LU_data, LU_pivots), (LU_data, LU_pivots), pads=False)


def qr(func: Function, A: Operand, mode: str = "reduced") -> Step:
    if mode == "r" and A.ndim > 2:  # Q is then an empty vector, with no batch
        return composite(_only_r)
    return batched.notated(func, "... _ _ -> ...", [A], A, pads=False)


def _only_r(func: Function, A: Tensor, mode: str) -> Any:
    result = func(A)
    return type(result)((result.Q.flatten()[:0].sum().expand(0).clone(), result.R))


def cross(func: Function, input: Operand, other: Operand, dim: int = -1) -> Step:
    dims = [wrap_dim(dim, max(input.ndim, other.ndim))]
    return batched.along_dims(func, [input, other], dims, True, ())


def fft_over_several(func: Function, *args: Any, **kwargs: Any) -> Step:
    """fftn and its like. Without `dim`, `s` tells how many of the last dimensions they take."""
    x, lengths, dim = list(peeked("input s dim", args, kwargs).values())[:3]
    dim = tuple(range(-len(lengths), 0)) if dim is None and lengths else dim
    return batched.along_dims(func, [x], dims_of(dim, x.ndim), True, ())


def quantile(func: Function, *args: Any, **kwargs: Any) -> Step:
    x, q, dim, keepdim = list(peeked("input q dim keepdim=False", args, kwargs).values())[:4]
    leading = q.ndim if type(q) is Operand else 0
    return batched.along_dims(func, [x], dims_of(dim, x.ndim), keepdim, q, leading=leading)
