import copy
import itertools
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import placement_types as theirs

from anyshard import Layout, Partial, Replicate, Shard, ViewError
from layouts import layouts, numbered, ranks_of


def owners(layout):
    """Each element's rank, on a mesh where every element has one."""
    labels = torch.full((math.prod(layout.shape),), -1)
    for rank in ranks_of(layout):
        labels[layout.take(numbered(layout.shape), rank).flatten()] = rank
    return labels


def lengths(layout, dim):
    return [layout.local_shape(rank)[dim] for rank in ranks_of(layout)]


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        (Shard(0), "00001111"),
        (Shard(-1, (5, 3)), "00000111"),
        (Shard(0, (8, 0)), "00000000"),
        (Shard(0, (2, 2), repeat=2), "00110011"),
        (Shard(0, (2, 2, 1, 1, 1, 1)), "00110101"),
        (Shard(0, (2, 4, 2, 0)), "00111100"),
        (Shard(0, (3, 1), unit=2), "00000011"),
        (Shard(0, repeat=2), "00110011"),
    ],
)
def test_owners(placement, expected):
    assert "".join(map(str, owners(Layout((8,), (2,), [placement])).tolist())) == expected


def test_units_are_dealt_evenly():
    assert lengths(Layout((10,), (4,), [Shard(0)]), 0) == [3, 3, 3, 1]
    assert lengths(Layout((10,), (4,), [Shard(0, unit=1)]), 0) == [3, 3, 2, 2]
    qkv = Layout((2304,), (5,), [Shard(0, repeat=3, unit=64)])
    assert qkv.placements == (Shard(0, (192, 192, 128, 128, 128), 3),)
    nested = Layout((14,), (2, 3), [Shard(0, unit=2)] * 2)
    assert lengths(nested, 0) == [4, 2, 2, 2, 2, 2]
    thirds = Layout((12,), (2, 2), [Shard(0), Shard(0, repeat=3)])
    assert owners(thirds).tolist() == [0, 0, 1, 1, 0, 1, 2, 3, 2, 2, 3, 3]


def their_placements(ndim):
    dims = st.integers(0, ndim - 1)
    strided = st.builds(theirs._StridedShard, dims, split_factor=st.integers(1, 4))
    return st.one_of(dims.map(theirs.Shard), strided, st.just(theirs.Replicate()))


@settings(max_examples=400)
@given(st.data(), st.lists(st.integers(0, 50), min_size=1, max_size=2))
def test_pieces_are_dtensors(data, shape):
    mesh = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    placements = [data.draw(their_placements(len(shape))) for _ in mesh]
    layout = Layout(shape, mesh, placements)
    for rank, coordinates in enumerate(itertools.product(*map(range, mesh))):
        piece = numbered(shape)
        for placement, ranks, at in zip(placements, mesh, coordinates, strict=True):
            if not placement.is_replicate():
                piece = placement._split_tensor(piece, ranks, with_padding=False)[0][at]
        assert layout.local_shape(rank) == piece.shape
        assert torch.equal(layout.take(numbered(shape), rank), piece)


@settings(max_examples=200)
@given(layouts())
def test_a_layout_is_a_value(layout):
    again = Layout(layout.shape, layout.mesh_shape, layout.placements)
    names = {"Layout": Layout, "Shard": Shard, "Replicate": Replicate, "Partial": Partial}
    for other in (
        again,
        pickle.loads(pickle.dumps(layout)),
        copy.deepcopy(layout),
        eval(repr(layout), names),
    ):
        assert other == layout and hash(other) == hash(layout)
    assert pickle.loads(pickle.dumps(layout.placements)) == layout.placements


