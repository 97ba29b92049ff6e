"""vocab.kl_div, against torch on the whole vocabulary."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import anyshard
import oracle
import pool
from anyshard import MismatchError, Shard, vocab
from pool import EVERYWHERE, mesh_of, on_device, on_ranks
from sharding import compare, placements_for


def plain(logits, target, temperature=1.0, reduction="mean"):
    log_q, log_p = ((x / temperature).log_softmax(-1) for x in (logits, target))
    rows = F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
    return rows if reduction == "none" else getattr(rows, reduction)()


def derivatives(function, xs, again):
    xs = [x.clone().requires_grad_() for x in xs]
    y = function(*xs)
    first = torch.autograd.grad(y.square().sum(), xs, create_graph=again)
    second = torch.autograd.grad(sum(g.square().sum() for g in first), xs) if again else ()
    return y, [*first, *second]


def check(group, sizes, rows, told, aten, **options):
    xs = 3 * torch.randn(2, *rows, sum(sizes), dtype=torch.float64)

    def own(x):
        return x.split(sizes, -1)[group.rank()]

    def ours(*xs):
        return vocab.kl_div(*xs, sizes=sizes if told else None, group=group, **options)

    for again in (False, True):
        with anyshard.trace() as trace, oracle.aten_kernels(aten):
            y, grads = derivatives(ours, [own(x) for x in xs], again)
        expected, whole = derivatives(lambda *xs: plain(*xs, **options), xs, again)
        assert_close((y, grads), (expected, [own(g) for g in whole]), equal_nan=True)
        assert again or len(trace.calls) == 1


@given(
    sizes=st.lists(st.sampled_from([0, 1, 5, 16, 70]), min_size=2, max_size=3).filter(sum),
    rows=st.lists(st.integers(0, 3), max_size=2),
    told=st.booleans(),
    aten=st.booleans(),
    temperature=st.sampled_from([1.0, 0.5, 4]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    transport=st.sampled_from(pool.TRANSPORTS),
)
def test_values_and_derivatives(sizes, transport, **options):
    pool.run(check, len(sizes), transport, sizes=sizes, **options)


@on_ranks(2, transports=EVERYWHERE)
def test_classes_that_have_no_chance(group):
    inf = torch.inf
    logits = torch.tensor([[0, 0, -inf, -inf], [0, 0, 0, 0], [0, -inf, 0, 0], [1e4, 1e4, 0, -1e4]])
    target = torch.tensor(
        [[0, 0, -inf, -inf], [0, -inf, -inf, -inf], [0, 0, 0, 0], [0, 0, -inf, -inf]]
    )
    xs = [on_device(x.chunk(2, 1)[group.rank()]).requires_grad_() for x in (logits, target)]
    rows = vocab.kl_div(*xs, reduction="none", group=group)
    assert rows.tolist() == pytest.approx([0, torch.tensor(4.0).log().item(), inf, 0], abs=1e-6)
    assert all(
        g[[0, 1, 3]].isfinite().all() for g in torch.autograd.grad(rows[[0, 1, 3]].sum(), xs)
    )
    assert vocab.kl_div(xs[0] * (torch.nan if group.rank() else 1), xs[1], group=group).isnan()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@on_ranks(2, transports=["shm"])
def test_narrow_dtypes_and_a_teacher_with_no_gradient(group, dtype):
    logits, target = (4 * torch.randn(2, 5, 1001)).to(dtype)
    x = logits.chunk(2, 1)[group.rank()].clone().requires_grad_()
    loss = vocab.kl_div(x, target.chunk(2, 1)[group.rank()], group=group)
    expected = plain(whole := logits.double().requires_grad_(), target.double())
    (loss + expected).backward()
    assert_close((loss, x.grad), (expected.float(), whole.grad.chunk(2, 1)[group.rank()].to(dtype)))


@on_ranks(2)
def test_bad_input_raises_on_every_rank(group):
    x, last = torch.zeros(2, 3), group.rank() == 1
    for error, words, xs, options in (
        (ValueError, "target_logits have", (x, x[:, :2] if last else x), {}),
        (MismatchError, "shapes", (x[:1], x[:1]) if last else (x, x), {}),
        (MismatchError, "temperature", (x, x), {"temperature": 1 + last}),
        (ValueError, "positive", (x, x), {"temperature": 0}),
        (ValueError, "reduction", (x, x), {"reduction": "batchmean"}),
        (RuntimeError, "float32", (x, x.long()), {}),
        (MismatchError, "sizes", (x, x), {"sizes": [3, 4]}),
    ):
        with pytest.raises(error, match=words):
            vocab.kl_div(*xs, group=group, **options)
    assert vocab.kl_div(x, x, group=group).item() == 0


@on_ranks(3, 4, transports=["shm"])
def test_sharded_tensors(group):
    mesh, xs = mesh_of(group), list(torch.randn(2, 3, 6, dtype=torch.float64))

    def either(x, y):
        is_sharded = anyshard.ShardedTensor in (type(x), type(y))
        return (vocab.kl_div if is_sharded else plain)(x, y, temperature=2, reduction="none")

    by_class = [Shard(1)] * mesh.ndim
    for placement in placements_for(xs[0].shape, mesh.size(0)):
        other = [placement, Shard(0)][: mesh.ndim]
        for placements in ([by_class, other], [other, None], [None, other]):
            compare(either, xs, mesh, placements)


@pytest.mark.internals
@on_ranks(2, transports=["shm"])
def test_compiled(group):
    xs = [x.chunk(2, -1)[group.rank()] for x in torch.randn(2, 3, 7, dtype=torch.float64)]

    def loss(x, y):
        return vocab.kl_div(x, y, temperature=2.0, group=group)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(derivatives(compiled, xs, False), derivatives(loss, xs, False))
