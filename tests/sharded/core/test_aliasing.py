"""Views, writes through them, and what is derived from a tensor that is written later."""

import copy
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import anyshard
from anyshard import Partial, Shard, ViewError
from pool import mesh_of, on_ranks
from sharding import compare, counting, placements_for, whole

pytestmark = pytest.mark.internals


@on_ranks(2)
def test_a_step_that_picks_one_index(group):
    for placement in placements_for((4, 2), 2):
        x = counting(group, (4, 2), placement)
        assert x[0:2:2].sum().item() == 3
        x[::4] = -1
        assert x.tolist() == [[-1, -1], [3, 4], [5, 6], [7, 8]]


@on_ranks(2)
def test_an_assignment_with_a_step_through_several_runs(group):
    x = counting(group, (8,), Shard(0, repeat=2))
    x[1::3] = torch.tensor([-1.0, -2, -3])
    assert x.tolist() == [1, -1, 3, 4, -2, 6, 7, -3]


@on_ranks(2)
def test_rows_with_a_step_are_joined_by_a_copy_that_knows_it(group):
    x = counting(group, (2, 6), Shard(1))
    with pytest.raises(ViewError):
        x[:, ::2].view(-1)
    flat = x[:, ::2].reshape(-1)  # a view in torch
    with pytest.raises(RuntimeError, match="would not reach its base"):
        flat.zero_()
    x.neg_()
    assert flat.tolist() == [-1, -3, -5, -7, -9, -11]


COPIES = {
    "a step": ((8,), Shard(0, repeat=2), lambda x: x[::2]),
    "expand": ((1, 4), Shard(0), lambda x: x.expand(3, 4)),
    "a row of expand": ((1, 4), Shard(0), lambda x: x[:, ::2].expand(3, 2)[1]),
    "an index": ((4, 2), Shard(0), lambda x: x[3]),
    "reshape": ((12,), Shard(0), lambda x: x.reshape(3, 4)),
    "a copy's view": ((12,), Shard(0), lambda x: x.reshape(3, 4).T[1:].detach()),
    "a copy's copy": ((12,), Shard(0), lambda x: x.reshape(3, 4)[2].view(2, 2)),
    "a Partial's diagonal": ((3, 3), Partial(), lambda x: x.diagonal()),
}
WRITES = [lambda x: x.mul_(2), lambda x: x.data.mul_(3), lambda x: x.to_local().neg_()]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", COPIES)
@on_ranks(2)
def test_a_copy_follows_its_base_as_a_view_would(group, name, mode):
    shape, placement, part = COPIES[name]
    with mode():
        x = counting(group, shape, placement)
        q = part(x)
        for write in WRITES[: 2 if mode is torch.inference_mode else 3]:
            write(x)
            assert q.tolist() == part(x.full_tensor()).tolist()
        for read in (
            whole,
            copy.deepcopy,
            lambda q: q + 0,
            anyshard.saving_pieces()(lambda q: pickle.loads(pickle.dumps(q))),
        ):
            x.mul_(2)
            assert whole(read(q)).tolist() == part(x.full_tensor()).tolist()
        with anyshard.trace() as trace:
            q.to_local()
        assert not trace.calls  # it is made again only after a write


@on_ranks(2)
def test_a_row_stays_readable_after_a_write_to_another(group):
    x = counting(group, (4, 2), Shard(0))
    row, kept = x[3], x[::2, 0].contiguous()
    x[0] = row
    assert (row.tolist(), x[0].tolist(), kept.tolist()) == ([7, 8], [7, 8], [1, 5])


@on_ranks(2)
def test_a_copy_of_a_parameter_serves_many_steps(group):
    x = counting(group, (8,), Shard(0, repeat=2)).requires_grad_()
    q = x[::2]
    for _ in range(2):
        q.square().sum().backward()
        x.data.sub_(x.grad, alpha=0.25)
        x.grad = None
    assert x.tolist() == [0.25, 2, 0.75, 4, 1.25, 6, 1.75, 8]


