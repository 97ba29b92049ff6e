"""The README's four figures, and its chart of them. Both come from one file of results."""

from pathlib import Path
from typing import Any, NamedTuple


class Headline(NamedTuple):
    label: str
    suite: str
    work: str
    peer: str


HEADLINES = [
    Headline(
        "compiled generate, against the tensor parallelism of transformers",
        "compiled", "a token, float32, 12 heads", 'tp_plan="auto"',
    ),
    Headline("an all-reduce of 4 MiB, against Gloo", "backend", "dist.all_reduce 4 MiB", "Gloo"),
    Headline(
        "the loss, against DTensor's loss_parallel",
        "loss", "loss, 512 x 50,257, float32", "DTensor loss_parallel",
    ),
    Headline(
        "sampling, against gathering the vocabulary first",
        "sampling", "multinomial, 1 of 64 x 152,000", "gathering, then a running sum",
    ),
]  # fmt: skip


def ratios_in(results: dict[str, Any]) -> dict[str, float]:
    """The ratio of each headline that these results have."""
    return {
        label: row["ratio"]
        for label, suite, work, peer in HEADLINES
        for row in results["suites"].get(suite, [])
        if (row["work"], row["peer"]) == (work, peer)
    }


def rounded(ratio: float) -> str:
    return f"{ratio:.1f}×" if ratio < 9.95 else f"{ratio:.0f}×"


def draw(results: dict[str, Any], file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    if not (ratios := ratios_in(results)):
        return
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color="#2a7ab0"
    )
    axes.bar_label(bars, list(map(rounded, ratios.values())), padding=3)
    axes.set(xscale="log", xlim=(1, 1.6 * max(ratios.values())), ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xlabel("times as fast, on 2 ranks of 1 CPU thread each (log scale)")
    axes.set_xticks([1, 10], ["1", "10"])
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, so that a test can read the figures.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "anyshard"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
