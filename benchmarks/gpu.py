"""The CUDA kernels on one GPU, against torch's own on the same tensor."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import ops, vocab
from lookups import beside_unmasked
from loss import WORDS, with_gradient
from timing import Row, compare

TOKENS = 8192
EAGER, COMPILED = "F.cross_entropy", "F.cross_entropy, compiled"
LIMIT = "copy_ of as many bytes"


def _plain_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def _loss(words: int, dtype: torch.dtype) -> list[Row]:
    logits = torch.randn(TOKENS, words, dtype=dtype, device="cuda", requires_grad=True)
    target = torch.randint(words, (TOKENS,), device="cuda")
    compiled = torch.compile(_plain_loss, dynamic=False)
    # The loss reads the logits twice and writes their gradient once.
    source, copy = torch.randn(2, 3 * logits.numel() // 2, dtype=dtype, device="cuda")
    return compare(
        f"loss, {TOKENS:,} x {words:,}, {str(dtype).removeprefix('torch.')}",
        with_gradient(lambda x: vocab.cross_entropy(x, target, sizes=[words]), logits),
        {
            EAGER: with_gradient(lambda x: _plain_loss(x, target), logits),
            COMPILED: with_gradient(lambda x: compiled(x, target), logits),
        },
        {COMPILED: 1, LIMIT: 1 / 1.25},
        limits={LIMIT: lambda: copy.copy_(source)},
        tolerance=1e-4 if dtype == torch.float32 else 2e-2,
    )


def _head() -> list[Row]:
    x, weight = (
        torch.randn(rows, 768, dtype=torch.bfloat16, device="cuda").div_(5).requires_grad_()
        for rows in (TOKENS, WORDS)
    )
    target = torch.randint(WORDS, (TOKENS,), device="cuda")

    def chunked(x: Tensor, weight: Tensor) -> Tensor:
        return vocab.linear_cross_entropy(x, weight, target, sizes=[WORDS])

    def whole(x: Tensor, weight: Tensor) -> Tensor:
        return vocab.cross_entropy(F.linear(x, weight), target, sizes=[WORDS])

    return compare(
        f"head and loss, {TOKENS:,} x 768 x {WORDS:,}, bfloat16",
        with_gradient(chunked, x, weight),
        {"F.linear and the fused loss": with_gradient(whole, x, weight)},
        tolerance=2e-2,
    )


def kernels() -> Iterator[Row]:
    yield from _loss(WORDS, torch.float32)
    yield from _loss(WORDS, torch.bfloat16)
    yield from _loss(152_000, torch.bfloat16)
    yield from _head()
    yield from beside_unmasked(
        f"masked gather, {TOKENS:,} x 1,024", lambda x, k: ops.masked_gather(x, 1, k, 0),
        "torch.gather", lambda x, k: x.gather(1, k), torch.randn(TOKENS, WORDS, device="cuda"),
        torch.randint(WORDS, (TOKENS, 1024), device="cuda"),
    )  # fmt: skip
    yield from beside_unmasked(
        f"masked embedding, {TOKENS:,} x 4,096", lambda x, k: ops.masked_embedding(k, x, 0),
        "F.embedding", lambda x, k: F.embedding(k, x), torch.randn(WORDS, 4096, device="cuda"),
        torch.randint(WORDS, (TOKENS,), device="cuda"),
    )  # fmt: skip
