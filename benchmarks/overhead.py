"""Measures the host's work on layers too small to take time, which is what holds a GPU back.

torchrun --standalone --nproc-per-node 1 -m benchmarks.overhead
"""

import argparse

from benchmarks import contenders, harness
from benchmarks.contenders import Setting
from benchmarks.counts import launches
from benchmarks.harness import say
from benchmarks.workloads import HOST_BOUND

STRATEGIES = {"fsdp": "FSDP2", "single": "no wrapper"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"all by default: {', '.join(HOST_BOUND)}")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--repeats", type=int, default=101)
    options = parser.parse_args()
    harness.require_known(parser, options.workloads, HOST_BOUND)

    with harness.ranks() as device:
        say(f"{harness.hardware(device)}, {'bf16' if options.bf16 else 'fp32'}\n")
        harness.heading("Workload", "Strategy", "Non-private (ms)", "Time", "Launches", "Ratio")
        for name in options.workloads or HOST_BOUND:
            for strategy, title in STRATEGIES.items():
                setting = Setting(HOST_BOUND[name], strategy, device, options.bf16, foreach=True)
                builders = {"non-private": contenders.non_private, "fsdp_dp": contenders.ours}
                steps = {key: harness.warmed_up(build(setting)) for key, build in builders.items()}
                (seconds, _), (_, ratio) = harness.in_turn(steps, options.repeats, device).values()
                counts: tuple[object, ...] = "–", "–"  # counting would run the blocks eagerly
                if not setting.workload.compiled:
                    plain, private = (launches(step).total() for step in steps.values())
                    counts = plain, f"{private / plain:.2f}×"
                times = f"{1000 * seconds:.0f}", f"{ratio:.2f}×"
                say(setting.workload.title, title, *times, *counts)


if __name__ == "__main__":
    main()
