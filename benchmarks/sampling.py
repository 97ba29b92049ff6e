"""Operations along a sharded vocabulary, against gathering it first."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import anyshard
from anyshard import Shard, comm, vocab
from timing import Contender, Row, compare

ROWS, WORDS = 64, 152_000
GATHERED = "gathering first"


def received(work: str, ours: Contender, theirs: Contender) -> Row:
    sizes = []
    for contender in (ours, theirs):
        with anyshard.trace() as trace:
            contender()
        sizes.append(comm.all_reduce(torch.tensor(trace.received_bytes), "max").item())
    return Row(f"{work}, bytes received", GATHERED, sizes[0], sizes[1], 100, "bytes")


def by_running_sum(weights: Tensor) -> Tensor:
    """Quicker than `torch.multinomial`, which draws a random number for every class."""
    running = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(running, running[:, -1:] * (1 - torch.rand(len(running), 1)))


def along_the_vocabulary() -> Iterator[Row]:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    chances = anyshard.distribute(torch.randn(ROWS, WORDS).softmax(1), mesh, [Shard(1)])
    certain: Any = (chances == chances.amax(1, True)).float()
    size = f"{ROWS} x {WORDS:,}"

    # Samples can be compared only where one class has all the weight.
    for draw in (by_running_sum, lambda x: x.multinomial(1)):
        torch.testing.assert_close(
            certain.multinomial(1).full_tensor(), draw(certain.full_tensor())
        )

    def after_gathering(count: int) -> Tensor:
        return chances.full_tensor().multinomial(count)

    for count in (1, 8):
        work, ours = f"multinomial, {count} of {size}", partial(chances.multinomial, count)
        peers: dict[str, Contender] = {GATHERED: partial(after_gathering, count)}
        if count == 1:
            peers["gathering, then a running sum"] = lambda: by_running_sum(chances.full_tensor())
        yield from compare(work, ours, {}, {GATHERED: 1.5}, limits=peers)
        yield received(work, ours, peers[GATHERED])

    work, scan = f"cumsum, {size}", {GATHERED: lambda: chances.full_tensor().cumsum(1)}
    yield from compare(work, lambda: chances.cumsum(1), scan, tolerance=1e-6)
    yield received(work, lambda: chances.cumsum(1), scan[GATHERED])


def kl_div() -> Iterator[Row]:
    student, teacher = torch.randn(2, ROWS, WORDS // dist.get_world_size())
    student.requires_grad_()

    def gathered() -> Tensor:
        log_q, log_p = (
            comm.all_gather(x, 1, grad="local").log_softmax(1) for x in (student, teacher)
        )
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    def log_softmax(x: Tensor) -> Tensor:
        x = x - comm.all_reduce(x.detach().amax(1, True), "max")
        return x - comm.all_reduce(x.exp().sum(1, True), grad="sum").log()

    def usual() -> Tensor:
        log_q, log_p = log_softmax(student), log_softmax(teacher)
        own = F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
        return comm.all_reduce(own, grad="local")

    def both_ways(loss: Contender) -> Contender:
        return lambda: (y := loss(), *torch.autograd.grad(y, student))

    peers = {GATHERED: both_ways(gathered), "all-reduces around torch operations": both_ways(usual)}
    work = f"kl_div, {ROWS} x {WORDS:,}, forward and backward"
    yield from compare(
        work, both_ways(lambda: vocab.kl_div(student, teacher)), peers, tolerance=1e-4
    )
