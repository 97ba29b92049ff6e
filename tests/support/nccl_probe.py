"""Exits with 0 if plain NCCL can join two ranks here, as the pool would set them up."""

import torch
import torch.distributed as dist

import gpus
import jobs


def all_reduce(_):
    gpus.take_one()
    x = torch.ones(1, device=gpus.TYPE)
    dist.all_reduce(x, group=dist.new_group(backend="nccl"))
    return x.item()


if __name__ == "__main__":
    assert gpus.COUNT, "there is no GPU"
    assert jobs.run(all_reduce, 2, patience=60) == [2, 2]
