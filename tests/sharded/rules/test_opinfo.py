"""The census: PyTorch's own samples of every operation give the right value, or a listed refusal.

Each test takes a few samples of some of the operations, and with `make test-long` of all of them.
tests/censuses/census.py runs more, and on other seeds.
"""

import re
from pathlib import Path

import pytest
import torch

import census
import census_of_tracing

pytestmark = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="the lists are those of torch 2.13's samples"
)
PAGE = (Path(__file__).parents[3] / "docs/reference/operations.md").read_text()

# The only operations that may be refused, and words of the reason.
REFUSED = {
    **dict.fromkeys(
        ["view", "view_as", "unflatten"], "without moving data|a scalar has no dimension"
    ),
    **dict.fromkeys(["as_strided", "as_strided.partial_views"], "as_strided_ has no"),
    **dict.fromkeys(["squeeze", "squeeze.multiple"], "squeeze_ has no"),
    **dict.fromkeys(["resize_", "resize_as_"], "in place on a Partial"),
}
OF_MATRICES = "linalg|cholesky|svd|lu|qr|pca|logdet|pinv|geqrf|ormqr|triangular"


def faults(found):
    return [
        f"{name}: {verdict.kind} on {verdict.detail}"
        for name, verdicts in found.items()
        for verdict in verdicts
        if verdict.kind in ("wrong", "lenient")
        or (verdict.kind == "refused" and not re.search(REFUSED.get(name, "$^"), verdict.detail))
    ]


def one_in(count):
    return pytest.mark.parametrize("every", [count, pytest.param(1, marks=pytest.mark.long)])


def names(every, first=0):
    """The tests differ in `first`, so that together they take most operations."""
    return census.names_of_operations()[first % every :: every]


@one_in(12)
def test_along_each_dimension(every):
    found = census.take(census.along_each_dim, 3, "shm", names(every), count=3)
    assert not faults(found), "\n".join(faults(found))
    right = [name for name, verdicts in found.items() if census.worst(verdicts) == "right"]
    assert len(found) > 600 // every and len(found) - len(right) <= 3
    assert len(census.needless(found)) <= 3 + 0.02 * len(found), census.needless(found)
    listed = re.findall(r"`([\w.]+)`", PAGE.partition("## What gathers")[2])
    assert set(census.that_gather(found)) - set(listed) == set()


@one_in(12)
@pytest.mark.parametrize(("ranks", "transport", "rarer"), [(4, "shm", 1), (2, "c10d", 8)])
def test_every_operand_in_any_layout(ranks, transport, rarer, every):
    found = census.take(census.in_any_layouts, ranks, transport, names(every, 1)[::rarer], count=2)
    assert not faults(found), "\n".join(faults(found))
    refused = [name for name, verdicts in found.items() if census.worst(verdicts) == "refused"]
    assert len(found) > 600 // every // rarer and len(refused) <= 7


@one_in(16)
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "check"), [(3, census.along_each_dim), (4, census.in_any_layouts)]
)
def test_on_a_device(ranks, check, every):
    found = census.take(check, ranks, "gpu", names(every, ranks), count=1)
    assert len(found) > 550 // every and not faults(found), "\n".join(faults(found))


@one_in(12)
def test_by_torchs_names_and_by_numpys(every):
    found = census.take(census.by_name, 3, "shm", names(every, 2), count=1)
    assert len(found) > 400 // every and not faults(found), "\n".join(faults(found))


@one_in(24)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_under_autocast(dtype, every):
    # Torch gives the first in half precision with some options. Of the others it refuses a few
    # calls in half precision that have a value here.
    others = (
        "nn.functional.linear_cross_entropy.chunked",
        "norm.nuc",
        "linalg.norm",
        "linalg.matrix_norm",
    )
    chosen = {*names(every, 3), "nn.functional.conv_transpose3d"}  # its sums are the longest
    chosen = sorted(name for name in chosen if not name.startswith(others))
    options = {"count": 3, "dtype": dtype, "autocast": True}
    found = census.take(census.in_another_dtype, 3, "shm", chosen, **options)
    assert len(found) > 600 // every and not faults(found), "\n".join(faults(found))


@one_in(12)
def test_a_result_is_a_view_where_torchs_is(every):
    found = census.take(census.after_a_write, 3, "shm", names(every, 4), count=1)
    assert len(found) > 600 // every and not faults(found), "\n".join(faults(found))


