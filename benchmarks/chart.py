"""Draws the rows that `trainer --json` and `step_time --json` wrote.

python -m benchmarks.chart benchmarks/results.jsonl docs/speed.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = {"fsdp_dp": "#1f6fb2", "Opacus": "#d9a441"}
LABELS = {"fsdp_dp": "fsdp_dp", "Opacus": "Opacus 1.6, the faster of its ways"}
NOT_PRIVATE = "#9a9a9a"

Row = dict[str, Any]


def best_ratios(rows: list[Row]) -> dict[str, dict[str, float]]:
    """Return each library's lowest ratio under FSDP2, by workload."""
    found: dict[str, dict[str, float]] = {}
    for row in rows:
        library = row["contender"].split(",")[0]
        if row.get("strategy") == "fsdp" and library in COLOURS and "ratio" in row:
            ratios = found.setdefault(row["workload"], {})
            ratios[library] = min(row["ratio"], ratios.get(library, row["ratio"]))
    return found


def draw_runs(axes: Axes, runs: list[Row]) -> None:
    for private, colour in ((False, NOT_PRIVATE), (True, COLOURS["fsdp_dp"])):
        own = {i: run["ratio"] for i, run in enumerate(runs) if run["private"] == private}
        bars = axes.barh(list(own), list(own.values()), 0.7, color=colour)
        bars.set_label("" if private else "not private")
        axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=8)
    axes.set_yticks(range(len(runs)), [run["contender"] for run in runs])
    axes.set_xlabel("Time on uneven text, over the stock non-private Trainer")


def draw_steps(axes: Axes, found: dict[str, dict[str, float]]) -> None:
    for shift, library in zip((-0.2, 0.2), COLOURS, strict=True):
        own = {i + shift: r[library] for i, r in enumerate(found.values()) if library in r}
        bars = axes.barh(list(own), list(own.values()), 0.4, color=COLOURS[library])
        bars.set_label(LABELS[library])
        axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=8)
    axes.set_yticks(range(len(found)), found)
    axes.set_xlabel("Step time over non-private FSDP2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    rows = list(map(json.loads, options.rows.read_text(encoding="utf-8").splitlines()))
    runs, steps = [row for row in rows if row.get("benchmark") == "trainer"], best_ratios(rows)
    heights = [0.3 + 0.22 * len(runs), 0.3 + 0.3 * len(steps)]
    figure = Figure(figsize=(7, 1.2 + sum(heights)), layout="constrained")
    panels = figure.subplots(2, height_ratios=heights)
    draw_runs(panels[0], runs)
    draw_steps(panels[1], steps)
    for axes in panels:
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.1, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(options.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
