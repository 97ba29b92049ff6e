"""Linear algebra whose roles depend on its arguments, or that is made of other products."""

import functools
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._sharded.registry import name_of
from anyshard._sharded.rules import batched, gathering
from anyshard._sharded.rules.moves import as_new, to_spec
from anyshard._sharded.rules.reductions import dims_of
from anyshard._sharded.spec import wrap_dim
from anyshard._sharded.step import Function, Kind, Operand, Step, composite


def solve(func: Function, A: Operand, B: Operand, **options: Any) -> Step:
    """Torch tells a batch of vectors from a matrix by the shapes, and a piece's might mislead it."""
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return composite(_solve_for_vectors if options.get("left", True) else gathering.gathered)
    if B.ndim < A.ndim:
        return composite(lambda f, A, B, **options: f(A, B[None], **options))
    if name_of(func).endswith("_ex"):  # its second result has the batch of A alone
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


def vander(func: Function, x: Operand, *, N: int | None = None) -> Step:
    return batched.notated(func, "... _ -> ..." if N is None else "... -> ...", [x], x)


def lu_unpack(
    func: Function, LU_data: Operand, LU_pivots: Operand, unpack_data: bool = True,
    unpack_pivots: bool = True,
) -> Step:  # fmt: skip
    """A result that is not asked for is an empty vector, with no batch."""
    notation = "... _ _, ... _ -> ..." if unpack_data and unpack_pivots else "->"
    return batched.notated(func, notation, (LU_data, LU_pivots), (LU_data, LU_pivots), pads=False)


def qr(func: Function, A: Operand, mode: str = "reduced") -> Step:
    """A shard of a matrix is gathered with no warning: `nn.init.orthogonal_` is made of this."""
    if A.ndim > 2 and not A.spec.cutting(A.ndim - 2, A.ndim - 1):
        if mode == "r":
            return composite(_only_r)
        return batched.notated(func, "... _ _ -> ...", [A], A, pads=False)
    whole = A.spec.with_parts(A.mesh.whole)
    return Step(Kind.COMPOSITE, None, lambda x: func(to_spec(x, whole), mode), ())


def _only_r(func: Function, A: Tensor, mode: str) -> Any:
    result = func(A)
    return type(result)((result.Q.flatten()[:0].sum().expand(0).clone(), result.R))


def cross(func: Function, input: Operand, other: Operand, dim: Any = None) -> Step:
    if dim is None and "linalg" not in name_of(func):  # the first dimension of length 3
        dim = input.shape.index(3) if 3 in input.shape else 0
        return Step(Kind.COMPOSITE, None, functools.partial(torch.linalg.cross, dim=dim), ())
    dims = [wrap_dim(-1 if dim is None else dim, max(input.ndim, other.ndim))]
    return batched.along_dims(func, [input, other], dims, True, ())


def matrix_norm(
    func: Function, A: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *,
    dtype: Any = None,
) -> Any:  # fmt: skip
    if len(dims := dims_of(dim, A.dim())) != 2:
        raise RuntimeError(f"a matrix norm needs two dimensions, but got {len(dims)}")
    if ord in (None, "fro"):
        return torch.linalg.vector_norm(A, 2, dims, keepdim, dtype=dtype)
    x = A.to(dtype or A.dtype)
    if ord in (2, -2, "nuc"):
        sizes = torch.linalg.svdvals(x.movedim(dims, (-2, -1)))
    elif ord in (1, -1, torch.inf, -torch.inf):
        order = (-1, -2) if abs(ord) == 1 else (-2, -1)
        sizes = torch.linalg.vector_norm(x.movedim(dims, order), 1, -1)
    else:
        raise RuntimeError(f"linalg.matrix_norm: Order {ord} not supported.")
    if ord == "nuc" or (ord > 0 and sizes.shape[-1] == 0):
        result = sizes.sum(-1)
    else:
        result = sizes.amax(-1) if ord > 0 else sizes.amin(-1)
    return as_new(result.unsqueeze(min(dims)).unsqueeze(max(dims))) if keepdim else result


def vecdot(func: Function, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return (x.conj() * y).sum(dim)


def vdot(func: Function, input: Tensor, other: Tensor) -> Tensor:
    return input.conj().dot(other)


def _contracted(a: Tensor, b: Tensor, of_a: Sequence[int], of_b: Sequence[int]) -> Tensor:
    left, right = list(string.ascii_lowercase[: a.dim()]), list(string.ascii_uppercase[: b.dim()])
    for i, j in zip(of_a, of_b, strict=True):
        right[j] = left[i]
    kept = [c for c in left if c not in right] + [c for c in right if c not in left]
    return torch.einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", a, b)


def tensordot(func: Function, a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    if isinstance(dims, int) or len(dims) == 1:
        if not 0 <= (count := dims if isinstance(dims, int) else dims[0]) <= min(a.dim(), b.dim()):
            raise RuntimeError(f"tensordot cannot contract {count} dimensions of these operands")
        dims = range(-count, 0), range(count)
    return _contracted(a, b, *dims)


def inner(func: Function, input: Tensor, other: Tensor) -> Tensor:
    if 0 in (input.dim(), other.dim()):
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(f"inner() needs one last dimension, not {input.shape} and {other.shape}")
    return _contracted(input, other, [-1], [-1])


def bilinear(
    func: Function, input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None
) -> Any:
    result = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return result if bias is None else result + bias


def multi_dot(func: Function, tensors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.matmul, tensors)


def added_product(
    func: Function, input: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    """addmv, addr and addbmm."""
    name = name_of(func)
    product = (
        torch.bmm(a, b).sum(0) if name == "addbmm" else a.mv(b) if name == "addmv" else a.outer(b)
    )
    input = input.expand(product.shape)
    if name != "addr" and not (a.is_floating_point() or a.is_complex()):  # torch truncates them
        beta, alpha = int(beta), int(alpha)
    if beta == 0:  # torch then ignores NaN in it, and gives it a gradient of zeros
        input = torch.where(torch.zeros((), dtype=torch.bool), input, torch.zeros_like(input))
    return torch.add(input if beta in (0, 1) else input * beta, product, alpha=alpha)


def kron(func: Function, input: Tensor, other: Tensor) -> Any:
    ndim = max(input.dim(), other.dim())
    a, b = (x[(None,) * (ndim - x.dim())] for x in (input, other))
    product = a[(slice(None), None) * ndim] * b[(None, slice(None)) * ndim]
    return as_new(product.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)]))
