"""Operations along a sharded dimension: their values, and how little they move."""

import contextlib
import copy
import random
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import anyshard
from anyshard import GatherWarning, Partial, Replicate, Shard
from pool import EVERYWHERE, mesh_of, on_device, on_ranks
from sharding import compare, counting, placements_for, random_placements, sharded, whole


@contextlib.contextmanager
def collectives(count):
    """Within the block there are this many, and nothing warns that it gathers."""
    with anyshard.trace() as trace, warnings.catch_warnings(action="error", category=GatherWarning):
        yield trace
    assert len(trace.calls) == count, trace.calls


def place(group, values, placement):
    return anyshard.distribute(torch.as_tensor(values), mesh_of(group), [placement])


def numbers(*shape):
    return torch.randn(
        shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))
    )


@on_ranks(3)
def test_along_another_dimension_nothing_moves(group):
    x, plain = counting(group, (7, 4), Shard(0)), torch.arange(1.0, 29).view(7, 4)
    for call in (
        lambda x: x.cumsum(1), lambda x: x.sort(1), lambda x: x.flip(1), lambda x: x.roll(1, 1),
        lambda x: x.repeat(1, 2), lambda x: F.pad(x, (1, 1)), lambda x: x.median(axis=1),
    ):  # fmt: skip
        with collectives(0):
            result = call(x)
        assert_close(whole(result), whole(call(plain)))


@on_ranks(3)
def test_by_position_nothing_moves_either(group):
    x, plain = counting(group, (7, 7), Shard(0)), torch.arange(1.0, 50).view(7, 7)
    for call in (
        lambda x: x.triu(1), lambda x: x.tril(-2), lambda x: x.flip(0), lambda x: x.roll(2, 0),
        lambda x: x.repeat(2, 1), lambda x: x.tile(2, 2), lambda x: F.pad(x, (0, 0, 2, 1)),
        lambda x: x.diagonal(1), lambda x: x.repeat_interleave(3, 0), lambda x: x[plain > 20],
        lambda x: F.pad(x[None], (0, 0, 3, 3), "reflect"), lambda x: x[True],
    ):  # fmt: skip
        with collectives(0):
            result = call(x)
        assert result.placements != (Replicate(),)
        assert_close(whole(result), call(plain))
    x = counting(group, (1, 1, 5), Shard(2, (1, 0, 4)))
    with collectives(0):
        padded = F.pad(x, (2, 2), "circular")
    assert padded.tolist() == [[[4, 5, 1, 2, 3, 4, 5, 1, 2]]]


@on_ranks(3)
def test_a_scan_takes_one_small_collective(group):
    x = counting(group, (5,), Shard(0, (3, 0, 2)))
    with collectives(1) as trace:
        y = x.cumsum(0)
    assert (y.tolist(), y.placements) == ([1, 3, 6, 10, 15], x.placements)
    assert trace.received_bytes <= 8


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"])
@on_ranks(3, 4, transports=EVERYWHERE)
def test_scans_on_any_runs(group, name):
    mesh, rng = mesh_of(group), random.Random(name)
    ties = torch.tensor([[1, 3, 0, 3, -2, -2, 3, 1.0], [2, 2, 2, 2, 2, 2, 2, 2]]).double()
    odd = torch.tensor(
        [[-torch.inf, -torch.inf, 1, torch.inf, 2, torch.nan, 3, torch.nan]]
    ).double()
    for _ in range(6):
        for x in (ties, odd, ties[:, :0]):
            placements = [random_placements(rng, x.shape, mesh)]
            compare(lambda x: getattr(x, name)(1), [x], mesh, placements, gradients=x is not odd)


@on_ranks(2)
def test_scans_keep_torchs_dtypes_and_sum_halves_in_float32(group):
    assert place(group, [True, True, False, True], Shard(0)).cumsum(0).tolist() == [1, 2, 2, 3]
    small = place(group, torch.tensor([100, 100, 100], dtype=torch.int8), Shard(0))
    assert small.cumsum(0).tolist() == [100, 200, 300]
    assert small.cumsum(0, dtype=torch.int8).dtype == torch.int8
    halves = place(group, torch.tensor([6e4, 6e4, -6e4, -59008]).half(), Shard(0))
    assert halves.cumsum(0).tolist() == [6e4, torch.inf, 6e4, 992]


