"""Small modules to shard fully, and the same training in one process."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyshard
from anyshard import Replicate, Shard
from pool import GATEWAYS, GPU, device, mesh_of

ROUTES = [
    "shm", "c10d", "backend", GATEWAYS, "hosts", "ours", GPU,
    pytest.param("gpu hosts", marks=pytest.mark.gpu),
]  # fmt: skip
WIDTH, VOCABULARY = 8, 23
PLAN = {
    "*.up.weight": Shard(0),
    "*.up.bias": Shard(0),
    "*.down.weight": Shard(1),
    "embedding.weight": Shard(0),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 13),
            nn.Linear(13, WIDTH),
        )

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """It has a tied head, a scalar, a weight with one row, and a tower that a pass may skip."""

    reentrant = None

    def __init__(self, layers=3):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.tower, self.idle = Block(), nn.Linear(2, 2)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.scale, self.offsets = (
            nn.Parameter(torch.tensor(0.5)),
            nn.Parameter(torch.randn(1, WIDTH)),
        )

    def forward(self, tokens, tower=False):
        x = self.embedding(tokens) + self.offsets
        for block in [self.tower] * tower + list(self.blocks):
            x = (
                block(x)
                if self.reentrant is None
                else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return F.linear(x, self.embedding.weight) * self.scale


def pair(make=Net, dtype=torch.float64):
    """A module with this rank's own seed, and one with the first rank's."""
    made = []
    for seed in (dist.get_rank(), 0):
        torch.manual_seed(seed)
        made.append(make().to(dtype))
    return made[0].to(device()), made[1]


def place(group):
    """This rank's coordinate along the first mesh dimension, and how many there are."""
    mesh = mesh_of(group)
    return mesh.get_coordinate()[0], mesh.shape[0]


def sharded(group, model, **options):
    """On four ranks, the second mesh dimension is tensor-parallel."""
    mesh = mesh_of(group)
    if mesh.ndim == 2 and isinstance(model, Net):
        anyshard.shard_module(model, mesh, {k: [Replicate(), p] for k, p in PLAN.items()})
    return anyshard.fully_shard(model, mesh, **options)


def tokens_of(rank, number=0):
    generator = torch.Generator().manual_seed(100 * rank + number)
    return torch.randint(VOCABULARY, (1 + rank % 2, 2 + rank + number), generator=generator)


def loss_of(model, tokens, **options):
    tokens = tokens.to(next(model.parameters()).device)
    return F.cross_entropy(model(tokens, **options).flatten(0, 1), tokens.flatten().roll(1))


def mean_backward(reference, ranks, loss=loss_of, number=0):
    """What a plain backward on each rank should give."""
    (sum(loss(reference, tokens_of(r, number)) for r in range(ranks)) / ranks).backward()


def whole(x):
    if x is None:
        return None
    return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().to_dense().cpu()


def assert_alike(model, reference, **tolerances):
    """In their weights and their gradients."""
    for (name, x), y in zip(model.named_parameters(), reference.parameters(), strict=True):
        for ours, theirs in ((x, y), (x.grad, y.grad)):
            assert (ours is None) == (theirs is None), name
            if ours is not None:
                torch.testing.assert_close(
                    whole(ours), whole(theirs), msg=f"{name}: {{}}".format, **tolerances
                )


@contextlib.contextmanager
def deterministic(is_on=True):
    """On shared memory, that makes the ranks take rounds."""
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
