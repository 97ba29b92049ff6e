"""All-gather of pieces split 3:1, against Gloo by pad, gather and trim, and against a copy."""

import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard import comm
from timing import Row, compare, rewriting, size_text

SIZES = (4 << 10, 256 << 10, 4 << 20, 64 << 20)
GLOO, COPY, FIRST_DIM = "Gloo", "one copy_ of the output", "anyshard along dim 0"
_NOTHING = torch.empty(0)


def line_up() -> None:
    """A barrier that all ranks leave within a microsecond, which Gloo's is not."""
    comm.all_reduce(_NOTHING)


def uneven_lengths(size: int) -> list[int]:
    """The first rank holds three times as many floats as each other, of `size` bytes in all."""
    share = size // 4 // (dist.get_world_size() + 2)
    return [3 * share] + [share] * (dist.get_world_size() - 1)


def uneven_piece(size: int) -> Tensor:
    return torch.rand(uneven_lengths(size)[dist.get_rank()])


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


def _beside_gloo(size: int, target: float) -> list[Row]:
    x = uneven_piece(size)
    peers = {GLOO: lambda: pad_gather_trim(x)}
    return compare(
        f"all-gather {size_text(size)}",
        lambda: comm.all_gather(x),
        peers,
        {GLOO: target},
        before_each=rewriting(x),
    )


def _along_the_last_dim(size: int) -> list[Row]:
    x = uneven_piece(size)
    rows = x.view(size // 256, -1)
    assert torch.equal(comm.all_gather(rows, -1), pad_gather_trim(rows.T.flatten()).view(64, -1).T)
    return compare(
        f"all-gather {size_text(size)}, rows of 256 bytes", lambda: comm.all_gather(rows, -1), {},
        {FIRST_DIM: 1 / 1.5}, limits={FIRST_DIM: lambda: comm.all_gather(x)},
        before_each=rewriting(x, line_up=line_up),
    )  # fmt: skip


def _into_out(size: int) -> list[Row]:
    x = uneven_piece(size)
    whole, out = pad_gather_trim(x), torch.zeros(size // 4)
    return compare(
        f"all-gather {size_text(size)} with out=", lambda: comm.all_gather(x, out=out),
        {COPY: lambda: out.copy_(whole)}, {COPY: 1 / 1.4},
        before_each=rewriting(x, whole, line_up=line_up),
    )  # fmt: skip


def all_gather() -> Iterator[Row]:
    yield from itertools.chain(*map(_beside_gloo, SIZES, (150, 60, 15, 10)))
    yield from itertools.chain(*map(_along_the_last_dim, SIZES))
    yield from itertools.chain(*map(_into_out, SIZES[2:]))


def never_slower_than_gloo() -> Iterator[Row]:
    for size in SIZES:
        yield from _beside_gloo(size, 1)
