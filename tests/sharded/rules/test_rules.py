"""Every rule, over many layouts, against the unsharded value, gradient and collectives."""

import random

import pytest
import torch
import torch.nn.functional as F

import anyshard
import pool
from anyshard import Partial, Replicate, Shard, ViewError
from pool import on_device, on_ranks
from sharding import compare, placements_for, random_placements, sharded

INF, NAN = float("inf"), float("nan")
_generator = torch.Generator().manual_seed(0)


def f(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=_generator)


def i(limit, *shape):
    return torch.randint(limit, shape, generator=_generator)


def assigned(x, index, value):
    x[index] = value
    return x


def through(x, write):
    write(x)
    return x


TIES = i(3, 4, 6).double()
ODD = torch.tensor([[1.0, NAN, 3, -INF], [-INF] * 4, [2, 2, INF, 0]], dtype=torch.float64)
MASKED = f(4, 6).masked_fill(torch.arange(6) < 3, -INF)
TARGET = torch.tensor([5, -100, 3, 4])
WEIGHT = f(6).abs() + 0.1
X, Y = f(4, 6), f(4, 6)
sdpa = F.scaled_dot_product_attention

# Each row is a function and its operands.
RULES = {
    "add": (lambda a, b: a + b, X, Y),
    "broadcast": (lambda a, b, c: torch.addcmul(a, b, c, value=2), f(4, 1), f(6), f(2, 1, 6)),
    "operators": (lambda a: (1 - a, 2 / a, -a, a / 4, 3 * a, a**2, 2**a, a > 0, a * INF), X),
    "where": (lambda c, a: torch.where(c > 0, a, other=0.5).masked_fill(c > 1, 2), X, f(6)),
    "activations": (lambda a: (F.gelu(a), F.silu(a), a.relu(), a.clamp(max=0.2)), X),
    "in place": (lambda a, b: (a * 1).exp().clone().mul_(b).add_(1).sigmoid_(), X, f(6)),
    "out": (lambda a, b: torch.add(a.detach(), 1, out=b.detach().exp()), X, Y),
    "casts": (lambda a: (a.float().double(), (a + 0.25).long(), a.bool(), a.clone()), TIES),
    "like": (
        lambda a: (
            torch.ones_like(a),
            torch.full_like(a, 3),
            a.new_ones(4, 6),
            a.new_full((2,), 7),
        ),
        X,
    ),
    "reshape": (
        lambda a: (a.reshape(3, 8), a.reshape(2, 2, 2, 3), a.T.reshape(-1), a.flatten()),
        X,
    ),
    "reshape to 0-d": (lambda a: a.reshape(()), f(1, 1)),
    "view": (lambda a: (a.view(-1), a.view(4, 1, 6), a.unflatten(0, (1, -1))), X),
    "permute": (lambda a: (a.permute(2, 0, 1), a.mT, a.movedim(0, -1).contiguous()), f(2, 4, 3)),
    "squeeze": (lambda a: (a.squeeze(), a.squeeze(2), a.unsqueeze(-1), a[None]), f(1, 4, 1)),
    "expand": (lambda a: (a.expand(2, 4, 3), a.expand_as(a)), f(4, 1)),
    "slices": (lambda a: (a[1:3], a[:, 1::2], a[..., 2:2], a[-1], a[1, None, 4], a[::3, -4:]), X),
    "stepped reshape": (lambda a: a[:, ::2].reshape(-1), X),
    "tensor index": (lambda a, k: (a[k], a[:, k - 3], a[[2, 0]]), X, i(4, 2, 4)),
    "split": (lambda a: (*a.split(4, 1), *a.chunk(3), *a.unbind(0), a.narrow(1, -3, 2)), X),
    "cat": (
        lambda a, b: (torch.cat([a, on_device(torch.empty(0)), b, a], -1), torch.stack([a, a], 1)),
        X,
        f(4, 2),
    ),
    "cat vectors": (lambda a, b: torch.cat([a, b]), f(4), f(3)),
    "assign": (lambda a, b: assigned(a, (slice(1, 3), slice(2, None)), b), X, f(4)),
    "assign a row": (lambda a, b: assigned(assigned(a, 2, b), (..., -1), 7.0), X, f(1, 6)),
    "assign by list": (lambda a: assigned(a.exp().clone(), (torch.tensor([0, -1]), 2), 5), X),
    "qr": (lambda a: tuple(torch.linalg.qr(a)), X),
    "assign by mask": (lambda a: assigned(a.exp().clone(), a > 0, 9.0), X),
    "write to a view": (lambda a: through(a, lambda x: x.view(-1)[5:17].mul_(2)[:2].fill_(3)), X),
    "copy_": (lambda a, b: a.copy_(b), X, f(4, 1)),
    "sum": (
        lambda a: (a.sum(), a.sum(0), a.sum((0, 2), keepdim=True), (a > 0).sum(-1)),
        f(4, 3, 2),
    ),
    "mean": (lambda a: (a.mean(), a.mean(1), a.mean(0, True)), f(5, 4)),
    "amax": (lambda a: (a.amax(), a.amin(0), a.amax(1, True), a.max(), a.min()), TIES),
    "max": (
        lambda a: (*a.max(1), *a.min(0, True), a.argmax(), a.argmin(1), a.max(a * 2 - 1)),
        TIES,
    ),
    "odd values": (lambda a: (*a.detach().max(1), a.detach().amin(1), a.argmax(), a.sum(1)), ODD),
    "integers": (lambda a: (a.amax(0), a.argmin(), a.sum(1), (a - 9).max(), a // 2), i(5, 4, 3)),
    "topk": (lambda a: (*a.topk(3), *a.topk(4, 0, largest=False)), X),
    "var": (lambda a: (a.var(), a.var(1, correction=0), a.std(0, keepdim=True), a.var(False)), X),
    "norm": (
        lambda a: (
            a.norm(),
            a.norm(1, 1),
            a.norm(INF, 0),
            a.norm(-2, 1),
            a.norm(0),
            (a * 0).norm(),
        ),
        X,
    ),
    "any": (lambda a: ((a > 1).any(), (a > -1).all(1), (a > 1).any(0, True), torch.equal(a, a)), X),
    "softmax": (
        lambda a: (a.softmax(1), F.log_softmax(a, 0), a.logsumexp((0, 1)), a.logsumexp(1, True)),
        X,
    ),
    "masked softmax": (lambda a: (a.softmax(1), a.logsumexp(1), a.detach().logsumexp(0)), MASKED),
    "cross_entropy": (lambda a, t: F.cross_entropy(a, t), MASKED, TARGET),
    "smoothed": (
        lambda a, t: F.cross_entropy(a, t, on_device(WEIGHT), label_smoothing=0.2),
        X,
        TARGET,
    ),
    "spatial loss": (lambda a, t: F.cross_entropy(a, t, reduction="none"), f(2, 6, 4), i(6, 2, 4)),
    "soft targets": (lambda a, t: F.cross_entropy(a, t.softmax(1), on_device(WEIGHT)), X, Y),
    "nll_loss": (lambda a, t: F.nll_loss(a, t, on_device(WEIGHT)), X, TARGET),
    "mse_loss": (lambda a, b: (F.mse_loss(a, b), F.l1_loss(a, b, reduction="sum")), X, Y),
    "gather": (lambda a, k: a.gather(1, k), X, i(6, 3, 8)),
    "take_along_dim": (
        lambda a, k: (a.take_along_dim(k - 2, 0), a.take_along_dim(k)),
        X,
        i(4, 6, 1),
    ),
    "index_select": (lambda a, k: a.index_select(1, k), X, i(6, 8)),
    "embedding": (lambda k, a: F.embedding(k, a, padding_idx=2), i(4, 2, 4), X),
    "scatter_add": (lambda a, k, b: a.scatter_add(1, k, b), X, i(6, 4, 4), f(4, 4)),
    "scatter_add_": (lambda a, k, b: a.scatter_add_(0, k, b), X, i(4, 6, 3), f(6, 3)),
    "matmul": (lambda a, b, v: (a @ b, a @ v, v @ b, v @ v), f(2, 1, 3, 4), f(2, 4, 5), f(4)),
    "linear": (lambda a, w, b: F.linear(a, w, bias=b), f(2, 3, 4), f(6, 4), f(6)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3), f(3), X, f(6, 3)),
    "bmm": (lambda a, b: a.bmm(b), f(2, 3, 4), f(2, 4, 2)),
    "einsum": (
        lambda a, b: (torch.einsum("...ij,kj->...k", a, b), torch.einsum("bii", a)),
        f(2, 4, 4),
        f(3, 4),
    ),
    "norms": (lambda a, w: (F.layer_norm(a, (6,), w, w), F.rms_norm(a, (4, 6))), X, f(6)),
    "attention": (
        lambda q, k, v: sdpa(q, k, v, is_causal=True),
        f(2, 3, 4, 2),
        f(2, 3, 4, 2),
        f(2, 3, 4, 4),
    ),
    "grouped attention": (
        lambda q, k, m: sdpa(q, k, k, m.detach(), enable_gqa=True),
        f(1, 6, 3, 2),
        f(1, 2, 4, 2),
        f(6, 1, 4),
    ),
    "depthwise convolution": (
        lambda x, w, b: F.conv1d(x, w, b, 1, 2, 1, 4),
        f(2, 4, 5),
        f(4, 1, 3),
        f(4),
    ),
}


@pytest.mark.parametrize("name", RULES)
@on_ranks(3, 4, transports=pool.EVERYWHERE)
def test_value_and_gradient(group, name):
    function, *operands = RULES[name]
    mesh, rng, trials = pool.mesh_of(group), random.Random(name), []
    if mesh.ndim == 1:  # each operand in each layout, with the others plain
        for at, x in enumerate(operands):
            for placement in placements_for(x.shape, 3):
                trials.append([[placement] if n == at else None for n in range(len(operands))])
    trials += [[random_placements(rng, x.shape, mesh) for x in operands] for _ in range(6)]
    for placements in trials[:: 1 if pool.transport() == "shm" else 24]:
        try:
            compare(function, operands, mesh, placements)
        except Exception as error:
            raise AssertionError(f"{name} with {placements}") from error


R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)

