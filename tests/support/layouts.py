"""Layouts for tests: strategies that make them, and their meaning by brute force."""

import math

import torch
from hypothesis import strategies as st

from anyshard import Layout, Partial, Replicate, Shard


@st.composite
def shards(draw, shape, ranks):
    dim = draw(st.integers(0, len(shape) - 1))
    repeat = draw(st.sampled_from([r for r in (1, 1, 2, 3, 4, 6) if shape[dim] % r == 0]))
    if draw(st.booleans()):
        return Shard(dim, repeat=repeat, unit=draw(st.sampled_from([None, 1])))
    period, count = shape[dim] // repeat, ranks * draw(st.integers(1, 2))
    ends = sorted(draw(st.lists(st.integers(0, period), min_size=count - 1, max_size=count - 1)))
    return Shard(dim, [b - a for a, b in zip([0, *ends], [*ends, period], strict=True)], repeat)


shapes = st.lists(st.sampled_from([1, 2, 3, 4, 5, 6, 12, 24, 0]), min_size=1, max_size=3)
meshes = st.lists(st.integers(1, 3), min_size=1, max_size=3)


@st.composite
def layouts(draw, shape=None, mesh=None, ops=("sum", "avg", "max", "min")):
    shape = draw(shapes) if shape is None else shape
    mesh = draw(meshes) if mesh is None else mesh
    whole = st.sampled_from([Replicate()] * max(1, len(ops)) + [Partial(op) for op in ops])
    kinds = [st.one_of(shards(shape, n), shards(shape, n).map(lambda s: s), whole) for n in mesh]
    return Layout(shape, mesh, [draw(kind) for kind in kinds])


def ranks_of(layout):
    return range(math.prod(layout.mesh_shape))


def numbered(shape):
    return torch.arange(math.prod(shape)).view(shape)


def held(layout, rank):
    """The flat indices of the elements that a rank has, or has a term of."""
    cuts = [p if isinstance(p, Shard) else Replicate() for p in layout.placements]
    return Layout(layout.shape, layout.mesh_shape, cuts).take(numbered(layout.shape), rank)
