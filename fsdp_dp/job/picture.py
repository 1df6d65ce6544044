"""Draws a run's loss and ε over its steps."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fsdp_dp.figures import rounded_up


def draw(metrics: Path, record: dict[str, Any], steps: int, path: Path) -> None:
    series: dict[str, dict[int, float]] = {"train_loss": {}, "eval_loss": {}, "epsilon": {}}
    if "runs" not in record:  # nothing was spent before
        series["epsilon"][0] = 0.0
    with metrics.open() as lines:
        for entry in map(json.loads, lines):
            for name, values in series.items():
                if entry.get(name) is not None:
                    values[entry["step"]] = entry[name]
    series["epsilon"][steps] = record["epsilon"]
    figure = Figure(figsize=(8, 6), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    curves: list[tuple[Any, str, dict[str, Any]]] = [
        (above, "train_loss", {"label": "training batch", "linewidth": 1}),
        (above, "eval_loss", {"label": "held out", "linestyle": "", "marker": "o"}),
        (below, "epsilon", {"color": "tab:green"}),
    ]
    for axes, name, style in curves:
        if series[name]:
            axes.plot(list(series[name]), list(series[name].values()), **style)
        axes.grid(visible=True, alpha=0.3)
    above.set(title="Loss (no noise: not private)", ylabel="cross entropy")
    above.legend()
    title = f"Privacy spent: ε = {rounded_up(record['epsilon']):g} at δ = {record['delta']:g}"
    below.set(title=title, xlabel="step", ylabel="ε", ylim=(0, None))
    below.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path, dpi=110)
