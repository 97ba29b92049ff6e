"""Every native kernel against its form in ATen operations, on the same device and in one process,
so that `make gpu-check` can also run these under compute-sanitizer."""

import pytest
import torch
from torch.testing import assert_close

import anyshard
import oracle
from anyshard import _C, comm, ops, vocab
from anyshard._layouts.plan import Plan

pytestmark = pytest.mark.usefixtures("device")
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@pytest.fixture(params=[False, True], ids=["any order", "deterministic"])
def deterministic(request):
    torch.use_deterministic_algorithms(request.param, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def assert_as_aten(function, *inputs, exact=False):
    """Compares the results, and the inputs' gradients."""

    def outcome():
        leaves = [x.detach().requires_grad_() for x in inputs]
        results = function(*leaves)
        results = results if isinstance(results, tuple) else (results,)
        seeds = [(torch.arange(y.numel()) % 3).view(y.shape).to(y.dtype) for y in results]
        return *results, *torch.autograd.grad(results, leaves, seeds)

    actual = outcome()
    with oracle.aten_kernels():
        expected = outcome()
    tolerance = 0 if exact else {2: 2e-2, 4: 2e-4, 8: 1e-9}[inputs[0].element_size()]
    for a, b in zip(actual, expected, strict=True):
        scale = b.abs().nan_to_num(0, 0).max().item() if b.numel() else 0
        assert_close(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64], ids=str)
@pytest.mark.parametrize("classes", [0, 3, 1001])
def test_lookups(dtype, classes, deterministic):
    index = torch.randint(classes + 10, (5, 300))
    index[1] = 7  # one index fills a line
    for arrange in (torch.clone, oracle.scrambled):
        shard = arrange(torch.randn(5, classes).to(dtype))
        assert_as_aten(lambda x: ops.masked_gather(x, 1, index, 5), shard, exact=True)
        for width in (3, 64):
            table = arrange(torch.randn(classes, width).to(dtype))
            assert_as_aten(lambda x: ops.masked_embedding(index.int(), x, 5), table, exact=True)


@each_float
@pytest.mark.parametrize("classes", [1, 7, 513, 20_011])
def test_losses(dtype, classes):
    logits = (3 * torch.randn(3, 4, classes + 1)).to(dtype)
    target, weight = torch.randint(classes, (3, 4)), torch.rand(classes) + 0.1
    target[1, 2], picks = -100, torch.randint(classes, (3, 4, 300))
    for x in (logits[..., 1:], logits[..., 1:].contiguous()):
        assert_as_aten(lambda x: vocab.cross_entropy(x, target), x)
        assert_as_aten(
            lambda x: vocab.cross_entropy(x, target, weight=weight, label_smoothing=0.1, softcap=2), x
        )  # fmt: skip
        if classes > 1:  # else all are zero but for rounding
            assert_as_aten(
                lambda x: vocab.log_probs(
                    x, picks, temperature=0.7, return_entropy=True, return_lse=True
                ), x,
            )  # fmt: skip


@each_float
def test_infinities_and_nan_in_the_logits(dtype):
    logits = torch.randn(4, 3000).to(dtype)
    logits[0, :2000], logits[1, 5], logits[2] = -torch.inf, torch.nan, torch.nan
    target = torch.tensor([2999, 0, -100, 1])
    assert_as_aten(lambda x: vocab.cross_entropy(x, target, reduction="none"), logits)


@each_float
def test_the_head_overwrites_its_chunks(dtype):
    x, table, bias = (torch.randn(shape).to(dtype) for shape in [(9, 16), (1027, 16), (1027,)])
    target = torch.randint(1027, (9,))
    assert_as_aten(
        lambda x, w, b: vocab.linear_cross_entropy(x, w, target, linear_bias=b), x, table, bias
    )


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16, 48])
def test_copies_of_runs(width):
    x = torch.randint(256, (5, 6, width), dtype=torch.uint8)
    assert torch.equal(comm.all_gather(comm.split(x, 1, sizes=[1, 3, 2]), 1, sizes=[4, 2]), x)
    layout = anyshard.Layout(x.shape, (2,), [anyshard.Shard(1, [1, 2], repeat=2)])
    pieces = [x[:, [0, 3]], x[:, [1, 2, 4, 5]]]
    whole = anyshard.Layout(x.shape, (2,), [anyshard.Replicate()])
    for rank, piece in enumerate(pieces):
        plan = Plan(whole, layout, rank)
        assert torch.equal(plan.native.unpack(x, plan.native.pack(x)), piece)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int16, torch.int64], ids=str)
@pytest.mark.parametrize("length", [5, 4096])
def test_reductions(dtype, length):
    terms = (9000 * torch.randn(3, length)).to(dtype)
    if dtype.is_floating_point:
        terms.diagonal().fill_(torch.nan)
    for op in oracle.OPS if dtype.is_floating_point else ("sum", "max", "min"):
        actual = _C.reduce_terms(terms, op)
        with oracle.aten_kernels():
            assert_close(actual, _C.reduce_terms(terms, op), equal_nan=True)


@each_float
@pytest.mark.parametrize("width", [1, 50257])
def test_divergences(dtype, width):
    logits, target = (4 * torch.randn(2, 3, width)).to(dtype)
    target[1, 1:99] = -torch.inf
    assert_as_aten(lambda *xs: vocab.kl_div(*xs, temperature=2, reduction="none"), logits, target)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("shape", [(300, 4, 1), (3, 4, 5001)], ids=str)
def test_norms(dtype, shape):
    x, weight, bias = (torch.randn(each, dtype=dtype) for each in (shape, 4, 4))
    assert_as_aten(lambda *xs: _C.standardize([], *xs, 2, 1e-5)[0], x + 3, weight, bias)


def test_keyed_draws_are_those_of_the_cpu_and_have_their_chance():
    key = torch.tensor([2**61 + 5])
    given = key, torch.arange(7) * 2000, torch.arange(1431)
    means = {torch.bool: 0.3, torch.float32: 0.5, torch.float64: 0.5, torch.int64: 2**62}
    for dtype, mean in means.items():
        drawn = _C.keyed_draws(*given, dtype, 0.3).cpu()
        assert torch.equal(drawn, _C.keyed_draws(*(x.cpu() for x in given), dtype, 0.3))
        assert drawn.double().mean().item() == pytest.approx(mean, rel=0.05)
    # SplitMix64's first number from the seed 0 is 0xE220A8397B1DCDAF.
    first = _C.keyed_draws(key * 0, torch.tensor(0), torch.tensor([1]), torch.int64, 0)
    assert first.tolist() == [0xE220A8397B1DCDAF >> 1]
