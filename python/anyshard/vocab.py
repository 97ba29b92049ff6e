"""An embedding, losses and top-k over a vocabulary that is sharded across ranks.

The table or head is `(local_vocab, hidden)` and `logits` is `(..., local_vocab)`, in rank order.
Everything else, results included, is global and the same on all ranks. `sizes` lists each rank's
`local_vocab`; left out, it is discovered.

The table, head or logits may also be a `ShardedTensor`, in any layout. It knows its sizes and its
ranks, so `sizes` and `group` are then not read, and the results are `ShardedTensor`s.
"""

from __future__ import annotations

import typing as _t

from torch.compiler import is_dynamo_compiling as _is_compiling
from torch.overrides import handle_torch_function as _handle
from torch.overrides import has_torch_function_unary as _has_torch_function

from anyshard._ranks.calls import whole_or_eager as _whole_or_eager
from anyshard._torch.compiler import in_graph as _in_graph
from anyshard._vocab import lookups as _lookups
from anyshard._vocab import losses as _losses
from anyshard._vocab.scores import Scores as _Scores
from anyshard._vocab.vocabulary import Pieces as _Pieces

if _t.TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch import Tensor

    from anyshard._ranks.groups import GroupLike

    _Yes = _t.Literal[True]
    _No = _t.Literal[False]
    _Sizes = Sequence[int] | None

__all__ = [
    "cross_entropy",
    "embedding",
    "kl_div",
    "linear_cross_entropy",
    "linear_log_probs",
    "log_probs",
    "topk",
]


_R = _t.TypeVar("_R")


def _has_rule(x: object) -> bool:
    """Within a graph of `anyshard.compile`, only its attributes tell a ShardedTensor apart."""
    return _has_torch_function(x) or (_is_compiling() and hasattr(x, "to_dtensor"))


def _by_rule(function: Callable[..., _R], shard: Tensor, *args: _t.Any, **kwargs: _t.Any) -> _R:
    """As torch's own functions do, hands the call to the `__torch_function__` of `shard`."""
    if _is_compiling() and not _has_torch_function(shard):
        kwargs |= {"sizes": None, "group": None}
        return _in_graph(f"vocab.{function.__name__}", *args, **kwargs)  # type: ignore[no-any-return]
    return _handle(function, (shard,), *args, **kwargs)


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
    if _has_rule(weight):
        options = {"padding_idx": padding_idx, "sizes": sizes, "group": group}
        return _by_rule(embedding, weight, index, weight, **options)
    vocabulary = _Pieces("vocab.embedding", sizes, group)
    return _lookups.embedding(vocabulary, index, weight, padding_idx)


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
    options: dict[str, _t.Any] = {
        "weight": weight, "ignore_index": ignore_index, "reduction": reduction,
        "label_smoothing": label_smoothing, "softcap": softcap,
    }  # fmt: skip
    if _has_rule(logits):
        options |= {"sizes": sizes, "group": group}
        return _by_rule(cross_entropy, logits, logits, target, **options)
    vocabulary = _Pieces("vocab.cross_entropy", sizes, group)
    return _losses.cross_entropy(vocabulary, _Scores(logits), target, **options)


