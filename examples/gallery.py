"""Draws every combination of 1-D and 2-D tensor, 1-D and 2-D mesh and placement, even and uneven.

python examples/gallery.py
torchrun --nproc-per-node 4 examples/gallery.py    # the same, from real DTensors
"""

import itertools
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, distribute_tensor

import anyshard

SHAPES = [(8,), (5,), (8, 4), (5, 3)]


def combinations(ranks: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...], list[Placement]]]:
    rows = 2 if ranks % 2 == 0 else 1
    for mesh_shape, shape in itertools.product([(ranks,), (rows, ranks // rows)], SHAPES):
        kinds = [*map(Shard, range(len(shape))), Replicate(), Partial()]
        for placements in itertools.product(kinds, repeat=len(mesh_shape)):
            yield shape, mesh_shape, list(placements)


def main() -> None:
    if "RANK" not in os.environ:
        for combination in combinations(4):
            anyshard.visualize(anyshard.Layout(*combination))
            print()
        return
    dist.init_process_group("gloo")
    every = list(combinations(dist.get_world_size()))
    meshes = {shape: dist.init_device_mesh("cpu", shape) for shape in sorted({c[1] for c in every})}
    for shape, mesh_shape, placements in every:
        full = torch.zeros(shape)
        anyshard.visualize(
            distribute_tensor(full, meshes[mesh_shape], placements, src_data_rank=None)
        )
        if dist.get_rank() == 0:
            print()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
