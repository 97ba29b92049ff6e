import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import anyshard
import oracle
import pool
from anyshard import MismatchError, comm, vocab
from pool import on_ranks

INF = float("inf")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
all_sizes = st.lists(st.sampled_from([0, 1, 2, 7, 16, 33, 64, 101]), min_size=1, max_size=4).filter(
    sum
)


def capped(logits, softcap):
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def compare(group, whole, sizes, ours, theirs, *, aten=False, arrange=torch.clone):
    """Checks results and gradient against `theirs` on the whole tensor, in float64."""
    exact = whole.to(torch.float64, copy=True).requires_grad_()
    shard = arrange(whole.split(sizes, -1)[group.rank()]).requires_grad_()
    wide = torch.promote_types(whole.dtype, torch.float32)
    expected = theirs(exact)
    with oracle.aten_kernels(aten):
        results = ours(pool.on_device(shard))
        if isinstance(results, torch.Tensor):
            results, expected = [results], [expected]
        results = [result.cpu() for result in results]
        weights = [torch.rand(e.shape, dtype=wide) + 0.5 for e in expected]
        torch.autograd.backward(results, weights)
    torch.autograd.backward(expected, [w.double() for w in weights])
    tight = (
        {"rtol": 1e-10, "atol": 1e-10} if wide == torch.float64 else {"rtol": 2e-5, "atol": 2e-5}
    )
    assert_close(list(results), [e.to(wide) for e in expected], equal_nan=True, **tight)
    gradient = exact.grad.split(sizes, -1)[group.rank()].to(whole.dtype)
    assert_close(shard.grad, gradient, equal_nan=True, **(tight if wide == whole.dtype else {}))


def compare_loss(
    group, whole, sizes, target, *, softcap=None, weight=None, told=True, how=None, **options
):
    def ours(shard):
        return vocab.cross_entropy(
            shard, pool.on_device(target), softcap=softcap, weight=weight,
            sizes=sizes if told else None, group=group, **options,
        )  # fmt: skip

    def theirs(logits):
        flat = capped(logits, softcap).reshape(-1, logits.shape[-1])
        exact = None if weight is None else weight.double()
        loss = F.cross_entropy(flat, target.flatten(), exact, **options)
        return loss.view(target.shape) if options.get("reduction") == "none" else loss

    compare(group, whole, sizes, ours, theirs, **(how or {}))


@pytest.mark.parametrize("transport", pool.EVERYWHERE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    sizes=all_sizes,
    rows=st.sampled_from([(), (1,), (5,), (2, 3), (0,)]),
    weighted=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "reduction": st.sampled_from(["mean", "sum", "none"]),
            "label_smoothing": st.sampled_from([0.0, 0.0, 0.1, 1.0]),
            "softcap": st.sampled_from([None, None, 3.0]),
            "ignore_index": st.sampled_from([-100, 0]),
            "told": st.booleans(),
        }
    ),
    aten=st.booleans(),
    arrange=st.sampled_from([torch.clone, oracle.scrambled]),
)
def test_cross_entropy(transport, dtype, sizes, rows, weighted, options, aten, arrange):
    def body(group):
        whole = (3 * torch.randn(*rows, sum(sizes))).to(dtype)
        target = torch.randint(sum(sizes), rows)
        target.view(-1)[1::3] = options["ignore_index"]
        weight = torch.rand(sum(sizes)) + 0.1 if weighted else None
        how = {"aten": aten, "arrange": arrange}
        compare_loss(group, whole, sizes, target, weight=weight, how=how, **options)

    pool.run(body, len(sizes), transport)


@pytest.mark.parametrize("transport", pool.EVERYWHERE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    sizes=all_sizes,
    picks=st.sampled_from([(), (1,), (6,)]),
    temperature=st.sampled_from([1.0, 0.6]),
    softcap=st.sampled_from([None, 3.0]),
    extras=st.tuples(st.booleans(), st.booleans()),
    aten=st.booleans(),
)
def test_log_probs(transport, dtype, sizes, picks, temperature, softcap, extras, aten):
    def body(group):
        whole = (2 * torch.randn(2, 3, sum(sizes))).to(dtype)
        index = torch.randint(sum(sizes), (2, 3, *picks))
        index[0, 1] = index.view(-1)[-1] = -100

        def ours(shard):
            return vocab.log_probs(
                shard, pool.on_device(index), temperature=temperature, softcap=softcap,
                return_entropy=extras[0], return_lse=extras[1], group=group,
            )  # fmt: skip

        def theirs(logits):
            z = capped(logits, softcap) / temperature
            logp = z.log_softmax(-1)
            picked = logp.gather(-1, index.clamp(min=0).view(2, 3, -1)).view(index.shape)
            more = [-(logp.exp() * logp).sum(-1), z.logsumexp(-1)]
            results = [picked.masked_fill(index < 0, 0)]
            results += [extra for extra, wanted in zip(more, extras, strict=True) if wanted]
            return results if any(extras) else results[0]

        compare(group, whole, sizes, ours, theirs, aten=aten)

    pool.run(body, len(sizes), transport)


