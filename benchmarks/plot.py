"""Results as a picture: one panel of speed-ups for each table."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .candidate import FASTEST, Table
from .results import Row
from .timing import MODES


def save(results: list[tuple[Table, list[Row]]], title: str, path: Path) -> None:
    heights = [len(rows) + 2.5 for _, rows in results]
    figure = Figure(figsize=(10, 0.8 + 0.27 * sum(heights)), layout="constrained")
    figure.suptitle(f"Times faster than the peer\n{title}", fontsize=10)
    grid = figure.subplots(
        len(results), 2, sharex="row", sharey="row", squeeze=False, height_ratios=heights
    )
    for (table, rows), panels in zip(results, grid, strict=True):
        labels = [", ".join(map(str, row.shape)) for row in rows]
        for mode, panel in zip(MODES, panels, strict=True):
            for peer, marker in ((table.columns[0], "o"), (FASTEST, "x")):
                panel.plot([row.ratio(peer, mode) for row in rows], labels, marker, label=peer)
            panel.axvline(1, color="black", linewidth=0.8)
            panel.set(xscale="log", ylim=(len(rows) - 0.5, -0.5))
            panel.set_title(f"{table.name} ({table.axes}): {mode}", fontsize=9)
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            panel.xaxis.set_minor_formatter(NullFormatter())
            panel.tick_params(labelsize=8)
            panel.grid(alpha=0.3)
        panels[1].legend(fontsize=8)
    figure.savefig(path, dpi=90)
