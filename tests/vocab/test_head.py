"""topk, and the head that is fused with its loss."""

import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import anyshard
import oracle
import pool
import sharding
from anyshard import MismatchError, Replicate, Shard, comm, vocab
from pool import on_ranks
from test_vocab import DTYPES, INF, all_sizes, capped


@pytest.mark.parametrize("transport", pool.EVERYWHERE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    sizes=all_sizes,
    rows=st.sampled_from([(), (4,), (2, 3), (0,)]),
    k=st.sampled_from([0, 1, 2, 5, 40, 1000]),
    told=st.booleans(),
    aten=st.booleans(),
)
def test_topk(transport, dtype, sizes, rows, k, told, aten):
    def body(group):
        choices = torch.tensor([-INF, -1.5, -0.0, 0.0, 1, 2, 3, INF, float("nan")], dtype=dtype)
        whole = choices[torch.randint(9, (*rows, sum(sizes)))].requires_grad_()
        shard = oracle.scrambled(whole.detach().split(sizes, -1)[group.rank()]).requires_grad_()
        count = min(k, sum(sizes))
        with oracle.aten_kernels(aten), anyshard.trace() as t:
            result = vocab.topk(
                pool.on_device(shard), count, sizes=sizes if told else None, group=group
            )
            result[0].backward(seed := pool.on_device(torch.rand(result[0].shape).to(dtype)))
        expected = [x[..., :count] for x in whole.sort(dim=-1, descending=True, stable=True)]
        expected[0].backward(seed.cpu())
        assert_close(result, expected, equal_nan=True, rtol=0, atol=0, check_device=False)
        assert_close(shard.grad, whole.grad.split(sizes, -1)[group.rank()])
        # On a device, sizes that were not given are first discovered between the hosts.
        discovers = (aten or pool.device() != "cpu") and not told and len(sizes) > 1
        assert [call.name for call in t.calls] == ["all_gather"] * (1 + discovers)

    pool.run(body, len(sizes), transport)


def compare(group, sizes, rows, dtype, ours, theirs, *, bias=True, frozen=(), twice=False):
    """`ours` takes the input and this rank's weight and bias, and `theirs` the whole logits."""
    shapes = [(*rows, 8), (sum(sizes), 8), (sum(sizes),)][: 2 + bias]
    wholes = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    own = [wholes[0], *(x.split(sizes)[group.rank()] for x in wholes[1:])]
    own = [x.detach().requires_grad_(i not in frozen) for i, x in enumerate(own)]
    exact = F.linear(*(x.double() for x in wholes))
    expected = theirs(exact + (F.linear(*wholes) - exact).detach())  # rounded as they are
    results = ours(*map(pool.on_device, own), *[None] * (not bias))
    if isinstance(results, torch.Tensor):
        results, expected = [results], [expected]
    seeds = [torch.rand(y.shape, dtype=y.dtype) + 0.5 for y in results]
    for _ in range(1 + twice):
        torch.autograd.backward(results, list(map(pool.on_device, seeds)), retain_graph=True)
        torch.autograd.backward(expected, [s.double() for s in seeds], retain_graph=True)
    grads = [wholes[0].grad, *(x.grad.split(sizes)[group.rank()] for x in wholes[1:])]
    pairs = [*zip(results, expected, strict=True)]
    pairs += [(x.grad, g) for x, g in zip(own, grads, strict=True) if x.requires_grad]
    for result, wanted in pairs:
        largest = float(wanted.detach().nan_to_num().abs().max()) if wanted.numel() else 0
        slack = max(16 * torch.finfo(dtype).eps, 1e-5 if dtype == torch.float32 else 1e-10)
        slack *= max(largest, 1)
        assert_close(result.cpu().double(), wanted.double(), equal_nan=True, rtol=0, atol=slack)


heads = st.fixed_dictionaries(
    {
        "bias": st.booleans(),
        "frozen": st.sampled_from([(), (), (0,), (1,)]),
        "twice": st.booleans(),
    }
)
some_rows = st.sampled_from([(), (5,), (3, 100), (0,)])  # 300 rows are three chunks