@on_ranks(2)
def test_results_of_unknown_length_stay_sharded(group):
    x = place(group, [0, 7, 0, 0, 9], Shard(0))
    with collectives(2) as trace:
        found, picked = x.nonzero(), x[x > 0]
    assert (found.tolist(), picked.tolist()) == ([[1], [4]], [7, 9])
    assert picked.to_local().tolist() == [[7], [9]][dist.get_rank()]
    assert found.placements == (Shard(0),) and trace.received_bytes == 16
    repeated = x.repeat_interleave(place(group, [0, 3, 0, 0, 1], Shard(0)))
    assert (repeated.tolist(), repeated.placements) == ([7, 7, 7, 9], (Shard(0, (3, 1)),))
    with pytest.raises(RuntimeError, match="negative"):
        x.repeat_interleave(place(group, [0, 3, 0, 2, -1], Shard(0)))
    assert torch.where(x > 7)[0].tolist() == [4] and x[x > 9].shape == (0,)


@on_ranks(2)
def test_writes_by_index(group):
    x = place(group, torch.zeros(4, 3), Shard(0))
    row = x[3:]
    with collectives(0):
        x.index_put_((torch.tensor([3, 0, 3]),), torch.ones(3, 3), accumulate=True)
    assert (x[:, 0].tolist(), row.tolist()) == ([1, 0, 0, 2], [[2, 2, 2]])
    gates, index = (
        place(group, torch.zeros(3, 5), Shard(0)),
        place(group, [[4], [0], [2]], Shard(0)),
    )
    with collectives(0):
        gates.scatter_(1, index, 1.0)
        chosen, hot = torch.zeros(3, 5).scatter(1, index, 1.0), F.one_hot(index[:, 0], 5)
    assert gates.tolist() == chosen.tolist() == hot.tolist() == torch.eye(5)[[4, 0, 2]].tolist()


@pytest.mark.parametrize("shape", [(3, 1, 4), (3, 4, 1), (1, 3, 4), (3, 1, 1), (3, 2, 0)])
@on_ranks(2, 4, transports=["shm"])
def test_values_by_mask_where_a_rank_holds_nothing(group, shape):
    def assigned(x, values):
        x[mask] = values
        return x

    mesh = mesh_of(group)
    x = torch.arange(float(torch.Size(shape).numel())).double().view(shape)
    mask = torch.arange(shape[0] * shape[1]).view(shape[:2]) % 3 != 1
    for columns in 1, shape[2]:
        values = (
            -torch.arange(1.0, mask.sum() * columns + 1).double().view(int(mask.sum()), columns)
        )
        for last in placements_for(shape, mesh.shape[-1]):
            placements = [Shard(-1)] * (mesh.ndim - 1) + [last]
            for of_values in None, [Shard(0)] * mesh.ndim, [Shard(1)] * mesh.ndim:
                compare(assigned, [x, values], mesh, [placements, of_values])


@on_ranks(3)
def test_an_entry_goes_only_to_the_owner_of_its_row(group):
    x = place(group, torch.zeros(6, 100), Shard(0))
    index, rows = place(group, [0, 2, 2, 4, 4, 0], Shard(0)), counting(group, (6, 100), Shard(0))
    with collectives(3) as trace:  # to check the indices, to send them, and to send their rows
        x.index_add_(0, index, rows)
    assert trace.received_bytes < 450
    assert x[:, 0].tolist() == [502, 0, 302, 0, 702, 0]


INDICES = [
    True, False, (True, True), (0, True), [1, 0], ([1, 0], [2, 2]), [[0, 1], [3, 2]], range(2),
    ([1, 0], slice(None), [[4], [0]]), (1, slice(None), [4, 0]), (..., [-1, 0]), (None, [1], None),
    (slice(None), [0, 3], [1, 2]), (slice(None), [True, False, True, True]), [], ([0], ..., [2]),
    (torch.tensor([[True, False, False, True]] * 3), [1]), (..., torch.tensor(True)),
    (slice(1, None), torch.arange(20).view(4, 5) % 3 == 0), torch.tensor([2, 0]).numpy(),
    (torch.tensor(1), torch.tensor([3, 0], dtype=torch.int32)), (slice(None, None, 2), 1, [0, 3]),
]  # fmt: skip


