"""Runs commands, and ends all that they started if they overrun."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
RANKS = min(torch.cuda.device_count(), 2) or 2
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TRAIN = [sys.executable, "-m", "fsdp_dp", "train"]
SMALL = [
    "model.width=16",
    "data.max_length=16",
    "train.batch_size=24",
    "privacy.noise_multiplier=1",
]


def start(command, cwd):
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": paths, "FSDP_DP_PYTHON": sys.executable}
    return subprocess.Popen(
        [str(part) for part in command],
        cwd=cwd,
        env=environment | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def finish(process, timeout=400):
    """Return the exit status and the output."""
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()  # torchrun passes it on to the ranks
        process.communicate(timeout=60)
        raise
    return process.returncode, output


def run(command, cwd):
    status, output = finish(start(command, cwd))
    assert status == 0, output
    return output
