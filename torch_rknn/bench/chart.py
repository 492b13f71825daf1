"""Draws the summaries of a report (`report.as_document`) as bars."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter


def check_chart_path(path: Path) -> None:
    """For before a long run, so that a slip does not come to light after it."""
    if path.suffix.lower() not in (".svg", ".png", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"expected the chart to be a .svg, .png or .pdf in a folder that exists, got {path}")


def save_chart(document: Mapping[str, Any], path: Path) -> bool:
    """One panel a suite, with only the comparisons that have a target if any has. False if there are none."""
    panels = {
        name: [row for row in suite["summaries"] if row["target"]] or suite["summaries"]
        for name, suite in document["suites"].items()
        if suite["summaries"]
    }
    if not panels:
        return False
    heights = [len(rows) + 3 for rows in panels.values()]
    figure = Figure(figsize=(10, 0.8 + 0.23 * sum(heights)), layout="constrained")
    figure.suptitle(", ".join(f"{key} {value}" for key, value in document["machine"].items()), size=8)
    column = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, (name, rows) in zip(column, panels.items(), strict=True):
        places = range(len(rows))
        colours = ["#3b7dbf" if row["met"] else "#d9963b" for row in rows]
        axes.barh(places, [row["mean"] - 1 for row in rows], left=1, color=colours)
        axes.secondary_yaxis("right").set_yticks(places, [f"{row['mean']:.2f}x" for row in rows], size=8)
        axes.scatter([row["target"] for row in rows], places, marker="|", color="black", zorder=2)
        worst = [row["worst"] if row["every_case"] else None for row in rows]
        axes.scatter(worst, places, s=8, color="black", zorder=2)
        axes.set_yticks(places, [f"{row['group']} / {row['peer']}" for row in rows], size=8)
        axes.set(title=name, ylim=(len(rows), -1))
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.use_sticky_edges = False
        axes.margins(x=0.03)
    axes.set_xscale("log", base=2)
    axes.xaxis.set(major_formatter="{x:g}x", minor_formatter=NullFormatter())
    axes.set_xlabel(
        "Our speed over the peer's (geometric mean). Tick: the target. Orange: missed.\n"
        "Dot: the worst case, where the target binds each."
    )
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
    return True