@pytest.mark.parametrize("aten", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_ranks(3, transports=pool.EVERYWHERE)
def test_extreme_logits(group, dtype, aten):
    sizes, target = [40, 0, 70], torch.tensor([41, 50, 109, 3, 45, 45, 45, 45])
    whole = torch.randn(8, 110)
    whole[0, :40] = -INF  # a whole shard
    whole[1, ::3] = -INF
    whole[2] += 1e4
    whole[3] -= 1e4
    whole[4, 45] = -INF  # the target
    whole[5] = -INF
    whole[6, 7] = float("nan")
    whole[7, 108] = INF
    for smoothing in (0.0, 0.2):
        compare_loss(
            group, whole.to(dtype), sizes, target, reduction="none", label_smoothing=smoothing,
            how={"aten": aten},
        )  # fmt: skip


@on_ranks(2)
def test_entropy_ignores_impossible_classes(group):
    shard = torch.tensor([[-INF, -INF], [0.0, -INF, 0.0]][group.rank()], requires_grad=True)
    _, entropy = vocab.log_probs(shard, torch.tensor(2), return_entropy=True, group=group)
    entropy.backward()
    assert_close(entropy, torch.tensor(2.0).log())
    assert_close(shard.grad, torch.zeros_like(shard))


@on_ranks(2)
def test_an_ignored_row_gets_no_gradient_whatever_it_holds(group):
    for aten in (False, True):
        shard = torch.tensor([[float("nan"), -INF], [0.0, 0.0]], requires_grad=True)
        with oracle.aten_kernels(aten):
            loss = vocab.cross_entropy(shard, torch.tensor([-100, 1]), group=group)
            loss.backward()
        assert_close(loss, torch.tensor(4.0).log())
        assert shard.grad[0].tolist() == [0, 0]


@on_ranks(3)
def test_gpt2_vocabulary_shifted_by_one_in_one_collective(group):
    sizes = [16753, 16752, 16752]
    whole, target = 4 * torch.randn(2, 9, 50257), torch.randint(50257, (2, 8))

    def ours(shard):
        return vocab.cross_entropy(shard[:, :-1], target, sizes=sizes, group=group)

    with anyshard.trace() as t:
        compare(group, whole, sizes, ours, lambda x: F.cross_entropy(x[:, :-1].mT, target))
    assert len(t.calls) == 1
    assert t.received_bytes < 1000


@on_ranks(1, 3)
def test_second_derivatives(group):
    sizes = [[7], [], [3, 0, 4]][group.size() - 1]
    whole, target = torch.randn(4, 7, dtype=torch.float64), torch.tensor([1, -100, 6, 3])

    def penalty(loss, x):
        return torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    def ours(x):
        loss = vocab.cross_entropy(x, target, label_smoothing=0.1, softcap=2.0, group=group)
        extras = vocab.log_probs(
            x, target, temperature=0.5, return_entropy=True, return_lse=True, group=group
        )
        loss = loss**2 + sum(extra.square().sum() for extra in extras)
        return comm.all_reduce(penalty(loss, x), grad="local", group=group)

    def theirs(x):
        loss = F.cross_entropy(capped(x, 2.0), target, label_smoothing=0.1)
        logp = (2 * x).log_softmax(-1)
        extras = [
            F.nll_loss(logp, target, reduction="none"),
            (logp.exp() * logp).sum(-1),
            (2 * x).logsumexp(-1),
        ]
        return penalty(loss**2 + sum(extra.square().sum() for extra in extras), x)

    compare(group, whole, sizes, ours, theirs)


@pytest.mark.parametrize("padding_idx", [None, 4, -1])
@on_ranks(3)
def test_embedding(group, padding_idx):
    sizes, index = [4, 0, 3], torch.tensor([[0, 4, 6], [4, 3, 6]])
    table = torch.randn(7, 5, requires_grad=True)
    shard = table.detach().split(sizes)[group.rank()].requires_grad_()
    with anyshard.trace() as t:
        result = vocab.embedding(index, shard, padding_idx=padding_idx, sizes=sizes, group=group)
        result.square().sum().backward()
    expected = F.embedding(index, table, padding_idx)
    expected.square().sum().backward()
    assert_close((result, shard.grad), (expected, table.grad.split(sizes)[group.rank()]))
    assert [call.name for call in t.calls] == ["all_reduce"]
    assert torch.equal(vocab.embedding(index.int(), shard, group=group), expected)


def calls(group, sizes):
    x = torch.zeros(2, 3)
    return {
        "cross_entropy": lambda i, **o: vocab.cross_entropy(x, i, sizes=sizes, group=group, **o),
        "log_probs": lambda i, **o: vocab.log_probs(x, i, sizes=sizes, group=group, **o),
        "embedding": lambda i, **o: vocab.embedding(i, x.T, sizes=sizes, group=group, **o),
    }


@pytest.mark.parametrize("sizes", [None, [3, 3]])
@on_ranks(2)
def test_bad_indices(group, sizes):
    rank = group.rank()
    for call in calls(group, sizes).values():
        for outside in (6, -1):
            with pytest.raises(IndexError, match=f"{outside} is out of bounds .* of 6"):
                call(torch.tensor([0, outside]))
        with pytest.raises(MismatchError, match="checksum.*data-parallel"):
            call(torch.tensor([rank, 1 - rank]))
        with pytest.raises(RuntimeError if rank else MismatchError, match="must hold indices"):
            call(torch.zeros(2, dtype=torch.float32 if rank else torch.int64))
        assert call(torch.tensor([0, 5])).isfinite().all()


@on_ranks(2)
def test_bad_options(group):
    index, call = torch.tensor([0, 5]), calls(group, [3, 3])
    for name, options, error, message in [
        ("cross_entropy", {"reduction": "max"}, ValueError, "reduction"),
        ("cross_entropy", {"label_smoothing": 2}, RuntimeError, "between 0 and 1"),
        ("cross_entropy", {"weight": torch.ones(3)}, RuntimeError, r"shape \(6,\)"),
        ("cross_entropy", {"softcap": 0}, ValueError, "softcap"),
        ("cross_entropy", {"label_smoothing": group.rank() / 2}, MismatchError, "0.5.* on rank 1"),
        ("cross_entropy", {"weight": torch.ones(6) + group.rank()}, MismatchError, "class weights"),
        ("log_probs", {"temperature": -1}, ValueError, "temperature"),
        ("embedding", {"padding_idx": 6}, IndexError, "padding_idx 6"),
    ]:
        with pytest.raises(error, match=message):
            call[name](index, **options)
    with pytest.raises(ValueError, match="classes last"):
        call["cross_entropy"](index[:1])
    with pytest.raises(MismatchError, match="give rank 1 4 classes, but its shard has 3"):
        calls(group, [3, 4])["cross_entropy"](index)
    with pytest.raises(MismatchError, match="vocab.log_probs on rank 0, and vocab.cross_entropy"):
        call["cross_entropy" if group.rank() else "log_probs"](index)
    assert_close(call["cross_entropy"](index), torch.tensor(6.0).log())


def test_threads_share_the_rows():
    logits = torch.randn(64, 5000, requires_grad=True)
    target = torch.randint(5000, (64,))
    losses = [vocab.cross_entropy(logits, target), F.cross_entropy(logits, target)]
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))


@pytest.mark.parametrize(("capability", "shown"), [("default", "baseline"), ("avx2", "AVX2")])
def test_narrower_vector_instructions(capability, shown):
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU has no AVX2")
    env = {**os.environ, "ATEN_CPU_CAPABILITY": capability, "EXAMPLES": "5"}
    assert shown in subprocess.check_output(
        [sys.executable, "-m", "anyshard", "info"], env=env, text=True
    )
    folder = os.path.dirname(__file__)
    chosen = "shm and (cross_entropy or log_probs or extreme or reductions or nan_propagates)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        f"{folder}/../comm/test_comm.py",
        "-k",
        chosen,
    ]
    subprocess.run(command, env=env, check=True)


def test_the_widest_vector_instructions_are_chosen():
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this CPU has no AVX-512, so those kernels were not run")
    assert anyshard._C.vector_instructions() == "AVX512"
