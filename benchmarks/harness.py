"""Starts the ranks, and times steps in turn."""

import argparse
import contextlib
import datetime
import os
import platform
import re
import statistics
import time
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from benchmarks.contenders import Step

WARM_UP = 4  # fsdp_dp checks steps 1, 2 and 4. A median leaves out the later ones.


@contextlib.contextmanager
def ranks() -> Iterator[torch.device]:
    """Join the ranks that torchrun started, if it did, and yield this one's device."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(1)
    if "RANK" not in os.environ:
        yield device
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=10))
    yield device
    dist.destroy_process_group()


def require_known(
    parser: argparse.ArgumentParser, given: list[str], known: Collection[str]
) -> None:
    if unknown := set(given).difference(known):
        parser.error(f"{min(unknown)} is not one of {', '.join(known)}")


def hardware(device: torch.device) -> str:
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"core of {_processor()}"
    count = dist.get_world_size() if dist.is_initialized() else 1
    return f"{count} × {name}, torch {torch.__version__}"


def warmed_up(step: Step) -> Step:
    for _ in range(WARM_UP):
        step()
    return step


def in_turn(
    steps: Mapping[str, Step], repeats: int, device: torch.device
) -> dict[str, tuple[float, float]]:
    """Return each step's median seconds, and the median of its ratio to the first in each round."""
    rounds = [[seconds(step, device) for step in steps.values()] for _ in range(repeats)]
    return {
        name: (
            statistics.median(times[place] for times in rounds),
            statistics.median(times[place] / times[0] for times in rounds),
        )
        for place, name in enumerate(steps)
    }


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def say(*cells: object) -> None:
    """Print a line, or a row of a table."""
    if is_first_rank():
        print(f"| {' | '.join(map(str, cells))} |" if len(cells) > 1 else cells[0], flush=True)


def heading(*cells: str) -> None:
    say(*cells)
    say("|---" * len(cells) + "|")


def _processor() -> str:
    table = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", table.read_text()) if table.exists() else None
    return found[1] if found else platform.processor()


def seconds(step: Step, device: torch.device) -> float:
    """Return the time until the slowest rank has finished `step`."""

    def all_done() -> float:
        done = torch.zeros(1, device=device)
        if dist.is_initialized():
            dist.all_reduce(done)
        done.item()
        return time.perf_counter()

    start = all_done()
    step()
    return all_done() - start