# Each row is a function, its operands with their placements, the result's placement, and the
# collectives forward and backward.
COLLECTIVES = {
    "aligned": (torch.mul, [(X, S0), (Y, S0)], S0, [], []),
    "bias": (torch.add, [(X, S0), (f(6), R)], S0, [], ["all_reduce"]),
    "the smaller moves": (
        torch.add,
        [(f(6), Shard(0, (6, 0, 0))), (X, S1)],
        S1,
        ["all_to_all"],
        ["all_to_all"],
    ),
    "partial stays": (
        lambda a, b: (2 * a - b).double().T.sum(0),
        [(X.float(), P), (Y.float(), P)],
        P,
        [],
        [],
    ),
    "narrowing": (lambda a: a.float(), [(X, P)], R, ["all_reduce"], []),
    "reduce once": (lambda a: a.exp() + a.sin() * a, [(X, P)], R, ["all_reduce"], []),
    "sequence": (F.linear, [(f(2, 7, 4), S1), (f(5, 4), R)], S1, [], ["all_reduce"]),
    "columns": (
        lambda a, w: F.linear(a, w) * F.linear(a, w),
        [(X, R), (Y, S0)],
        S1,
        [],
        ["all_reduce"],
    ),
    "rows": (F.linear, [(X, S1), (Y, S1), (f(4), R)], P, [], []),
    "gather": (lambda a, k: a.gather(1, k), [(X, S1), (i(6, 4, 50), R)], P, [], []),
    "sharded index": (
        lambda a, k: a.gather(1, k),
        [(X, R), (i(6, 4, 5), S1)],
        S1,
        [],
        ["all_reduce"],
    ),
    "both by rows": (lambda a, k: a.gather(1, k), [(X, S0), (i(6, 4, 5), S0)], S0, [], []),
    "index_select": (lambda a, k: a.index_select(0, k), [(X, S0), (i(4, 50), R)], P, [], []),
    "embedding": (F.embedding, [(i(4, 9), R), (X, S0)], P, [], []),
    "scatter_add": (
        lambda a, k, b: a.scatter_add(1, k, b),
        [(X, R), (i(6, 4, 6), S1), (Y, S1)],
        P,
        [],
        [],
    ),
    "loss": (F.cross_entropy, [(X, S1), (TARGET, R)], R, ["all_gather"], []),
    "loss by rows": (
        lambda a, t: F.cross_entropy(a, t, reduction="sum"),
        [(X, S0), (TARGET, S0)],
        P,
        [],
        [],
    ),
    "log_softmax": (lambda a: a.logsumexp(1), [(X, S1)], R, ["all_gather"], []),
    "mean": (torch.mean, [(X, S0)], P, [], []),
    "views": (lambda a: a.view(-1)[3:].view(1, 21).T[::1], [(X, S1)], None, [], []),
    "cat": (lambda a, b: torch.cat([a, b]), [(X, S0), (Y, S0)], Shard(0, (2, 2, 0), 2), [], []),
    "heads": (
        lambda q, k: sdpa(q, k, k, enable_gqa=True),
        [(f(1, 6, 3, 2), Shard(1, unit=3)), (f(1, 2, 3, 2), S1)],
        Shard(1, (3, 3, 0)),
        [],
        [],
    ),
    "heads with replicated keys": (
        lambda q, k: sdpa(q, k, k, enable_gqa=True),
        [(f(1, 6, 3, 2), Shard(1, (2, 4, 0))), (f(1, 2, 3, 2), Replicate())],
        Shard(1, (2, 4, 0)),
        [],
        ["all_reduce"],
    ),
    "depthwise convolution": (
        lambda x, w: F.conv1d(x, w, groups=4),
        [(f(2, 4, 5), S1), (f(4, 1, 3), S0)],
        S1,
        [],
        [],
    ),
}