@on_ranks(2)
def test_a_copy_that_gains_a_gradient_when_it_is_made_again(group):
    x, scale = counting(group, (12,), Shard(0)), torch.tensor(2.0, requires_grad=True)
    rows = x.reshape(3, 4)
    x.mul_(scale)
    F.linear(rows, torch.ones(1, 4, requires_grad=True)).sum().backward()
    assert scale.grad.item() == 78


@on_ranks(2)
def test_writes_to_a_view_whose_base_has_just_gained_a_gradient(group):
    def write(y):
        x = torch.zeros_like(y.detach())
        top, rest = x[:1], x[1:]
        top[:] = y[1:2]
        top *= 2
        rest[:1] = y[:1]
        return x

    compare(write, [torch.ones(3, 2).double()], mesh_of(group), [[Shard(1)]])


@on_ranks(2)
def test_a_reduction_is_forgotten_after_any_write(group):
    for write in (*WRITES, lambda p: p.data[:1].mul_(2), lambda p: p.view(-1).data.mul_(2)):
        p = counting(group, (2, 2), Shard(0)).sum(0)
        view = p[None]
        assert (p.abs().tolist(), view.abs().tolist()) == ([4, 6], [[4, 6]])
        write(p)
        assert p.abs().tolist() == view.abs().tolist()[0] == p.full_tensor().abs().tolist()
        assert p.tolist() != [4, 6]


@on_ranks(2)
def test_a_source_may_overlap_its_target(group):
    x = counting(group, (4, 2, 2), Shard(2, (2, 0)))
    x[1, 0:1] += 1
    assert x[1].tolist() == [[6, 7], [7, 8]]
    x = counting(group, (4, 2), Shard(1, (2, 0)))
    x[1:] += x[:-1]  # torch refuses this, and would do so here on the first rank alone
    assert x[:, 0].tolist() == [1, 4, 8, 12]
    with pytest.raises(RuntimeError, match="one memory location"):
        x[:1].expand(3, 2).normal_()


@on_ranks(2)
def test_a_second_derivative_through_a_write_to_an_empty_view(group):
    x = counting(group, (2,), Shard(0)).requires_grad_()
    v = (x * 1)[:1]
    v.mul_(2)
    (g,) = torch.autograd.grad(v.sum() ** 2, x, create_graph=True)
    (g * g).sum().backward()
    assert x.grad.tolist() == [128, 0]


@pytest.mark.parametrize(
    "take",
    [
        lambda y: y[0],
        lambda y: anyshard.from_local(y.to_local(), y.device_mesh, y.placements),
        lambda y: y[:, None].t_(),
    ],
    ids=["a copy", "a piece", "a view reshaped in place"],
)
@on_ranks(2)
def test_a_second_derivative_after_a_write_to_an_empty_base(group, take):
    x = counting(group, (1,), Shard(0)).requires_grad_()
    y = (x + 1) * 1
    v = take(y)
    y.mul_(2)
    (g,) = torch.autograd.grad(v.sum() ** 2, x, create_graph=True)
    (g * g).sum().backward()
    assert (g.tolist(), x.grad.tolist()) == ([16], [256])


@on_ranks(2)
def test_the_differences_along_an_empty_dimension_are_the_tensor_itself(group):
    for x in (torch.zeros(0, 2), counting(group, (0, 2), Shard(0))):
        assert x.diff(dim=0) is x and x.diff(0, dim=0) is not x


@pytest.mark.parametrize("view", [torch.t, lambda x: x.view(3, 2, 2).diagonal(0, 0, 2)])
@on_ranks(2)
def test_a_write_to_the_contiguous_copy_of_a_result_that_is_saved(group, view):
    def written(x):
        return view(x).tanh().contiguous().mul_(2)

    for placement in (Shard(0), Shard(1), Shard(1, repeat=2)):
        compare(written, [torch.randn(3, 4).double()], mesh_of(group), [[placement]])


