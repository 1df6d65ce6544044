"""Compares how time and memory grow with and without privacy, and watches a long run's memory.

torchrun --standalone --nproc-per-node 2 -m benchmarks.scaling
"""

import gc

import psutil
import torch

from benchmarks import contenders, harness
from benchmarks.contenders import Setting
from benchmarks.harness import say
from benchmarks.memory import peak_bytes
from benchmarks.workloads import WORKLOADS, Workload

BASE = WORKLOADS["llama"].changed("tiny", layers=2, examples=4, length=64)
AXES = {"Batch": "examples", "Length": "length", "Depth": "layers", "Vocabulary": "vocabulary"}
BUILDERS = {"non-private": contenders.non_private, "fsdp_dp": contenders.ours}
REPEATS, STEPS = 7, 1000


def costs(workload: Workload, device: torch.device) -> list[float]:
    """Return the non-private and the private step's seconds, and then their peak bytes."""
    setting = Setting(workload, "fsdp", device)
    steps = {name: harness.warmed_up(build(setting)) for name, build in BUILDERS.items()}
    (seconds, _), (_, ratio) = harness.in_turn(steps, REPEATS, device).values()
    return [seconds, seconds * ratio, *map(peak_bytes, steps.values())]


def growth(device: torch.device) -> None:
    harness.heading(
        "Ten times the", "Time, non-private", "fsdp_dp", "Memory, non-private", "fsdp_dp"
    )
    base = costs(BASE, device)
    for title, field in AXES.items():
        grown = costs(BASE.changed(**{field: 10 * getattr(BASE, field)}), device)
        say(title, *(f"{after / before:.2f}×" for before, after in zip(base, grown, strict=True)))


def long_run(device: torch.device) -> None:
    workload = BASE.changed("micro", layers=2, length=16)
    step = contenders.ours(Setting(workload, "fsdp", device))
    harness.heading("After step", "Peak bytes of tensors", "Python objects", "Resident MiB")
    for number in range(1, STEPS + 1):
        step()
        if number in (STEPS // 10, STEPS // 2, STEPS):
            peak = peak_bytes(step)
            gc.collect()
            resident = psutil.Process().memory_info().rss / 2**20
            say(number, f"{peak:,}", f"{len(gc.get_objects()):,}", f"{resident:.1f}")


def main() -> None:
    with harness.ranks() as device:
        say(f"{harness.hardware(device)}\n")
        long_run(device)
        say("")
        growth(device)


if __name__ == "__main__":
    main()
