"""What a picture shows, whatever it is drawn with: blocks, their owners, and captions."""

import colorsys
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyshard._layouts.layout import Layout
from anyshard._layouts.placements import Partial

MOST_PANELS = 4
MOST_LISTED = 16  # ranks, or ranges of them


class Span(NamedTuple):
    """Indices of one dimension that have the same owners, or that are left out of the picture."""

    start: int
    stop: int
    left_out: bool = False

    def __str__(self) -> str:
        return f"{self.start}:{self.stop}"


class Block(NamedTuple):
    owners: list[int]  # none where the block is left out
    ranges: list[str]  # one for each dimension that is drawn

    @property
    def title(self) -> str:
        return ranks_text(self.owners)

    @property
    def color(self) -> str:
        """Steps of the golden angle keep any run of ranks far apart in hue."""
        hue, lightness = (
            (0.58 + 0.381966 * self.owners[0]) % 1,
            (0.8, 0.72, 0.87)[self.owners[0] // 8 % 3],
        )
        return "#" + "".join(
            f"{round(255 * c):02x}" for c in colorsys.hls_to_rgb(hue, lightness, 0.7)
        )


class Panel(NamedTuple):
    title: str
    rows: list[Span]
    columns: list[Span]
    blocks: list[list[Block]]


@dataclass(frozen=True)
class Subject:
    layout: Layout
    ranks: Sequence[int]  # the number to show for each position in the mesh
    mesh_names: tuple[str, ...] = ()
    given: tuple[str, ...] = ()  # the placements as the user has them, if not the layout's
    boundary: tuple[int, int] | None = None  # a dim and an index to mark

    @property
    def drawn(self) -> list[int]:
        """The dimensions down and across: sharded ones first, then the last."""
        marked = [self.boundary[0]] if self.boundary else []
        sharded = sorted(cut.dim for cut in self.layout._cuts if cut)
        wanted = dict.fromkeys([*marked, *sharded, *reversed(range(len(self.layout.shape)))])
        return sorted(list(wanted)[:2])

    def heading(self) -> list[str]:
        names = f" named {', '.join(map(ascii, self.mesh_names))}" if self.mesh_names else ""
        placements = self.given or tuple(map(repr, self.layout.placements))
        return [
            f"shape {self.layout.shape} on a mesh of {self.layout.mesh_shape}{names}",
            ", ".join(p if len(p) <= 70 else f"{p[:45]} ... {p[-20:]}" for p in placements),
        ]

    def notes(self) -> list[str]:
        layout, drawn, notes = self.layout, self.drawn, []
        if len(layout.shape) > 2:
            whole = [d for d in range(len(layout.shape)) if d not in (*drawn, *self._paged())]
            rest = f", and every block has all of dim {', '.join(map(str, whole))}" if whole else ""
            notes.append(f"dim {drawn[0]} runs down and dim {drawn[1]} across{rest}")
        for mesh_dim, (part, cut) in enumerate(zip(layout._parts, layout._cuts, strict=True)):
            if isinstance(part, str):
                notes.append(
                    f"Partial: each owner holds a term, and the value is their {part} along mesh "
                    f"dimension {mesh_dim}"
                )
            elif cut and cut.runs.repeat > 1:
                notes.append(
                    f"mesh dimension {mesh_dim} repeats its cut of dim {cut.dim} every "
                    f"{cut.runs.period} indices, {cut.runs.repeat} times"
                )
        if empty := [rank for i, rank in enumerate(self.ranks) if 0 in layout.local_shape(i)]:
            notes.append(f"empty: {ranks_text(empty)}")
        if self.boundary:
            notes.append(
                f"marked with !: the boundary at {self.boundary[1]} of dim {self.boundary[0]}"
            )
        return notes

    def panels(self, most_rows: int, most_columns: int) -> list[Panel]:
        """The grids to draw: one, or if more than two dimensions are sharded, one for each block of
        those beyond the first two."""
        if 0 in self.layout.shape:
            return []
        drawn, paged = self.drawn, self._paged()
        axes = [
            self._spans(d, most) for d, most in zip(drawn, (most_rows, most_columns), strict=False)
        ]
        rows, columns = (*axes, [Span(0, 1)], [Span(0, 1)])[:2]
        panels: list[Panel] = []
        for page in itertools.product(*(self._spans(dim, MOST_PANELS) for dim in paged)):
            title = ", ".join(f"dim {dim} at {span}" for dim, span in zip(paged, page, strict=True))
            if len(panels) == 2 * MOST_PANELS:
                return [*panels, Panel(f"{title} and on: not drawn", [], [], [])]
            if any(span.left_out for span in page):
                panels.append(Panel(f"{title}: not drawn", [], [], []))
                continue
            fixed = dict(zip(paged, page, strict=True))
            blocks = [
                [
                    self._block(fixed, dict(zip(drawn, (row, column), strict=False)))
                    for column in columns
                ]
                for row in rows
            ]
            panels.append(Panel(title, rows, columns, blocks))
        return panels

    def _paged(self) -> list[int]:
        return sorted({cut.dim for cut in self.layout._cuts if cut} - set(self.drawn))

    def _spans(self, dim: int, most: int) -> list[Span]:
        cuts = [cut.runs for cut in self.layout._cuts if cut and cut.dim == dim]
        length = self.layout.shape[dim]

        def around(index: int) -> Span:
            stretches = [(0, 0, length), *(runs.around(index) for runs in cuts)]
            return Span(max(s[1] for s in stretches), min(s[2] for s in stretches))

        spans = [around(0)]
        while spans[-1].stop < length and len(spans) < most:
            spans.append(around(spans[-1].stop))
        if spans[-1].stop == length:
            return spans
        kept = {*spans[: max(1, most - 2)], around(length - 1)}
        if self.boundary and self.boundary[0] == dim:
            at = self.boundary[1]
            kept = {spans[0], around(at - 1), around(min(at, length - 1)), around(length - 1)}
        spans = []
        for span in sorted(kept):
            if spans and spans[-1].stop < span.start:
                spans.append(Span(spans[-1].stop, span.start, left_out=True))
            spans.append(span)
        return spans

    def _block(self, fixed: dict[int, Span], shown: dict[int, Span]) -> Block:
        ranges = [str(span) for span in shown.values()]
        if any(span.left_out for span in shown.values()):
            return Block([], ranges)
        positions = [0]
        for ranks, cut in zip(self.layout.mesh_shape, self.layout._cuts, strict=True):
            along = [cut.runs.around((fixed | shown)[cut.dim].start)[0]] if cut else range(ranks)
            positions = [position * ranks + at for position in positions for at in along]
        return Block(sorted(self.ranks[position] for position in positions), ranges)


def ranks_text(ranks: Sequence[int]) -> str:
    """ "rank 3", "ranks 0, 2", and for many of them "ranks 0-63" or "ranks 0, 4, ..., 252 (64)"."""
    if len(ranks) <= 8:
        return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    rows = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    parts = []
    for _, row in rows:
        first, *others = (rank for _, rank in row)
        parts.append(f"{first}-{others[-1]}" if others else str(first))
    if len(parts) > MOST_LISTED:
        parts = [*parts[:3], "...", f"{parts[-1]} ({len(ranks)} ranks)"]
    return f"ranks {', '.join(parts)}"


def subject_of(x: Any) -> Subject:
    if isinstance(x, Layout):
        return Subject(x, range(math.prod(x.mesh_shape)))
    if not (hasattr(type(x), "device_mesh") and hasattr(type(x), "placements")):
        raise TypeError(f"expected a Layout, a ShardedTensor or a DTensor, not {type(x).__name__}")
    mesh = x.device_mesh
    ranks, names = mesh.mesh.flatten().tolist(), tuple(mesh.mesh_dim_names or ())
    if isinstance(layout := getattr(x, "sharding", None), Layout):
        return Subject(layout, ranks, names)
    # DTensor has kinds of Partial that a Layout does not. They are drawn alike, and named.
    placements = [_plain_partial(p) if p.is_partial() else p for p in x.placements]
    given = tuple(ascii(p) for p in x.placements)
    return Subject(Layout(x.shape, mesh.shape, placements), ranks, names, given)


def _plain_partial(placement: Any) -> Partial:
    return Partial(placement.reduce_op if placement.reduce_op in ("avg", "max", "min") else "sum")


def sizes_in_proportion(
    spans: list[Span], least: list[float], usual: float, most: float
) -> list[float]:
    """Sizes that follow the spans' lengths as closely as `least` for each and `most` in all allow."""
    lengths = [0 if span.left_out else span.stop - span.start for span in spans]

    def at(scale: float) -> list[float]:
        return [max(floor, scale * length) for floor, length in zip(least, lengths, strict=True)]

    low, high = (
        0.0,
        max(usual / sum(lengths), *(f / n for f, n in zip(least, lengths, strict=True) if n)),
    )
    if sum(at(high)) <= most:
        return at(high)
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(at(middle)) <= most else (low, middle)
    return at(low)
