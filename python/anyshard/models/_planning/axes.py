"""Which dimensions of a model's tensors must be cut alike, and which not at all."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Axis:
    """A dimension of a weight, or of a tensor computed from weights. Axes that are joined must be
    cut alike, and act as one."""

    __slots__ = ("_whole", "joined_to", "length")

    def __init__(self, length: int, whole: bool = False) -> None:
        self.length, self._whole, self.joined_to = length, whole, self

    @property
    def root(self) -> "Axis":
        while self.joined_to.joined_to is not self.joined_to:
            self.joined_to = self.joined_to.joined_to
        return self.joined_to

    @property
    def whole(self) -> bool:
        """Whether something needs all of it on one rank."""
        return self.root._whole


# The axis of each dimension of a tensor. None is a dimension that comes from no weight, such as the
# batch. Every rank has all of that, so it is compatible with any cut.
Axes = list[Axis | None]


def join(axes: Iterable[Axis | None]) -> Axis | None:
    roots = [axis.root for axis in axes if axis]
    for root in roots[1:]:
        roots[0]._whole |= root._whole
        root.joined_to = roots[0]
    return roots[0] if roots else None


def keep_whole(axes: Iterable[Axis | None]) -> bool:
    """Marks axes that may not be cut. Returns whether any was not marked before."""
    news = [axis.root for axis in axes if axis and not axis.whole]
    for root in news:
        root._whole = True
    return bool(news)


class Product(NamedTuple):
    """`flat` is a view of `factors`, as a projection's width is of heads and their size."""

    flat: Axis
    factors: Sequence[Axis]
    repeats: bool  # it repeats each index of its first factor, as key heads are for query heads


class Slice(NamedTuple):
    """`part` is `outer[start::step]`, up to its length, as queries are of a fused projection."""

    outer: Axis
    part: Axis
    start: int
    step: int


class Relations:
    def __init__(self) -> None:
        self.products: list[Product] = []
        self.slices: list[Slice] = []

    def settle(self) -> None:
        """Leaves each product at most one factor to be cut: the outermost that can be."""
        self._join_equal_factors()
        self._spread_wholeness()
        for product in self.products:
            keep_whole([factor for factor in product.factors if not factor.whole][1:])
        self._spread_wholeness()

    def _join_equal_factors(self) -> None:
        known: dict[object, Sequence[Axis]] = {}
        for flat, factors, _ in self.products:
            others = known.setdefault((flat.root, *(x.length for x in factors)), factors)
            for pair in zip(others, factors, strict=True):
                join(pair)

    def _spread_wholeness(self) -> None:
        """Propagates "may not be cut": an axis has that mark exactly if all its factors, or all its
        slices, have it."""
        parts: dict[Axis, list[Axis]] = {}
        for each in self.slices:
            parts.setdefault(each.outer.root, []).append(each.part)
        pairs = [*parts.items(), *((each.flat, each.factors) for each in self.products)]
        news = True
        while news:
            news = False
            for outer, inner in pairs:
                if outer.whole or all(axis.whole for axis in inner):
                    news |= keep_whole([outer, *inner])
