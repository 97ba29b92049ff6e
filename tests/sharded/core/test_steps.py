"""What the rules decide. A rule is a pure function, so none of this needs a process group."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

from anyshard import _C, Layout, NoRuleError, Partial, Replicate, Shard, ShardedTensor, ViewError
from anyshard._sharded.core.mesh import Mesh
from anyshard._sharded.core.spec import spec_of
from anyshard._sharded.core.step import Kind, Operand
from anyshard._sharded.rules.engine.selection import step_for
from layouts import layouts

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
T = torch.Tensor
sdpa = F.scaled_dot_product_attention


def f(*shape, dtype=torch.float64):
    return torch.linspace(-2, 3, math.prod(shape)).sin().view(shape).to(dtype)


def decide(func, args, kwargs, placed, rank=0):
    """`placed` has a Layout for each tensor in the arguments."""
    mesh = Mesh(placed[0].mesh_shape, placed[0]._coordinates(rank))
    operands = [
        Operand(
            i, mesh, ShardedTensor, spec_of(mesh, layout.shape, layout._parts), (), x.dtype,
            x.device, False, False,
        )
        for i, (x, layout) in enumerate(zip(_C.tensors_in(args), placed, strict=True))
    ]  # fmt: skip
    step = step_for(func, _C.substituted(args, operands), dict(kwargs), operands)
    is_own = step.result is None and step.kind in (Kind.NEW, Kind.VIEW)
    return step._replace(result=operands[0].spec) if is_own else step


def on_three(func, args, placements, rank=0, **kwargs):
    pairs = zip(_C.tensors_in(args), placements, strict=True)
    return decide(func, args, kwargs, [Layout(x.shape, (3,), [p]) for x, p in pairs], rank)


# A call, its operands' placements, where they must be, whose gradient is summed, and the result.
DECISIONS = {
    "aligned": (T.mul, (f(4, 6), f(4, 6)), [S0, S0], [S0, S0], [], S0),
    "a bias": (T.add, (f(4, 6), f(6)), [S0, R], [S0, R], [1], S0),
    "the smaller moves": (T.add, (f(6), f(4, 6)), [Shard(0, (6, 0, 0)), S1], [S0, S1], [], S1),
    "terms add": (T.add, (f(4), f(4)), [P, P], [P, P], [], P),
    "terms do not multiply": (T.mul, (f(4), f(4)), [P, P], [R, R], [], R),
    "columns": (F.linear, (f(2, 4), f(6, 4)), [R, S0], [R, S0], [0], S1),
    "rows, and one bias": (F.linear, (f(2, 4), f(6, 4), f(6)), [S1, S1, R], [S1, S1, P], [], P),
    "a norm by rows": (F.rms_norm, (f(4, 6), (6,), f(6)), [S0, R], [S0, R], [1], S0),
    "a sum": (T.sum, (f(4, 6), 0), [S0], [S0], [], P),
    "a sum elsewhere": (T.sum, (f(4, 6), 0), [S1], [S1], [], S0),
    "cat": (torch.cat, ([f(4), f(4)],), [S0, S0], [S0, S0], [], Shard(0, (2, 2, 0), 2)),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_decisions(name):
    func, args, placements, targets, summed, result = DECISIONS[name]
    step = on_three(func, args, placements)
    assert [p.target.layout.placements[0] for p in step.placed] == targets
    assert [p.operand for p in step.placed if p.shared] == summed
    assert (step.kind, step.result.layout.placements) == (Kind.NEW, (result,))


def test_arguments_are_rewritten_for_the_piece():
    heads = [Shard(1, unit=2)]
    views = [on_three(T.view, (f(5, 8), 5, -1, 2), heads, rank).arguments for rank in range(3)]
    assert views == [((5, 2, 2),), ((5, 1, 2),), ((5, 1, 2),)]
    slices = [on_three(T.__getitem__, (f(6), slice(1, 3)), [S0], r).arguments for r in range(3)]
    assert [range(2)[index] for ((index,),) in slices] == [range(1, 2), range(1), range(0)]


def test_what_aliases_what():
    x = f(4, 6)
    assert on_three(T.transpose, (x, 0, 1), [S0]).kind is Kind.VIEW
    assert on_three(T.reshape, (x, 8, 3), [S0]).kind is Kind.VIEW
    assert on_three(T.reshape, (x, 3, 8), [S0]).kind is Kind.COPY
    assert on_three(T.mul_, (x, x), [S0, S1]).written == (0,)
    assert on_three(T.size, (x, -2), [S0]).result == 4


def test_refusals():
    with pytest.raises(NoRuleError, match="Partial as another dtype"):
        on_three(T.view, (f(4), torch.int64), [P])
    with pytest.raises(ViewError, match="boundary"):
        on_three(T.view, (f(4, 6), 3, 8), [S0])
    with pytest.raises(RuntimeError, match="do not match"):
        on_three(torch.mm, (f(4, 6), f(4, 6)), [S0, R])


LOCAL_CALLS = {
    "addcmul": (torch.addcmul, (f(4, 1), f(6), f(2, 1, 6)), {"value": 2}),
    "linear": (F.linear, (f(2, 3, 4), f(6, 4), f(6)), {}),
    "matmul": (torch.matmul, (f(2, 1, 3, 4), f(2, 4, 5)), {}),
    "einsum": (torch.einsum, ("bij,kj->bk", f(2, 4, 4), f(3, 4)), {}),
    "layer_norm": (F.layer_norm, (f(4, 6), (6,), f(6)), {}),
    "sum": (torch.sum, (f(4, 3, 2), (0, 2)), {"keepdim": True}),
    "mean": (torch.mean, (f(5, 4), 1), {}),
    "cat": (torch.cat, ([f(4, 6), f(4, 2)], 1), {}),
    "permute": (torch.movedim, (f(2, 4, 3), 0, -1), {}),
    "slices": (T.__getitem__, (f(4, 6), (slice(1, 3), None, slice(2, None))), {}),
    "attention": (sdpa, (f(2, 3, 4, 2), f(2, 3, 6, 2), f(2, 3, 6, 4), f(4, 6)), {}),
    "groups": (sdpa, (f(1, 6, 3, 2), f(1, 2, 4, 2), f(1, 2, 4, 2)), {"enable_gqa": True}),
}


def piece_of_result(step, func, args, kwargs, given, rank):
    """What the executor does, with `Layout.take` in place of the collectives."""
    fulls = _C.tensors_in(args)
    where = given | {p.operand: p.target.layout for p in step.placed}
    pieces = [where[i].take(x, rank) for i, x in enumerate(fulls)]
    if step.arguments is None:
        return (step.call or func)(*_C.substituted(args, pieces), **kwargs)
    return step.call(*[pieces[p.operand] for p in step.placed] or pieces, *step.arguments)


@pytest.mark.parametrize("name", LOCAL_CALLS)
@given(st.data(), st.sampled_from([(2,), (3,), (5,), (2, 2), (2, 3)]))
def test_the_local_calls_make_up_the_whole_result(name, data, mesh):
    func, args, kwargs = LOCAL_CALLS[name]
    placed = [data.draw(layouts(x.shape, mesh, ("sum",))) for x in _C.tensors_in(args)]
    expected, ranks = func(*args, **kwargs), range(math.prod(mesh))
    steps = [decide(func, args, kwargs, placed, rank) for rank in ranks]
    (kind,) = {step.kind for step in steps}
    if func is sdpa:  # these need ranks: see test_rules.py and test_sequence.py
        along_keys = [p for layout in placed[1:3] for p in layout.placements]
        assume(kind is not Kind.COMPOSITE and all(getattr(p, "dim", 0) != 2 for p in along_keys))
    if func is F.layer_norm:  # a shard of the features is gathered, with a warning
        assume(kind is not Kind.COMPOSITE)
    if kind is Kind.WHOLE:
        assert all(layout.placements == (R,) * len(mesh) for layout in placed)
        return
    (layout,) = {step.result.layout for step in steps}  # all ranks decide alike
    totals = {}
    for rank, step in zip(ranks, steps, strict=True):
        piece = piece_of_result(step, func, args, kwargs, dict(enumerate(placed)), rank)
        assert piece.shape == layout.local_shape(rank)
        pairs = zip(layout._coordinates(rank), layout.placements, strict=True)
        first, total = totals.get(key := tuple(0 if p == P else at for at, p in pairs), (rank, 0))
        totals[key] = first, total + piece
    for first, total in totals.values():
        assert_close(total, layout.take(expected, first))
