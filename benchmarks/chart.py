"""The README's chart: how many times faster anyshard is than each peer at its best."""

from pathlib import Path

from timing import Row

# A suite, and the starts of the names of its works and peers.
PANELS = {
    "Open MPI, at its best settings": ("open-mpi", "", "Open MPI"),
    "Gloo: pad, gather and trim": ("gloo", "all-gather", "Gloo"),
    "DTensor's loss_parallel": ("loss", "loss", "DTensor"),
    "DTensor, on a pretrained model": ("model", "", "DTensor"),
}


def draw(results: dict[str, list[Row]], file: Path) -> None:
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, float]] = {}
    for title, (suite, work, peer) in PANELS.items():
        for row in results.get(suite, []):
            if row.work.startswith(work) and row.peer.startswith(peer):
                bars = panels.setdefault(title, {})
                bars[row.work] = min(row.ratio, bars.get(row.work, row.ratio))
    if not panels:
        return
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    first, *rest = panels
    mosaic = [[first, title] for title in rest] or [[first]]
    heights = [len(panels[title]) + 0.5 for title in rest] or [1]
    for title, axes in figure.subplot_mosaic(mosaic, height_ratios=heights).items():  # type: ignore[arg-type]
        works, ratios = list(panels[str(title)]), list(panels[str(title)].values())
        drawn = axes.barh(works, ratios, color=["#2a7ab0" if r >= 1 else "#c9563c" for r in ratios])
        axes.bar_label(drawn, [f"{ratio:.3g}×" for ratio in ratios], padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlim=(0, 1.15 * max(ratios)), ylim=(len(works) - 0.4, -0.6), xticks=[])
        axes.set_title(f"against {title}", loc="left", fontsize=11)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("How many times faster anyshard is: 2 ranks, 1 thread each, called from Python")
    figure.savefig(file, dpi=90)
