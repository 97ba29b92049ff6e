"""The embedding, and the greatest logits."""

import math
from operator import index as as_int

import torch
from torch import Tensor

from anyshard import _C
from anyshard._ranks import calls
from anyshard._vocab.scores import check_scores
from anyshard._vocab.vocabulary import Pieces, as_index


def embedding(vocabulary: Pieces, index: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    with vocabulary:
        calls.check_plain(weight, "weight")
        check_table(weight)
        index = as_index(vocabulary, index, "index", weight)
        padding = None if padding is None else as_int(padding)
    classes = vocabulary.locate(weight.shape[0], f"padding_idx={padding}", index)
    index = vocabulary.in_range("index", index)
    with vocabulary:
        rows = calls.masked_embedding(
            index, weight, vocabulary.start, padding_row(padding, classes)
        )
    return calls.all_reduce(vocabulary.link, rows, "sum", "local", None, False)  # type: ignore[no-any-return]


def check_table(weight: Tensor) -> None:
    if weight.dim() != 2:
        raise RuntimeError(f"'weight' must be 2-D, but has shape {tuple(weight.shape)}")


def padding_row(padding_idx: int | None, classes: int) -> int:
    """`padding_idx` as the kernel takes it: counted from the start, and -1 for none."""
    if padding_idx is None:
        return -1
    if not -classes <= padding_idx < classes:
        raise IndexError(
            f"padding_idx {padding_idx} is out of bounds for a vocabulary of {classes}"
        )
    return padding_idx % classes


def check_k(k: int, classes: int) -> None:
    if k > classes:
        raise RuntimeError(f"k is {k}, but the vocabulary has only {classes} classes")


def topk(vocabulary: Pieces, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    with vocabulary:
        check_scores(logits, "logits", vocabulary.check_tensor)
        k = as_int(k)
    values, indices = best_of_all(vocabulary, logits, k)
    check_k(k, values.shape[-1])
    return values, indices


def best_of_all(
    vocabulary: Pieces, x: Tensor, k: int, largest: bool = True, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The best `k` of the ranks' values along the last dimension, or all if they are fewer.

    `labels` has each value's global index, where the ranks' pieces do not simply follow each other.
    """
    rows, width = x.shape[:-1], x.shape[-1]
    with vocabulary:
        if k < 0:
            raise RuntimeError(f"k must not be negative, but is {k}")
        if largest and x.is_floating_point():
            own = calls.top_indices(x.detach(), min(k, width))
        else:
            own = x.detach().topk(min(k, width), largest=largest).indices
        # This dtype holds every value and every index exactly, so that one message can carry both.
        wide = torch.float64 if x.is_floating_point() else torch.int64
        named = own if labels is None else labels.gather(-1, own)
        fields = own.new_full((1,), width), x.gather(-1, own), named
        message = torch.cat([field.to(wide).flatten() for field in fields])
    widths = vocabulary.agree(width, f"{x.dtype}, k={k}", own.new_empty((*rows, 0)))
    widths = [width] if vocabulary.ranks == 1 else widths
    if widths is None and not _C.may_read(x):  # reading them off the messages would wait for a GPU
        widths = calls.discover_sizes(vocabulary.link, width)
    lengths = widths and [1 + 2 * math.prod(rows) * min(k, n) for n in widths]
    joined, lengths = calls.all_gather(
        vocabulary.link, message, 0, lengths, "local", None, True, False
    )
    messages = joined.split(lengths)
    widths = widths or [int(each[0].detach()) for each in messages]

    parts = [each[1:].view(2, *rows, min(k, n)) for each, n in zip(messages, widths, strict=True)]
    starts = [sum(widths[:rank]) if labels is None else 0 for rank in range(len(widths))]
    values = torch.cat([part[0] for part in parts], -1)
    indices = torch.cat([p[1].detach().long() + n for p, n in zip(parts, starts, strict=True)], -1)
    # Among equal values the lowest index must win. So order by index first, and then sort stably by
    # value.
    if labels is not None:
        indices, order = indices.sort(-1)
        values = values.gather(-1, order)
    order = values.detach().argsort(dim=-1, descending=largest, stable=True)[..., :k]
    return values.gather(-1, order).to(x.dtype), indices.gather(-1, order)
