"""Pictures of layouts. None of this communicates."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TextIO

import torch.distributed as dist

from anyshard._layouts.layout import Layout
from anyshard._pictures.subject import subject_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def visualize(x: object, *, file: TextIO | None = None) -> None:
    """Prints a picture of a `Layout`, a `ShardedTensor` or a `DTensor`.

    In a job, only the mesh's first rank prints; for a `Layout`, that is rank 0.
    """
    from anyshard._pictures import terminal

    subject = subject_of(x)
    if not dist.is_initialized() or dist.get_rank() == subject.ranks[0]:
        terminal.show([subject], file or sys.stdout)


def plot(x: object) -> Figure:
    """The picture of `visualize` as a matplotlib figure. Needs the `plot` extra."""
    from anyshard._pictures import figure

    return figure.draw([subject_of(x)])


def to_html(x: object) -> str:
    from anyshard._pictures import terminal

    return terminal.to_html([subject_of(x)])


Layout._repr_html_ = to_html  # type: ignore[attr-defined]  # notebooks look for this method
