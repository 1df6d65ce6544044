"""Counts the bytes and times a private step for each `reduce_dtype`, interleaved in one run.

torchrun --standalone --nproc-per-node 2 -m benchmarks.wire
"""

from benchmarks import contenders, harness
from benchmarks.contenders import Setting
from benchmarks.traffic import collectives
from benchmarks.workloads import WORKLOADS

# Few tokens, so that the gradients' way counts.
WORKLOAD, REPEATS = WORKLOADS["llama"].changed("tiny", examples=2, length=32), 5


def main() -> None:
    with harness.ranks() as device:
        harness.heading("Strategy", "reduce_dtype", "Bytes reduced", "Step (ms)", "Ratio")
        for strategy in ("ddp", "fsdp"):
            setting = Setting(WORKLOAD, strategy, device)
            steps = {
                name: harness.warmed_up(contenders.ours(setting, reduce_dtype=name))
                for name in ("fp32", "bf16", "fp16")
            }
            for name, (seconds, ratio) in harness.in_turn(steps, REPEATS, device).items():
                sent = sum(size for call, size in collectives(steps[name]) if "reduce" in call)
                harness.say(strategy, name, f"{sent:,}", f"{1000 * seconds:.0f}", f"{ratio:.2f}×")


if __name__ == "__main__":
    main()
