"""A contrastive loss over batches of unequal size, whose gradient is that of one process."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import anyshard
from anyshard import comm

BATCHES = [5, 0, 3]


def main() -> float:
    torch.manual_seed(0)
    encoder = torch.randn(16, 8, requires_grad=True)
    queries, keys = torch.randn(2, sum(BATCHES), 16)
    labels = torch.arange(sum(BATCHES))
    rank = dist.get_rank()

    # Each rank scores its own queries against everyone's keys, so each has a loss of its own.
    shared = comm.sum_grad(encoder)
    all_keys = comm.all_gather(keys.split(BATCHES)[rank] @ shared, grad="sum")
    scores = queries.split(BATCHES)[rank] @ shared @ all_keys.T / 16
    loss = F.cross_entropy(scores, labels.split(BATCHES)[rank], reduction="sum") / len(all_keys)
    (gradient,) = torch.autograd.grad(loss, encoder)

    alone = F.cross_entropy(queries @ encoder @ (keys @ encoder).T / 16, labels)
    return (gradient - torch.autograd.grad(alone, encoder)[0]).abs().max().item()


if __name__ == "__main__":
    print("largest difference from one process:", max(anyshard.spawn(main, len(BATCHES))))
