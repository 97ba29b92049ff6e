"""Finds a layout from the shapes of its pieces."""

import itertools
from typing import Any

from anyshard import _C
from anyshard._layouts.layout import Cut, Layout, Part
from anyshard._layouts.placements import Shard, read_placement

Ints = tuple[int, ...]


def discover(
    mesh: Ints, placements: tuple[Any, ...], shapes: tuple[Ints, ...]
) -> tuple[Ints, tuple[Part, ...]] | None:
    """The shape and the parts of the layout whose pieces have these shapes, if there is one."""
    first = shapes[0]
    ours = [read_placement(p)[0] for p in placements]
    by_place = dict(zip(itertools.product(*map(range, mesh)), shapes, strict=True))
    shape, ragged = list(first), list(placements)
    for dim in range(len(first)):
        cutting = {
            m: p for m, p in enumerate(ours) if isinstance(p, Shard) and p.dim % len(first) == dim
        }
        cells = {
            at: s[dim]
            for at, s in by_place.items()
            if not any(c for m, c in enumerate(at) if m not in cutting)
        }
        shape[dim] = sum(cells.values())
        # Pieces follow each other in mesh order, within each of the `repeat` parts.
        repeat = max((p.repeat for p in cutting.values()), default=1)
        for m, placement in cutting.items():
            if placement.sizes is None:
                sizes = [
                    n // repeat * (i == at[m]) for at, n in cells.items() for i in range(mesh[m])
                ]
                ragged[m] = Shard(dim, tuple(sizes), repeat)
    for attempt in (placements, ragged):
        try:
            layout = Layout(shape, mesh, attempt)
        except ValueError:
            continue
        units = [(p.dim, p.unit) for p in ours if isinstance(p, Shard) and p.unit]
        if all(layout.local_shape(i) == s for i, s in enumerate(shapes)) and not any(
            s[dim] % unit for s in shapes for dim, unit in units
        ):
            return layout.shape, layout._parts
    return None


def only_dim(placements: tuple[Any, ...], ndim: int) -> int | None:
    """The sharded dimension, if the placements are just `[Shard(dim)]`, which is the usual case."""
    only, factor = read_placement(placements[0])
    if len(placements) > 1 or factor > 1 or not isinstance(only, Shard):
        return None
    return only.dim % ndim if only == Shard(only.dim) else None


def discover_along(dim: int, shapes: tuple[Ints, ...]) -> tuple[Ints, tuple[Part, ...]] | None:
    """A quicker `discover` for `[Shard(dim)]`, since ragged batches bring new shapes at each step."""
    before, after, sizes = shapes[0][:dim], shapes[0][dim + 1 :], []
    for shape in shapes:
        if shape[:dim] != before or shape[dim + 1 :] != after:
            return None
        sizes.append(shape[dim])
    return (*before, sum(sizes), *after), (Cut(dim, _C.Runs(sizes, 1, len(sizes))),)
