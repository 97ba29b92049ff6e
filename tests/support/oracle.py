"""The collectives in plain PyTorch: each maps all the ranks' inputs to all the ranks' results."""

import contextlib
import random

import torch

import pool
from anyshard import _C, comm

OPS = ("sum", "avg", "max", "min")


@contextlib.contextmanager
def aten_kernels(forced=True):
    """Treats CPU tensors as another device's: ATen kernels, and data on the user's own group."""
    _C.force_aten_kernels(forced)
    try:
        yield
    finally:
        _C.force_aten_kernels(False)


def chunk_sizes(length, ranks):
    sizes = [len(chunk) for chunk in torch.empty(length).chunk(ranks)]
    return sizes + [0] * (ranks - len(sizes))


def cut(whole, dim, sizes, ranks):
    runs = whole.split(sizes or chunk_sizes(whole.shape[dim], ranks), dim)
    return [torch.cat(runs[rank::ranks], dim) for rank in range(ranks)]


def join(pieces, dim, sizes):
    ranks = len(pieces)
    runs = [piece.split(sizes[rank::ranks], dim) for rank, piece in enumerate(pieces)]
    return torch.cat([runs[i % ranks][i // ranks] for i in range(len(sizes))], dim)


def reduce(tensors, op):
    how = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}[op]
    return how(torch.stack(tensors), 0)


def scrambled(tensor):
    """The same values with other strides."""
    order = list(range(tensor.dim()))[::-1]
    return torch.stack([tensor.permute(order)] * 2, -1)[..., 0].permute(order)


class Case:
    """A random call, the same on all ranks for the same seed.

    `shapes` are the inputs', None where a rank passes None. `shared_input` and `shared_loss` say
    that all ranks hold one input, or compute one loss, and not one each.
    """

    NAMES = (
        "all_gather",
        "all_gather_list",
        "all_reduce",
        "reduce_scatter",
        "all_to_all",
        "scatter",
        "gather",
        "broadcast",
        "split",
        "sum_grad",
    )

    def __init__(self, name, seed, ranks, scale=1):
        self.name, self.ranks = name, ranks
        self.rng = rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.shape = [rng.choice([0, 1, 2, 3, 3, 4, 4, 5, 5]) for _ in range(rng.randint(1, 3))]
        self.shape[rng.randrange(len(self.shape))] *= scale
        self.dim = rng.randrange(-len(self.shape), len(self.shape))
        self.root = rng.randrange(ranks)
        self.shared_input = self.shared_loss = False
        self.options = lambda rank: {}
        getattr(self, name)()

    def lengths(self, runs=1):
        most = max(2, self.shape[self.dim])
        return [
            self.rng.choice([0, 1, self.rng.randint(0, most)]) for _ in range(self.ranks * runs)
        ]

    def resized(self, length, dim=None, shape=None):
        shape = list(shape or self.shape)
        shape[self.dim if dim is None else dim] = length
        return shape

    def grad(self):
        self.shared_loss = self.rng.random() < 0.5
        return "local" if self.shared_loss else "sum"

    def whole_to_cut(self, runs):
        sizes = self.rng.choice([None, self.lengths(runs)])
        self.shapes = [self.resized(sum(sizes)) if sizes else self.shape] * self.ranks
        return sizes

    def all_gather(self):
        sizes, grad = self.lengths(self.rng.choice([1, 1, 2, 3])), self.grad()
        given = sizes if len(sizes) > self.ranks else self.rng.choice([None, sizes])
        self.shapes = [self.resized(sum(sizes[r :: self.ranks])) for r in range(self.ranks)]
        self.options = lambda rank: {"dim": self.dim, "sizes": given, "grad": grad}
        self.expected = lambda xs: [join(xs, self.dim, sizes)] * self.ranks

    def all_gather_list(self):
        grad = self.grad()
        self.shapes = [self.lengths()[: self.rng.randint(0, 2)] for _ in range(self.ranks)]
        self.shapes = [[min(n, 300) for n in shape] for shape in self.shapes]
        self.options = lambda rank: {"grad": grad}
        self.expected = lambda xs: [self.as_one(xs)] * self.ranks

    def all_reduce(self):
        op, grad = self.rng.choice(OPS), self.grad()
        self.shapes = [self.shape] * self.ranks
        self.options = lambda rank: {"op": op, "grad": grad}
        self.expected = lambda xs: [reduce(xs, op)] * self.ranks

    def reduce_scatter(self):
        op, sizes = self.rng.choice(OPS), self.whole_to_cut(self.rng.choice([1, 2]))
        self.options = lambda rank: {"dim": self.dim, "sizes": sizes, "op": op}
        self.expected = lambda xs: cut(reduce(xs, op), self.dim, sizes, self.ranks)

    def all_to_all(self):
        cat_dim, everyone = self.rng.randrange(len(self.shape)), range(self.ranks)
        if cat_dim == self.dim % len(self.shape):
            sizes = [self.lengths() for _ in everyone]
            self.shapes = [self.resized(sum(row)) for row in sizes]
            arrive = [list(column) for column in zip(*sizes, strict=True)]
        else:
            sizes = [self.lengths()] * self.ranks
            arrive = [[self.rng.randint(0, 3) for _ in everyone]] * self.ranks
            self.shapes = [self.resized(n, cat_dim, self.resized(sum(sizes[0]))) for n in arrive[0]]
        told = self.rng.random() < 0.5
        self.options = lambda rank: {
            "dim": self.dim,
            "cat_dim": cat_dim,
            "sizes": sizes[rank],
            "recv_sizes": arrive[rank] if told else None,
        }
        self.expected = lambda xs: [
            torch.cat([xs[s].split(sizes[s], self.dim)[r] for s in everyone], cat_dim)
            for r in everyone
        ]

    def scatter(self):
        sizes = self.whole_to_cut(1)
        self.shapes = [s if r == self.root else None for r, s in enumerate(self.shapes)]
        self.options = lambda rank: {"dim": self.dim, "sizes": sizes, "group_src": self.root}
        self.expected = lambda xs: cut(xs[self.root], self.dim, sizes, self.ranks)

    def gather(self):
        self.shapes = [self.resized(n) for n in self.lengths()]
        self.options = lambda rank: {"dim": self.dim, "group_dst": self.root}
        self.expected = lambda xs: [
            torch.cat(xs, self.dim) if r == self.root else xs[r].narrow(self.dim, 0, 0)
            for r in range(self.ranks)
        ]

    def broadcast(self):
        grad = self.grad()
        self.shapes = [self.shape if r == self.root else None for r in range(self.ranks)]
        self.options = lambda rank: {"group_src": self.root, "grad": grad}
        self.expected = lambda xs: [xs[self.root]] * self.ranks

    def split(self):
        sizes, self.shared_input = self.whole_to_cut(self.rng.choice([1, 2])), True
        self.options = lambda rank: {"dim": self.dim, "sizes": sizes}
        self.expected = lambda xs: cut(xs[0], self.dim, sizes, self.ranks)

    def sum_grad(self):
        self.shapes, self.shared_input = [self.shape] * self.ranks, True
        self.expected = lambda xs: xs

    def values(self, shape, dtype=torch.float64):
        """Small whole numbers: sums are exact in any order, and max and min have ties."""
        return torch.randint(-3, 4, shape, generator=self.generator).to(dtype)

    def inputs(self, dtype=torch.float64):
        if self.shared_input:
            return [self.values(self.shapes[0], dtype)] * self.ranks
        return [None if shape is None else self.values(shape, dtype) for shape in self.shapes]

    @staticmethod
    def as_one(tensors):
        """A list as one tensor that also shows its shapes."""
        shapes = [torch.tensor([*t.shape, -1]).to(t.dtype) for t in tensors]
        return torch.cat([t.reshape(t.numel(), 1) for t in tensors + shapes])

    def call(self, x, group, **more):
        function, options = getattr(comm, self.name), self.options(group.rank())
        result = function(pool.on_device(x), group=group, **options, **more)
        if isinstance(result, list):
            return self.as_one([each.cpu() for each in result])
        return result.cpu() if isinstance(result, torch.Tensor) else result


def check_values(case, group, dtype=torch.float64, strided=False):
    xs = case.inputs(dtype)
    x = xs[group.rank()]
    result = case.call(scrambled(x) if strided and x is not None else x, group)
    torch.testing.assert_close(result, case.expected(xs)[group.rank()])


def check_gradients(case, group):
    """The first and second derivatives of a cubic loss equal those of one process."""
    rank, everyone = group.rank(), range(group.size())
    xs = case.inputs()
    # A second derivative needs a tensor to start from, so these stand in for None.
    xs = [torch.empty(0, dtype=torch.float64) if x is None else x for x in xs]
    x = xs[rank].clone().requires_grad_()
    xs = [each.requires_grad_() for each in xs]

    ys = case.expected(xs)
    weights = [case.values(y.shape) for y in ys]
    losers = [0] if case.shared_loss else everyone
    owners = xs[:1] if case.shared_input else xs
    loss = sum((weights[r] * ys[r] ** 3).sum() for r in losers)
    loss = loss + 0 * sum((each**3).sum() for each in owners)  # cat drops some empty inputs
    first = torch.autograd.grad(loss, owners, create_graph=True)
    second = torch.autograd.grad(sum((g**2).sum() for g in first), owners)

    y = case.call(x, group)
    own_loss = (weights[0 if case.shared_loss else rank] * y**3).sum()
    (own_first,) = torch.autograd.grad(own_loss, x, create_graph=True)
    (own_second,) = torch.autograd.grad((own_first**2).sum(), x)
    mine = 0 if case.shared_input else rank
    torch.testing.assert_close((y, own_first, own_second), (ys[rank], first[mine], second[mine]))
