import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
from anyshard import Layout, Partial, Shard
from anyshard._layouts.plan import Plan
from layouts import held, layouts, numbered, ranks_of


def carry_out(source, target, pieces):
    plans = [Plan(source, target, rank) for rank in ranks_of(source)]
    mail = {}
    for rank, plan in enumerate(plans):
        parts = (
            plan.native.pack(pieces[rank]).split(list(plan.sends.values())) if plan.sends else []
        )
        mail |= {(rank, peer): part for peer, part in zip(plan.sends, parts, strict=True)}
    results = []
    for rank, plan in enumerate(plans):
        parts = [mail.pop((peer, rank)) for peer in plan.receives]
        assert [len(part) for part in parts] == list(plan.receives.values())
        results.append(
            plan.native.unpack(pieces[rank], torch.cat([pieces[rank].flatten()[:0], *parts]))
        )
    assert not mail
    return plans, results


@settings(max_examples=100)
@given(layouts(ops=()), st.data(), st.sampled_from([torch.clone, oracle.scrambled]))
def test_a_rank_receives_exactly_what_it_lacks(kernels, source, data, arrange):
    target = data.draw(layouts(source.shape, source.mesh_shape, ops=()))
    full = numbered(source.shape).to(
        data.draw(st.sampled_from([torch.int16, torch.float32, torch.cdouble]))
    )
    pieces = [arrange(source.take(full, rank)) for rank in ranks_of(source)]
    plans, results = carry_out(source, target, pieces)
    for rank, (plan, result) in enumerate(zip(plans, results, strict=True)):
        assert torch.equal(result, target.take(full, rank))
        lacks = ~torch.isin(held(target, rank), held(source, rank))
        assert sum(plan.receives.values()) == lacks.sum()


def value_of(layout, pieces):
    """Partials reduce in mesh order. Checks that replicas agree."""
    wholes = torch.zeros(len(pieces), numbered(layout.shape).numel(), dtype=torch.float64)
    for rank, piece in enumerate(pieces):
        wholes[rank, held(layout, rank).flatten()] = piece.flatten()
    wholes = wholes.view(*layout.mesh_shape, wholes.shape[1])
    for placement in layout.placements:
        if isinstance(placement, Shard | Partial):
            wholes = oracle.reduce(list(wholes), getattr(placement, "op", "sum"))
        else:
            torch.testing.assert_close(wholes, wholes[:1].expand_as(wholes))
            wholes = wholes[0]
    return wholes


@settings(max_examples=250)
@given(layouts(), st.data())
def test_partials_keep_their_value(source, data):
    target = data.draw(layouts(source.shape, source.mesh_shape))
    terms, pieces = {}, []
    for rank in ranks_of(source):
        along = zip(source._coordinates(rank), source.placements, strict=True)
        key = tuple(at for at, placement in along if isinstance(placement, Partial))
        term = terms.setdefault(key, torch.randn(source.shape, dtype=torch.float64))
        pieces.append(term.flatten()[held(source, rank)])
    _, results = carry_out(source, target, pieces)
    torch.testing.assert_close(value_of(target, results), value_of(source, pieces))


def test_a_plan_for_a_trillion_elements():
    rows, columns = (Layout((2**20, 2**20), (4096,), [Shard(dim)]) for dim in (0, 1))
    for source, target in [(rows, columns), (rows.view(-1), columns.view(-1))]:
        plan = Plan(source, target, 5)
        assert plan.sends == plan.receives == {peer: 256 * 256 for peer in range(4096) if peer != 5}


def test_a_piece_of_the_wrong_shape_is_refused():
    plan = Plan(*(Layout((4, 4), (2,), [Shard(dim)]) for dim in (0, 1)), 0)
    with pytest.raises(ValueError, match=r"\[2, 4\], but it has \[4, 2\]"):
        plan.native.pack(torch.ones(4, 2))
    with pytest.raises(ValueError, match="brings 4 elements"):
        plan.native.unpack(torch.ones(2, 4), torch.ones(3))
