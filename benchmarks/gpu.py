"""The CUDA kernels on one GPU, against torch's own on the same tensor."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import ops, vocab
from lookups import beside_unmasked
from loss import WORDS, with_gradient
from timing import Row, compare

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"  # the CPU only rehearses
EAGER, COMPILED = "F.cross_entropy", "F.cross_entropy, compiled"
LIMIT = "copy_ of as many bytes"
_COPIES = 4


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _plain_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def _loss(tokens: int, words: int, dtype: torch.dtype) -> list[Row]:
    logits = torch.randn(tokens, words, dtype=dtype, device=DEVICE, requires_grad=True)
    target = torch.randint(words, (tokens,), device=DEVICE)
    compiled = torch.compile(_plain_loss, dynamic=False)
    # The loss reads the logits twice and writes their gradient once.
    source, copy = torch.randn(2, 3 * logits.numel() // 2, dtype=dtype, device=DEVICE)
    return compare(
        f"loss, {tokens:,} x {words:,}, {_name(dtype)}",
        with_gradient(lambda x: vocab.cross_entropy(x, target, sizes=[words]), logits),
        {
            EAGER: with_gradient(lambda x: _plain_loss(x, target), logits),
            COMPILED: with_gradient(lambda x: compiled(x, target), logits),
        },
        {COMPILED: 1, LIMIT: 1 / 1.25},
        limits={LIMIT: lambda: copy.copy_(source)},
        tolerance=1e-4 if dtype == torch.float32 else 2e-2,
    )


def _head(tokens: int) -> list[Row]:
    x, weight = (
        torch.randn(rows, 768, dtype=torch.bfloat16, device=DEVICE).div_(5).requires_grad_()
        for rows in (tokens, WORDS)
    )
    target = torch.randint(WORDS, (tokens,), device=DEVICE)

    def chunked(x: Tensor, weight: Tensor) -> Tensor:
        return vocab.linear_cross_entropy(x, weight, target, sizes=[WORDS])

    def whole(x: Tensor, weight: Tensor) -> Tensor:
        return vocab.cross_entropy(F.linear(x, weight), target, sizes=[WORDS])

    return compare(
        f"head and loss, {tokens:,} x 768 x {WORDS:,}, bfloat16",
        with_gradient(chunked, x, weight),
        {"F.linear and the fused loss": with_gradient(whole, x, weight)},
        tolerance=2e-2,
    )


def _lookups(tokens: int) -> Iterator[Row]:
    yield from beside_unmasked(
        f"masked gather, {tokens:,} x 1,024", lambda x, k: ops.masked_gather(x, 1, k, 0),
        "torch.gather", lambda x, k: x.gather(1, k), torch.randn(tokens, WORDS, device=DEVICE),
        torch.randint(WORDS, (tokens, 1024), device=DEVICE),
    )  # fmt: skip
    for dtype in (torch.float32, torch.bfloat16):
        yield from beside_unmasked(
            f"masked embedding, {tokens:,} x {tokens // 2:,}, {_name(dtype)}",
            lambda x, k: ops.masked_embedding(k, x, 0), "F.embedding",
            lambda x, k: F.embedding(k, x), torch.randn(WORDS, tokens // 2, dtype=dtype, device=DEVICE),
            torch.randint(WORDS, (tokens,), device=DEVICE),
        )  # fmt: skip


def _packed(inputs: int, side: int, bits: int) -> list[Row]:
    """Each call goes through several weights, so that none stays in the GPU's cache."""
    x, rows = torch.randn(inputs, side, dtype=torch.bfloat16, device=DEVICE), 2 * side
    codes = torch.randint(256, (rows, side * bits // 8), dtype=torch.uint8, device=DEVICE)
    group = 128 if bits == 4 else side  # as torch's kernels take them
    scales = torch.rand(rows, side // group, device=DEVICE).div(side).bfloat16()
    form = None, 2 if bits == 4 else 0, group, torch.bfloat16
    weight = torch.ops.anyshard.unpack(codes, scales.view(torch.int16), *form, x.dtype)

    def on_copies(product: Callable[..., Tensor], *parts: Tensor) -> Callable[[], Tensor]:
        copies = [[each.clone() for each in parts] for _ in range(_COPIES)]
        return lambda: [product(*each) for each in copies][-1]

    peers = {"F.linear, unquantized": on_copies(lambda w: F.linear(x, w), weight)}
    if bits == 8:
        peers["torch's _weight_int8pack_mm"] = on_copies(
            lambda *w: torch._weight_int8pack_mm(x, *w), codes.view(torch.int8), scales[:, 0]
        )
    elif DEVICE == "cuda":
        peers["torch's _weight_int4pack_mm"] = on_copies(
            lambda w, s: torch._weight_int4pack_mm(x, w, group, s),
            torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8),
            torch.stack([scales.t(), torch.zeros_like(scales.t())], -1),
        )
    ours = on_copies(
        lambda *w: torch.ops.anyshard.packed_linear(x, *w, *form, False),
        codes,
        scales.view(torch.int16),
    )
    found = compare(
        f"{inputs} x {side:,} by {rows:,} rows in {bits} bits",
        ours,
        peers,
        tolerance=2e-2,
        rounds=3,
    )
    return [dataclasses.replace(x, ours=x.ours / _COPIES, theirs=x.theirs / _COPIES) for x in found]


def kernels(tokens: int = 8192) -> Iterator[Row]:
    yield from _loss(tokens, WORDS, torch.float32)
    yield from _loss(tokens, WORDS, torch.bfloat16)
    yield from _loss(tokens, 152_000, torch.bfloat16)
    yield from _head(tokens)
    yield from _lookups(tokens)
    for bits, inputs in itertools.product((4, 8), (1, 4, 16, 256)):
        yield from _packed(inputs, max(tokens, 128), bits)


def rehearsal() -> Iterator[Row]:
    return kernels(16)
