"""All-gather of pieces split 3:1, against Gloo by pad, gather and trim."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard import comm
from timing import OURS, Row, compare, size_text

SIZES = (4 << 10, 256 << 10, 4 << 20, 64 << 20)
GLOO = "Gloo: pad, gather, trim"


def uneven_piece(size: int) -> Tensor:
    """The first rank holds three times as much as each other, of `size` bytes in all."""
    share = size // 4 // (dist.get_world_size() + 2)
    return torch.rand(3 * share if dist.get_rank() == 0 else share)


def pad_gather_trim(x: Tensor) -> Tensor:
    sizes = torch.empty(dist.get_world_size(), dtype=torch.int64)
    dist.all_gather_single(sizes, torch.tensor([len(x)]))
    lengths = sizes.tolist()
    padded = x
    if len(x) < max(lengths):
        padded = x.new_empty(max(lengths))
        padded[: len(x)] = x
    gathered = x.new_empty(len(lengths), len(padded))
    dist.all_gather_single(gathered.view(-1), padded)
    return torch.cat([row[:length] for row, length in zip(gathered, lengths, strict=True)])


def _all_gather(size: int, target: float | None) -> Row:
    x = uneven_piece(size)
    return compare(
        f"all-gather {size_text(size)}, {dist.get_world_size()} ranks, {comm.transport()}",
        {OURS: lambda: comm.all_gather(x), GLOO: lambda: pad_gather_trim(x)},
        {GLOO: target} if target else {},
    )


def all_gather() -> Iterator[Row]:
    return map(_all_gather, SIZES, (100, None, 10, None))


def never_slower_than_gloo() -> Iterator[Row]:
    return (_all_gather(size, 1) for size in SIZES)
