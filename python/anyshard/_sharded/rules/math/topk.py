"""topk. Along a sharded dimension, each rank sends only its own best k."""

import operator
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import Spec, spec_of, wrap_dim
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at, calling
from anyshard._vocab import lookups
from anyshard._vocab.scores import check_scores
from anyshard._vocab.vocabulary import Pieces


def topk(
    func: Function, input: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Step:
    dim, k, spec = wrap_dim(dim, input.ndim), operator.index(k), input.spec.reduced()
    if input.ndim and not 0 <= k <= input.shape[dim]:
        raise RuntimeError(f"selected index k={k} out of range for a length of {input.shape[dim]}")
    if spec.cutting(dim):
        return calling(best_along, k, dim, largest)._replace(then=torch.return_types.topk)
    result = spec.dense(tuple(k if d == dim else n for d, n in enumerate(input.shape)))
    return Step(Kind.NEW, result, placed=[at(input, spec)])


@operation
def best_along(x: Operand, k: int, dim: int, largest: bool) -> Step:
    """`topk`, in one collective for each mesh dimension that cuts `dim`."""
    source, mesh = x.spec.reduced(), x.mesh
    cutting = source.cutting(dim)
    parts = source.without_cuts(dim).parts
    result = spec_of(mesh, (*x.shape[:dim], k, *x.shape[dim + 1 :]), parts)
    stages: list[tuple[_C.Group, Any]] = [
        (mesh.groups[m], _widths(source, dim, m, k)) for m in cutting
    ]

    def call(piece: Tensor) -> Any:
        values = piece.movedim(dim, -1)
        indices = source.indices(dim, piece.device).expand(values.shape)
        for group, widths in stages or [(_C.Group.stand_in(), None)]:
            pieces = Pieces("topk", widths, group)
            values, indices = lookups.best_of_all(pieces, values, k, largest, indices)
        return values.movedim(-1, dim), indices.movedim(-1, dim)

    return Step(Kind.NEW, (result, result), call, (), [at(x, source)])


def _widths(spec: Spec, dim: int, m: int, k: int) -> list[int]:
    """How many candidates each rank has when those along the mesh dimension `m` meet."""
    cuts = [cut if i >= m else None for i, cut in enumerate(spec.layout._cuts)]
    peers = map(spec.layout._coordinates, spec.mesh.spanning((m,))[1])
    widths = [_C.local_shape(spec.shape, cuts, peer)[dim] for peer in peers]
    return widths if m == spec.cutting(dim)[0] else [min(k, width) for width in widths]


def vocab_topk(func: Function, logits: Tensor, k: int, sizes: Any, group: Any) -> Any:
    check_scores(logits, "logits", lambda *_: None)
    lookups.check_k(operator.index(k), logits.shape[-1])
    return best_along(logits, operator.index(k), logits.dim() - 1, True)
