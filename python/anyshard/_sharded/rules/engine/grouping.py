"""Channels and heads that come in groups, which a rule treats as a dimension of their own."""

from anyshard import _C
from anyshard._layouts.layout import Cut, Part
from anyshard._sharded.core.caches import cached
from anyshard._sharded.core.spec import Ints, Spec, spec_of


@cached
def regrouped(spec: Spec, first: int, count: int, new: Ints) -> Spec:
    """The spec after `count` dimensions from `first` on are viewed as the lengths `new`. A cut that
    cannot be viewed so is replaced by an even one of the first new dimension, which moves data."""
    old = spec.shape[first : first + count]
    parts: list[Part] = []
    for part, ranks in zip(spec.parts, spec.mesh.shape, strict=True):
        if type(part) is Cut and part.dim >= first + count:
            part = Cut(part.dim + len(new) - count, part.runs)
        elif type(part) is Cut and part.dim >= first:
            viewed = _C.view_cut(old, (part.dim - first, part.runs), new)
            if isinstance(viewed, _C.Obstacle):
                viewed = 0, _C.deal(new[0], ranks, 1, 1, 1, [])
            part = Cut(first + viewed[0], viewed[1])
        parts.append(part)
    shape = (*spec.shape[:first], *new, *spec.shape[first + count :])
    return spec_of(spec.mesh, shape, tuple(parts))


def merged(spec: Spec, dim: int) -> Spec:
    """The spec after `dim` and the dimension after it are flattened into one."""
    return regrouped(spec, dim, 2, (spec.shape[dim] * spec.shape[dim + 1],))
