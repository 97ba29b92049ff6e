"""The census: PyTorch's own samples of every operation give the right value, or a listed refusal.

Each operation gets a few of its samples. tests/census.py runs more, and on other seeds.
"""

import re
from pathlib import Path

import pytest
import torch

import census

pytestmark = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="the lists are those of torch 2.13's samples"
)
PAGE = (Path(__file__).parent.parent / "docs/operations.md").read_text()

# The only operations that may be refused, and words of the reason.
REFUSED = {
    **dict.fromkeys(
        ["view", "view_as", "unflatten"], "without moving data|a scalar has no dimension"
    ),
    **dict.fromkeys(["as_strided", "as_strided.partial_views"], "as_strided_ has no"),
    **dict.fromkeys(["squeeze", "squeeze.multiple"], "squeeze_ has no"),
    **dict.fromkeys(["resize_", "resize_as_"], "in place on a Partial"),
}


def faults(found):
    return [
        f"{name}: {verdict.kind} on {verdict.detail}"
        for name, verdicts in found.items()
        for verdict in verdicts
        if verdict.kind == "wrong"
        or (verdict.kind == "refused" and not re.search(REFUSED.get(name, "$^"), verdict.detail))
    ]


def test_along_each_dimension():
    found = census.take(census.along_each_dim, 3, "shm", census.names_of_operations(), count=3)
    assert not faults(found), "\n".join(faults(found))
    right = [name for name, verdicts in found.items() if census.worst(verdicts) == "right"]
    assert len(found) > 600 and len(right) >= 0.99 * len(found)
    assert len(census.needless(found)) <= 0.03 * len(found), census.needless(found)
    listed = re.findall(r"`([\w.]+)`", PAGE.partition("## What gathers")[2])
    assert set(census.that_gather(found)) - set(listed) == set()


@pytest.mark.parametrize(("ranks", "transport", "every"), [(4, "shm", 1), (2, "c10d", 8)])
def test_every_operand_in_any_layout(ranks, transport, every):
    names = census.names_of_operations()[::every]
    found = census.take(census.in_any_layouts, ranks, transport, names, count=2)
    assert not faults(found), "\n".join(faults(found))
    refused = [name for name, verdicts in found.items() if census.worst(verdicts) == "refused"]
    assert len(found) > 600 // every and len(refused) <= 7


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_under_autocast(dtype):
    # Torch gives the first in half precision with some options. Of the others it refuses a few
    # calls in half precision that have a value here.
    others = (
        "nn.functional.linear_cross_entropy.chunked",
        "norm.nuc",
        "linalg.norm",
        "linalg.matrix_norm",
    )
    names = [name for name in census.names_of_operations() if not name.startswith(others)]
    options = {"count": 3, "dtype": dtype, "autocast": True}
    found = census.take(census.in_another_dtype, 3, "shm", names, **options)
    assert len(found) > 600 and not faults(found), "\n".join(faults(found))


def test_a_result_is_a_view_where_torchs_is():
    found = census.take(census.after_a_write, 3, "shm", census.names_of_operations(), count=1)
    assert len(found) > 600 and not faults(found), "\n".join(faults(found))


def test_bad_input_raises_on_every_rank():
    found = census.take(census.on_bad_input, 3, "shm", census.names_of_operations(), count=30)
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
    unexpected = [f for f in faults(found) if "disagree" in f or not f.startswith(lenient)]
    assert len(found) > 100 and not unexpected, "\n".join(unexpected)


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
