"""The embedding, and the greatest logits."""

import math
from collections.abc import Sequence
from operator import index as as_int

import torch
from torch import Tensor

from anyshard import _C
from anyshard._groups import GroupLike
from anyshard._operators import lookups
from anyshard._operators.library import check_plain, compiling
from anyshard._vocab.sources import check_scores
from anyshard._vocab.vocabulary import Vocabulary, as_index


def embedding(
    index: Tensor,
    weight: Tensor,
    padding: int | None,
    sizes: Sequence[int] | None,
    group: GroupLike,
) -> Tensor:
    vocabulary = Vocabulary("vocab.embedding", weight, sizes, group)
    with vocabulary:
        check_plain(weight, "weight")
        if weight.dim() != 2:
            raise RuntimeError(f"'weight' must be 2-D, but has shape {tuple(weight.shape)}")
        index = as_index(index, "index", weight)
        padding = None if padding is None else as_int(padding)
    vocabulary.locate(weight.shape[0], f"padding_idx={padding}", index)
    index = vocabulary.in_range("index", index)
    with vocabulary:
        if padding is not None and not -vocabulary.total <= padding < vocabulary.total:
            raise IndexError(
                f"padding_idx {padding} is out of bounds for a vocabulary of {vocabulary.total}"
            )
        skipped = -1 if padding is None else padding % vocabulary.total
        lookup = lookups.masked_embedding if compiling() else _C.masked_embedding
        rows = lookup(index, weight, vocabulary.start, skipped)
    return vocabulary.collective("all_reduce", rows, rows.shape)[0]


def topk(
    logits: Tensor, k: int, sizes: Sequence[int] | None, group: GroupLike
) -> tuple[Tensor, Tensor]:
    vocabulary = Vocabulary("vocab.topk", logits, sizes, group)
    with vocabulary:
        check_scores(logits, "logits")
        k, rows, width = as_int(k), logits.shape[:-1], logits.shape[-1]
        if k < 0:
            raise RuntimeError(f"k must not be negative, but is {k}")
        best = lookups.top_indices if compiling() else _C.top_indices
        own = best(logits.detach(), min(k, width))
        # float64 holds every logit and every index exactly, so that one message carries it all.
        fields = own.new_full((1,), width), logits.gather(-1, own), own
        message = torch.cat([field.double().flatten() for field in fields])
    widths = vocabulary.agree(width, f"{logits.dtype}, k={k}", own.new_empty((*rows, 0)))
    lengths = widths and [1 + 2 * math.prod(rows) * min(k, n) for n in widths]
    joined, lengths = vocabulary.collective("all_gather", message, [sum(lengths or ())], lengths)
    messages = joined.split(lengths)
    widths = widths or [int(each[0].detach()) for each in messages]
    if k > sum(widths):
        raise RuntimeError(f"k is {k}, but the vocabulary has only {sum(widths)} classes")

    values, indices = [], []
    for rank, each in enumerate(messages):
        both = each[1:].view(2, *rows, min(k, widths[rank]))
        values.append(both[0])
        indices.append(both[1].detach().long() + sum(widths[:rank]))
    # The candidates are in the order of their indices, which a stable sort keeps among equals.
    candidates = torch.cat(values, -1)
    order = candidates.detach().argsort(dim=-1, descending=True, stable=True)[..., :k]
    return candidates.gather(-1, order).to(logits.dtype), torch.cat(indices, -1).gather(-1, order)