@on_ranks(3)
def test_adding_a_partial_through_a_view(group):
    def add(x, p):
        v = x.clone()
        v[:] += p
        return v * v

    operands = [torch.arange(1.0, 4).double(), torch.tensor(5.0).double()]
    compare(add, operands, mesh_of(group), [[Shard(0, (0, 3, 0))], [Partial()]])


READERS = {
    "log_softmax": lambda y: y.log_softmax(0)[0],
    "softmax": lambda y: y.softmax(0)[0],
    "cross_entropy": lambda y: F.cross_entropy(y, torch.tensor(3)),
}


@pytest.mark.parametrize("length", [5, 600_000])  # the large one's memory is not torch's own
@pytest.mark.parametrize("name", READERS)
@on_ranks(2)
def test_logits_may_be_overwritten_before_backward(group, name, length):
    def overwritten(x):
        loss = READERS[name](x)
        x.zero_()
        return loss

    compare(overwritten, [torch.randn(length).double()], mesh_of(group), [[Shard(0)]])


@on_ranks(2)
def test_a_result_is_no_view_and_is_guarded_as_in_torch(group):
    x = counting(group, (2, 4), Shard(1))
    y, weight = x.log_softmax(1), torch.tensor(2.0, requires_grad=True)
    y[:] -= weight
    y.sum().backward()
    assert_close(weight.grad, torch.tensor(-8.0))
    y = x.requires_grad_().softmax(1)
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@on_ranks(2)
def test_a_write_that_no_version_counter_sees(group, mode):
    with mode():
        for piece_of in (lambda x: x.to_local().data, lambda x: x.to_local().numpy()):
            for is_early in (False, True):
                total = counting(group, (4,), Shard(0)).sum(0, True)
                base = counting(group, (4, 1), Shard(0))
                row, pieces = base[0], [piece_of(x) for x in (total, base) if is_early]
                assert (total.item(), row.item()) == (10, 1)
                if group.rank() == 0:
                    for piece in pieces or map(piece_of, (total, base)):
                        piece += 5
                assert (total.item(), row.item()) == (15, 6)


@pytest.mark.filterwarnings("ignore::anyshard.GatherWarning")
@on_ranks(2)
def test_an_operator_without_a_rule_writes_to_two_views(group):
    @torch.library.custom_op("anyshard_tests::fill_both", mutates_args=("a", "b"))
    def fill_both(a: torch.Tensor, b: torch.Tensor) -> None:
        a.fill_(1)
        b.fill_(2)

    for dim in (0, 1):
        x = counting(group, (2, 4), Shard(dim))
        fill_both(x[:, :2], x[:, 2:])
        assert x.tolist() == [[1, 1, 2, 2]] * 2


@on_ranks(3)
def test_a_view_that_is_transposed_and_written_in_place(group):
    def written(x):
        v = (x * 1)[:, None, 0:2:2, None]
        v.transpose_(0, -1)
        return v.mul_(v.clone())

    compare(written, [torch.randn(2, 1).double()], mesh_of(group), [[Shard(1, (0, 1, 0))]])


@on_ranks(3)
def test_the_result_of_attention_may_be_written(group):
    def written(x):
        y = F.scaled_dot_product_attention(x, x, x)
        # From torch 2.14 on, its own result of three dimensions takes no write.
        return y.add_(1) if isinstance(y, anyshard.ShardedTensor) else y + 1

    compare(written, [torch.randn(4, 6, 3).double()], mesh_of(group), [[Shard(1)]])


@pytest.mark.parametrize("view", [lambda x: x[1:], torch.t], ids=["slice", "t"])
@on_ranks(2, transports=["shm"])
def test_a_long_chain_of_views_takes_little_memory(group, view):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    leaf, plain = counting(group, (4000, 2), Shard(0)).requires_grad_(), torch.ones(4000, 2)
    x, before = leaf * 1, resident()
    for _ in range(3000):
        x, plain = view(x), view(plain)
    assert resident() - before < 64 << 20
    x.mul_(2).sum().backward()
    assert leaf.grad.sum().item() == 2 * plain.numel()
