"""The chart of the performance page."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw_ratios(ratios: Mapping[str, Mapping[str, float]], peer: str, path: Path) -> None:
    """One group of bars per workload, one bar per set of weights."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    workloads = list(next(iter(ratios.values())))
    width = 0.8 / len(ratios)
    for index, (weights, by_workload) in enumerate(ratios.items()):
        places = [place + (index + 0.5) * width - 0.4 for place in range(len(workloads))]
        axes.bar_label(axes.bar(places, list(by_workload.values()), width, label=weights), fmt="%.1f")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set_ylabel(f"Lightshard / {peer}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lightshard"}):
        figure.savefig(path, metadata={"Date": None})
