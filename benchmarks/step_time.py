"""Times a private step beside a non-private one and Opacus', in turn within one run.

torchrun --standalone --nproc-per-node 2 -m benchmarks.step_time
python -m benchmarks.step_time --strategy single
"""

import argparse
import functools
import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders, harness
from benchmarks.contenders import Setting
from benchmarks.harness import say
from benchmarks.memory import peak_of_run, peak_of_run_on_gpu
from benchmarks.traffic import collectives
from benchmarks.workloads import SIZES, WORKLOADS

_STEPS = harness.WARM_UP  # over which the peak is taken, before any is timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"all by default: {', '.join(WORKLOADS)}")
    parser.add_argument("--strategy", choices=contenders.STRATEGIES, default="fsdp")
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--examples", type=int, help="per rank, in place of the workload's own")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--no-opacus", action="store_true")
    parser.add_argument("--json", type=Path, help="append the rows, for benchmarks.chart")
    options = parser.parse_args()
    harness.require_known(parser, options.workloads, WORKLOADS)

    with harness.ranks() as device:
        precision = "bf16" if options.bf16 else "fp32"
        say(f"{harness.hardware(device)}, {options.strategy}, {precision}, {options.size} models\n")
        harness.heading(
            "Workload", "Contender", "Step (ms)", "Ratio", "Peak memory", "Collectives", "Bytes"
        )
        for name in options.workloads or WORKLOADS:
            workload = WORKLOADS[name].changed(options.size)
            workload = workload.changed(examples=options.examples or workload.examples)
            setting = Setting(workload, options.strategy, device, options.bf16)
            for row in compare(setting, options.repeats, not options.no_opacus):
                report(row | {"workload": workload.title}, options)


def compare(setting: Setting, repeats: int, with_opacus: bool) -> Iterator[dict[str, Any]]:
    builders = {"non-private": contenders.non_private, "fsdp_dp": contenders.ours}
    for way in contenders.OPACUS_WAYS[setting.strategy] if with_opacus else ():
        builders[f"Opacus, {way}"] = functools.partial(contenders.opacus, way=way)
    steps, peaks, on_gpu = {}, {}, setting.device.type == "cuda"
    for name, build in builders.items():
        gc.collect()
        others = torch.cuda.memory_allocated() if on_gpu else 0
        try:
            step = build(setting)
            if on_gpu:
                peak = peak_of_run_on_gpu(step, _STEPS) - others
            elif setting.workload.compiled:  # which counting the tensors would run eagerly
                step, peak = harness.warmed_up(step), 0
            else:
                peak = peak_of_run(step, _STEPS)
        except Exception as error:
            if not name.startswith("Opacus"):
                raise
            yield {"contender": name, "error": f"{type(error).__name__}: {error}"}
            continue
        steps[name], peaks[name] = step, peak
    for name, (seconds, ratio) in harness.in_turn(steps, repeats, setting.device).items():
        calls = [] if setting.strategy == "single" else collectives(steps[name])
        yield {
            "contender": name,
            "seconds": round(seconds, 4),
            "ratio": round(ratio, 3),
            "peak": peaks[name],
            "memory": peaks[name] and round(peaks[name] / peaks["non-private"], 3),
            "collectives": len(calls),
            "bytes": sum(size for _, size in calls),
        }


def report(row: dict[str, Any], options: argparse.Namespace) -> None:
    if "error" in row:
        row["error"] = row["error"].splitlines()[0][:100]
        say(row["workload"], row["contender"], f"fails with {row['error']}", *[""] * 4)
    else:
        times = f"{1000 * row['seconds']:.0f}", f"{row['ratio']:.2f}×"
        memory = f"{row['peak'] / 1e6:.0f} MB, {row['memory']:.2f}×" if row["peak"] else "–"
        traffic = row["collectives"], f"{row['bytes']:,}"
        say(row["workload"], row["contender"], *times, memory, *traffic)
    if options.json and harness.is_first_rank():
        with options.json.open("a", encoding="utf-8") as file:
            print(json.dumps(row | {"strategy": options.strategy}, ensure_ascii=False), file=file)


if __name__ == "__main__":
    main()
