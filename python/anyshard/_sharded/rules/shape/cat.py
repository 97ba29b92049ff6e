"""cat. Each element stays with its rank."""

import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from anyshard import _C
from anyshard._layouts.layout import Cut, Part
from anyshard._sharded.core.spec import Spec, spec_of, wrap_dim
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at, composite


def _joined(specs: list[Spec], dim: int, linear: bool) -> tuple[list[Spec], Spec]:
    first = specs[0]
    others = {(len(s.shape), s.shape[:dim], s.shape[dim + 1 :]) for s in specs}
    if len(others) > 1 or not first.shape:
        shapes = " and ".join(str(spec.shape) for spec in specs)
        raise RuntimeError(f"cat along dim {dim} cannot join shapes {shapes}")
    # For each mesh dimension: the operands' parts, then the result's.
    columns: list[list[Part]] = []
    for m, ranks in enumerate(first.mesh.shape):
        parts = [spec.parts[m] for spec in specs]
        cuts = [
            (math.prod(s.shape), p) for s, p in zip(specs, parts, strict=True) if type(p) is Cut
        ]
        lead: Part = max(cuts, key=lambda pair: pair[0])[1] if cuts else None
        if type(lead) is Cut and lead.dim == dim:
            # Each rank keeps what it has, so the result's runs are the operands', one after another.
            runs = [
                p.runs
                if type(p) is Cut and p.dim == dim
                else _C.deal(s.shape[dim], ranks, 1, 0, 1, [])
                for s, p in zip(specs, parts, strict=True)
            ]
            columns.append([Cut(dim, r) for r in (*runs, functools.reduce(_C.Runs.joined, runs))])
        else:
            stays = linear and parts.count("sum") == len(parts)
            columns.append(["sum" if stays else lead] * (len(specs) + 1))
    *targets, output = zip(*columns, strict=True)
    shape = (*first.shape[:dim], sum(spec.shape[dim] for spec in specs), *first.shape[dim + 1 :])
    placed = [spec.with_parts(parts) for spec, parts in zip(specs, targets, strict=True)]
    return placed, spec_of(first.mesh, shape, output)


def cat(func: Function, tensors: Sequence[Operand], dim: int = 0) -> Step:
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    ndim = next((x.ndim for x in tensors if x.ndim != 1), 1)
    dim = wrap_dim(dim, ndim)
    # An empty vector joins tensors of any shape, and the result needs a gradient if it does.
    kept = [x for x in tensors if x.shape != (0,) or ndim == 1]
    if any(x.requires_grad and x not in kept for x in tensors):
        shape = [0 if d == dim else length for d, length in enumerate(kept[0].shape)]
        return composite(partial(_with_empty_vectors_as, shape))
    targets, output = _joined([x.spec for x in kept], dim, all(x.dtype == dtype for x in kept))
    step = Step(Kind.NEW, output, placed=list(map(at, kept, targets)))
    if len(kept) < len(tensors):
        return step._replace(call=lambda *xs: torch.cat(xs, dim).to(dtype), arguments=())
    if ndim > 1:
        return step
    # torch.cat leaves an empty vector out of the graph, so that rank would skip backward's collectives.
    return step._replace(call=lambda *xs: torch.cat([x[None] for x in xs], 1)[0], arguments=())


def _with_empty_vectors_as(
    shape: Any, func: Function, tensors: Any, *args: Any, **kwargs: Any
) -> Any:
    return func([x.reshape(shape) if x.shape == (0,) else x for x in tensors], *args, **kwargs)
