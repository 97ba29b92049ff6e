"""The kernels that compiled CPU graphs call in place of torch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import anyshard  # noqa: F401

OURS = torch.ops.anyshard
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "width"), [(1, 576), (1, 0), (3, 7), (5, 33), (8, 64), (0, 5)])
def test_few_rows_times_several_weights(dtype, rows, width):
    x = torch.randn(width, rows).to(dtype).t()
    weights = [torch.randn(5, width + 3)[:, 3:], torch.randn(0, width), torch.randn(width, 130).t()]
    weights = [each.to(dtype) for each in weights]
    expected = F.linear(x.double(), torch.cat(weights).double()).float()
    assert_close(OURS.linear_of_few(x, weights), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "width", "length"), [(6, 64, 50), (2, 5, 1), (4, 80, 17)])
def test_attention_of_one_query(dtype, heads, width, length):
    query = torch.randn(3, 1, heads, width).to(dtype).transpose(1, 2)
    key, value = (
        torch.randn(3, length, 2, n).to(dtype).transpose(1, 2) for n in (width, width + 1)
    )
    hidden = torch.rand(3, 1, 1, length) < 0.5
    hidden[0] = True
    bias = torch.randn(1, heads, 1, length).to(dtype)
    for mask in (None, bias, bias.masked_fill(hidden, -torch.inf)):
        given = (None if x is None else x.double() for x in (query, key, value, mask))
        expected = F.scaled_dot_product_attention(*given, scale=0.3, enable_gqa=True).to(dtype)
        assert_close(OURS.attention_of_one(query, key, value, mask, 0.3), expected)


def test_attention_passes_nan_on():
    query, key = torch.ones(1, 1, 1, 4), torch.ones(1, 1, 3, 4)
    key[0, 0, 1, 2] = torch.nan
    assert OURS.attention_of_one(query, key, torch.ones(1, 1, 3, 4), None, 1.0).isnan().all()


@pytest.mark.parametrize("rows", [0, 3, 200])
@pytest.mark.parametrize("is_turned", [False, True])
def test_product_and_its_gradients(rows, is_turned):
    x, weight = (
        torch.randn(rows, 130),
        torch.randn(130, 90).t() if is_turned else torch.randn(90, 130),
    )
    leaves, g = [x.requires_grad_(), weight.requires_grad_()], torch.randn(rows, 90)
    ours, theirs = (
        [y := f(*leaves), *torch.autograd.grad(y, leaves, g)] for f in (OURS.product, F.linear)
    )
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert ours[2].stride() == weight.stride()


def test_operands_that_do_not_fit_are_refused():
    x = torch.ones(1, 2, 1, 4)
    with pytest.raises(RuntimeError, match="cannot multiply"):
        OURS.linear_of_few(x[0, 0], [torch.ones(3, 5)])
    with pytest.raises(RuntimeError, match="one dtype"):
        OURS.linear_of_few(x[0, 0], [torch.ones(3, 4).double()])
    with pytest.raises(RuntimeError, match="cannot take"):
        OURS.attention_of_one(x, x, x, torch.zeros(1, 1, 1, 2), 1.0)
