"""Evaluation metrics that count every sample once, where one rank has no batch at all."""

import torch
import torch.distributed as dist
from torch import Tensor

import anyshard
from anyshard import comm

SAMPLES = [7, 4, 0]


def metrics(scores: Tensor, labels: Tensor) -> Tensor:
    """Accuracy, and the area under the ROC curve, which cannot be averaged over ranks."""
    accuracy = ((scores > 0) == labels).float().mean()
    return torch.stack([accuracy, (scores[labels, None] > scores[~labels]).float().mean()])


def main() -> float:
    torch.manual_seed(0)
    labels = torch.arange(sum(SAMPLES)) % 2 == 0
    scores = torch.randn(sum(SAMPLES)) + labels
    rank = dist.get_rank()

    # A rank whose loader gave nothing need not know the dtype or the shape.
    batch = [t.split(SAMPLES)[rank] if SAMPLES[rank] else None for t in (scores, labels)]
    exact = metrics(comm.all_gather(batch[0]), comm.all_gather(batch[1]))
    return (exact - metrics(scores, labels)).abs().max().item()


if __name__ == "__main__":
    print("largest difference from one process:", max(anyshard.spawn(main, len(SAMPLES))))
