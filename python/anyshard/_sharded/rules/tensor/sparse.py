"""Sparse tensors, as far as a table's gradient and the optimizers need them.

A piece is a sparse tensor of the piece's shape, with local indices.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import Spec, moved_dims, spec_of
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at, composite
from anyshard._sharded.core.tensor import ShardedTensor, alias
from anyshard._sharded.rules.engine import gathering, roles
from anyshard._sharded.rules.engine.ragged import stretched
from anyshard._torch import tensors


def to_dense(func: Function, x: Operand, *args: Any, **kwargs: Any) -> Step:
    spec = x.spec.reduced()
    return Step(Kind.NEW, spec, placed=[at(x, spec)])


def coalesce(func: Function, x: Operand) -> Step:
    """Torch gives a piece itself if that is coalesced, which it may be on some ranks only."""
    return to_dense(func, x)._replace(call=lambda piece: alias(piece.coalesce()))


def to_sparse(func: Function, x: Operand, *args: Any, **kwargs: Any) -> Step:
    # A rank would drop a row whose own columns are zero, and with it their gradient.
    first_dense = args[0] if args else x.ndim
    loses_gradient = x.requires_grad and x.spec.cutting(*range(first_dense, x.ndim))
    if loses_gradient or kwargs.get("layout") not in (None, torch.sparse_coo):
        return composite(gathering.gathered)
    return to_dense(func, x)


def sparse_mask(func: Function, x: Operand, mask: Operand) -> Step:
    every = tuple(f"dim {d}" for d in range(x.ndim))
    return roles.step(roles.Signature((every, every), every, in_place=True), (mask, x))


@operation
def _align(x: Operand, mesh_dims: list[int]) -> Step:
    """Ranks that share a dense dimension must list the same entries, but torch drops one that is
    empty or all zeros on a rank. This puts those back, in place, which changes no value."""

    def call(piece: Tensor, *_: Any) -> None:
        for group in (x.mesh.groups[m] for m in mesh_dims):
            own, values = tensors.sparse_indices(piece), tensors.sparse_values(piece)
            lists = _C.all_gather_list(group, own, None)
            if all(torch.equal(own, each) for each in lists):
                continue
            union, places = torch.cat([own, *lists], 1).unique(dim=1, return_inverse=True)
            rows = values.new_zeros(union.shape[1], *values.shape[1:])
            rows.index_add_(0, places[: len(values)], values)
            options: dict[str, Any] = {"check_invariants": False, "is_coalesced": True}
            with torch.no_grad():
                piece.copy_(torch.sparse_coo_tensor(union, rows, piece.shape, **options))

    return Step(Kind.PLAIN, call=call)


@operation
def _entries_by_row(x: Operand) -> Step:
    def call(piece: Tensor) -> Tensor:
        return tensors.sparse_indices(piece)[0].bincount(minlength=len(piece))

    return Step(Kind.NEW, x.spec.only(0), call, ())


@operation
def _values(x: Operand, result: Spec, is_differentiable: bool) -> Step:
    return Step(
        Kind.VIEW, result, Tensor.values if is_differentiable else tensors.sparse_values, ()
    )


@operation
def _indices(x: Operand, result: Spec) -> Step:
    spec = x.spec

    def call(piece: Tensor) -> Tensor:
        own = tensors.sparse_indices(piece)
        return torch.cat([spec.indices(0, own.device)[own[:1]], own[1:]])

    return Step(Kind.NEW, result, call, ())


def entries(
    func: Function, x: Any, *, part: Literal["indices", "values", "count"], is_public: bool = False
) -> Any:
    """Each entry stays with the rank that has its row. The public methods need a coalesced tensor."""
    count = x.sparse_dim()
    if not x.is_sparse or not count or x._spec.partial or x._spec.cutting(*range(1, count)):
        return gathering.gathered(func, x)
    if is_public and not is_coalesced(func, x):
        raise RuntimeError(f"Cannot get {part} on an uncoalesced tensor, please call .coalesce()")
    _align(x, x._spec.cutting(*range(count, x.dim())))
    rows = stretched(x._spec, 0, _entries_by_row(x))
    if part == "values":
        parts = moved_dims(rows.parts, [max(d - count + 1, 0) for d in range(x.dim())])
        return _values(x, spec_of(rows.mesh, rows.shape[:1] + rows.shape[count:], parts), is_public)
    if part == "indices":
        parts = moved_dims(rows.only(0).parts, [1])
        return _indices(x, spec_of(rows.mesh, (count, rows.shape[0]), parts))
    return rows.shape[0]


@operation
def _own_is_coalesced(x: Operand) -> Step:
    parts = tuple("min" if type(part) is Cut else None for part in x.spec.parts)

    def call(piece: Tensor) -> Tensor:
        return torch.tensor(piece.is_coalesced(), device=piece.device)

    return Step(Kind.NEW, spec_of(x.mesh, (), parts), call, ())


def is_coalesced(func: Function, x: ShardedTensor) -> bool:
    return not x._spec.partial and bool(_own_is_coalesced(x))


@operation
def from_entries(indices: Operand, values: Operand, shape: tuple[int, ...]) -> Step:
    """`sparse_coo_tensor`. Where the entries are sharded, each rank's are a term of the sum."""
    count, dense = indices.shape[0], tuple(f"dim {d}" for d in range(1, values.ndim))
    signature = roles.Signature((("of", "n"), ("n", *dense)), dense, ("of",))
    step = roles.step(signature, (indices, values))
    if shape[count:] != step.result.shape:
        raise RuntimeError(f"values of shape {values.shape} do not fit a size of {shape}")
    result = spec_of(values.mesh, shape, moved_dims(step.result.parts, range(count, len(shape))))
    local_shape = result.local_shape()

    def call(indices: Tensor, values: Tensor) -> Tensor:
        return torch.sparse_coo_tensor(indices, values, local_shape, check_invariants=True)

    return step._replace(result=result, call=call, arguments=())
