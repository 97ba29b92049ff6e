"""Draws with characters. Colour only repeats what the text says."""

import io
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text

from anyshard._pictures.subject import Block, Panel, Span, Subject, sizes_in_proportion

WIDTH = 80
MOST_ROWS = 10
MOST_COLUMNS = 12

# The joints of the top, inner and bottom rules, then the two lines.
_UNICODE = ("┌┬┐", "├┼┤", "└┴┘", "─│")
_ASCII = ("+++", "+++", "+++", "-|")


def show(items: Sequence[Subject | str], file: TextIO) -> None:
    _print(items, Console(file=file, force_jupyter=False))


def to_html(items: Sequence[Subject | str]) -> str:
    console = Console(file=io.StringIO(), record=True, width=WIDTH, force_jupyter=False)
    _print(items, console)
    page = '<pre style="font-family:monospace;line-height:1.15">{code}</pre>'
    return console.export_html(inline_styles=True, code_format=page)


def _print(items: Sequence[Subject | str], console: Console) -> None:
    box = _ASCII if console.options.ascii_only else _UNICODE
    width = min(WIDTH, console.width)
    for i, item in enumerate(items):
        if isinstance(item, str):
            lines = _paragraphs(item.splitlines(), width)
        else:
            lines = _draw(item, box, width)
        # As Text, so that nothing in a name is read as markup.
        console.print(Text("\n" * (i > 0)) + Text("\n").join(lines), soft_wrap=True)


def _paragraphs(texts: list[str], width: int) -> Iterator[Text]:
    return (Text(line) for text in texts for line in textwrap.wrap(text, width))


def _draw(subject: Subject, box: Sequence[str], width: int) -> Iterator[Text]:
    yield from _paragraphs(subject.heading(), width)
    for most in range(MOST_COLUMNS, 2, -1):
        panels = subject.panels(MOST_ROWS, most)
        if all(sum(_least_widths(panel)) < width for panel in panels):
            break
    marks = dict.fromkeys(range(2), -1)
    if subject.boundary:
        marks[subject.drawn.index(subject.boundary[0])] = subject.boundary[1]
    for panel in panels:
        yield from _paragraphs([panel.title], width)
        if panel.blocks:
            yield from _grid(panel, box, width, marks[0], marks[1])
    yield from _paragraphs(subject.notes(), width)


def _label(block: Block, width: int) -> list[str]:
    if not block.owners:
        return ["..."]
    wrap = textwrap.TextWrapper(width, break_on_hyphens=False).wrap
    return wrap(block.title) + wrap(f"[{', '.join(block.ranges)}]" if block.ranges else "scalar")


def _least_widths(panel: Panel) -> list[float]:
    """The least width of each column: its longest word, a margin, and its border."""

    def longest(block: Block) -> int:
        text = " ".join(_label(block, 1000)).replace("rank ", "rank_")
        return max(map(len, text.split()))

    return [2 + max(map(longest, column)) for column in zip(*panel.blocks, strict=True)]


def _whole(spans: list[Span], least: list[float], usual: float, most: float) -> list[int]:
    return [int(size + 1e-6) - 1 for size in sizes_in_proportion(spans, least, usual, most)]


def _grid(
    panel: Panel, box: Sequence[str], width: int, marked_row: int, marked_column: int
) -> Iterator[Text]:
    least = _least_widths(panel)
    widths = _whole(panel.columns, least, min(20 * len(least), 66), max(width - 1, sum(least)))
    labels = [[_label(b, w) for b, w in zip(row, widths, strict=True)] for row in panel.blocks]
    tallest: list[float] = [1 + max(map(len, row)) for row in labels]
    heights = _whole(panel.rows, tallest, 4, max(24, sum(tallest)))
    across, down = box[3][0], box[3][1]
    edges = ["!" if column.stop == marked_column else down for column in panel.columns]

    def rule(joints: str, marked: bool = False) -> Text:
        line = "!" if marked else across
        return Text(joints[0] + joints[1].join(line * w for w in widths) + joints[2])

    yield rule(box[0])
    for span, blocks, texts, height in zip(panel.rows, panel.blocks, labels, heights, strict=True):
        padded = [[""] * ((height - len(text)) // 2) + text + [""] * height for text in texts]
        for parts in itertools.islice(zip(*padded, strict=False), height):
            line = Text(down)
            for block, part, w, edge in zip(blocks, parts, widths, edges, strict=True):
                line.append(part.center(w), f"#000000 on {block.color}" if block.owners else None)
                line.append(edge, "bold red" if edge == "!" else None)
            yield line
        yield rule(box[2 if span is panel.rows[-1] else 1], span.stop == marked_row)