@on_ranks(3, 4, transports=["shm"])
def test_advanced_indexing(group):
    mesh, rng, x = mesh_of(group), random.Random(0), numbers(3, 4, 5)

    def assigned(x, value):
        x = x.clone()
        x[index] = value
        return x

    for index in INDICES * 2:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            value = numbers(*x[index].shape[rng.choice([0, 0, 1]) :])
            placements = [random_placements(rng, each.shape, mesh) for each in (x, value)]
            compare(lambda x, index=index: x[index], [x], mesh, placements[:1])
            compare(assigned, [x, value], mesh, placements)


@on_ranks(3)
def test_a_bad_index_raises_on_every_rank_and_writes_nothing(group):
    x, apart = counting(group, (4, 2), Shard(0, (3, 0, 1))), place(group, [0, 4], Shard(0))
    for error, words, call in (
        (IndexError, "index 4 is out of bounds", lambda: x[[0, 4]]),
        (IndexError, "index -5 is out of bounds", lambda: x.__setitem__([0, -5], 1.0)),
        (IndexError, "index 2 is out of bounds", lambda: x.__setitem__(([0], [2]), 1.0)),
        (IndexError, "index 4 is out of bounds", lambda: x.index_add_(0, apart, x[:2])),
        (IndexError, "index 4 is out of bounds", lambda: x.index_fill(0, apart, 1)),
        (IndexError, "index 4 is out of bounds", lambda: x.__setitem__(apart, 1.0)),
        (IndexError, "index 4 is out of bounds", lambda: x.scatter_(0, apart[:, None], 1.0)),
        (IndexError, "shape of the mask", lambda: x[torch.ones(3, dtype=torch.bool)]),
        (IndexError, "could not be broadcast", lambda: x[[0, 1, 2], [0, 1]]),
        (IndexError, "must be long", lambda: x[torch.ones(1)]),
        (RuntimeError, "cannot be broadcast", lambda: x.__setitem__([0, 1], torch.ones(1, 3))),
        (RuntimeError, "do not match", lambda: x.__setitem__(x > 5, torch.ones(2))),
        (RuntimeError, "source must have shape", lambda: x.index_add_(0, torch.tensor([0]), x)),
        (RuntimeError, "picks 3 elements", lambda: x.masked_scatter_(x > 5, torch.ones(2))),
        (RuntimeError, "non-negative", lambda: (x[:, 0].long() - 2).bincount()),
        (RuntimeError, "too much to reflect", lambda: F.pad(x[None], (0, 0, 4, 0), "reflect")),
    ):
        with pytest.raises(error, match=words):
            call()
    assert x.flatten().tolist() == list(range(1, 9))


@on_ranks(3)
def test_a_diagonal_is_a_view(group):
    x = counting(group, (4, 4), Shard(0, (3, 0, 1)))
    x.diagonal().zero_()
    assert (x.trace().item(), x.sum().item()) == (0, 102)
    x = counting(group, (4, 4), Shard(0, repeat=2))
    diagonal = x.diagonal()
    assert x.fill_diagonal_(2) is x and diagonal.tolist() == [2] * 4
    with pytest.raises(RuntimeError, match="would not reach its base"):
        diagonal.zero_()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(6),
        lambda: nn.BatchNorm1d(6, momentum=None, affine=False),
        lambda: nn.InstanceNorm1d(6, affine=True, track_running_stats=True),
        lambda: nn.InstanceNorm1d(6),
        lambda: nn.GroupNorm(2, 6),
        lambda: nn.Sequential(nn.Conv1d(6, 4, 3), nn.PReLU(4), nn.MaxPool1d(2), nn.Dropout1d(0)),
        lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True),
    ],
    ids="batch cumulative instance plain_instance group convolution lstm transformer".split(),
)
@on_ranks(3, transports=["shm"])
def test_modules_train_as_in_one_process(group, make):
    x, first = numbers(5, 6, 4), make().double()
    is_norm = "Norm" in type(first).__name__
    for placement in placements_for(x.shape, 3) if is_norm else [Shard(0), Shard(0, (4, 0, 1))]:
        outcomes = []
        for given in (x, sharded(x, mesh_of(group), [placement])):
            module = copy.deepcopy(first)
            with warnings.catch_warnings(action="error", category=GatherWarning):
                ys = [module(given), module(given * 2), module.eval()(given)]
            ys = [whole(y[0] if isinstance(y, tuple) else y) for y in ys]
            if ys[0].requires_grad:
                sum((y * numbers(*y.shape)).sum() for y in ys).backward()
            outcomes.append([ys, module.state_dict(), [p.grad for p in module.parameters()]])
        assert_close(*outcomes)


