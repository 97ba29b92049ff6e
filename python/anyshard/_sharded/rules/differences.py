"""Differences and integrals of neighbours along a dimension."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard._sharded.registry import name_of, operation
from anyshard._sharded.rules import batched, gathering
from anyshard._sharded.rules.moves import as_new, reduced
from anyshard._sharded.rules.reductions import dims_of
from anyshard._sharded.spec import wrap_dim
from anyshard._sharded.step import Function, Operand, Step
from anyshard._sharded.tensor import ShardedTensor, sharded_in


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Where these two meet, one index moves at each change of owner."""
    length = max(x.shape[dim] - 1, 0)
    return x.narrow(dim, 0, length), x.narrow(dim, x.shape[dim] - length, length)


def diff(
    func: Function, input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None,
    append: Any = None,
) -> Tensor:  # fmt: skip
    if n < 0 or input.dim() == 0:
        raise RuntimeError("diff expects an order of 0 or more, and one dimension or more")
    if n == 0:
        return input.clone()
    parts = [y for y in (prepend, input, append) if y is not None]
    x = torch.cat(parts, dim) if len(parts) > 1 else input  # as in torch, which may return that
    for _ in range(min(n, x.shape[dim])):
        before, after = _neighbours(x, dim)
        x = after != before if x.dtype == torch.bool else after - before
    return x


def trapezoid(func: Function, y: Tensor, x: Any = None, *, dx: Any = 1, dim: int = -1) -> Any:
    """And cumulative_trapezoid."""
    dim = wrap_dim(dim, y.dim()) - y.dim()
    if y.shape[dim] == 0 or (
        x is not None and (x.dim() > y.dim() or x.dim() < max(-dim, 2)) and x.dim() != 1
    ):
        return gathering.gathered(func, y, *([] if x is None else [x]), dim=dim)
    if x is not None:
        x = x[(..., *[None] * (-1 - dim))] if x.dim() == 1 else x
        if x.shape[dim] != y.shape[dim]:
            raise RuntimeError("trapezoid: There must be one `x` value for each sample point")
        dx = x.diff(dim=dim)
    areas = functools.reduce(torch.add, _neighbours(reduced(y), dim)) * dx / 2
    return areas.cumsum(dim) if "cumulative" in name_of(func) else areas.sum(dim)


def gradient(func: Function, input: Tensor, **options: Any) -> Any:
    dims, spacing = dims_of(options.get("dim"), input.dim()), options.get("spacing")
    spacings = spacing if isinstance(spacing, list | tuple) else [spacing] * len(dims)
    if len(spacings) != len(dims):
        raise RuntimeError(
            f"torch.gradient got {len(spacings)} spacings for {len(dims)} dimensions"
        )
    order = options.get("edge_order", 1)
    return tuple(
        _slope(input, 1 if step is None else step, dim, order)
        for dim, step in zip(dims, spacings, strict=True)
    )


def _slope(x: Tensor, step: Any, dim: int, edge_order: int) -> Any:
    is_cut = type(x) is ShardedTensor and x._spec.cutting(dim)
    if not is_cut or isinstance(step, Tensor) or edge_order != 1 or x.shape[dim] < 2:
        return (_gradient if sharded_in((x, step)) else _torchs_gradient)(x, step, dim, edge_order)
    before, after = _neighbours(F.pad(x.diff(dim=dim).movedim(dim, -1), (1, 1)), -1)
    spans = torch.full(x.shape[dim : dim + 1], 2, device=x.device)
    spans[[0, -1]] = 1
    return as_new(((before + after) / spans / step).movedim(-1, dim))


def _torchs_gradient(x: Tensor, step: Any, dim: int, edge_order: int) -> Tensor:
    return torch.gradient(x, spacing=[step], dim=[dim], edge_order=edge_order)[0]


@operation
def _gradient(x: Operand, step: Any, dim: int, edge_order: int) -> Step:
    return batched.along_dims(_torchs_gradient, [x], [dim], True, step)
