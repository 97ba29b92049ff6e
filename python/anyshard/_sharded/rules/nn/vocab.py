"""`anyshard.vocab` on ShardedTensors. softmax and cross_entropy build on it."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut, Part
from anyshard._sharded.core.moves import reduced, whole_of
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import spec_of
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at, operands_in
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._sharded.rules.engine import roles
from anyshard._sharded.rules.engine.indices import locator
from anyshard._torch.dispatching import name_of
from anyshard._torch.tensors import snapshot
from anyshard._vocab import losses
from anyshard._vocab.scores import Options, Scores, divergences


class ShardedVocabulary(contextlib.nullcontext[None]):
    """A `Vocabulary` for ShardedTensors. All ranks see the same global facts, and so raise alike."""

    def __init__(self, name: str, reduction: str | None = None) -> None:
        super().__init__()
        self._name, self._is_mean, self._classes, self._settings = name, reduction == "mean", 0, ""
        self._shared: list[Tensor] = []

    def check_tensor(self, x: Any, name: str) -> None:
        if type(x) is not ShardedTensor:
            _C.check_plain(x, name)

    def locate(self, width: int, settings: str, *shared: Tensor | None) -> int:
        """The first of `shared` is the index. It is left out here, since `_log_probs` compares it."""
        self._classes, self._settings = width, settings
        self._shared = [x for x in shared[1:] if x is not None]
        return width

    def in_range(self, what: str, index: Any, ignored: int | None = None) -> Any:
        index = own = reduced(index)
        if type(index) is ShardedTensor:
            # A mean communicates anyway, so there every rank can learn of an index out of range.
            together = self._is_mean and _C.may_read(index)
            own = index.full_tensor() if together else index.to_local()
        _C.checked_index(_C.Group.stand_in(), own, self._classes, ignored, what, "a vocabulary")
        return index

    def log_probs(self, scores: Scores, index: Tensor, class_weight: Any, options: Options) -> Any:
        return self.total(scores, index, class_weight, options, ())

    def total(
        self, scores: Scores, index: Tensor, class_weight: Any, options: Options, factors: Any
    ) -> Any:
        header = self._name, self._settings, self._shared
        return _log_probs(scores.tensors, index, class_weight, options, factors, *header)

    def divergences(self, logits: Tensor, target: Tensor, scale: float, settings: str) -> Any:
        return _divergences(logits, target, scale, self._name, settings)


@operation
def _divergences(logits: Operand, target: Operand, scale: float, name: str, settings: str) -> Step:
    """The classes stay where they are along the first mesh dimension that cuts them."""
    both = roles.decide(roles.broadcasting((logits.ndim,) * 2), (logits.spec, target.spec)).output
    cutting = both.cutting(logits.ndim - 1)
    spec = both.with_parts(
        [None if i in cutting[1:] else part for i, part in enumerate(both.parts)]
    )
    group = logits.mesh.groups[cutting[0]] if cutting else _C.Group.stand_in()
    link = group, name, settings, ()
    result = spec.without_cuts(logits.ndim - 1).dense(spec.shape[:-1])
    placed = [at(logits, spec), at(target, spec)]
    return Step(Kind.NEW, result, lambda x, y: divergences(link, x, y, scale), (), placed)


@partial(operation, is_wide=True)
def _log_probs(
    scores: Sequence[Any], index: Operand, class_weight: Operand | None, options: Options,
    factors: Sequence[Operand], name: str, settings: str, shared: list[Operand],
) -> Step:  # fmt: skip
    """`Scores.log_probs`, or with `factors` `Scores.total`.

    The classes stay where they are along the first mesh dimension that cuts them. Along any other,
    the first operand whose rows are cut decides.
    """
    x, *head = scores
    holder, dim = (head[0], 0) if head else (x, x.ndim - 1)
    mesh, m = x.mesh, next(iter(holder.spec.cutting(dim)), None)
    classes = [part if i == m else None for i, part in enumerate(holder.spec.parts)]
    rows: list[Part] = [
        next((p for p in pair if type(p) is Cut and p.dim < x.ndim - 1 and i != m), None)
        for i, pair in enumerate(zip(x.spec.parts, index.spec.parts, strict=True))
    ]
    if head:
        over_rows = tuple(i for i, part in enumerate(rows) if part)
        placed = [at(x, x.spec.with_parts(rows), () if m is None else (m,))]
        placed += [at(y, y.spec.with_parts(classes), over_rows) for y in operands_in(*head)]
    else:
        placed = [at(x, x.spec.with_parts([a or b for a, b in zip(classes, rows, strict=True)]))]
    placed += [at(y, y.spec.with_parts(rows)) for y in (index, *factors)]
    held = holder.spec.with_parts(classes)
    locate = locator(held, dim)

    def call(
        scores: Any, index: Tensor, class_weight: Any, options: Options, factors: Any, *header: Any
    ) -> Any:
        if len(scores) == 1 and scores[0].requires_grad and torch.is_grad_enabled():
            # Torch's backward does not read the logits, so a program may overwrite them. Ours does.
            scores = [snapshot(scores[0])]
        if class_weight is not None:
            class_weight = class_weight[held.indices(dim, class_weight.device)]
        group = _C.Group.stand_in() if m is None else mesh.groups[m]
        link = group, name, settings, [index, *header[2]]
        where, start = locate(index)
        query = where, class_weight, start, *options
        if factors:
            return Scores(*scores).total(link, query, factors)
        return Scores(*scores).log_probs(link, query)

    if factors:
        terms = spec_of(mesh, (), tuple(part and "sum" for part in rows))
        return Step(Kind.NEW, terms, call, placed=placed, then=reduced)
    by_row = spec_of(mesh, index.shape[:-1], tuple(rows))
    return Step(Kind.NEW, (by_row.dense(index.shape), *[by_row] * 6), call, placed=placed)


def loss(func: Function, *tensors: Tensor, sizes: Any, group: Any, **options: Any) -> Any:
    """The four functions of `vocab` that take logits or a head, and an index."""
    name = name_of(func)
    *scores, index = tensors
    scores += [options.pop("linear_bias")] if len(scores) > 1 else []
    vocabulary = ShardedVocabulary(f"vocab.{name}", options.get("reduction"))
    if "weight" not in options:
        return losses.log_probs(vocabulary, Scores(*scores), index, **options)
    options["weight"] = whole_of(options["weight"])
    return losses.cross_entropy(vocabulary, Scores(*scores), index, **options)


def kl_div(func: Function, *logits: Tensor, sizes: Any, group: Any, **options: Any) -> Any:
    return losses.kl_div(ShardedVocabulary("vocab.kl_div"), *logits, **options)


def embedding(
    func: Function, index: Tensor, weight: Tensor, padding_idx: Any, sizes: Any, group: Any
) -> Any:
    return reduced(
        F.embedding(index.long() if index.dtype == torch.uint8 else index, weight, padding_idx)
    )