@on_ranks(3)
def test_norms_move_only_statistics(group):
    x = counting(group, (6, 6, 100), Shard(0))
    with collectives(1) as trace:
        F.batch_norm(x, None, None, training=True)
    assert trace.received_bytes <= 2 * 3 * 6 * 8  # from two ranks, three doubles for each channel
    by_group = x.redistribute([Shard(1)])
    with collectives(0):
        F.group_norm(x, 2), F.instance_norm(x), F.group_norm(by_group, 3)
        F.batch_norm(by_group, None, None, training=True)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@on_ranks(3, 4, transports=["shm"])
def test_embedding_bag(group, mode):
    mesh, rng, table = mesh_of(group), random.Random(mode), numbers(6, 4)
    flat, starts = torch.tensor([5, 0, 2, 2, 1, 4, 5, 3]), torch.tensor([0, 3, 3, 7])
    for _ in range(8):
        index, offsets = rng.choice([(flat, starts), (flat.view(4, 2), None)])

        def bags(table, index, offsets=offsets):
            return F.embedding_bag(index, table, offsets, mode=mode, padding_idx=2)

        placements = [random_placements(rng, each.shape, mesh) for each in (table, index)]
        with warnings.catch_warnings(action="error", category=GatherWarning):
            compare(bags, [table, index], mesh, placements)


@pytest.mark.internals
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@on_ranks(3, 4, transports=["shm"])
def test_a_sharded_table_with_sparse_gradients_trains(group, kind):
    mesh, index = mesh_of(group), torch.tensor([[5, 0, 5], [1, 2, 0]])
    optimizers = torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD
    for cut in (Shard(0), Shard(1), Shard(0, repeat=2), Shard(0, [0] * (mesh.size(-1) - 1) + [6])):
        for optimizer in optimizers:
            plain = kind(6, 4, sparse=True, padding_idx=1).double()
            plan = {"weight": [Replicate()] * (mesh.ndim - 1) + [cut]}
            table = anyshard.shard_module(copy.deepcopy(plain), mesh, plan)
            rows = sharded(index, mesh, [Shard(0)] + [Replicate()] * (mesh.ndim - 1))
            for module, given in ((plain, index), (table, rows)):
                steps = optimizer(module.parameters(), lr=0.1)
                with warnings.catch_warnings(action="error", category=GatherWarning):
                    for _ in range(2):
                        steps.zero_grad()
                        module(given).square().sum().backward()
                        module(index[:1]).sum().backward()
                        steps.step()
            grad, expected = table.weight.grad, plain.weight.grad.coalesce()
            assert grad.is_sparse and grad.to_local().is_sparse and grad.shape == (6, 4)
            assert_close(whole(table.weight), plain.weight.data, check_stride=False)
            assert_close(grad.full_tensor(), expected)
            assert_close(whole(grad.coalesce().indices()), expected.indices())
            assert_close(whole(grad.coalesce().values()), expected.values())


