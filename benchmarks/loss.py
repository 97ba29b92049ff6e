"""The fused loss and the masked gather, on one shard of GPT-2's logits."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel

from anyshard import ops, vocab
from timing import OURS, Contender, Row, compare

ROWS, WORDS = 512, 50_257


def shard_of(rows: int, words: int, dtype: torch.dtype) -> tuple[Tensor, list[int], int]:
    """This rank's logits, cut as DTensor cuts them, all the sizes, and where this rank starts."""
    sizes = [len(piece) for piece in torch.empty(words).chunk(dist.get_world_size())]
    shard = torch.randn(rows, sizes[dist.get_rank()]).to(dtype)
    torch.manual_seed(0)  # the indices that follow are the same on all ranks
    return shard, sizes, sum(sizes[: dist.get_rank()])


def with_gradient(loss_of: Callable[[Tensor], Tensor], x: Tensor) -> Contender:
    def step() -> tuple[Tensor, ...]:
        loss = loss_of(x)
        return loss.detach(), *torch.autograd.grad(loss, x)

    return step


def cross_entropy() -> Iterator[Row]:
    shard, sizes, _ = shard_of(ROWS, WORDS, torch.float32)
    shard.requires_grad_()
    target = torch.randint(WORDS, (ROWS,))
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    x = DTensor.from_local(
        shard, mesh, [Shard(1)], shape=torch.Size((ROWS, WORDS)), stride=(WORDS, 1)
    )

    def dtensor() -> tuple[Tensor, Tensor]:
        with loss_parallel():
            loss, gradient = with_gradient(lambda x: F.cross_entropy(x, target), x)()
        return loss.to_local(), gradient.to_local()

    ours = with_gradient(lambda x: vocab.cross_entropy(x, target, sizes=sizes), shard)
    yield compare(
        f"loss forward and backward, {ROWS} x {WORDS:,}, float32",
        {OURS: ours, "DTensor loss_parallel": dtensor},
        {"DTensor loss_parallel": 6},
        tolerance=1e-4,
    )


def masked_gather() -> Iterator[Row]:
    shard, _, start = shard_of(ROWS, WORDS, torch.float32)
    index = torch.randint(WORDS, (ROWS, 64))

    def from_torch_operations() -> Tensor:
        local = index - start
        clamped = local.clamp(0, shard.shape[1] - 1)
        return shard.gather(1, clamped).masked_fill_(clamped != local, 0)

    yield compare(
        f"masked gather, {ROWS} x 64",
        {
            OURS: lambda: ops.masked_gather(shard, 1, index, start),
            "torch operations": from_torch_operations,
        },
        {"torch operations": 3},
    )