@pytest.mark.parametrize("name", COLLECTIVES)
@on_ranks(3, transports=["shm"])
def test_collectives(group, name):
    function, operands, placement, forward, backward = COLLECTIVES[name]
    leaves = [sharded(x, pool.mesh_of(group), [p]) for x, p in operands]
    inputs = [x.requires_grad_(x.is_floating_point()).clone() for x in leaves]
    with anyshard.trace() as there:
        y = function(*inputs)
    with anyshard.trace() as back:
        y.backward(torch.ones_like(y))
    assert placement is None or y.placements == (placement,)
    assert [[call.name for call in t.calls] for t in (there, back)] == [forward, backward]


@on_ranks(3, transports=["shm"])
def test_views_are_refused_alike_whatever_the_pieces_strides(group):
    for placement in placements_for((4, 6), 3)[1:]:
        with pytest.raises(ViewError, match="stride|boundary"):
            sharded(X, pool.mesh_of(group), [placement]).T.view(-1)


GROUPED = X.view(1, 6, 2, 2), Y[:, :4].reshape(1, 2, 4, 2), Y[:, 2:].reshape(1, 2, 4, 2)


@on_ranks(3, 4)
def test_query_heads_find_their_keys_wherever_those_are(group):
    """The query's cut parts a group, and key and value are each placed at random."""
    mesh, rng = pool.mesh_of(group), random.Random(0)
    query = [Shard(1, (2, 4, 0))] if mesh.ndim == 1 else [Shard(1, (2, 4)), Shard(2)]
    for _ in range(12):
        others = [random_placements(rng, x.shape, mesh) for x in GROUPED[1:]]
        compare(lambda *qkv: sdpa(*qkv, enable_gqa=True), GROUPED, mesh, [query, *others])


