"""An embedding, a loss and log-probabilities over a vocabulary that is sharded across ranks.

The table is `(local_vocab, hidden)` and `logits` is `(..., local_vocab)`, in rank order. Everything
else, results included, is global and the same on all ranks. `sizes` lists each rank's
`local_vocab`; left out, one more exchange discovers it.
"""

from __future__ import annotations

import math as _math
import operator as _operator
import typing as _t

import torch as _torch

from anyshard import _C, _vocabulary

if _t.TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor

    from anyshard._groups import GroupLike

__all__ = ["cross_entropy", "embedding", "log_probs"]


def embedding(
    index: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = None,
    sizes: Sequence[int] | None = None,
    group: GroupLike = None,
) -> Tensor:
    """`F.embedding` on a table whose rows are sharded. One all-reduce, and none in backward."""
    vocabulary = _vocabulary.Vocabulary("vocab.embedding", weight, sizes, group)
    with vocabulary.checking():
        _C.check_plain(weight, "weight")
        if weight.dim() != 2:
            raise RuntimeError(f"'weight' must be 2-D, but has shape {tuple(weight.shape)}")
        index = _vocabulary.as_index(index, "index", weight)
        padding = None if padding_idx is None else _operator.index(padding_idx)
    vocabulary.locate(len(weight), f"padding_idx={padding}", index)
    with vocabulary.checking():
        vocabulary.check_range("index", index)
        if padding is not None and not -vocabulary.total <= padding < vocabulary.total:
            raise IndexError(
                f"padding_idx {padding} is out of bounds for a vocabulary of {vocabulary.total}"
            )
        skipped = -1 if padding is None else padding % vocabulary.total
        rows = _C.masked_embedding(index, weight, vocabulary.start, skipped)
    return _C.sum_lookups(vocabulary.group, rows, vocabulary.caller)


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
    vocabulary = _vocabulary.Vocabulary("vocab.cross_entropy", logits, sizes, group)
    with vocabulary.checking():
        dtype = _result_dtype(logits)
        target = _vocabulary.as_index(target, "target", logits)
        if target.shape != logits.shape[:-1]:
            raise ValueError(
                f"logits of shape {tuple(logits.shape)} have their classes last, so target must "
                f"have shape {tuple(logits.shape[:-1])}, but it has {tuple(target.shape)}"
            )
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
        if not 0.0 <= label_smoothing <= 1.0:
            raise RuntimeError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
        cap = 0.0 if softcap is None else _positive("softcap", softcap)
        if weight is not None:
            _C.check_plain(weight, "weight")
            if weight.requires_grad and _torch.is_grad_enabled():
                raise RuntimeError("cross_entropy is not differentiable with respect to weight")
            weight = weight.to(logits.device, dtype)
        settings = (
            f"{logits.dtype}, target of shape {tuple(target.shape)}, reduction={reduction!r}, "
            f"ignore_index={_operator.index(ignore_index)}, "
            f"label_smoothing={float(label_smoothing)}, softcap={cap or None}"
        )
    vocabulary.locate(logits.shape[-1], settings, target, weight)
    with vocabulary.checking():
        ignored = target == ignore_index
        vocabulary.check_range("Target", target, ignored)
        if weight is not None and weight.shape != (vocabulary.total,):
            raise RuntimeError(
                f"weight is global, so it must have shape ({vocabulary.total},), "
                f"but it has {tuple(weight.shape)}"
            )
    own_weight = None
    if label_smoothing > 0:
        width = logits.shape[-1]
        own_weight = (
            logits.new_ones(width, dtype=dtype)
            if weight is None
            else weight.narrow(0, vocabulary.start, width)
        )
    index = target.masked_fill(ignored, -1).reshape(-1, 1)
    picked, _, _, weighted, *_ = _C.log_probs(
        vocabulary.group, logits, index, own_weight, vocabulary.start,
        cap, 1.0, False, True, vocabulary.caller,
    )  # fmt: skip

    loss, counted = 0.0 - picked.view(target.shape), ~ignored
    if weight is not None:
        counted = weight[target.masked_fill(ignored, 0)].masked_fill(ignored, 0)
        loss = loss * counted
    if label_smoothing > 0:
        spread = weighted.view(target.shape).masked_fill(ignored, 0)
        loss = loss * (1 - label_smoothing) - spread * (label_smoothing / max(vocabulary.total, 1))
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / counted.sum()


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
    vocabulary = _vocabulary.Vocabulary("vocab.log_probs", logits, sizes, group)
    with vocabulary.checking():
        _result_dtype(logits)
        index = _vocabulary.as_index(index, "index", logits)
        rows = logits.shape[:-1]
        if rows not in (index.shape, index.shape[:-1]):
            raise ValueError(
                f"for logits of shape {tuple(logits.shape)}, index must have shape {tuple(rows)}, "
                f"or that and one more dimension, but it has {tuple(index.shape)}"
            )
        scale = 1 / _positive("temperature", temperature)
        cap = 0.0 if softcap is None else _positive("softcap", softcap)
        wanted = bool(return_entropy), bool(return_lse)
        settings = (
            f"{logits.dtype}, {_math.prod(rows)} rows, index of shape {tuple(index.shape)}, "
            f"ignore_index={_operator.index(ignore_index)}, temperature={float(temperature)}, "
            f"softcap={cap or None}, return_entropy={wanted[0]}, return_lse={wanted[1]}"
        )
    vocabulary.locate(logits.shape[-1], settings, index)
    with vocabulary.checking():
        ignored = index == ignore_index
        vocabulary.check_range("index", index, ignored)
    picks = 1 if index.shape == rows else index.shape[-1]
    flat = index.masked_fill(ignored, -1).reshape(_math.prod(rows), picks)
    picked, lse, entropy, *_ = _C.log_probs(
        vocabulary.group, logits, flat, None, vocabulary.start,
        cap, scale, wanted[0], not any(wanted), vocabulary.caller,
    )  # fmt: skip
    extras = [extra.view(rows) for extra, want in zip((entropy, lse), wanted, strict=True) if want]
    return (picked.view(index.shape), *extras) if extras else picked.view(index.shape)


def _result_dtype(logits: Tensor) -> _torch.dtype:
    _C.check_plain(logits, "logits")
    if logits.dtype not in (_torch.float32, _torch.float64, _torch.bfloat16, _torch.float16):
        raise RuntimeError(
            f"logits must be float32, float64, bfloat16 or float16, not {logits.dtype}"
        )
    if logits.dim() == 0:
        raise ValueError("logits need a last dimension, the classes, but they are 0-d")
    return _torch.promote_types(logits.dtype, _torch.float32)


def _positive(name: str, value: float) -> float:
    if isinstance(value, _torch.Tensor) and value.requires_grad:
        raise TypeError(f"{name} is a number and gets no gradient. Scale the logits to learn it.")
    if not 0 < value < _math.inf:
        raise ValueError(f"{name} must be a positive, finite number, not {value}")
    return float(value)
