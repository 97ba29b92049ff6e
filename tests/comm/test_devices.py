import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import gpus
from anyshard.devices import gather, scatter

# With GPUs the same tests cross devices.
DEVICES = ["cpu", *range(gpus.COUNT)] * 4
pytestmark = [pytest.mark.gpu] if gpus.COUNT else []


def leaf(*shape, grad=True):
    return torch.randn(shape, dtype=torch.float64, requires_grad=grad)


def test_pieces_are_those_of_chunk_with_empty_ones_at_the_end():
    pieces = scatter(torch.arange(5), DEVICES[:4])
    assert isinstance(pieces, tuple)
    assert [piece.tolist() for piece in pieces] == [[0, 1], [2, 3], [4], []]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4), st.integers(-2, 1))
def test_gather_undoes_scatter(sizes, dim):
    x = torch.arange(3 * sum(sizes)).view(3, sum(sizes)).movedim(1, dim)
    pieces = scatter(x, DEVICES[: len(sizes)], sizes=sizes, dim=dim, streams=[None] * len(sizes))
    assert_close(pieces, x.split(sizes, dim), check_device=False)
    assert torch.equal(gather(pieces, "cpu", dim=dim), x)


@pytest.mark.parametrize("used", [(0, 1, 2), (2,)])
def test_scatter_derivatives(used):
    def f(x):
        pieces = scatter(x, DEVICES[:3], sizes=[3, 0, 2], dim=1)
        return tuple(pieces[i].cpu() ** 2 for i in used)

    assert gradcheck(f, leaf(2, 5)) and gradgradcheck(f, leaf(2, 5))


@pytest.mark.parametrize("needs", [(True, True, True), (False, False, True)])
def test_gather_derivatives(needs):
    def f(*tensors):
        return gather(tensors, DEVICES[1], dim=-1).cpu() ** 2

    inputs = [leaf(2, n, grad=grad) for n, grad in zip((3, 0, 1), needs, strict=True)]
    assert gradcheck(f, inputs) and gradgradcheck(f, inputs)


def test_scalars_warn_and_get_scalar_gradients():
    inputs = [leaf(), leaf()]
    with pytest.warns(UserWarning, match="scalars"):
        assert_close(gather(inputs, "cpu"), torch.stack(inputs))
        assert gradcheck(lambda *xs: gather(xs, "cpu") ** 2, inputs)
        assert gradgradcheck(lambda *xs: gather(xs, "cpu") ** 2, inputs)


def test_pieces_land_on_their_devices_and_are_copies():
    x = torch.ones(4)
    first, second = scatter(x, ["cpu", "meta"])
    first.zero_()
    assert (second.device.type, second.shape, x.sum()) == ("meta", (2,), 4)


@pytest.mark.gpu
def test_streams():
    x = torch.randn(3, 1 << 20).pin_memory()
    pieces = scatter(x, [0, "cpu", 0], streams=[gpus.module.Stream(0), None, gpus.module.Stream(0)])
    assert torch.equal(gather([piece * 2 for piece in pieces], "cpu"), x * 2)


@pytest.mark.gpu
def test_a_side_stream_starts_after_the_current_one_and_is_waited_for():
    x, side = torch.zeros(1 << 20, device=gpus.TYPE), gpus.module.Stream()
    for late, value in ((torch.accelerator.current_stream(), 1), (side, 2)):
        with gpus.module.stream(late):
            gpus.stall()
        (piece,) = scatter(x.fill_(value), [0], streams=[side])
        assert piece.eq(value).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: scatter(x, []), ValueError, "empty"),
        (lambda x: scatter(x, "cpu"), TypeError, "sequence of devices"),
        (lambda x: scatter(x, ["cpu"] * 2, sizes=[2]), ValueError, "1 entries, but there are 2"),
        (lambda x: scatter(x, ["cpu"] * 2, sizes=[2, 1]), ValueError, "add up to 3, but dim 0"),
        (lambda x: scatter(x, ["cpu"] * 2, sizes=[3, -1]), ValueError, "negative"),
        (lambda x: scatter(x, ["cpu"], dim=2), IndexError, "out of range"),
        (lambda x: scatter(x, ["cpu"], streams=[None] * 2), ValueError, "streams has 2"),
        (lambda x: scatter(x, ["cpu"], streams=[0]), TypeError, "stream 0"),
        (lambda x: scatter(x, ["meta"], streams=[torch.Stream("cpu")]), ValueError, "is on cpu"),
        (lambda x: scatter(x, [100]), RuntimeError, "no device (.*:)?100"),
        (lambda x: scatter(x.sum(), ["cpu"]), IndexError, "no dimensions"),
        (lambda x: gather([], "cpu"), ValueError, "empty"),
        (lambda x: gather([x, x.int()], "cpu"), ValueError, "tensor 1 is torch.int32"),
        (lambda x: gather([x, x.T], "cpu"), ValueError, r"tensor 1 has \(3, 2\)"),
        (lambda x: gather([x.sum(), x[0]], "cpu"), ValueError, r"shape \(\) and"),
        (lambda x: gather([x, None], "cpu"), TypeError, "NoneType"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3))
