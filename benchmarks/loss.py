"""The fused loss, forward and backward, on one shard of a language model's logits."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel

from anyshard import comm, vocab
from timing import Contender, Row, compare

ROWS, WORDS = 512, 50_257
DTENSOR, EAGER, COMPILED = (
    "DTensor loss_parallel",
    "three all-reduces",
    "three all-reduces, compiled",
)
LIMIT = "sum and copy_ of the float32 shard"


def shard_of(rows: int, words: int, dtype: torch.dtype) -> tuple[Tensor, list[int], int]:
    """This rank's logits, cut as DTensor cuts them, all the sizes, and where this rank starts."""
    sizes = [len(piece) for piece in torch.empty(words).chunk(dist.get_world_size())]
    torch.manual_seed(1 + dist.get_rank())
    shard = torch.randn(rows, sizes[dist.get_rank()], dtype=dtype)
    torch.manual_seed(0)  # what follows is the same on all ranks
    return shard, sizes, sum(sizes[: dist.get_rank()])


def with_gradient(loss_of: Callable[..., Tensor], *inputs: Tensor) -> Contender:
    def step() -> tuple[Tensor, ...]:
        loss = loss_of(*inputs)
        return loss.detach(), *torch.autograd.grad(loss, inputs)

    return step


def _row_max(x: Tensor) -> Tensor:
    return x.amax(1).float()


def _row_sums(x: Tensor, top: Tensor, local: Tensor, owned: Tensor) -> tuple[Tensor, Tensor]:
    return (x - top[:, None]).exp_().sum(1), x.gather(1, local)[:, 0].float() * owned


def _gradient(x: Tensor, lse: Tensor, local: Tensor, owned: Tensor, scale: Tensor) -> Tensor:
    hit = (torch.arange(x.shape[1]) == local) & owned[:, None]
    return (((x - lse[:, None]).exp() - hit.float()) * scale).to(x.dtype)


class _ThreeAllReduces(torch.autograd.Function):
    """The usual vocabulary-parallel loss. Eager, it keeps the exponentials and works in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, start: int, compiled: Any) -> Tensor:
        local = (target - start).clamp(0, x.shape[1] - 1)[:, None]
        owned = local[:, 0] == target - start
        top = compiled[0](x) if compiled else _row_max(x)
        dist.all_reduce(top, dist.ReduceOp.MAX)
        if compiled:
            total, picked = compiled[1](x, top, local, owned)
        else:
            ctx.exp = (x - top[:, None]).exp_()
            total, picked = ctx.exp.sum(1), x.gather(1, local)[:, 0].float() * owned
        dist.all_reduce(total)
        dist.all_reduce(picked)
        ctx.state = x.detach(), top, total, local, owned, compiled
        return torch.mean(top + total.log() - picked)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        x, top, total, local, owned, compiled = ctx.state
        scale = g / len(x)
        if compiled:
            return compiled[2](x, top + total.log(), local, owned, scale), None, None, None
        p = ctx.exp.mul_(scale / total[:, None]).scatter_add_(1, local, -scale * owned[:, None])
        return p.to(x.dtype), None, None, None


def _cross_entropy(words: int, dtype: torch.dtype, targets: dict[str, float | None]) -> list[Row]:
    shard, sizes, start = shard_of(ROWS, words, dtype)
    wide, used = shard.float().clone(), torch.zeros(shard.shape)
    target = torch.randint(words, (ROWS,))
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    whole = torch.Size((ROWS, words))
    x = DTensor.from_local(shard.requires_grad_(), mesh, [Shard(1)], shape=whole, stride=(words, 1))

    def dtensor() -> tuple[Tensor, Tensor]:
        with loss_parallel():
            loss, gradient = with_gradient(lambda x: F.cross_entropy(x, target), x)()
        return loss.to_local(), gradient.to_local()

    def usual(compiled: Any) -> Contender:
        return with_gradient(lambda x: _ThreeAllReduces.apply(x, target, start, compiled), shard)

    peers = {DTENSOR: dtensor}
    if COMPILED in targets:
        kernels = [torch.compile(f, dynamic=False) for f in (_row_max, _row_sums, _gradient)]
        peers |= {EAGER: usual(None), COMPILED: usual(kernels)}
    return compare(
        f"loss, {ROWS} x {words:,}, {str(dtype).removeprefix('torch.')}",
        with_gradient(lambda x: vocab.cross_entropy(x, target, sizes=sizes), shard),
        peers,
        targets,
        limits={LIMIT: lambda: (wide.sum(), used.copy_(wide))},
        tolerance=1e-4 if dtype == torch.float32 else 2e-2,
        rounds=7,
    )


def cross_entropy() -> Iterator[Row]:
    for dtype, target in ((torch.float32, 10), (torch.bfloat16, 15)):
        yield from _cross_entropy(WORDS, dtype, {DTENSOR: target, COMPILED: 2, LIMIT: 1 / 1.5})
    yield from _cross_entropy(152_000, torch.float32, {})


def beside_dtensor() -> Iterator[Row]:
    return iter(_cross_entropy(WORDS, torch.float32, {}))


def heads(tokens: int) -> tuple[Contender, Contender, int]:
    """The head and loss in chunks, the same in two steps, and the bytes of this rank's logits."""
    transposed, sizes, _ = shard_of(768, WORDS, torch.float32)
    weight = (transposed.T.contiguous() / 768**0.5).requires_grad_()
    x, target = torch.randn(tokens, 768, requires_grad=True), torch.randint(WORDS, (tokens,))

    def chunked(x: Tensor, weight: Tensor) -> Tensor:
        return vocab.linear_cross_entropy(x, weight, target, sizes=sizes)

    def whole(x: Tensor, weight: Tensor) -> Tensor:
        return vocab.cross_entropy(F.linear(comm.sum_grad(x), weight), target, sizes=sizes)

    return (
        with_gradient(chunked, x, weight),
        with_gradient(whole, x, weight),
        4 * tokens * len(weight),
    )


def linear_cross_entropy() -> Iterator[Row]:
    chunked, whole, _ = heads(8192)
    peer = "F.linear and the fused loss"
    work = f"head and loss, 8,192 x 768 x {WORDS:,}"
    return iter(compare(work, chunked, {peer: whole}, {peer: 1 / 1.1}, tolerance=1e-4, rounds=3))
