"""Times a private step beside non-private FSDP2 and Opacus, interleaved in one run.

torchrun --standalone --nproc-per-node 2 -m benchmarks.step_time
"""

import argparse
import datetime
import functools
import gc
import os
import statistics
import time
import warnings

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

from benchmarks import contenders
from benchmarks.contenders import Step
from benchmarks.memory import peak_bytes
from benchmarks.traffic import collectives
from benchmarks.workloads import SIZES, Workload

CONTENDERS = {
    "non-private": contenders.non_private,
    "fsdp_dp": contenders.ours,
    "Opacus": contenders.opacus_fsdp,
}
WARM_UP = 3  # fsdp_dp probes its first two steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["8x128", "2x1024", "lora-8x128"])
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--no-opacus", action="store_true")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    device = rank_device()
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=5))
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    say(f"{dist.get_world_size()} × {hardware}, torch {torch.__version__}, {vars(options)}\n")
    say("| Workload | Contender | Step (ms) | Ratio | Collectives | Bytes | Peak memory |")
    say("|---|---|---|---|---|---|---|")
    for workload in map(Workload.parse, options.workloads):
        compare(workload, options, device)
    dist.destroy_process_group()


def rank_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def compare(workload: Workload, options: argparse.Namespace, device: torch.device) -> None:
    policy = MixedPrecisionPolicy(torch.bfloat16 if options.bf16 else None, torch.float32)
    tokens = workload.tokens(options.size, 32 * workload.examples * dist.get_world_size())
    steps: dict[str, Step] = {}
    peaks: dict[str, int] = {}
    for name, build in CONTENDERS.items():
        if name == "Opacus" and options.no_opacus:
            continue
        if name == "fsdp_dp":
            build = functools.partial(contenders.ours, clipping=workload.clipping)
        gc.collect()
        others = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        try:
            step = build(workload.model(options.size, device), tokens, workload.examples, policy)
            for _ in range(WARM_UP):
                step()
            steps[name] = step
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
                step()
                peaks[name] = torch.cuda.max_memory_allocated() - others
            else:
                peaks[name] = peak_bytes(step)
        except Exception as error:
            if name != "Opacus":
                raise
            say(f"| {workload} | {name} | fails: {str(error).splitlines()[0][:80]} | | | | |")

    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(options.repeats):
        for name, step in steps.items():
            times[name].append(timed(step, device))
    baseline = statistics.median(times["non-private"])
    for name, step in steps.items():
        median, calls = statistics.median(times[name]), collectives(step)
        memory = f"{peaks[name] / peaks['non-private']:.2f}×"
        say(
            f"| {workload} | {name} | {1000 * median:.0f} | {median / baseline:.2f}× "
            f"| {len(calls)} | {sum(size for _, size in calls):,} | {memory} |"
        )


def timed(step: Step, device: torch.device) -> float:
    """Return the seconds until the slowest rank has finished `step`."""

    def all_done() -> float:
        dist.all_reduce(done := torch.zeros(1, device=device))
        done.item()
        return time.perf_counter()

    start = all_done()
    step()
    return all_done() - start


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    main()
