"""A sharded dimension as tensors of runs, for results whose runs follow from their operand's."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from anyshard import _C


def _sizes(runs: _C.Runs) -> Tensor:
    return torch.tensor(runs.sizes(), dtype=torch.int64, device="cpu")


def owners_of(runs: _C.Runs, index: Tensor) -> Tensor:
    ends = _sizes(runs).cumsum(0).to(index.device)
    return torch.searchsorted(ends, index % max(runs.period, 1), right=True) % runs.ranks


def dealt(owners: Tensor, lengths: Tensor, ranks: int, repeat: int = 1) -> _C.Runs:
    """Runs are dealt to the ranks in turn, so a new round starts wherever the owner goes down."""
    owners, lengths = owners[lengths > 0], lengths[lengths > 0]
    rounds = (owners.diff(prepend=owners[:1]) < 0).cumsum(0)
    count = int(rounds[-1]) + 1 if len(rounds) else 1
    sizes = lengths.new_zeros(count * ranks).index_add_(0, rounds * ranks + owners, lengths)
    return _C.Runs(sizes.tolist(), repeat, ranks)


def reversed_runs(runs: _C.Runs) -> _C.Runs:
    sizes = _sizes(runs)
    owners = torch.arange(len(sizes), device="cpu") % runs.ranks
    return dealt(owners.flip(0), sizes.flip(0), runs.ranks, runs.repeat)


def held_by(owner: int, length: int, ranks: int) -> _C.Runs:
    return _C.Runs([length * (rank == owner) for rank in range(ranks)], 1, ranks)


def padded_runs(runs: _C.Runs, length: int, left: int, right: int) -> _C.Runs:
    """The owners of the two ends get the padding."""
    first, last = [runs.around(i)[0] for i in (0, length - 1)] if length else [0, 0]
    return held_by(first, left, runs.ranks).joined(runs).joined(held_by(last, right, runs.ranks))


def sums_by_segment(counts: Tensor, lengths: Tensor) -> Tensor:
    """The sum of each segment's counts. If any count is negative all are -1, to tell every rank."""
    if len(lengths) == 1:
        sums = counts.sum(0, True)
    else:
        running = counts.cumsum(0)[(lengths.cumsum(0) - 1).to(counts.device)]
        sums = running.diff(prepend=running.new_zeros(1))
    return sums if counts.dtype == torch.bool else sums.masked_fill((counts < 0).any(), -1)


class Segments:
    """The longest stretches of a dimension that have one owner along each mesh dimension.

    `cuts` has the runs of each mesh dimension that cuts it. `owners` has each segment's coordinates
    along those, and `own` lists the segments that this rank holds.
    """

    def __init__(
        self, length: int, cuts: Mapping[int, _C.Runs], coordinates: Sequence[int]
    ) -> None:
        self._cuts, ends = cuts, [torch.tensor([0, length], device="cpu")]
        for runs in cuts.values():
            sizes = _sizes(runs)
            _C.check_runs(int(sizes.count_nonzero()) * runs.repeat)
            ends.append(sizes[sizes > 0].repeat(runs.repeat).cumsum(0))
        bounds = torch.cat(ends).unique()
        self.lengths: Tensor = bounds.diff()
        self.owners = {m: owners_of(runs, bounds[:-1]) for m, runs in cuts.items()}
        is_own = torch.ones_like(self.lengths, dtype=torch.bool)
        for m, owners in self.owners.items():
            is_own &= owners == coordinates[m]
        self.own, self._is_own = is_own.nonzero().flatten(), is_own

    def latest_before_own(self) -> list[Tensor]:
        """For each rank that has any: its last segment before each of this rank's, or -1. This rank
        is listed too, with none, so that all ranks' lists are equally long."""
        holders = torch.stack(list(self.owners.values()), 1)
        numbers = torch.arange(len(holders), device="cpu").masked_fill(self._is_own, -1)
        theirs = (numbers.where((holders == each).all(1), -1) for each in holders.unique(dim=0))
        return [each.cummax(0).values[self.own] for each in theirs] if len(holders) else [numbers]

    def resized(self, lengths: Tensor) -> dict[int, _C.Runs]:
        """The cuts of a dimension with the same segments, at these lengths."""
        return {m: dealt(self.owners[m], lengths, runs.ranks) for m, runs in self._cuts.items()}