@_t.overload
def log_probs(
    logits: Tensor, index: Tensor, *,
    temperature: float = ..., softcap: float | None = ..., ignore_index: int = ...,
    return_entropy: _No = ..., return_lse: _No = ..., sizes: _Sizes = ..., group: GroupLike = ...,
) -> Tensor: ...  # fmt: skip
@_t.overload
def log_probs(
    logits: Tensor, index: Tensor, *,
    temperature: float = ..., softcap: float | None = ..., ignore_index: int = ...,
    return_entropy: _Yes, return_lse: _No = ..., sizes: _Sizes = ..., group: GroupLike = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@_t.overload
def log_probs(
    logits: Tensor, index: Tensor, *,
    temperature: float = ..., softcap: float | None = ..., ignore_index: int = ...,
    return_entropy: _No = ..., return_lse: _Yes, sizes: _Sizes = ..., group: GroupLike = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@_t.overload
def log_probs(
    logits: Tensor, index: Tensor, *,
    temperature: float = ..., softcap: float | None = ..., ignore_index: int = ...,
    return_entropy: _Yes, return_lse: _Yes, sizes: _Sizes = ..., group: GroupLike = ...,
) -> tuple[Tensor, Tensor, Tensor]: ...  # fmt: skip
@_t.overload
def log_probs(
    logits: Tensor, index: Tensor, *,
    temperature: float = ..., softcap: float | None = ..., ignore_index: int = ...,
    return_entropy: bool = ..., return_lse: bool = ..., sizes: _Sizes = ..., group: GroupLike = ...,
) -> _t.Any: ...  # fmt: skip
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
    options: dict[str, _t.Any] = {
        "temperature": temperature, "softcap": softcap, "ignore_index": ignore_index,
        "return_entropy": return_entropy, "return_lse": return_lse,
    }  # fmt: skip
    if _has_rule(logits):
        options |= {"sizes": sizes, "group": group}
        return _by_rule(log_probs, logits, logits, index, **options)
    vocabulary = _Pieces("vocab.log_probs", sizes, group)
    return _losses.log_probs(vocabulary, _Scores(logits), index, **options)


@_whole_or_eager
def kl_div(
    logits: Tensor,
    target_logits: Tensor,
    *,
    temperature: float = 1.0,
    reduction: _t.Literal["mean", "sum", "none"] = "mean",
    sizes: Sequence[int] | None = None,
    group: GroupLike = None,
) -> Tensor:
    """KL(target || input) of each row, between the softmaxes of both divided by `temperature`.

    One collective forward, with `sizes` or without, and none in backward. It is differentiable in
    both. The mean is over rows, and nothing is multiplied by the temperature squared.
    """
    options: dict[str, _t.Any] = {"temperature": temperature, "reduction": reduction}
    if _has_rule(logits) or _has_rule(target_logits):
        shard = logits if _has_rule(logits) else target_logits
        return _by_rule(kl_div, shard, logits, target_logits, **options, sizes=sizes, group=group)
    vocabulary = _Pieces("vocab.kl_div", sizes, group)
    return _losses.kl_div(vocabulary, logits, target_logits, **options)


@_whole_or_eager
def topk(
    logits: Tensor, k: int, *, sizes: Sequence[int] | None = None, group: GroupLike = None
) -> tuple[Tensor, Tensor]:
    """The `k` greatest logits of each row, greatest first, and their global indices.

    One collective, with `sizes` or without. Among equal values the lowest index comes first, and
    NaN is the greatest. The values are differentiable.
    """
    if _has_rule(logits):
        return _by_rule(topk, logits, logits, k, sizes=sizes, group=group)
    return _lookups.topk(_Pieces("vocab.topk", sizes, group), logits, k)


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
    options: dict[str, _t.Any] = {
        "weight": weight, "ignore_index": ignore_index, "reduction": reduction,
        "label_smoothing": label_smoothing, "softcap": softcap,
    }  # fmt: skip
    if _has_rule(linear_weight):
        options |= {"sizes": sizes, "group": group, "linear_bias": linear_bias}
        return _by_rule(
            linear_cross_entropy, linear_weight, input, linear_weight, target, **options
        )
    vocabulary = _Pieces("vocab.linear_cross_entropy", sizes, group)
    return _losses.cross_entropy(
        vocabulary, _Scores(input, linear_weight, linear_bias), target, **options
    )


@_t.overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, index: Tensor, *, linear_bias: Tensor | None = ...,
    temperature: float = ..., softcap: float | None = ..., ignore_index: int = ...,
    return_entropy: _No = ..., return_lse: _No = ..., sizes: _Sizes = ..., group: GroupLike = ...,
) -> Tensor: ...  # fmt: skip
@_t.overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, index: Tensor, *, linear_bias: Tensor | None = ...,
    temperature: float = ..., softcap: float | None = ..., ignore_index: int = ...,
    return_entropy: _Yes, return_lse: _No = ..., sizes: _Sizes = ..., group: GroupLike = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@_t.overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, index: Tensor, *, linear_bias: Tensor | None = ...,
    temperature: float = ..., softcap: float | None = ..., ignore_index: int = ...,
    return_entropy: _No = ..., return_lse: _Yes, sizes: _Sizes = ..., group: GroupLike = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@_t.overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, index: Tensor, *, linear_bias: Tensor | None = ...,
    temperature: float = ..., softcap: float | None = ..., ignore_index: int = ...,
    return_entropy: _Yes, return_lse: _Yes, sizes: _Sizes = ..., group: GroupLike = ...,
) -> tuple[Tensor, Tensor, Tensor]: ...  # fmt: skip
@_t.overload
def linear_log_probs(
    input: Tensor, linear_weight: Tensor, index: Tensor, *, linear_bias: Tensor | None = ...,
    temperature: float = ..., softcap: float | None = ..., ignore_index: int = ...,
    return_entropy: bool = ..., return_lse: bool = ..., sizes: _Sizes = ..., group: GroupLike = ...,
) -> _t.Any: ...  # fmt: skip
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
    options: dict[str, _t.Any] = {
        "temperature": temperature, "softcap": softcap, "ignore_index": ignore_index,
        "return_entropy": return_entropy, "return_lse": return_lse,
    }  # fmt: skip
    if _has_rule(linear_weight):
        options |= {"sizes": sizes, "group": group, "linear_bias": linear_bias}
        return _by_rule(linear_log_probs, linear_weight, input, linear_weight, index, **options)
    vocabulary = _Pieces("vocab.linear_log_probs", sizes, group)
    return _losses.log_probs(
        vocabulary, _Scores(input, linear_weight, linear_bias), index, **options
    )
