"""The chart of the performance page."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.peers import Comparison
from benchmarks.servers import OURS


def draw_comparisons(comparisons: Sequence[Comparison], peers: Sequence[str], path: Path) -> None:
    """A panel for each set of weights and workload, with a bar for each server and our ratio to the best peer."""
    rows = list(dict.fromkeys(one.weights for one in comparisons))
    columns = list(dict.fromkeys(one.ours.workload.name for one in comparisons))
    names = [OURS, *peers]
    size = (1.6 + 1.8 * len(columns), 0.4 + (0.5 + 0.22 * len(names)) * len(rows))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lightshard", "font.size": 9}):
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(len(rows), len(columns), sharey=True, squeeze=False)
        for axes in panels.flat:
            axes.set_visible(False)
        for one in comparisons:
            workload, runs = one.ours.workload.name, {OURS: one.ours, **one.peers}
            axes = panels[rows.index(one.weights), columns.index(workload)]
            axes.set_visible(True)
            rates = [runs[name].rate if name in runs else 0 for name in names]
            colours = [{OURS: "tab:blue", one.best: "dimgray"}.get(name, "silver") for name in names]
            labels = [f"{rate:.{0 if rate >= 100 else 1}f}" if rate else "not run" for rate in rates]
            axes.bar_label(axes.barh(names, rates, color=colours), labels, padding=2)
            axes.set_title(f"{workload}: {one.ratio:.2f}x" if one.best else workload, loc="left", weight="bold")
            axes.set(xticks=[], xlim=(0, 1.3 * max(rates)))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        for weights, axes in zip(rows, panels[:, 0], strict=True):
            axes.set_ylabel(weights, weight="bold")
        panels[0, 0].invert_yaxis()
        figure.supxlabel("Tokens a second, and Lightshard's ratio to the fastest peer", wrap=True)
        figure.savefig(path, metadata={"Date": None})
