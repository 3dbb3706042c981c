"""The table of ratios as a picture."""

from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.results import Result

# Text stays text and ids are fixed, so that the file is small and changes only with the figures.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "ratios", "font.size": 9}
WIN, LOSS, OTHER = "#1f6fb2", "#c8372d", "#666666"


def ratio_chart(results: Mapping[str, Result]) -> Figure:
    """For each work, a bar from 1 to the ratio against each library, on a log axis."""
    bars = [
        (row.work if place == 0 else "", peer.library, seconds / row.ours)
        for result in results.values()
        for row in result.rows
        for place, (peer, seconds) in enumerate(row.best_peers())
    ]
    works, _, ratios = zip(*bars, strict=True)
    heights = list(accumulate(1.4 if work else 0.9 for work in works))
    figure = Figure((8, 0.9 + 0.18 * heights[-1]), facecolor="white", layout="constrained")
    axes = figure.subplots()
    for height, (work, library, ratio) in zip(heights, bars, strict=True):
        lost = ratio < 1
        axes.barh(height, ratio - 1, 0.8, 1, color=LOSS if lost else WIN, alpha=1 if work else 0.4)
        axes.annotate(
            f"{ratio:.2f} {library}",
            (ratio, height),
            xytext=(-4 if lost else 4, 0),
            textcoords="offset points",
            ha="right" if lost else "left",
            va="center_baseline",
            color="black" if work else OTHER,
            bbox={"color": "white", "pad": 0},
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(min(*ratios, 1) / 2.6, max(*ratios, 1) * 2.6)  # room for the labels
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("The peer's time over jaxfluid's. Solid: the best peer. Pale: another.")
    axes.set_ylim(heights[-1] + 1, 0.4)
    axes.set_yticks(
        [h for h, work in zip(heights, works, strict=True) if work], filter(None, works)
    )
    axes.grid(axis="y", color="#e8e8e8")
    axes.set_axisbelow(True)
    axes.tick_params(axis="y", length=0)
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.set_title("← jaxfluid is slower", loc="left", color=LOSS, fontsize=10)
    axes.set_title("jaxfluid is faster →", loc="right", color=WIN, fontsize=10)
    return figure


def save_chart(results: Mapping[str, Result], path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        ratio_chart(results).savefig(path, metadata={"Date": None, "Creator": None})