def test_equality_is_by_canonical_runs():
    def of(placement):
        return Layout((6,), (2,), [placement])

    assert of(Shard(0, (1, 1, 2, 1, 1, 0))).placements == (Shard(0, (1, 1, 1, 0), 2),)
    assert of(Shard(0, (1, 0, 2, 3))).placements == (Shard(0),)
    assert of(theirs.Partial("max")) == of(Partial(dist.ReduceOp.MAX)) != of(Partial())
    assert of(Shard(0, (4, 2))) != of(Shard(0)) != of(Replicate())
    for value, name in [(of(Replicate()), "shape"), (Shard(0), "dim"), (Partial(), "op")]:
        with pytest.raises(AttributeError):
            setattr(value, name, 1)


def test_take_is_differentiable_and_its_partial_pieces_reduce_to_the_whole():
    full = torch.tensor([1.0, float("inf"), 3.0, 4.0], requires_grad=True)
    layout = Layout((4,), (2, 2), [Partial(), Shard(0, repeat=2)])
    assert [layout.take(full, rank).tolist() for rank in (0, 3)] == [[1, 3], [0, 0]]
    layout.take(full, 0).sum().backward()
    assert full.grad.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Layout((8,), (2,), [Shard(0, (5, 4))]), ValueError, "cover 9 .* length is 8"),
        (lambda: Layout((8,), (2,), [Shard(0, (5, 2, 1))]), ValueError, "3 sizes .* 2 ranks"),
        (lambda: Layout((8,), (2,), [Shard(0, unit=3)]), ValueError, "8, is not a multiple of .* 3"),
        (lambda: Layout((8,), (2,), [Shard(0, repeat=3)]), ValueError, "multiple of repeat = 3"),
        (lambda: Layout((6,), (2, 2), [Shard(0), Shard(0, unit=2)]), ValueError, "at 3, inside .* 2"),
        (lambda: Layout((8,), (2,), [Shard(1)]), IndexError, r"dim 1, but the shape is \(8,\)"),
        (lambda: Layout((8,), (2, 2), [Shard(0)]), ValueError, "needs 2 placements.*got 1"),
        (lambda: Layout((8,), (2,), Shard(0)), TypeError, "sequence"),
        (lambda: Layout((8,), (2,), ["Shard(0)"]), TypeError, "a placement is"),
        (lambda: Layout((-1,), (2,), [Shard(0)]), ValueError, "0 or more, but is -1"),
        (lambda: Layout((8,), (0,), [Shard(0)]), ValueError, "1 or more, but is 0"),
        (lambda: Layout((2**40, 2**40), (2,), [Shard(0)]), ValueError, "64 bits"),
        (lambda: Layout((8,), (2,), [theirs._MaskPartial()]), ValueError, "Reduce them first"),
        (lambda: Shard(0, (9, -1)), ValueError, "is -1"),
        (lambda: Shard(0.0), TypeError, "must be an int"),
        (lambda: Shard(0, repeat=0), ValueError, "repeat"),
        (lambda: Partial("prod"), ValueError, "prod"),
        (lambda: Layout((8,), (2,), [Shard(0)]).local_shape(2), IndexError, "rank 2"),
        (lambda: Layout((8,), (2,), [Shard(0)]).take(torch.ones(4), 0), ValueError, r"has \(4,\)"),
        (lambda: Layout((8,), (2,), [Shard(0)]).view(3, -1), RuntimeError, "invalid for .* 8"),
        (lambda: Layout((8,), (2,), [Shard(0)]).view(-1, -1), RuntimeError, "only one"),
        (lambda: Layout((0,), (2,), [Shard(0)]).view(0, -1), RuntimeError, "any length"),
    ],
)  # fmt: skip
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_flattening_a_column_shard_moves_nothing():
    flat = Layout((2, 4), (2,), [Shard(1)]).view(8)
    assert flat.take(torch.arange(8), rank=0).tolist() == [0, 1, 4, 5]


