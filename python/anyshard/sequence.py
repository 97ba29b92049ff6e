"""Attention within packed documents and sliding windows, and layouts that balance its work."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F

from anyshard import _C
from anyshard._layouts.placements import Shard, integer, integers
from anyshard._sharded import ShardedTensor
from anyshard._sharded.core.moves import to_spec
from anyshard._sharded.rules.nn.attention import within_documents
from anyshard._torch.compiler import NODES, in_graph, never_compile

__all__ = ["attention", "balance"]


def _lengths(documents: Any) -> tuple[int, ...]:
    given = documents.tolist() if hasattr(documents, "tolist") else documents
    lengths = integers(given, "documents", 0)
    integer(sum(lengths), "the sum of documents")
    return lengths


def _reach(window: int | None, length: int) -> int:
    """The window's length as the kernel takes it: 0 if there is no window, or it hides nothing."""
    reach = length if window is None else integer(window, "window", 1)
    return reach if reach < length else 0


def attention(
    q: ShardedTensor, k: ShardedTensor, v: ShardedTensor, *,
    documents: Iterable[int] | None = None, causal: bool = False, window: int | None = None,
    scale: float | None = None,
) -> ShardedTensor:  # fmt: skip
    """Attention on tensors of (batch, heads, length, head_dim), in the layout of `q`.

    `documents` lists the lengths that are packed into the sequence, and a token attends within its
    own. With `window=w` it attends to positions less than `w` away. Key heads may be fewer than
    query heads. No mask is built, and keys go only to the ranks that attend to them.
    """
    if (
        torch.compiler.is_dynamo_compiling()
        and all(isinstance(x, ShardedTensor) for x in (q, k, v))
        and isinstance(documents, list | tuple | None)
    ):
        return in_graph("sequence.attention", q, k, v, documents, causal, window, scale)  # type: ignore[no-any-return]
    return _attention(q, k, v, documents, causal, window, scale)


@never_compile
def _attention(
    q: ShardedTensor, k: ShardedTensor, v: ShardedTensor, documents: Iterable[int] | None,
    causal: bool, window: int | None, scale: float | None,
) -> ShardedTensor:  # fmt: skip
    for name, x in {"q": q, "k": k, "v": v}.items():
        if not isinstance(x, ShardedTensor):
            raise TypeError(f"{name} must be a ShardedTensor, not {type(x).__name__}")
        if x.dim() != 4:
            raise ValueError(
                f"{name} must be (batch, heads, length, head_dim), not {tuple(x.shape)}"
            )
    if k.shape[1] != v.shape[1] or not k.shape[1] or q.shape[1] % k.shape[1]:
        heads = f"{q.shape[1]}, {k.shape[1]} and {v.shape[1]}"
        raise ValueError(
            f"q, k and v have {heads} heads. The last two must be equal, and divide the first."
        )
    length = k.shape[2]
    if q.shape[2] != length and (documents is not None or window is not None):
        raise ValueError(
            f"documents and windows need as many queries as keys, not {q.shape[2]} and {length}"
        )
    lengths = (length,) if documents is None else _lengths(documents)
    if sum(lengths) != length:
        raise ValueError(
            f"documents add up to {sum(lengths)} tokens, but the sequence has {length}"
        )
    reach, scale = _reach(window, length), None if scale is None else float(scale)
    if len(lengths) > 1 or reach:
        y = within_documents(q, k, v, bool(causal), scale, 0.0, lengths, reach)
    else:
        y = F.scaled_dot_product_attention(
            q, k, v, is_causal=bool(causal), scale=scale, enable_gqa=True
        )
    # A shard along a dimension whose length differs from that of `q`, as where v has another
    # head_dim, cannot be copied from it.
    unlike = [d for d in range(4) if y.shape[d] != q.shape[d]]
    return to_spec(y, q._spec.without_cuts(*unlike).dense(tuple(y.shape)))  # type: ignore[no-any-return]


def _like_attention(q: Any, k: Any, v: Any, *_: Any) -> Any:
    """A result of the right shape, which needs a gradient if any operand does."""
    total = q.sum() + k.sum() + v.sum()
    return total.to(q.dtype).expand(*q.shape[:3], v.shape[3]).contiguous()


NODES["sequence.attention"] = _attention, _like_attention


def balance(
    dim: int, documents: Iterable[int], world_size: int, *, causal: bool = False,
    window: int | None = None, unit: int = 1,
) -> Shard:  # fmt: skip
    """Deals a sequence in few runs, so that the ranks get about equal numbers of tokens and of
    pairs to attend. Runs end at multiples of `unit`, or with the sequence. It needs no ranks."""
    ends = list(itertools.accumulate(_lengths(documents))) or [0]
    visibility = _C.Visibility(ends, bool(causal), _reach(window, ends[-1]))
    runs = _C.balance(visibility, integer(world_size, "world_size", 1), integer(unit, "unit", 1))
    return Shard(dim, tuple(runs.sizes()) * runs.repeat)
