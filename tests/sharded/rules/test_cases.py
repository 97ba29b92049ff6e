"""Small inputs that trip sharded tensors. Those on plain collectives are in test_comm.py."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import anyshard
from anyshard import Partial, Replicate, Shard, ViewError
from layouts import numbered
from pool import mesh_of, on_ranks
from sharding import compare


def arange(group, shape, placement):
    mesh = dist.DeviceMesh.from_group(group, "cpu")
    return anyshard.distribute(numbered(shape).float(), mesh, [placement])


@on_ranks(4)
def test_statistics_with_an_empty_rank(group):
    x = arange(group, (5,), Shard(0)).requires_grad_()
    assert [x.mean().item(), x.amax().item(), x.var().item()] == [2, 4, 2.5]
    x.mean().backward()
    assert x.grad.sharding == x.sharding
    assert_close(x.grad.full_tensor(), torch.full((5,), 0.2))


@on_ranks(2)
def test_ragged_pieces(group):
    piece = torch.tensor([[0, 1, 2], [3]][dist.get_rank()])
    assert anyshard.from_local(piece, mesh_of(group), [Shard(0)]).tolist() == [0, 1, 2, 3]


@on_ranks(2)
def test_a_boundary_inside_a_row(group):
    x = arange(group, (12,), Shard(0))
    with anyshard.trace() as trace, pytest.raises(ViewError, match="boundary at 6 is inside a row"):
        x.view(3, 4)
    assert not trace.calls
    assert x.reshape(3, 4).tolist() == numbered((3, 4)).tolist()
    assert x.reshape(3, 4).placements == (Shard(0),)


@on_ranks(3)
def test_linear_on_an_uneven_sequence(group):
    x, weight = arange(group, (2, 7, 4), Shard(1)), torch.ones(5, 4, requires_grad=True)
    with anyshard.trace() as trace:
        y = F.linear(x, weight)
    assert (trace.calls, y.placements) == ([], (Shard(1),))
    y.sum().backward()
    assert weight.grad.tolist() == [[364, 378, 392, 406]] * 5


@on_ranks(2)
def test_a_write_through_a_flat_view(group):
    x = arange(group, (2, 4), Shard(1))
    x.view(-1).zero_()
    assert x.tolist() == [[0] * 4] * 2


@on_ranks(2)
def test_squeezing_the_sharded_dimension(group):
    x = arange(group, (1, 3), Shard(0))
    assert x.squeeze(0).tolist() == [0, 1, 2]
    x.squeeze_(0)
    assert (x.shape, x.tolist()) == ((3,), [0, 1, 2])


@on_ranks(2)
def test_a_partial_is_reduced_before_anything_but_a_sum(group):
    p = anyshard.from_local(torch.tensor(1.0 + dist.get_rank()), mesh_of(group), [Partial()])
    assert ((p + 1).item(), p.clamp(max=2).item()) == (4, 2)
    assert (p.add_(1).mul_(2) + 1).item() == 9  # and what it remembered of its reduction is gone


@on_ranks(2)
def test_two_lookups_in_one_table(group):
    table = arange(group, (4, 1), Shard(0))
    first, second = (F.embedding(torch.tensor(index), table) for index in ([3, 0], [[1, 2, 3]]))
    assert second.tolist() == [[[1], [2], [3]]]
    assert first.tolist() == first.redistribute([Replicate()]).tolist() == [[3], [0]]


@on_ranks(2)
def test_rows_pair_by_global_index(group):
    a, b = (arange(group, (2, 3), Shard(0, sizes)) for sizes in ((0, 2), (1, 1)))
    assert (a + b).tolist() == [[0, 2, 4], [6, 8, 10]]


@on_ranks(3)
def test_local_map_keeps_an_uneven_shape(group):
    y = anyshard.local_map(torch.sin, [Shard(0)])(arange(group, (5, 2), Shard(0)))
    assert y.shape == (5, 2)
    assert_close(y.full_tensor(), numbered((5, 2)).sin())


@on_ranks(3)
def test_a_write_reaches_the_base_or_raises(group):
    refused = []
    for placement in (Shard(0), Shard(0, repeat=2), Shard(1), Partial(), Replicate()):
        refused.append("")
        for part in (
            lambda x: x[2], lambda x: x[::2], lambda x: x[1:4].T, lambda x: x[:1].squeeze(0),
            lambda x: x[:1].expand(1, 2), lambda x: x.unbind(1)[0], lambda x: x[4][1:],
            lambda x: x.diagonal(), lambda x: x.flatten()[3:], lambda x: x.reshape(3, 4),
        ):  # fmt: skip
            x, expected = arange(group, (6, 2), placement), numbered((6, 2)).float()
            part(expected).fill_(-1)
            try:
                part(x).fill_(-1)
            except RuntimeError as error:
                assert "would not reach its base" in str(error)
                refused[-1] += "x"
            else:
                assert x.tolist() == expected.tolist()
                refused[-1] += "."
    assert refused == ["x..x..x...", "xx.x..x..x", ".....x....", "..........", ".........."]


@on_ranks(3)
def test_an_index_out_of_range_raises_on_every_rank(group):
    x = arange(group, (2, 5), Shard(1))
    with pytest.raises(IndexError, match="5"):
        x.gather(1, torch.tensor([[5]]))
    with pytest.raises(IndexError):
        F.cross_entropy(x, torch.tensor([0, 5]))
    with anyshard.trace() as trace, pytest.raises(RuntimeError, match="Size does not match"):
        x.gather(1, torch.zeros(3, 1, dtype=torch.int64))
    assert not trace.calls


@on_ranks(2)
def test_the_second_derivative_of_a_norm_where_a_piece_is_zero(group):
    x = anyshard.distribute(torch.tensor([1.0, 2, 0, 0]), mesh_of(group), [Shard(0)])
    (g,) = torch.autograd.grad(torch.linalg.vector_norm(x.requires_grad_()), x, create_graph=True)
    (g * torch.tensor([1, 4, 9, 16])).sum().backward()
    assert x.grad.tolist()[2:] == pytest.approx([4.025, 7.155], abs=1e-3)


@on_ranks(3, 4)
def test_every_norm_and_std_where_a_piece_is_zero(group):
    full, mesh = torch.tensor([1.0, -2, 0, 0, 3, -2]).double(), mesh_of(group)
    for measure in (torch.std, *(lambda x, p=p: x.norm(p) for p in (1, 2, 3))):

        def slope(x, measure=measure):
            return torch.autograd.grad(measure(x), x, create_graph=True)[0]

        placements = [Shard(0, (2, 2, 2))] if mesh.ndim == 1 else [Shard(0, (4, 2)), Shard(0)]
        compare(slope, [full], mesh, [placements])


@on_ranks(2)
def test_an_empty_operand_that_needs_a_gradient(group):
    x, empty = arange(group, (4, 2), Shard(0)), torch.empty(0, 2, requires_grad=True)
    for y in (x.scatter_add(0, empty.long(), empty), torch.cat([x, empty.view(0)])):
        assert y.tolist() == x.tolist()
        assert torch.autograd.grad(y.sum(), empty)[0].shape == (0, 2)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@on_ranks(2)
def test_a_loss_over_no_classes(group, reduction):
    def loss(x, target):
        return F.cross_entropy(x, target, reduction=reduction)

    for dim in (0, 1):
        compare(loss, [torch.empty(3, 0)] * 2, mesh_of(group), [[Shard(dim)], None])


@pytest.mark.parametrize("order", [-0.5, -1, -2])
@on_ranks(3, transports=["shm"])
def test_the_second_derivative_of_a_negative_norm_where_a_rank_has_nothing(group, order):
    def slope(x):
        return torch.autograd.grad(torch.linalg.vector_norm(x, order), x, create_graph=True)[0]

    x = torch.tensor([1, -2, 3], dtype=torch.float64)
    compare(slope, [x], mesh_of(group), [[Shard(0, (2, 0, 1))]])


@on_ranks(2, transports=["shm"])
def test_multi_margin_loss_of_plain_scores_and_sharded_targets(group):
    operands = [torch.randn(3, 4), torch.tensor([0, 3, 1])]
    compare(F.multi_margin_loss, operands, mesh_of(group), [None, [Shard(0)]])


@on_ranks(2, transports=["shm"])
def test_to_drop_everything_gives_zeros_of_any_dtype(group):
    x = arange(group, (3,), Shard(0)).long()
    assert F.dropout(x, 1.0).tolist() == [0, 0, 0]
