"""One rank's part in moving a tensor from one layout to another."""

from anyshard import _C
from anyshard._layouts.layout import Cut, Layout, Part


class Plan:
    """A rank receives only what it lacks, and the terms of a `Partial` that it has to reduce."""

    def __init__(self, source: Layout, target: Layout, rank: int) -> None:
        if (source.shape, source.mesh_shape) != (target.shape, target.mesh_shape):
            raise ValueError(f"{source} and {target} differ in shape or mesh")
        source._coordinates(rank)
        pairs = list(zip(source._parts, target._parts, strict=True))
        # Reductions with different ops do not commute. So a Partial may stay one only if all that
        # are reduced now have the same op.
        going = {old for old, new in pairs if isinstance(old, str) and old != new}
        ops = {old for old, _ in pairs if isinstance(old, str)}
        keep = len(ops) == 1 or not going
        routes = [_route(old, new, keep) for old, new in pairs]
        self._rank = rank
        local = (_C.Route.OWN, _C.Route.FIRST)
        # The mesh dimensions along which any rank may send. It is the same on all ranks.
        self.crossed = tuple(m for m, route in enumerate(routes) if route not in local)
        reductions = [
            (ranks, old)
            for ranks, (old, _), route in zip(source.mesh_shape, pairs, routes, strict=True)
            if isinstance(old, str) and route in (_C.Route.TERMS, _C.Route.TERMS_TO_FIRST)
        ]
        self.native = _C.Plan(
            source.shape, source.mesh_shape, source._cuts, target._cuts, routes, rank, reductions
        )

    @property
    def sends(self) -> dict[int, int]:
        """How many elements go to each other rank that gets any, in rank order."""
        return {peer: size for peer, size in self.native.sends() if peer != self._rank}

    @property
    def receives(self) -> dict[int, int]:
        return {peer: size for peer, size in self.native.receives() if peer != self._rank}


def _route(old: Part, new: Part, keep_partials: bool) -> _C.Route:
    """Whom a rank receives from along one mesh dimension. A replicated tensor becomes a partial sum
    by staying on the first rank, with zeros on the others."""
    if isinstance(old, str):
        if old == new and keep_partials:
            return _C.Route.OWN
        return _C.Route.TERMS_TO_FIRST if new == "sum" else _C.Route.TERMS
    if isinstance(old, Cut):
        return _C.Route.OWN if new in (old, "sum") else _C.Route.ANY
    return _C.Route.FIRST if new == "sum" else _C.Route.OWN
