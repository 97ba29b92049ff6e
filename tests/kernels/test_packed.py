"""The kernels for quantized weights, against the values that their codes stand for."""

import pytest
import torch
from torch.testing import assert_close

import anyshard  # noqa: F401

pytestmark = pytest.mark.usefixtures("device")
OURS = torch.ops.anyshard
INT8, FLOAT8, INT4, NF4, E2M1 = range(5)
E2M1_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def random_weight(code, shape, group, scale_dtype=torch.float16, has_zeros=False):
    """The operators' arguments, and the weight in float64."""
    *rows, width = shape
    numbers = torch.randint(256 if code < INT4 else 16, shape, dtype=torch.uint8, device="cpu")
    if code == FLOAT8:
        numbers[numbers & 127 == 127] = 1  # NaN
    values = {
        INT8: lambda: numbers.view(torch.int8),
        FLOAT8: lambda: numbers.view(torch.float8_e4m3fn),
        INT4: lambda: numbers.int() - 8,
        E2M1: lambda: torch.tensor(E2M1_VALUES, device="cpu")[numbers.long()],
    }[code]().double()
    codes = numbers if code < INT4 else numbers[..., ::2] + 16 * numbers[..., 1::2]
    scales = (torch.randn(*rows, -(-width // group), device="cpu") / 64).to(scale_dtype)
    zeros = torch.randint(-8, 8, scales.shape, dtype=torch.int8, device="cpu") * has_zeros
    of = torch.arange(width, device="cpu") // group
    weight = (values - zeros[..., of]) * scales[..., of]
    bits = scales.view(torch.int32 if scale_dtype == torch.float32 else torch.int16)
    device = torch.get_default_device()
    parts = codes.to(device), bits.to(device), zeros.to(device) if has_zeros else None
    return (*parts, code, group, scale_dtype), weight.to(device)


def assert_near(actual, expected):
    tolerance = {2: 2e-2, 4: 1e-5, 8: 1e-7}[actual.itemsize]
    scale = expected.abs().max().item() if expected.numel() else 0
    assert_close(actual.double(), expected, rtol=0, atol=tolerance * scale)


def test_literal_values():
    codes = torch.tensor([[0x10, 0xF8]], dtype=torch.uint8)
    scales = torch.tensor([[1.0, 0.5]]).view(torch.int32)
    zeros = torch.tensor([[0, 1]], dtype=torch.int8)
    found = OURS.unpack(codes, scales, zeros, INT4, 2, torch.float32, torch.float32)
    assert found.tolist() == [[-8, -7, -0.5, 3]]
    found = OURS.unpack(codes, scales, None, NF4, 2, torch.float32, torch.float32)
    assert found.tolist() == [pytest.approx([-1, -0.6961928, 0.0795803 / 2, 0.5])]


@pytest.mark.parametrize(
    ("code", "has_zeros"),
    [(INT8, False), (INT8, True), (FLOAT8, False), (INT4, False), (INT4, True), (E2M1, False)],
)
@pytest.mark.parametrize(
    ("shape", "group", "dtype", "scale_dtype"),
    [
        ((37, 1120), 128, torch.float32, torch.float16),  # a short last group
        ((5, 96), 32, torch.bfloat16, torch.float32),
        ((18, 64), 10**6, torch.float16, torch.bfloat16),
        ((7, 42), 16, torch.float32, torch.float32),  # which no quick kernel takes
        ((7, 32), 32, torch.float64, torch.float16),
        ((0, 32), 32, torch.float32, torch.float16),
        ((3, 0), 32, torch.float32, torch.float16),
    ],
    ids=str,
)
def test_products_and_their_gradients(code, has_zeros, shape, group, dtype, scale_dtype):
    packed, weight = random_weight(code, shape, group, scale_dtype, has_zeros)
    assert_close(OURS.unpack(*packed, torch.float32), weight.float(), rtol=2e-7, atol=1e-7)
    for leading in [(), (0,), (2, 3), (70,)]:
        x = torch.randn(*leading, shape[1] + 1).to(dtype)[..., 1:].requires_grad_()
        y = OURS.packed_linear(x, *packed, False)
        assert y.dtype == dtype
        assert_near(y, x.double() @ weight.t())
        seed = torch.randn_like(y)
        assert_near(torch.autograd.grad(y, x, seed)[0], seed.double() @ weight)


def test_a_weight_of_several_slabs_and_a_second_derivative():
    packed, weight = random_weight(INT4, (1100, 2048), 128)
    x = torch.randn(65, 2048, requires_grad=True)
    found = []
    for y in (OURS.packed_linear(x, *packed, False), x.double() @ weight.t()):
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        found.append((y, first, *torch.autograd.grad(first.square().sum(), x)))
    for ours, expected in zip(*found, strict=True):
        assert_near(ours, expected.double())


def test_experts():
    packed, weight = random_weight(E2M1, (4, 9, 64), 32)
    x, ends = torch.randn(80, 64, requires_grad=True), torch.tensor([1, 1, 75, 80])
    y = OURS.packed_experts(x, *packed, False, ends)
    own = weight[(torch.arange(80)[:, None] >= ends).sum(1)]
    assert_near(y, (own @ x.double()[..., None])[..., 0])
    assert_near(torch.autograd.grad(y.sum(), x)[0], own.sum(1))
    with pytest.raises(RuntimeError, match="ends must ascend, up to 80"):
        OURS.packed_experts(x, *packed, False, ends + 1)


def test_parts_that_disagree_are_refused():
    (codes, scales, zeros, *form), _ = random_weight(INT4, (4, 64), 32, has_zeros=True)
    for parts in [
        (codes, scales[:, :1], None),
        (codes, scales.int(), zeros),
        (codes[1:], scales, zeros),
        (codes, scales, zeros[1:]),
    ]:
        with pytest.raises(RuntimeError, match="disagree with their scales"):
            OURS.packed_linear(torch.ones(64), *parts, *form, False)
    with pytest.raises(RuntimeError, match=r"cannot multiply \[32\]"):
        OURS.packed_linear(torch.ones(32), codes, scales, zeros, *form, False)