@pytest.mark.internals
@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2, transports=EVERYWHERE)
def test_an_infinite_gradient_on_one_rank_skips_the_step_on_all(group, fused):
    weight = nn.Parameter(anyshard.distribute(on_device(torch.ones(3)), mesh_of(group), [Shard(0)]))
    optimizer = torch.optim.SGD([weight], lr=1, fused=fused)
    scaler = torch.amp.GradScaler(weight.device.type, init_scale=4)
    for factors, expected in (([1, 1, torch.inf], [1, 1, 1]), ([1, 2, 3.0], [0, -1, -2])):
        optimizer.zero_grad()
        scaler.scale((weight * on_device(torch.tensor(factors))).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (weight.tolist(), scaler.get_scale()) == (expected, 2)


@on_ranks(2)
def test_in_place_on_a_partial_keeps_its_aliases_right(group):
    p = anyshard.from_local(
        torch.tensor([1.0, -4.0]) + dist.get_rank(), mesh_of(group), [Partial()]
    )
    alias, one = p[1:], torch.ones(2)
    with collectives(0):
        p += 1
        p.mul_(2).sub_(one, alpha=2)
    assert (p.tolist(), alias.tolist(), p.placements) == ([6, -14], [-14], (Partial(),))
    assert F.relu(p, inplace=True) is p and alias.tolist() == [0]
    p[[1]] = 3.0
    assert (p.mul_(p).tolist(), alias.tolist()) == ([36, 9], [9])
    for call in (lambda p: p.add_(1), torch.relu_, lambda p: p.cumsum_(0), lambda p: p.mul_(p + 1)):
        compare(lambda p, call=call: call(p * 1), [numbers(3)], mesh_of(group), [[Partial()]])


@on_ranks(3)
def test_extreme_values_and_positions(group):
    factors = torch.tensor([1, 0, 1e30, 1e30, 1e30, 1e30]), torch.tensor([1, 1e-30, 1e30, 1e30])
    for values in factors:
        assert_close(whole(place(group, values, Shard(0)).cumprod(0)), values.cumprod(0))
    x = place(group, numbers(4, 5), Shard(0))
    assert not x.triu(2**63 - 1).any() and x.tril(2**63 - 1).equal(x)
    assert whole(F.pad(x, (0, 0, 1, 0), value=-0.0))[0].signbit().all()
    assert x.long().addbmm(x.long()[None], torch.eye(5).long()[None], beta=0.5).equal(x.long())


@on_ranks(3)
def test_what_torch_refuses_is_refused(group):
    x, index = numbers(4, 6), torch.tensor([[0, 1]])
    for message, call in {
        "floating point input": lambda x: F.group_norm(x.long().T, 2),
        "not torch.int64": lambda x: F.batch_norm(x.long(), None, None, training=True),
        "parameters of": lambda x: F.batch_norm(x, None, None, torch.ones(6), training=True),
        "a norm needs": lambda x: torch.linalg.vector_norm(x.long()),
        "no order": lambda x: x[:2].cdouble().amin(0),
        "BFloat16": lambda x: torch.linalg.ldl_factor(x[:2, :4].view(2, 2, 2).bfloat16()),
        "Long": lambda x: torch.linalg.eigvalsh(x[:2, :4].view(2, 2, 2).long()),
        "long tensor": lambda x: x.take(torch.ones(24, dtype=torch.bool)),
        "Long, Int": lambda x: F.embedding_bag(index[0], x, torch.tensor([0.5])),
        "takes no value": lambda x: F.pad(x.T, (1, 1), "reflect", 2),
        "add or multiply": lambda x: x.scatter(0, index, 1, reduce="max"),
    }.items():
        with pytest.raises(RuntimeError):
            call(x)
        with pytest.raises(RuntimeError, match=message), warnings.catch_warnings(action="ignore"):
            call(place(group, x, Shard(0)))


@on_ranks(3)
def test_autocast_goes_by_the_whole_call_in_gradients_too(group):
    x, mesh = torch.arange(-2.0, 8).view(2, 5), mesh_of(group)  # exact in bfloat16
    for call in (
        lambda x: torch.einsum("ij,ik->jk", x, x),  # a rank has one row, or none
        lambda x: F.mse_loss(x.bfloat16(), x.flip(1).bfloat16(), reduction="sum"),
        lambda x: F.prelu(x, x[0]),
        lambda x: torch.tensordot(x, x, torch.tensor([[1], [1]])),
    ):
        compare(torch.autocast(on_device(x).device.type)(call), [x], mesh, [[Shard(0)]])
