"""What needs a sharded dimension whole: one all-to-all where it can, and else a gather that warns."""

import inspect
import pickle
import warnings
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist
from torch.overrides import handle_torch_function, has_torch_function
from torch.testing import assert_close

import anyshard
import pool
from anyshard import GatherWarning, NoRuleError, Partial, Replicate, Shard, comm
from pool import mesh_of, on_ranks
from sharding import compare, counting

pytestmark = pytest.mark.internals


def overridable(body):
    """A function of a user's, which anyshard does not know."""

    def function(*args, **kwargs):
        if has_torch_function(args):
            return handle_torch_function(function, args, *args, **kwargs)
        return body(*args, **kwargs)

    return function


def test_the_warning_is_an_error_too():
    assert issubclass(GatherWarning, UserWarning) and issubclass(GatherWarning, NoRuleError)
    assert type(pickle.loads(pickle.dumps(GatherWarning("x")))) is GatherWarning


@on_ranks(3)
def test_another_dimension_takes_the_shard(group):
    x = counting(group, (6, 300), Shard(1))
    for call in (lambda x: x.sort(1, True).values, torch.fft.fft):
        with anyshard.trace() as trace, warnings.catch_warnings(action="error"):
            y = call(x)
        assert (y.placements, len(trace.calls)) == ((Shard(0),), 1)
        assert trace.received_bytes == 2 * 200 * 4
        assert_close(y.full_tensor(), call(x.full_tensor()))


@on_ranks(3)
def test_with_no_other_it_gathers_and_says_so(group):
    x = counting(group, (1, 5), Shard(1))
    for _ in range(2):  # the second time from the cache
        with pytest.warns(
            GatherWarning, match=r"sort gathers 20 bytes.*Shard\(0\) would"
        ) as caught:
            y = x.sort(1, True).values
        assert [each.filename for each in caught] == [inspect.currentframe().f_code.co_filename]
    assert (y.tolist(), y.placements) == ([[5, 4, 3, 2, 1]], (Replicate(),))
    with anyshard.trace() as trace, warnings.catch_warnings(action="error", category=GatherWarning):
        for call in (torch.sort, torch.unique, overridable(torch.sin)):
            with pytest.raises(NoRuleError, match="gathers 20 bytes"):
                call(x)
    assert not trace.calls


@on_ranks(1, transports=["shm"])
def test_one_rank_gathers_nothing(group):
    with warnings.catch_warnings(action="error"):
        assert counting(group, (2,), Shard(0)).sort().values.unique().tolist() == [1, 2]


@on_ranks(2)
def test_a_users_function(group):
    mesh, x = mesh_of(group), torch.arange(6.0, dtype=torch.float64).view(3, 2)
    for placements in ([[Shard(0)], [Shard(1)]], [[Partial()], None]):
        with warnings.catch_warnings(action="ignore", category=GatherWarning):
            compare(overridable(lambda a, b: (a.cumsum(0) * b, a.sum())), [x, x], mesh, placements)