@pytest.mark.parametrize(
    ("shape", "ranks", "dim", "view"),
    [
        ((8, 4, 8, 4), 4, 1, (1024,)),
        ((2, 3, 4), 2, 1, (6, 4)),
        ((6, 252), 6, 0, (-1,)),
        ((6, 252), 6, 1, (-1,)),
        ((2**20, 2**20), 4096, 1, (-1,)),
    ],
)
def test_a_view_and_back(shape, ranks, dim, view):
    layout = Layout(shape, (ranks,), [Shard(dim)])
    assert math.prod(layout.view(view).local_shape(1)) == math.prod(layout.local_shape(1))
    assert layout.view(view).view(*shape) == layout


@pytest.mark.parametrize("batch", [4, 0])
def test_twelve_heads_on_five_ranks(batch):
    heads = Layout((batch, 768), (5,), [Shard(1, unit=64)]).view(batch, 12, 64)
    assert lengths(heads, 1) == [3, 3, 2, 2, 2]


@pytest.mark.parametrize(
    ("shape", "ranks", "placement", "view", "message"),
    [
        ((4, 768), 5, Shard(1), (4, 12, 64), "boundary at 154 is inside .* of 64.*unit=64"),
        ((6,), 2, Shard(0, (2, 1), 2), (3, 2), "boundary at 3 is inside .* of 2"),
        ((12,), 2, Shard(0), (3, 4), "boundary at 6 is inside a row"),
        ((128,), 4, Shard(0), (2, 64), r"mesh of more dimensions, \(2, 2\)"),
        ((1,), 2, Shard(0), (), "scalar"),
    ],
)
def test_a_refused_view_says_why(shape, ranks, placement, view, message):
    with pytest.raises(ViewError, match=message):
        Layout(shape, (ranks,), [placement]).view(view)


@pytest.mark.parametrize(
    ("shape", "mesh", "placements", "view", "expected"),
    [
        ((6,), (2,), [Shard(0, (1, 1, 2, 1, 1, 0))], (2, 3), [Shard(1, (1, 1, 1, 0))]),
        ((8,), (2, 2), [Shard(0)] * 2, (2, 4), [Shard(0), Shard(1)]),
        ((8,), (2, 2), [Partial("max"), Replicate()], (2, 1, 4), [Partial("max"), Replicate()]),
        ((1, 1, 6), (2,), [Shard(1)], (1, 1, 2, 3), [Shard(1)]),
        ((2, 3), (2,), [Shard(1, (0, 3))], (2, 1, 3), [Shard(2, (0, 3))]),
        ((2, 6), (1,), [Shard(1)], (2, 2, 3), [Shard(1)]),
        ((2, 3), (2,), [Shard(1, (3, 0))], (6,), [Shard(0, (6, 0))]),
        ((1,), (1,), [Shard(0)], (), [Replicate()]),
        ((0, 768), (5,), [Shard(1)], (0, 12, 64), [Shard(0)]),
        ((4, 0), (2,), [Shard(0)], (7, 0), [Shard(1)]),
        ((0, 2, 0), (2,), [Shard(2)], (0, 1, 2, 0), [Shard(3)]),
    ],
)
def test_where_a_view_lands(shape, mesh, placements, view, expected):
    assert list(Layout(shape, mesh, placements).view(view).placements) == expected


def shapes_of(numel):
    divisors = [n for n in range(1, numel + 1) if numel % n == 0]
    every = (s for ndim in (1, 2, 3) for s in itertools.product(divisors, repeat=ndim))
    return [shape for shape in every if math.prod(shape) == numel]


def varying_dims(labels):
    return [d for d in range(labels.dim()) if (labels != labels.narrow(d, 0, 1)).any()]


