"""Writes by index. Each rank runs torch's own operation on the entries that fall in its piece."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._layouts.segments import owners_of
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import HALVES, Spec
from anyshard._sharded.core.step import Kind, Operand, Placed, Step, check_fits, write
from anyshard._sharded.core.tensor import sharded_in
from anyshard._sharded.rules.engine import roles
from anyshard._sharded.rules.engine.indices import locator

# The method that writes, and its keyword arguments.
How = tuple[str, tuple[tuple[str, Any], ...]]
ASSIGN: How = ("index_put_", (("accumulate", False),))
ACCUMULATE: How = ("index_put_", (("accumulate", True),))


def _apply(how: How, x: Tensor, first: int, indices: Sequence[Tensor], values: Tensor) -> Tensor:
    method, options = how
    if method == "index_reduce_" and ("reduce", "prod") in options and x.dtype in HALVES:
        # Torch's kernel fails an assertion where a slice has one element, as a piece's may.
        x.copy_(x.float().index_reduce(first, indices[0], values.float(), **dict(options)))
    elif method != "index_put_":
        getattr(x, method)(first, indices[0], values, **dict(options))
    elif first == 0:
        x.index_put_(tuple(indices), values, **dict(options))
    else:
        x[(slice(None),) * first + tuple(indices)] = values
    return x


def put_entries(
    x: Tensor, first: int, indices: Sequence[Tensor], values: Tensor, how: How, in_place: bool
) -> Any:
    """`indices` are in range, broadcast, and pick along the dimensions from `first` on."""
    if not sharded_in((x, indices, values)):
        return _apply(how, x if in_place else x.clone(), first, indices, values)
    adds = (how == ACCUMULATE or how[0] == "index_add_") and x.dtype not in HALVES
    is_spread = any(not index._spec.replicated for index in sharded_in(indices))
    if in_place and adds and values.numel() > x.numel() and is_spread:
        # Each rank adds its own values to a copy, and those are all-reduced. That moves less.
        return x.copy_(_put(x, list(indices), values, first, how, False, True))
    return _put(x, list(indices), values, first, how, in_place, adds and not in_place)


@operation
def _put(
    x: Operand, indices: list[Operand], values: Operand, first: int, how: How, in_place: bool,
    may_sum: bool,
) -> Step:  # fmt: skip
    after = first + len(indices)
    picked = torch.broadcast_tensors(*map(Operand.probe, indices))[0].shape
    shape = (*x.shape[:first], *picked, *x.shape[after:])
    fits = (n in (1, wanted) for n, wanted in zip(values.shape[::-1], shape[::-1], strict=False))
    if values.ndim > len(shape) or not all(fits):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to "
            f"indexing result of shape {list(shape)}"
        )
    every = tuple(range(-len(shape), 0))
    picks, rows = every[first : first + len(picked)], tuple(f"row {d}" for d in range(first, after))
    own = (*every[:first], *rows, *every[first + len(picked) :])
    others = (*(picks[len(picks) - i.ndim :] for i in indices), every[len(every) - values.ndim :])
    signature = roles.Signature(
        (own, *others), own, () if may_sum else picks, 0 if may_sum else None, in_place=in_place
    )
    step = roles.step(signature, (x, *indices, values))
    target, placed, has_values = step.placed[0].target, list(step.placed), how[0] != "index_fill_"
    routed: list[int] = []
    if has_values:
        placed[1:], routed = _kept_for_routing(target, range(first, after), picks, others, placed)
    select = _selector(target, first, len(indices), routed, has_values)

    def call(piece: Tensor, indices: list[Tensor], values: Tensor, *_: Any) -> Tensor:
        if select:
            indices, values = select(piece, indices, values)
        return _apply(how, piece if in_place else piece.clone(), first, indices, values)

    if not in_place:
        return Step(Kind.NEW, step.result, call, placed=placed)
    check_fits(x.spec, x.shape)
    return write(x, placed[1:], call)


def _kept_for_routing(
    target: Spec, rows: range, picks: roles.Labels, labels: tuple[roles.Labels, ...],
    placed: list[Placed],
) -> tuple[list[Placed], list[int]]:  # fmt: skip
    """Where a mesh dimension cuts both the target's rows and the indices, each entry is sent only to
    its row's owner. Gives a placing that leaves indices and values cut there, and those dimensions."""
    every = tuple(sorted({name for each in labels for name in each}, key=str))
    apart = roles.decide(roles.Signature(labels, every), tuple(p.source for p in placed[1:]))
    routed = [
        m
        for m in target.cutting(*rows)
        if type(part := apart.output.parts[m]) is Cut
        and every[part.dim] in picks
        and target.mesh.ascending
    ]
    kept = [
        p._replace(
            target=p.target.with_parts(
                [(there if m in routed else p.target).parts[m] for m in range(len(there.parts))]
            ),
            shared=tuple(sorted({*p.shared} - {*routed} | {*shared} & {*routed})),
        )
        for p, there, shared in zip(placed[1:], apart.targets, apart.shared, strict=True)
    ]
    return kept, routed


def _selector(
    spec: Spec, first: int, count: int, routed: list[int], has_values: bool
) -> Callable[[Tensor, list[Tensor], Tensor], tuple[list[Tensor], Tensor]] | None:
    """From a rank's indices and values to those that fall in its piece, with local indices."""
    dims = range(first, first + count)
    if not spec.cutting(*dims):
        return None
    locators = [locator(spec, dim) for dim in dims]

    def select(piece: Tensor, indices: list[Tensor], values: Tensor) -> tuple[Any, Tensor]:
        # index_put_ takes indices and a scalar from the CPU.
        *indices, values = (x.to(piece.device) for x in (*indices, values))
        rows = torch.stack(torch.broadcast_tensors(*indices)).long()
        before, picked, after = piece.shape[:first], rows.shape[1:], piece.shape[first + count :]
        rows = rows.reshape(count, math.prod(picked))
        if has_values:
            values = values.expand(*before, *picked, *after).reshape(*before, rows.shape[1], *after)
        for m in routed:
            rows, values = _to_owners(spec, m, first, rows, values)
        local = [index - start for index, start in (f(row) for f, row in zip(locators, rows))]  # noqa: B905
        inside = [(row >= 0) & (row < piece.shape[d]) for row, d in zip(local, dims, strict=True)]
        held = torch.stack(inside).all(0).nonzero().flatten()
        values = values.index_select(first, held) if has_values else values
        return [row[held] for row in local], values

    return select


def _to_owners(spec: Spec, m: int, first: int, rows: Tensor, values: Tensor) -> tuple[Any, Any]:
    _C.refuse_tracers("a write at sharded indices along a sharded dimension")
    cut, group = spec.layout._cuts[m], spec.mesh.groups[m]
    assert cut is not None
    owners, order = owners_of(cut.runs, rows[cut.dim - first]).sort(stable=True)
    sizes = owners.bincount(minlength=group.size).tolist()
    rows, arriving = _C.all_to_all(group, rows[:, order], 1, None, sizes, None, None, True, False)
    values = values.index_select(first, order)
    return rows, _C.all_to_all(group, values, first, None, sizes, arriving, None, False, False)
