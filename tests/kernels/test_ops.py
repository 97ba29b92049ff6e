import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from anyshard.ops import masked_embedding, masked_gather
from oracle import scrambled

pytestmark = pytest.mark.usefixtures("kernels", "device")
INF = float("inf")


def test_another_ranks_index_gives_zero_even_beside_inf_and_nan():
    shard = torch.tensor([[INF, 5.0, float("nan")]])
    assert masked_gather(shard, 1, torch.tensor([[0, 4, 3, 9]]), 3).tolist() == [[0, 5, INF, 0]]
    assert masked_embedding(torch.tensor([2, 4, 6]), shard.T, 3).tolist() == [[0], [5], [0]]


@given(st.data())
def test_the_shards_gathers_add_up_to_torch_gather(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    index_shape = [data.draw(st.integers(1, n)) for n in shape]
    index_shape[dim] = data.draw(st.sampled_from([0, 1, 2, 9, 32, 70]))
    cuts = sorted(data.draw(st.lists(st.integers(0, shape[dim]), max_size=3)))
    arrange = data.draw(st.sampled_from([torch.clone, scrambled]))
    torch.manual_seed(0)
    whole = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    index = torch.randint(
        shape[dim], index_shape, dtype=data.draw(st.sampled_from([torch.int32, torch.int64]))
    )

    shards = whole.tensor_split(cuts, dim)
    parts = [
        masked_gather(arrange(s), dim, arrange(index), at)
        for s, at in zip(shards, [0, *cuts], strict=True)
    ]
    expected = whole.gather(dim, index.long())
    assert torch.equal(sum(parts), expected)
    g = arrange(torch.randn_like(expected))
    assert_close(
        torch.autograd.grad(parts, whole, [g] * len(parts)), torch.autograd.grad(expected, whole, g)
    )


@given(st.lists(st.integers(0, 4), max_size=3), st.integers(0, 5), st.integers(0, 7), st.booleans())
def test_the_shards_embeddings_add_up_to_f_embedding(index_shape, width, cut, strided):
    torch.manual_seed(0)
    arrange = scrambled if strided else torch.clone
    table = torch.randn(7, width, dtype=torch.float64, requires_grad=True)
    index = torch.randint(7, index_shape)
    result = masked_embedding(arrange(index), arrange(table[:cut]), 0)
    result = result + masked_embedding(index.int(), arrange(table[cut:]), cut)
    expected = table[index]
    assert torch.equal(result, expected)
    g = arrange(torch.randn_like(expected))
    assert_close(torch.autograd.grad(result, table, g), torch.autograd.grad(expected, table, g))


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "complex64",
        "complex128",
    ],
)
def test_dtypes(name):
    dtype = getattr(torch, name)
    whole = torch.arange(12).view(3, 4).to(dtype)
    whole.requires_grad_(dtype.is_floating_point or dtype.is_complex)
    index = torch.tensor([[3, 0, 3], [1, 2, 2]])
    owned = whole.gather(1, index).masked_fill(index < 2, 0)
    rows = F.embedding(index, whole.T.contiguous()) if not dtype.is_complex else whole.T[index]
    pairs = [
        (masked_gather(whole[:, 2:], 1, index, 2), owned),
        (masked_embedding(index, whole.T[2:], 2), rows.masked_fill(index[..., None] < 2, 0)),
    ]
    for result, expected in pairs:
        assert_close(result, expected)
        if whole.requires_grad:
            g = torch.ones_like(result)
            assert_close(*(torch.autograd.grad(y, whole, g) for y in (result, expected)))


def test_scalars():
    assert masked_gather(torch.tensor(7.0), 0, torch.tensor([4, 3]), 3).tolist() == [0, 7]
    x = torch.tensor([6.0, 7.0], requires_grad=True)
    y = masked_gather(x, 0, torch.tensor(4), 3)
    y.backward()
    assert (y.shape, y.item(), x.grad.tolist()) == ((), 7, [0, 1])


def test_second_derivatives():
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    index = torch.tensor([[0, 2, 2], [4, 6, 3]])
    for f in (
        lambda x: masked_gather(x, 1, index, 2) ** 2,
        lambda x: masked_embedding(index, x, 2) ** 2,
    ):
        assert gradcheck(f, x) and gradgradcheck(f, x)


def test_gradients_repeat_bit_for_bit_when_torch_asks():
    x, index = torch.randn(4, 64, requires_grad=True), torch.randint(4, (3000, 64))
    results = masked_gather(x, 0, index, 0), masked_embedding(index[:, 0], x, 0)
    g = torch.randn(3000, 64)
    torch.use_deterministic_algorithms(True)
    try:
        for y in results:
            assert torch.equal(*(torch.autograd.grad(y, x, g, True)[0] for _ in range(2)))
    finally:
        torch.use_deterministic_algorithms(False)


def test_threads_share_large_work():
    whole = torch.randn(700, 300, dtype=torch.float64, requires_grad=True)
    index = torch.randint(700, (400, 300))
    pairs = [
        (masked_gather(whole, 0, index, 0), whole.gather(0, index)),
        (masked_embedding(index[:, :3], whole, 0), whole[index[:, :3]]),
    ]
    for result, expected in pairs:
        assert torch.equal(result, expected)
        g = torch.randn_like(result)
        assert_close(*(torch.autograd.grad(y, whole, g) for y in (result, expected)))


@pytest.mark.parametrize(
    ("dim", "index", "start", "error", "message"),
    [
        (2, [[0]], 0, IndexError, "Dimension out of range"),
        (1, [0], 0, RuntimeError, "same number of dimensions"),
        (1, [[0]] * 3, 0, RuntimeError, "Size does not match at dimension 0"),
        (1, [[0.0]], 0, RuntimeError, "int32/int64"),
        (1, [[-1]], 0, IndexError, "index -1 is out of bounds"),
        (1, [[0]], -1, ValueError, "start must not be negative"),
        (1, [[0]], 0.0, TypeError, "start must be an int"),
    ],
)
def test_bad_gathers(dim, index, start, error, message):
    with torch.device("cpu"), pytest.raises(error, match=message):  # a GPU would assert
        masked_gather(torch.ones(2, 3), dim, torch.tensor(index), start)


def test_bad_embeddings():
    with pytest.raises(RuntimeError, match="2-D"):
        masked_embedding(torch.tensor([0]), torch.ones(3), 0)
    with torch.device("cpu"), pytest.raises(IndexError, match="index -100"):
        masked_embedding(torch.tensor([0, -100]), torch.ones(0, 3), 0)