@pytest.mark.parametrize("numel", [1, 2, 4, 6, 8, 9, pytest.param(12, marks=pytest.mark.long)])
def test_every_small_view_against_brute_force(numel):
    for shape in shapes_of(numel):
        for dim, length in enumerate(shape):
            if length == 12 and len(shape) > 1:
                continue  # the same 4,096 labellings as for (12,)
            for labels in itertools.product((0, 1), repeat=length):
                sizes = [size for label in labels for size in (1 - label, label)]
                layout = Layout(shape, (2,), [Shard(dim, sizes)])
                along = torch.tensor(labels).view(
                    [n if d == dim else 1 for d, n in enumerate(shape)]
                )
                flat = along.expand(shape).flatten()
                for view in (
                    shapes_of(numel) if length < 12 else [(2, 6), (3, 4), (4, 3), (6, 2), (2, 2, 3)]
                ):
                    if len(varying_dims(flat.view(view))) <= 1:
                        assert torch.equal(owners(layout.view(view)), flat)
                    else:
                        with pytest.raises(ViewError):
                            layout.view(view)


@settings(max_examples=300)
@given(layouts(), st.data())
def test_a_legal_view_is_a_view_of_every_piece_and_the_rest_are_refused(layout, data):
    numel, full = math.prod(layout.shape), numbered(layout.shape)
    view, rest = [], numel
    for _ in range(data.draw(st.integers(0, 3))):
        view.append(data.draw(st.sampled_from([n for n in range(1, 25) if rest % n == 0])))
        rest //= view[-1]
    view.insert(data.draw(st.integers(0, len(view))), rest)
    alone = [Layout(layout.shape, (n,), [Shard(cut.dim, cut.runs.sizes(), cut.runs.repeat)])
             for n, cut in zip(layout.mesh_shape, layout._cuts, strict=True) if cut]  # fmt: skip
    if numel and any(len(varying_dims(owners(each).view(view))) > 1 for each in alone):
        with pytest.raises(ViewError):
            layout.view(view)
        return
    viewed = layout.view(view)
    for rank in ranks_of(layout):
        piece = layout.take(full, rank).view(viewed.local_shape(rank))
        assert torch.equal(piece, viewed.take(full.view(view), rank))


@pytest.mark.parametrize(
    ("length", "shard", "expected"),
    [
        (768, Shard(0, unit=64, shares=(2, 1, 1)), [384, 192, 192]),
        (10, Shard(0, shares=(2, 1, 1)), [5, 3, 2]),
        (10, Shard(0, shares=[0, 0.25, 0.75]), [0, 3, 7]),
        (14, Shard(0, repeat=2, shares=(1, 1, 5)), [2, 2, 10]),
        (2**62 + 1, Shard(0, shares=(1, 0, 1)), [2**61 + 1, 0, 2**61]),
    ],
)
def test_shares(length, shard, expected):
    layout = pickle.loads(
        pickle.dumps(Layout((length,), (3,), [pickle.loads(pickle.dumps(shard))]))
    )
    assert [layout.local_shape(rank)[0] for rank in range(3)] == expected


@given(st.integers(0, 1000), st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any))
def test_shares_go_by_largest_remainder(length, shares):
    counts, remainders = zip(
        *(divmod(length * share, sum(shares)) for share in shares), strict=True
    )
    favoured = sorted(range(len(shares)), key=lambda rank: -remainders[rank])[
        : length - sum(counts)
    ]
    sizes = [count + (rank in favoured) for rank, count in enumerate(counts)]
    mesh = (len(shares),)
    assert Layout((length,), mesh, [Shard(0, shares=shares)]) == Layout(
        (length,), mesh, [Shard(0, sizes)]
    )


def test_shares_deal_each_piece_of_an_earlier_cut():
    layout = Layout((12,), (2, 2), [Shard(0, (8, 4)), Shard(0, shares=(3, 1))])
    assert [layout.local_shape(rank)[0] for rank in range(4)] == [6, 2, 3, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": (1, 3), "shares": (1, 1)}, "sizes or shares"),
        ({"shares": (1, 1, 1)}, "3 shares for 2 ranks"),
        ({"shares": (0, 0)}, "not all 0"),
        ({"shares": (1, -1)}, "0 or more"),
        ({"shares": (1, math.nan)}, "finite"),
        ({"shares": "12"}, "sequence of numbers"),
    ],
)
def test_bad_shares(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Layout((4,), (2,), [Shard(0, **options)])
