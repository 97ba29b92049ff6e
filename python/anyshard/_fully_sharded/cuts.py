"""Chooses each weight's cut along the fully sharded mesh dimension. It needs no ranks.

Whatever other mesh dimensions leave to a rank is cut into one run for each rank, in order. So the
weight that a forward sees is its pieces laid end to end.
"""

import collections
import math
from collections.abc import Iterable, Sequence

import torch

from anyshard import _C
from anyshard._layouts.layout import Cut, Layout
from anyshard._layouts.placements import check_one_share_each, read_shares
from anyshard._layouts.segments import Segments, dealt


def _stretches(layout: Layout, dim: int, mesh_dim: int) -> list[tuple[object, int, int]]:
    """Along `dim`: who holds each stretch along the other mesh dimensions, its owner along
    `mesh_dim`, and its length."""
    cuts = {m: cut.runs for m, cut in enumerate(layout._cuts) if cut and cut.dim == dim}
    segments = Segments(layout.shape[dim], cuts, [0] * len(layout.mesh_shape))
    owners = {m: each.tolist() for m, each in segments.owners.items()}
    own = owners.pop(mesh_dim, [0] * len(segments.lengths))
    lengths = enumerate(segments.lengths.tolist())
    return [(tuple(each[i] for each in owners.values()), own[i], n) for i, n in lengths]


def has_its_cut(layout: Layout, mesh_dim: int) -> bool:
    """Whether it is cut as a `Cutter` would cut it, for some shares."""
    if 0 in layout.shape or not layout.shape:
        return layout._parts[mesh_dim] is None
    if (cut := layout._cuts[mesh_dim]) is None:
        return False
    latest: dict[object, int] = {}
    for holder, owner, _ in _stretches(layout, cut.dim, mesh_dim):
        if owner < latest.get(holder, 0):
            return False
        latest[holder] = owner
    return True


class Cutter:
    """Cuts one weight after another. What does not divide goes to the ranks that are furthest
    behind their share."""

    def __init__(self, ranks: int, shares: Iterable[float] | None) -> None:
        given = (1,) * ranks if shares is None else read_shares(shares)
        check_one_share_each(given, ranks)
        scaled = [share / max(given) for share in given]
        total = sum(scaled)
        self._fractions, self._behind = [each / total for each in scaled], [0.0] * ranks

    def layout_for(self, layout: Layout, mesh_dim: int) -> Layout:
        """`layout` with the new cut. A scalar has no dimension to cut, and stays replicated."""
        shape, parts = layout.shape, list(layout._parts)
        parts[mesh_dim] = None
        uncut = Layout._of(shape, layout.mesh_shape, tuple(parts))
        if shape and 0 not in shape:
            dim = self._dim_for(uncut)
            parts[mesh_dim] = Cut(dim, self._runs(uncut, dim, mesh_dim))
        return Layout._of(shape, layout.mesh_shape, tuple(parts))

    def _dim_for(self, layout: Layout) -> int:
        """The first that has an index for each rank, since its pieces are contiguous in the whole."""
        lengths = [float(n) for n in layout.shape]
        for cut in filter(None, layout._cuts):
            lengths[cut.dim] /= cut.runs.ranks
        enough = min(len(self._fractions), max(lengths))
        return next(dim for dim, length in enumerate(lengths) if length >= enough)

    def _runs(self, layout: Layout, dim: int, mesh_dim: int) -> _C.Runs:
        stretches, totals = _stretches(layout, dim, mesh_dim), collections.Counter[object]()
        for holder, _, length in stretches:
            totals[holder] += length
        size = math.prod(layout.shape) // layout.shape[dim]
        left = {holder: _queue(self._counts(total, size)) for holder, total in totals.items()}
        runs = []
        for holder, _, length in stretches:
            while length:
                owner, count = left[holder].popleft()
                runs.append((owner, taken := min(count, length)))
                if taken < count:
                    left[holder].appendleft((owner, count - taken))
                length -= taken
        owners, lengths = torch.tensor(runs, device="cpu").unbind(1)
        return dealt(owners, lengths, len(self._fractions))

    def _counts(self, length: int, size: int) -> list[int]:
        quotas = [length * fraction for fraction in self._fractions]
        counts = [math.floor(quota + 1e-9) for quota in quotas]
        for rank, quota in enumerate(quotas):
            self._behind[rank] += (quota - counts[rank]) * size
        short = [rank for rank, quota in enumerate(quotas) if counts[rank] < quota]
        for rank in sorted(short, key=lambda rank: -self._behind[rank])[: length - sum(counts)]:
            counts[rank] += 1
            self._behind[rank] -= size
        return counts


def _queue(counts: Sequence[int]) -> collections.deque[tuple[int, int]]:
    return collections.deque((rank, count) for rank, count in enumerate(counts) if count)
