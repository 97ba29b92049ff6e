"""cat and stack."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layout import Cut, Part
from anyshard._sharded import moving
from anyshard._sharded.caches import cached
from anyshard._sharded.registry import COMPOSITE, Function, rule
from anyshard._sharded.spec import Spec, spec_of, wrap_dim
from anyshard._sharded.tensor import label_new, mesh_among, shape_of, spec_in


@cached
def _decide(specs: tuple[Spec, ...], dim: int, linear: bool) -> tuple[list[Spec], Spec]:
    first = specs[0]
    if (
        len({(len(s.shape), s.shape[:dim], s.shape[dim + 1 :]) for s in specs}) > 1
        or not first.shape
    ):
        shapes = " and ".join(str(spec.shape) for spec in specs)
        raise RuntimeError(f"cat along dim {dim} cannot join shapes {shapes}")
    columns: list[
        list[Part]
    ] = []  # for each mesh dimension: the operands' parts, then the result's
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


@rule("cat concat concatenate")
def _cat(
    func: Function, tensors: Sequence[Tensor], dim: int = 0, *, axis: int | None = None
) -> Tensor:
    mesh = mesh_among(tensors)
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    # An empty vector joins tensors of any shape, and the result needs a gradient if it does.
    if longer := [shape for shape in map(shape_of, tensors) if len(shape) != 1]:
        along = wrap_dim(dim if axis is None else axis, len(longer[0]))
        shape = [0 if d == along else length for d, length in enumerate(longer[0])]
        tensors = [
            x if shape_of(x) != (0,) else x.reshape(shape)
            for x in tensors
            if shape_of(x) != (0,) or x.requires_grad
        ]
    specs = tuple([spec_in(x, mesh) for x in tensors])
    dim = wrap_dim(dim if axis is None else axis, len(specs[0].shape))
    targets, output = _decide(specs, dim, all(x.dtype == dtype for x in tensors))
    pieces = [moving.place(*operand, ()) for operand in zip(tensors, specs, targets, strict=True)]
    # torch.cat leaves an empty vector out of the graph, and its rank out of the backward pass.
    joined = (
        torch.cat([piece[None] for piece in pieces], dim + 1)[0]
        if len(output.shape) == 1
        else torch.cat(pieces, dim)
    )
    return label_new(joined.to(dtype), output)


@rule("stack", COMPOSITE)
def _stack(func: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len({x.shape for x in tensors}) > 1:
        raise RuntimeError(f"stack needs one shape, but got {[tuple(x.shape) for x in tensors]}")
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)