@on_ranks(3)
def test_a_rank_with_no_query_head_of_any_group(group):
    placements = [[Shard(1, (0, 1, 2), repeat=2)], [Shard(1, (2, 0, 0))], [Shard(1, (0, 2, 0))]]
    compare(lambda *qkv: sdpa(*qkv, enable_gqa=True), GROUPED, pool.mesh_of(group), placements)


@pytest.mark.parametrize("sizes", [(8, 4, 4), (7, 9, 0)], ids=["aligned", "not"])
@pytest.mark.parametrize("dim", [1, 2])
@on_ranks(3)
def test_grouped_products(group, dim, sizes):
    """The second expert has no rows."""
    x, weights = torch.randn(5, 16), torch.randn(3, 16, 16, requires_grad=True)
    ends, gradient = torch.tensor([2, 2, 5], dtype=torch.int32), torch.randn(5, 16)
    experts = anyshard.distribute(weights.detach(), pool.mesh_of(group), [Shard(dim, sizes)])
    with anyshard.trace() as seen:
        y = F.grouped_mm(x.requires_grad_(), experts.requires_grad_(), offs=ends)
    assert not seen.calls and y.placements == (Partial() if dim == 1 else Shard(1, sizes),)
    expected = F.grouped_mm(x, weights, offs=ends)
    ours = torch.autograd.grad((y * gradient).sum(), (x, experts))
    theirs = torch.autograd.grad((expected * gradient).sum(), (x, weights))
    torch.testing.assert_close(
        (y.full_tensor(), ours[0], ours[1].full_tensor()), (expected, *theirs)
    )


@on_ranks(3, transports=[pool.GPU])
def test_a_devices_tensor_takes_indices_and_a_scalar_from_the_cpu(group):
    full, rows = pool.on_device(torch.arange(12.0).view(4, 3)), torch.tensor([0, 3])
    x = anyshard.distribute(full, pool.mesh_of(group), [Shard(0)])
    for call in (lambda y: y[rows], lambda y: y.index_put((rows,), torch.tensor(7.0))):
        torch.testing.assert_close(call(x).full_tensor(), call(full))
