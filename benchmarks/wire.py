"""Counts the bytes and times a private step for each `reduce_dtype`, interleaved in one run.

torchrun --standalone --nproc-per-node 2 -m benchmarks.wire
"""

import datetime
import statistics
import warnings

import torch.distributed as dist

import fsdp_dp
from benchmarks import contenders
from benchmarks.step_time import WARM_UP, rank_device, say, timed
from benchmarks.traffic import collectives
from benchmarks.workloads import Workload

WORKLOAD, REPEATS = Workload(2, 32), 5  # few tokens, so that the gradients' way counts


def main() -> None:
    warnings.simplefilter("ignore")
    device = rank_device()
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=5))
    tokens = WORKLOAD.tokens("tiny", 64 * dist.get_world_size())
    say("| Strategy | reduce_dtype | Bytes reduced | Step (ms) | Ratio |\n|---|---|---|---|---|")
    for wrapper in (fsdp_dp.DPDDP, fsdp_dp.FSDP2Wrapper):
        steps = {}
        for name in ("fp32", "bf16", "fp16"):
            model = wrapper(WORKLOAD.model("tiny", device), precision={"reduce_dtype": name})
            steps[name] = contenders.wrapped(model, tokens, WORKLOAD.examples)
        rounds = [
            [timed(step, device) for step in steps.values()] for _ in range(WARM_UP + REPEATS)
        ]
        medians = list(map(statistics.median, zip(*rounds[WARM_UP:], strict=True)))
        for (name, step), median in zip(steps.items(), medians, strict=True):
            sent = sum(size for call, size in collectives(step) if "reduce" in call)
            cells = f"{sent:,} | {1000 * median:.0f} | {median / medians[0]:.2f}×"
            say(f"| {wrapper.__name__} | {name} | {cells} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
