"""Draws with matplotlib, without pyplot and so without a screen."""

import itertools
import textwrap
from collections.abc import Sequence

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle
except ImportError as error:
    raise ImportError('plots need matplotlib. Install it with: pip install ".[plot]"') from error

from anyshard._pictures.subject import Panel, Subject, sizes_in_proportion

# In inches.
WIDTH = 8.0
MARGIN = 0.25
LINE = 0.19
CHARACTER = 0.075


class _Page:
    """One set of axes, measured in inches from the top left corner, filled downwards."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self.top = MARGIN

    def write(self, texts: Sequence[str], weight: str = "normal") -> None:
        for line in (line for text in texts for line in textwrap.wrap(text, 88)):
            self.axes.text(
                MARGIN, self.top, line, va="top", size=10, weight=weight, parse_math=False
            )
            self.top += LINE

    def grid(self, panel: Panel, mark: tuple[int, int] | None) -> None:
        def longest(column: int) -> int:
            blocks = [row[column] for row in panel.blocks if row[column].owners]
            return max((len(r) + 2 for block in blocks for r in block.ranges), default=3)

        least = [CHARACTER * max(8, longest(c)) for c in range(len(panel.columns))]
        widths = sizes_in_proportion(panel.columns, least, 1.7 * len(least), WIDTH - 2 * MARGIN)
        labels = [
            [
                textwrap.wrap(block.title, int(w / CHARACTER))
                + textwrap.wrap(f"[{', '.join(block.ranges)}]", int(w / CHARACTER))
                if block.owners
                else ["..."]
                for block, w in zip(row, widths, strict=True)
            ]
            for row in panel.blocks
        ]
        tallest = [LINE * (0.5 + max(map(len, row))) for row in labels]
        heights = sizes_in_proportion(panel.rows, tallest, 1.5, max(5, sum(tallest)))
        xs = list(itertools.accumulate(widths, initial=MARGIN))
        ys = list(itertools.accumulate(heights, initial=self.top + LINE / 3))
        for (i, height), (j, width) in itertools.product(enumerate(heights), enumerate(widths)):
            block = panel.blocks[i][j]
            color = block.color if block.owners else "white"
            self.axes.add_patch(Rectangle((xs[j], ys[i]), width, height, fc=color, ec="#444444"))
            middle = xs[j] + width / 2, ys[i] + height / 2
            self.axes.text(*middle, "\n".join(labels[i][j]), ha="center", va="center", size=9)
        if mark:
            spans, edges = (panel.columns, xs) if mark[0] else (panel.rows, ys)
            at = edges[1 + [span.stop for span in spans].index(mark[1])]
            line = ([at, at], [ys[0], ys[-1]]) if mark[0] else ([xs[0], xs[-1]], [at, at])
            self.axes.plot(*line, color="#d00000", linewidth=4)
            self.axes.text(line[0][1], line[1][1], " !", color="#d00000", weight="bold", va="top")
        self.top = ys[-1] + LINE


def draw(items: Sequence[Subject | str]) -> Figure:
    figure = Figure()
    page = _Page(figure.add_axes((0, 0, 1, 1)))
    for item in items:
        if isinstance(item, str):
            page.write(item.splitlines())
        else:
            page.write(item.heading(), "bold")
            mark = item.boundary and (item.drawn.index(item.boundary[0]), item.boundary[1])
            digits = len(str(max(item.layout.shape, default=0)))
            for panel in item.panels(12, max(3, min(12, 96 // (2 * digits + 3)))):
                page.write([panel.title])
                if panel.blocks:
                    page.grid(panel, mark)
            page.write(item.notes())
        page.top += LINE
    figure.set_size_inches(WIDTH, page.top)
    page.axes.set(xlim=(0, WIDTH), ylim=(page.top, 0))
    page.axes.set_axis_off()
    return figure
