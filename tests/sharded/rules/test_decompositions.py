"""ATen's overloads reach the rules, and a function with no rule is decomposed before it gathers."""

import operator
import warnings

import pytest
import torch

import anyshard
from anyshard import GatherWarning, Shard
from anyshard._sharded.api import methods
from anyshard._sharded.core.registry import RULES, functions_of
from anyshard._sharded.rules import table
from pool import mesh_of, on_ranks
from sharding import compare, counting


def op(name):
    """Ranks get their code by pickle, which cannot carry `torch.ops`."""
    return operator.attrgetter(name)(torch.ops)


LOCAL = {
    "an overload of a row": lambda x: op("aten.sum.dim_IntList")(x, [1]),
    "one with other arguments": lambda x: op("aten._softmax.default")(x, 1, False),
    "a pointwise one": lambda x: op("aten.hypot.default")(x, x),
    "a view": lambda x: op("aten.transpose.int")(x, 0, 1),
    "a composite in C++": lambda x: torch.cosine_similarity(x, x.flip(1)),
    "a decomposition in Python": lambda x: torch.triu(x, 1),
    "several results": lambda x: torch.aminmax(x.detach(), dim=1),
}


@pytest.mark.parametrize("case", LOCAL)
@on_ranks(3, transports=["shm"])
def test_nothing_moves(group, case):
    x = torch.randn(5, 4, dtype=torch.float64)
    with warnings.catch_warnings(action="error"):
        compare(LOCAL[case], [x], mesh_of(group), [[Shard(0, [4, 0, 1])]])
    with anyshard.trace() as trace:
        LOCAL[case](anyshard.distribute(x, mesh_of(group), [Shard(0)], src_data_rank=None))
    assert trace.calls == []


@on_ranks(2, transports=["shm"])
def test_a_users_operator_that_is_made_of_others_is_decomposed(group):
    with torch.library._scoped_library("made_of_others", "DEF") as library:
        library.define("row_energy(Tensor x) -> Tensor")
        library.impl("row_energy", lambda x: x.square().sum(1), "CompositeImplicitAutograd")
        with warnings.catch_warnings(action="error"):
            y = op("made_of_others.row_energy")(counting(group, (3, 2), Shard(0)))
    assert y.placements == (Shard(0),) and y.tolist() == [5, 25, 61]


@on_ranks(2, transports=["shm"])
def test_one_whose_parts_depend_on_the_values_gathers(group):
    with pytest.warns(GatherWarning, match="unique"):
        assert (counting(group, (5,), Shard(0)) // 2).unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.nn.functional.multi_margin_loss(x, torch.tensor([0, 1, 0])),
        lambda x: op("aten._safe_softmax")(x.log(), 1),
        lambda x: torch.std_mean(x, 1),
        lambda x: x.to_sparse(1).to_dense(),
    ],
    ids=["at the margin", "a row of -inf", "no variance", "half a row of zeros"],
)
@pytest.mark.filterwarnings("ignore::anyshard.GatherWarning")
@on_ranks(2, transports=["shm"])
def test_gradients_at_the_points_where_torchs_decomposition_has_others(group, function):
    x = torch.tensor([[1.0, 0], [0, 0], [2, 2]], dtype=torch.float64)
    for dim in (0, 1):
        compare(function, [x], mesh_of(group), [[Shard(dim)]])


@on_ranks(2, transports=["shm"])
def test_view_as_real_has_a_gradient_on_a_rank_with_nothing(group):
    def function(x):
        y = op("aten.view_as_real.default")(torch.complex(x, 2 * x))
        return y, y.sum()

    compare(function, [torch.randn(1, 3, dtype=torch.float64)], mesh_of(group), [[Shard(0)]])


@on_ranks(2, transports=["shm"])
def test_a_step_is_not_reused_under_autocast_to_another_dtype(group):
    x = counting(group, (4, 4), Shard(0))
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert torch.einsum("ij,jk", x, x).dtype == dtype


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.nn.functional.multi_margin_loss(x, torch.tensor([0, 1])),
        torch.view_as_complex,
    ],
    ids=["multi_margin_loss", "view_as_complex"],
)
@on_ranks(2, transports=["shm"])
def test_autocast_widens_the_operands_as_for_torch(group, function):
    x = torch.tensor([[1, 2], [4, 3]], dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        actual = function(anyshard.distribute(x, mesh_of(group), [Shard(0)]))
        torch.testing.assert_close(actual.full_tensor(), function(x))


@pytest.mark.parametrize(
    ("name", "argument"), [("chunk", 2), ("split", 2), ("split_with_sizes", [2, 1])]
)
@on_ranks(2, transports=["shm"])
def test_the_unsafe_splits_share_memory_though_their_schemas_do_not_say_so(group, name, argument):
    x = counting(group, (3,), Shard(0))
    getattr(torch, f"unsafe_{name}")(x, argument)[0].zero_()
    assert x.tolist() == [0, 0, 3]


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other releases lack some")
def test_each_name_in_the_table_is_a_function_and_has_one_row():
    names = [
        name
        for row in (*table.TABLE, *methods.TABLE)
        for name in ([row.names] if isinstance(row.names, str) else row.names)
    ]
    assert [name for name in names if not functions_of(name)] == []
    assert [name for name in names if names.count(name) > 1] == []
    assert torch.triu not in RULES
