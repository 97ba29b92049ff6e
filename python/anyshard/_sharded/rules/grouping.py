"""Channels and heads that come in groups, which a rule treats as a dimension of their own."""

from anyshard import _C
from anyshard._layouts.layout import Cut, Part
from anyshard._sharded.caches import cached
from anyshard._sharded.spec import Ints, Spec, spec_of


@cached
def regrouped(spec: Spec, first: int, count: int, new: Ints) -> Spec:
    """With `new` in place of `count` dimensions from `first` on. A cut that no such view can have
    gives way to one that deals the first of them, so its tensor has to move."""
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
    """With the groups in `dim` and their members after it as one dimension again."""
    return regrouped(spec, dim, 2, (spec.shape[dim] * spec.shape[dim + 1],))