@one_in(12)
def test_a_result_may_be_written_where_torchs_may(every):
    found = census.take(census.with_the_result_written, 3, "shm", names(every, 8), count=1)
    assert len(found) > 200 // every and not faults(found), "\n".join(faults(found))


@one_in(12)
def test_bad_input_raises_torchs_error_on_every_rank(every):
    found = census.take(census.on_bad_input, 3, "shm", names(every, 9), count=30)
    # These give the value that was meant, where torch refuses an `out` of a wider dtype, a start
    # that is a boolean, or an option that has no effect.
    lenient = (
        "aminmax",
        "complex",
        "gather",
        "multinomial",
        "narrow",
        "nn.functional.linear_cross_entropy",
    )
    unexpected = [f for f in faults(found) if ": lenient" not in f or not f.startswith(lenient)]
    assert len(found) > 100 // every and not unexpected, "\n".join(unexpected)


@one_in(12)
def test_at_ties_and_zeros(every):
    # A singular matrix raises only on the rank that holds it, and its factors are not unique.
    chosen = [name for name in names(every, 5) if not re.match(OF_MATRICES, name)]
    found = census.take(census.at_special_values, 3, "shm", chosen, count=1)
    assert len(found) > 400 // every and not faults(found), "\n".join(faults(found))


@one_in(12)
def test_a_traced_graph_is_right_on_fresh_values(every):
    found = census.take(census_of_tracing.when_traced, 3, "shm", names(every, 6), count=1)
    unexpected = [f for f in faults(found) if not re.search("refused .*trace", f)]
    right = [name for name, verdicts in found.items() if census.worst(verdicts) == "right"]
    assert not unexpected, "\n".join(unexpected)
    assert len(found) > 500 // every and len(right) > 0.9 * len(found)


@one_in(24)
def test_a_compiled_graph_is_right_on_fresh_values(every):
    check = census_of_tracing.when_compiled_in_any_layouts
    found = census.take(check, 3, "shm", names(every, 11), count=1)
    wrong = [f for f in faults(found) if ": refused on" not in f]
    right = [name for name, verdicts in found.items() if census.worst(verdicts) == "right"]
    assert not wrong, "\n".join(wrong)
    assert len(found) > 500 // every and len(right) > 0.9 * len(found)


@one_in(12)
def test_atens_overloads(every):
    found = census.take(census_of_tracing.by_overloads, 3, "shm", names(every, 7), count=1)
    unexpected = [
        f for f in faults(found) if not re.search("refused .*(ViewError|strided|squeeze_)", f)
    ]
    assert len(found) > 400 // every and not unexpected, "\n".join(unexpected)


def test_half_precision_is_judged_beside_torchs_own_error():
    exact = torch.tensor([100.0, 1.0], dtype=torch.float64)

    def judged(ours, theirs):
        pair = (torch.tensor(x).bfloat16() for x in (ours, theirs))
        census.assert_rounded_as_well(*pair, exact, torch.finfo(torch.bfloat16).eps)

    judged([101, 1], [100, 1])
    judged([94, 1], [102, 1])
    for wrong in ([94, 1], [100, 6], [100, torch.nan]):
        with pytest.raises(AssertionError):
            judged(wrong, [100, 1])


def test_the_census_sees_a_wrong_result_a_gather_and_a_needless_collective():
    def check(group):
        op, mesh = census.operations()["sin"], census.pool.mesh_of(group)
        sample = torch.arange(6.0, requires_grad=True), (), {}
        expected = census.expected_of(op, sample)

        def judged(function):
            place = lambda x, _: census.sharded(x, mesh, [census.Shard(0)])  # noqa: E731
            return census.judge(op, function, sample, expected, place)

        assert judged(torch.sin) == ("right", "", False, False)
        assert judged(lambda x: x.sort().values.sin()) == ("right", "", True, True)
        assert judged(torch.cos).kind == "wrong"
        assert judged(lambda x: x.sin().detach() + 0 * x).kind == "wrong"  # in its gradient
        assert census.pieces_would_do(op, sample, 0, 2, expected[0][0])
        assert not census.pieces_would_do(torch.flipud, sample, 0, 2, [sample[0].flip(0)])

    census.pool.run(check, 2, "shm")
