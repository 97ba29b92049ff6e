"""Masked lookups against torch's unmasked ones, and the top k of a sharded vocabulary."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from anyshard import ops, vocab
from collectives import pad_gather_trim
from loss import ROWS, WORDS, shard_of
from timing import Contender, Row, compare

Lookup = Callable[[Tensor, Tensor], Tensor]


def beside_unmasked(
    work: str, ours: Lookup, peer: str, theirs: Lookup, table: Tensor, index: Tensor
) -> Iterator[Row]:
    """Every index is this rank's, which is the most work for the masked form."""
    yield from compare(
        work, lambda: ours(table, index), {peer: lambda: theirs(table, index)}, {peer: 1}
    )
    leaf, g = table.detach().requires_grad_(), torch.randn_like(theirs(table, index))

    def both_ways(lookup: Lookup) -> Contender:
        return lambda: torch.autograd.grad(lookup(leaf, index), leaf, g)

    work += ", forward and backward"
    tolerance = 8 * torch.finfo(table.dtype).eps
    yield from compare(
        work, both_ways(ours), {peer: both_ways(theirs)}, {peer: 1}, tolerance=tolerance
    )


def lookups() -> Iterator[Row]:
    shard, sizes, start = shard_of(ROWS, WORDS, torch.float32)
    index = torch.randint(WORDS, (ROWS, 64))

    def from_torch_operations() -> Tensor:
        local = index - start
        clamped = local.clamp(0, shard.shape[1] - 1)
        return shard.gather(1, clamped).masked_fill_(clamped != local, 0)

    work, peer = f"masked gather, {ROWS} x 64", "the same in torch operations"
    yield from compare(
        work,
        lambda: ops.masked_gather(shard, 1, index, start),
        {peer: from_torch_operations},
        {peer: 3},
    )
    yield from beside_unmasked(
        f"{work}, all owned", lambda x, k: ops.masked_gather(x, 1, k, 0), "torch.gather",
        lambda x, k: x.gather(1, k), shard, index % min(sizes),
    )  # fmt: skip
    yield from beside_unmasked(
        "masked embedding, 2,048 x 768", lambda x, k: ops.masked_embedding(k, x, 0), "F.embedding",
        lambda x, k: F.embedding(k, x), torch.randn(min(sizes), 768), torch.randint(min(sizes), (2048,)),
    )  # fmt: skip

    def local_topk_then_gather() -> Tensor:
        values, where = shard.topk(8)
        both = pad_gather_trim(torch.stack([values, where + start]).flatten())
        values, where = torch.cat(list(both.view(dist.get_world_size(), 2, ROWS, 8)), -1)
        return torch.gather(where, 1, values.topk(8).indices).long()

    peers = {"torch.topk, then Gloo": local_topk_then_gather}
    yield from compare(
        f"top 8 of {ROWS} x {WORDS:,}", lambda: vocab.topk(shard, 8, sizes=sizes)[1], peers
    )