@pytest.mark.parametrize("transport", pool.EVERYWHERE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    sizes=all_sizes,
    rows=some_rows,
    head=heads,
    weighted=st.booleans(),
    softcap=st.sampled_from([None, 3.0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    smoothing=st.sampled_from([0.0, 0.1]),
    ignored=st.sampled_from([0, 0.3, 0.3, 1]),
)
def test_linear_cross_entropy(
    transport, dtype, sizes, rows, head, weighted, softcap, reduction, smoothing, ignored
):
    def body(group):
        target = torch.randint(sum(sizes), rows).masked_fill(torch.rand(rows) < ignored, -100)
        weight = torch.rand(sum(sizes)).double() + 0.1 if weighted else None
        options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}

        def ours(x, table, bias):
            return vocab.linear_cross_entropy(
                x, table, pool.on_device(target), linear_bias=bias, softcap=softcap, group=group,
                **options,
            )  # fmt: skip

        def theirs(logits):
            flat = capped(logits, softcap).reshape(-1, sum(sizes))
            loss = F.cross_entropy(flat, target.flatten(), **options)
            if reduction == "mean" and (target < 0).all():  # torch's smoothing spreads the NaN
                return logits.sum() * 0 + loss.detach()
            return loss.view(rows) if reduction == "none" else loss

        compare(group, sizes, rows, dtype, ours, theirs, **head)

    pool.run(body, len(sizes), transport)


@pytest.mark.parametrize("transport", pool.EVERYWHERE)
@given(sizes=all_sizes, rows=some_rows, head=heads, aten=st.booleans())
def test_linear_log_probs(transport, sizes, rows, head, aten):
    def body(group):
        index = torch.randint(sum(sizes), (*rows, 2))

        def ours(x, table, bias):
            return vocab.linear_log_probs(
                x, table, pool.on_device(index), linear_bias=bias, temperature=0.5,
                return_entropy=True, return_lse=True, sizes=sizes, group=group,
            )  # fmt: skip

        def theirs(logits):
            logp = (2 * logits).log_softmax(-1)
            return logp.gather(-1, index), -(logp.exp() * logp).sum(-1), (2 * logits).logsumexp(-1)

        with oracle.aten_kernels(aten):
            compare(group, sizes, rows, torch.float64, ours, theirs, **head)

    pool.run(body, len(sizes), transport)


@on_ranks(3)
def test_second_derivatives_with_tied_weights(group):
    sizes, tokens = [3, 0, 4], torch.tensor([1, 6, 3, 3])
    whole = torch.randn(7, 4, dtype=torch.float64, requires_grad=True)
    table = whole.detach().split(sizes)[group.rank()].requires_grad_()
    hidden = vocab.embedding(tokens, table, group=group).tanh()
    loss = vocab.linear_cross_entropy(hidden, table, tokens.flip(0), group=group)
    (first,) = torch.autograd.grad(loss**2, table, create_graph=True)
    comm.all_reduce(first.square().sum(), grad="local", group=group).backward()
    loss = F.cross_entropy(whole[tokens].tanh() @ whole.T, tokens.flip(0))
    torch.autograd.grad(loss**2, whole, create_graph=True)[0].square().sum().backward()
    assert_close(table.grad, whole.grad.split(sizes)[group.rank()])


def test_autocast_and_a_scaled_float16_loss():
    x, table = torch.randn(200, 8), torch.randn(3000, 8, requires_grad=True)
    target = torch.randint(3000, (200,))
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            losses = (
                vocab.linear_cross_entropy(x, table, target),
                F.cross_entropy(x @ table.T, target),
            )
        assert_close(*losses)
        assert_close(*(torch.autograd.grad(y * 4096, table) for y in losses), rtol=0.02, atol=0.5)


def test_the_logits_never_exist_whole():
    x, table = torch.randn(2048, 4, requires_grad=True), torch.randn(900, 4, requires_grad=True)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as seen:
        vocab.linear_cross_entropy(x, table, torch.randint(900, (2048,))).backward()
    shapes = [shape for event in seen.events() for shape in event.input_shapes]
    assert max(
        torch.Size(shape).numel() for shape in shapes if shape and type(shape[0]) is int
    ) == (2048 * 900 // 16)


@on_ranks(2)
def test_bad_arguments(group):
    rank, x, table, target = group.rank(), torch.ones(2, 4), torch.ones(3, 4), torch.tensor([0, 5])
    for changed, message in [
        ({"linear_weight": torch.ones(3, 5)}, r"shape \(classes, 4\)"),
        ({"linear_bias": torch.ones(6)}, "linear_bias must have an entry"),
        ({"input": x.double()}, "input is torch.float64"),
    ]:
        arguments = {"input": x, "linear_weight": table, "target": target} | (
            changed if rank else {}
        )
        with pytest.raises(RuntimeError if rank else MismatchError, match=message):
            vocab.linear_cross_entropy(**arguments, group=group)
    with pytest.raises(MismatchError, match="checksum"):
        vocab.linear_log_probs(x, table, target * rank, sizes=[3, 3], group=group)
    with pytest.raises(RuntimeError, match="k is 9, but the vocabulary has only 8"):
        vocab.topk(x, 9, group=group)
    with pytest.raises(MismatchError, match="k=1.*k=2"):
        vocab.topk(x, 1 + rank, group=group)
    with pytest.raises(MismatchError, match="shapes"):
        vocab.topk(x[rank:], 1, group=group)
    assert vocab.topk(x, 8, group=group)[1].tolist() == [list(range(8))] * 2


needs_torchs_head = pytest.mark.skipif(
    not hasattr(F, "linear_cross_entropy"), reason="this torch has no F.linear_cross_entropy"
)


@needs_torchs_head
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@on_ranks(3, 4)
def test_on_sharded_tensors(group, reduction):
    mesh, rng = pool.mesh_of(group), random.Random(0)
    fulls = [torch.randn(shape, dtype=torch.float64) for shape in [(6, 4), (8, 4), (8,)]]
    fulls.append(torch.tensor([0, 7, -100, 3, 3, 5]))
    for trial in range(25):
        weight = rng.choice([None, torch.rand(8, dtype=torch.float64)])
        options = {
            "weight": weight,
            "label_smoothing": rng.choice([0, 0.2]),
            "reduction": reduction,
        }
        placements = [sharding.random_placements(rng, x.shape, mesh) for x in fulls]
        placements[trial % 4] = None

        def loss(x, table, bias, target, options=options):
            return F.linear_cross_entropy(x, table, target, linear_bias=bias, **options)

        sharding.compare(loss, fulls, mesh, placements)


@needs_torchs_head
@on_ranks(3)
def test_a_sharded_head_moves_no_logits(group):
    mesh, x = pool.mesh_of(group), torch.randn(5, 4)
    table = anyshard.distribute(torch.randn(3000, 4), mesh, [Shard(0)])
    with anyshard.trace() as t:
        loss = F.linear_cross_entropy(x, table, torch.arange(5))
    assert loss.placements == (Replicate(),) and t.received_bytes < 500
    soft = torch.rand(5, 3000).softmax(1)
    expected = F.cross_entropy(x @ table.full_tensor().T, soft)
    assert_close(F.linear_cross_entropy(x, table, soft).full_tensor(), expected)
