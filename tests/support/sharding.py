"""Runs a function on ShardedTensors and on plain ones, and compares values and gradients."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import anyshard
import pool
from anyshard import Partial, Replicate, Shard, ShardedTensor


def placements_for(shape, ranks):
    """Even, ragged, with an empty rank, on one rank alone, repeated, partial and whole."""
    kinds = [Replicate(), Partial()]
    for dim, n in enumerate(shape):
        kinds += [Shard(dim), Shard(dim, [0] * (ranks - 1) + [n])]
        kinds.append(Shard(dim, [min(n, 1), *[0] * (ranks - 2), max(n - 1, 0)]))
        if n >= 4 and n % 2 == 0:
            kinds.append(Shard(dim, repeat=2))
    return kinds


def random_placements(rng, shape, mesh):
    return [rng.choice(placements_for(shape, ranks)) for ranks in mesh.shape]


def sharded(full, mesh, placements, terms=True):
    """A differentiable function of `full`. With `terms`, no rank's term of a sum is 0."""
    x = anyshard.distribute(full, mesh, placements, src_data_rank=None)
    if terms and full.dtype in (torch.float64, torch.int64):
        for mesh_dim, placement in enumerate(placements):
            if placement == Partial():
                first = mesh.get_local_rank(mesh_dim) == 0
                x.detach().to_local().add_(1 - mesh.size(mesh_dim) if first else 1)
    return x


def counting(group, shape, placement):
    """1, 2, 3 and on, in this shape, on a 1-D mesh."""
    full = torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)
    return anyshard.distribute(full, pool.mesh_of(group), [placement])


def whole(value):
    if isinstance(value, ShardedTensor):
        rank = value.device_mesh.mesh.flatten().tolist().index(torch.distributed.get_rank())
        assert value.detach().to_local().shape == value.sharding.local_shape(rank)
        return value.full_tensor()
    return [whole(item) for item in value] if isinstance(value, tuple | list) else value


def kept_for_backward(function):
    """What `function` gives, and the bytes of the storages that autograd keeps for it."""
    storages = {}

    def pack(x):
        piece = x.detach().to_local() if isinstance(x, ShardedTensor) else x
        storages[piece.untyped_storage().data_ptr()] = piece.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        return function(), sum(storages.values())


def compare(function, fulls, mesh, placements, *, gradients=True):
    """`placements` has an entry for each of `fulls`, which is None to leave it a plain tensor."""

    def outcome(shard):
        leaves = [pool.on_device(x).clone() for x in fulls]
        leaves = [x.requires_grad_(gradients and x.is_floating_point()) for x in leaves]
        inputs = [
            sharded(x, mesh, p) if shard and p is not None else x.clone()
            for x, p in zip(leaves, placements, strict=True)
        ]
        results = whole(function(*inputs))
        results = results if isinstance(results, list) else [results]
        wanted = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
        weights = [torch.linspace(0.5, 2, y.numel()).to(y).view(y.shape) for y in wanted]
        if wanted:
            torch.autograd.backward(wanted, weights)
        needs = [getattr(y, "requires_grad", False) for y in results]
        return results, needs, [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]

    expected = outcome(shard=False)
    assert_close(outcome(shard=True), expected, equal_nan=True)


TOKENS = torch.tensor([[1, 6, 3, 0, 2], [5, 5, 4, 1, 6], [0, 2, 2, 3, 4]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.block = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2), nn.GELU(), nn.Linear(2, 4))
        self.head.weight = self.table.weight

    def forward(self, tokens):
        x = self.table(tokens)
        return self.head(x + self.block(x))


def both_models(mesh, seed=0):
    """A sharded model, in which a third rank has none of the block, and the same one whole."""
    torch.manual_seed(seed)
    plain = Model().double()
    cuts = {"table.weight": Shard(0), "block.1.*": Shard(0), "block.3.weight": Shard(1)}
    plan = {name: [Shard(-1)] * (mesh.ndim - 1) + [cut] for name, cut in cuts.items()}
    return anyshard.shard_module(copy.deepcopy(plain), mesh, plan), plain


def loss_of(model, tokens=TOKENS):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
