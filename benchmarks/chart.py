"""Draws the step times under FSDP2 from the rows that `step_time --json` wrote.

python -m benchmarks.chart benchmarks/results.jsonl docs/step-time.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

COLOURS = {"fsdp_dp": "#1f6fb2", "Opacus": "#d9a441"}
LABELS = {"fsdp_dp": "fsdp_dp", "Opacus": "Opacus 1.6, the faster of its ways"}


def best_ratios(path: Path) -> dict[str, dict[str, float]]:
    """Return each library's lowest ratio, by workload."""
    found: dict[str, dict[str, float]] = {}
    for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        library = row["contender"].split(",")[0]
        if row["strategy"] == "fsdp" and library in COLOURS and "ratio" in row:
            ratios = found.setdefault(row["workload"], {})
            ratios[library] = min(row["ratio"], ratios.get(library, row["ratio"]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    found = best_ratios(options.rows)
    figure = Figure(figsize=(7, 1.2 + 0.36 * len(found)), layout="constrained")
    axes = figure.subplots()
    for shift, library in zip((-0.2, 0.2), COLOURS, strict=True):
        own = {i + shift: r[library] for i, r in enumerate(found.values()) if library in r}
        bars = axes.barh(own.keys(), own.values(), 0.4, color=COLOURS[library])
        bars.set_label(LABELS[library])
        axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(found)), found)
    axes.set_xlabel("Step time over non-private FSDP2")
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(options.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
