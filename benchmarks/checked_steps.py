"""Times the checked steps against the planned ones, and gives their share of a long run.

torchrun --standalone --nproc-per-node 2 -m benchmarks.checked_steps
"""

import argparse
import statistics

from benchmarks import contenders, harness
from benchmarks.contenders import Setting
from benchmarks.harness import say
from benchmarks.workloads import WORKLOADS

STEPS = 16
FIRST, REPEATS = (1, 2), (4, 8, 16)  # the checked steps among those
LONG_RUNS = 2_000, 10_000


def share_of_run(steps: int, first: list[float], repeat: float) -> float:
    """Return the checks' share of so many steps, from the checked steps' times in planned ones."""
    extra = sum(ratio - 1 for ratio in first) + (steps.bit_length() - 2) * (repeat - 1)
    return extra / (steps + extra)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["llama", "lora", "conv"])
    options = parser.parse_args()
    harness.require_known(parser, options.workloads, WORKLOADS)

    with harness.ranks() as device:
        say(f"{harness.hardware(device)}\n")
        titles = "Step 1", "Step 2", "Steps 4, 8, 16", *(f"Share of {n:,}" for n in LONG_RUNS)
        harness.heading("Workload", "Planned step (ms)", *titles)
        for name in options.workloads:
            setting = Setting(WORKLOADS[name], "fsdp", device)
            contenders.non_private(setting)()  # so that torch's own start-up is not counted
            step = contenders.ours(setting)
            times = {number: harness.seconds(step, device) for number in range(1, STEPS + 1)}
            planned = statistics.median(times[n] for n in times if n not in FIRST + REPEATS)
            first = [times[number] / planned for number in FIRST]
            repeat = statistics.median(times[number] for number in REPEATS) / planned
            ratios = (f"{ratio:.1f}×" for ratio in (*first, repeat))
            shares = (f"{share_of_run(steps, first, repeat):.1%}" for steps in LONG_RUNS)
            say(setting.workload.title, f"{1000 * planned:.0f}", *ratios, *shares)


if __name__ == "__main__":
    main()
