"""Products with a packed weight, whatever the layouts of its parts and of the input."""

import random

import torch
from torch.testing import assert_close

import anyshard
import pool
from anyshard import Replicate, Shard
from pool import mesh_of, on_ranks


@on_ranks(3, 4, transports=["shm", pool.GPU])
def test_random_layouts(group):
    mesh, chance = mesh_of(group), random.Random(0)
    ours = vars(torch)["ops"].anyshard  # `torch.ops` here would be pickled for the ranks

    def placed(x):
        def one(ranks):
            dim = chance.randrange(-1, x.dim())
            if dim < 0:
                return Replicate()
            # Some cuts keep the groups of a row together, and the others part them.
            unit = 16 if x.shape[dim] % 16 == 0 and chance.random() < 0.7 else 1
            inner = sorted(chance.choices(range(0, x.shape[dim] + 1, unit), k=ranks - 1))
            return Shard(dim, torch.tensor([0, *inner, x.shape[dim]]).diff().tolist())

        placements = [one(n) for n in mesh.shape]
        if len({getattr(each, "dim", None) for each in placements}) < len(placements):
            placements[0] = Replicate()
        return anyshard.distribute(x, mesh, placements)

    for _ in range(40):
        torch.manual_seed(chance.randrange(1000))
        size, is_turned = chance.choice([32, 64, 160]), chance.random() < 0.2
        codes = torch.randint(256, (5, 80), dtype=torch.uint8)
        scales = torch.randn(5, -(-160 // size)).view(torch.int32)
        parts = codes, scales, torch.randint(-8, 8, scales.shape, dtype=torch.int8)
        form, x = (2, size, torch.float32), torch.randn(2, 3, 5 if is_turned else 160)
        found = []
        for put in (torch.clone, placed):
            own, given = [put(each) for each in parts], put(x).requires_grad_()
            y = ours.packed_linear(given, *own, *form, is_turned)
            y.sin().sum().backward()
            found.append([y.detach(), given.grad, ours.unpack(*own, *form, torch.float32)])
        assert_close([x.full_tensor().cpu() for x in found[1]], found[0], rtol=1e-3, atol=1e-2)
