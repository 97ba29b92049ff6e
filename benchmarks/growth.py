"""Peak memory, and how time and memory grow at ten times the size."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from anyshard import comm, vocab
from collectives import uneven_piece
from loss import ROWS, WORDS, heads, shard_of, with_gradient
from timing import Contender, Row, compare


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak(step: Contender) -> tuple[int, int]:
    """The most that a second call adds to the resident memory, and the bytes of its results."""
    step()
    forget_peak()
    before, results = resident("VmRSS"), step()
    grown = resident("VmHWM") - before
    return grown, sum(x.nbytes for x in (results if type(results) is tuple else [results]))


def _loss(scale: int) -> Contender:
    shard, sizes, _ = shard_of(ROWS * scale, WORDS, torch.float32)
    target = torch.randint(WORDS, (len(shard),))
    return with_gradient(
        lambda x: vocab.cross_entropy(x, target, sizes=sizes), shard.requires_grad_()
    )


def _all_gather(scale: int) -> Contender:
    x = uneven_piece(scale * (64 << 20))
    return lambda: comm.all_gather(x)


def _tenfold(work: str, make: Callable[[int], Contender]) -> Iterator[Row]:
    small, large, peer = make(1), make(10), "ten times the smaller"
    (row,) = compare(work, large, {}, limits={peer: small}, rounds=5)
    yield Row(work, peer, row.ours, 10 * row.theirs)
    yield Row(f"{work}, memory", peer, peak(large)[0], 10 * peak(small)[0], unit="bytes")


def memory() -> Iterator[Row]:
    """Its suite keeps no freed memory, neither anyshard's nor malloc's, so each call shows its own."""
    grown, gradient = peak(_loss(1))
    yield Row(
        f"loss, {ROWS} x {WORDS:,}, memory", "its gradient", grown, gradient, 1 / 1.05, "bytes"
    )
    yield from _tenfold(f"loss, {10 * ROWS:,} x {WORDS:,}", _loss)
    yield from _tenfold("all-gather 640 MiB", _all_gather)
    chunked, _, logits = heads(8192)
    grown, gradients = peak(chunked)
    work = f"head and loss, 8,192 x 768 x {WORDS:,}, memory besides gradients"
    yield Row(work, "this rank's logits", grown - gradients, logits, 10, "bytes")
