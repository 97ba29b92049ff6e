"""An embedding, losses and top-k over a vocabulary that is sharded across ranks.

The table or head is `(local_vocab, hidden)` and `logits` is `(..., local_vocab)`, in rank order.
Everything else, results included, is global and the same on all ranks. `sizes` lists each rank's
`local_vocab`; left out, it is discovered.
"""

from __future__ import annotations

import typing as _t

from anyshard._operators.library import whole_or_eager as _whole_or_eager
from anyshard._vocab import lookups as _lookups
from anyshard._vocab import losses as _losses
from anyshard._vocab import sources as _sources

if _t.TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor

    from anyshard._groups import GroupLike

__all__ = [
    "cross_entropy",
    "embedding",
    "linear_cross_entropy",
    "linear_log_probs",
    "log_probs",
    "topk",
]


@_whole_or_eager
def embedding(
    index: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = None,
    sizes: Sequence[int] | None = None,
    group: GroupLike = None,
) -> Tensor:
    """`F.embedding` on a table whose rows are sharded. One all-reduce, and none in backward."""
    return _lookups.embedding(index, weight, padding_idx, sizes, group)


@_whole_or_eager
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: _t.Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    sizes: Sequence[int] | None = None,
    group: GroupLike = None,
) -> Tensor:
    """`F.cross_entropy` on logits whose last dimension, the classes, is sharded.

    One collective forward and none in backward. `softcap=c` uses `c * tanh(logits / c)`. The loss
    of half-precision logits is float32.
    """
    return _losses.cross_entropy(
        "vocab.cross_entropy", _sources.Logits(logits), target, weight, ignore_index, reduction,
        label_smoothing, softcap, sizes, group,
    )  # fmt: skip


@_whole_or_eager
def log_probs(
    logits: Tensor,
    index: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    return_lse: bool = False,
    sizes: Sequence[int] | None = None,
    group: GroupLike = None,
) -> _t.Any:
    """The log-softmax of `logits / temperature` at `index`, which is `(...)` or `(..., k)`.

    An ignored index gives 0. `softcap` applies before `temperature`. With `return_entropy` or
    `return_lse` the result is a tuple, in that order, and the extras are differentiable too.
    """
    return _losses.log_probs(
        "vocab.log_probs", _sources.Logits(logits), index, temperature, softcap, ignore_index,
        return_entropy, return_lse, sizes, group,
    )  # fmt: skip


@_whole_or_eager
def topk(
    logits: Tensor, k: int, *, sizes: Sequence[int] | None = None, group: GroupLike = None
) -> tuple[Tensor, Tensor]:
    """The `k` greatest logits of each row, greatest first, and their global indices.

    One collective, with `sizes` or without. Among equal values the lowest index comes first, and
    NaN is the greatest. The values are differentiable.
    """
    return _lookups.topk(logits, k, sizes, group)


@_whole_or_eager
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: _t.Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    sizes: Sequence[int] | None = None,
    group: GroupLike = None,
) -> Tensor:
    """`cross_entropy` of `F.linear(input, linear_weight, linear_bias)`, a chunk of rows at a time.

    The logits never exist whole. The gradient of `input` is summed over the ranks here, so `input`
    must not go through `comm.sum_grad` as well.
    """
    return _losses.cross_entropy(
        "vocab.linear_cross_entropy", _sources.Linear(input, linear_weight, linear_bias), target,
        weight, ignore_index, reduction, label_smoothing, softcap, sizes, group,
    )  # fmt: skip


@_whole_or_eager
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    return_lse: bool = False,
    sizes: Sequence[int] | None = None,
    group: GroupLike = None,
) -> _t.Any:
    """`log_probs` of `F.linear(input, linear_weight, linear_bias)`, as `linear_cross_entropy`."""
    return _losses.log_probs(
        "vocab.linear_log_probs", _sources.Linear(input, linear_weight, linear_bias), index,
        temperature, softcap, ignore_index, return_entropy, return_lse, sizes, group,
    )  # fmt: skip