@on_ranks(2, transports=["shm"])
def test_a_users_operator(group):
    @torch.library.custom_op("test_gathering::accumulate", mutates_args=["total"])
    def accumulate(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        total += x.cumsum(0)
        return x.flip(0)

    x, total = counting(group, (3,), Shard(0)), counting(group, (3,), Shard(0, (0, 3)))
    with pytest.warns(GatherWarning, match="accumulate.* gathers 24 bytes"):
        assert accumulate(x, total).tolist() == [3, 2, 1]
    assert (total.tolist(), total.placements) == ([2, 5, 9], (Shard(0, (0, 3)),))


@on_ranks(2, transports=["shm", pool.GPU])
def test_an_operator_writes_what_its_schema_says(group):
    """As those of serving libraries do, with no version counted."""
    library = torch.library.Library("test_schemas", "FRAGMENT")
    name = f"silu_on_{pool.device()}"
    library.define(f"{name}(Tensor! out, Tensor x) -> ()")
    library.define(f"{name}.new(Tensor x) -> Tensor")
    write = lambda out, x: (out.data.copy_(x * x.sigmoid()), None)[1]  # noqa: E731
    library.impl(name, write, "CompositeExplicitAutograd")
    packet, full = attrgetter(f"ops.test_schemas.{name}")(torch), torch.arange(1.0, 4)
    for silu in (packet, packet.default, overridable(write)):
        x, out = counting(group, (3,), Shard(0)), counting(group, (3,), Shard(0, (0, 3)))
        with pytest.warns(GatherWarning):
            silu(out, x)
        torch.testing.assert_close(out.full_tensor().cpu(), full * full.sigmoid())
        assert x.tolist() == [1, 2, 3]
    row = counting(group, (2, 3), Shard(0))[0]
    with pytest.raises(RuntimeError, match="would not reach its base"):
        packet(row, pool.on_device(full))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@on_ranks(2, transports=["shm"])
def test_writes_go_back_to_the_pieces(group, mode):
    with warnings.catch_warnings(action="ignore", category=GatherWarning), mode():
        x = counting(group, (3,), Shard(0))
        tail = x[1:]
        assert overridable(lambda x: x.mul_(2))(x) is x
        overridable(lambda x: x.data.add_(1))(x)
        assert x.apply_(lambda value: -value) is x
        assert (x.tolist(), tail.tolist(), x.placements) == ([-3, -5, -7], [-5, -7], (Shard(0),))
        values, indices = torch.zeros_like(x), torch.empty(0, dtype=torch.int64)
        torch.sort(x, out=(values, indices))
        assert (values.tolist(), values.placements) == ([-7, -5, -3], (Shard(0),))
        assert indices.tolist() == [2, 1, 0]
        assert torch.linalg.tensorinv(x[:1, None], 1, out=values[:1, None]).shape == (1, 1)
        assert values[0].item() == pytest.approx(-1 / 3)


@on_ranks(2)
def test_a_view_of_what_was_gathered_follows_its_base_and_refuses_writes(group):
    x = counting(group, (4,), Shard(0))
    with warnings.catch_warnings(action="ignore", category=GatherWarning):
        views = x.unfold(0, 2, 2), x.as_strided((2, 2), (2, 1))
    x.neg_()
    for view in views:
        assert view.tolist() == [[-1, -2], [-3, -4]]
        with pytest.raises(RuntimeError, match="would not reach its base"):
            view.zero_()
    with pytest.raises(NoRuleError, match="as_strided.*view"):
        x[1:].as_strided((2,), (1,), 0)


@on_ranks(2)
def test_an_unknown_random_function_keeps_replicas_equal(group):
    torch.manual_seed(dist.get_rank())
    x = counting(group, (4,), Shard(0))
    with warnings.catch_warnings(action="ignore", category=GatherWarning):
        noisy = [overridable(lambda x: x + torch.rand(4))(x).to_local() for _ in range(2)]
        state = torch.get_rng_state()
        overridable(torch.sin)(x)
    assert torch.equal(state, torch.get_rng_state())  # one that draws nothing leaves it alone
    assert_close(*comm.all_gather(noisy[0][None], group=group))
    assert not torch.equal(*noisy)


@on_ranks(2)
def test_views_as_another_dtype_never_communicate(group):
    x = counting(group, (3, 4), Shard(1))
    with anyshard.trace() as trace:
        views = x.view(torch.uint8), x.view(torch.complex64), x[:1].view(torch.float64)
        with pytest.raises(anyshard.ViewError, match="a run ends inside"):
            x[:, 1:3].clone().view(torch.float64)
    assert not trace.calls
    x.neg_()
    for view in views:
        assert_close(view.full_tensor(), x.full_tensor()[: len(view)].view(view.dtype))


@on_ranks(2)
def test_what_names_memory_is_never_answered_by_a_gathered_copy(group):
    x = counting(group, (2, 2), Shard(0)).T
    with warnings.catch_warnings(action="error"):
        assert x.dim_order() == (1, 0)
        with pytest.raises(RuntimeError, match="the address of this rank's piece"):
            getattr(x, "const_data_ptr", x.data_ptr)()
        with pytest.raises(NoRuleError, match="__cuda_array_interface__.*to_local"):
            _ = x.__cuda_array_interface__
        x.grad = x.clone()
        del x.grad
    assert x.grad is None


@on_ranks(2)
def test_a_packed_sequence(group):
    lstm, x = torch.nn.LSTM(2, 3).double(), torch.randn(4, 2, 2, dtype=torch.float64)

    def last_state(x):
        return lstm(torch.nn.utils.rnn.pack_padded_sequence(x, [4, 2]))[1][0]

    with warnings.catch_warnings(action="ignore", category=GatherWarning):
        compare(last_state, [x], mesh_of(group), [[Shard(1)]])
