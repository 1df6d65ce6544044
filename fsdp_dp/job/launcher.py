"""Starts the ranks on this machine with torchrun, and tells once why they ended."""

import logging
import os
import signal
import socket
from collections.abc import Sequence
from typing import Any

from fsdp_dp.job.errors import REPORTED_BY_LAUNCHER, JobError, Stopped


def rank_count(nproc: int | None) -> int:
    return nproc or _gpus() or 2


def _gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def launch(nproc: int | None, arguments: Sequence[str]) -> None:
    """Run `fsdp-dp` with these arguments on each rank."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    gpus, ranks = _gpus(), rank_count(nproc)
    if 0 < gpus < ranks:
        raise JobError(f"nproc is {ranks}, but there are {gpus} GPUs; lower it, or leave it unset")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (cores or 1) // ranks)))
    # The ranks exchange the key and un-noised sums, so gloo must not listen on the network.
    if loopbacks := [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopbacks[0])
    os.environ[REPORTED_BY_LAUNCHER] = "1"
    logging.disable(logging.ERROR)  # torchrun's own account of a failure fills a screen
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    try:
        parsed = run.parse_args([*options, "-m", "fsdp_dp"])
        parsed.training_script_args = list(arguments)  # its parser would take --nproc for its own
        run.run(parsed)
    except SignalException as stop:
        raise Stopped(stop.sigval) from None
    except ChildFailedError as failed:
        raise _cause(failed.failures) from None


def _cause(failures: dict[int, Any]) -> Exception:
    """Return the failure that the others followed from."""
    for rank, failure in failures.items():
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
            name = signal.Signals(-failure.exitcode).name
            hint = "; if memory ran out, lower train.max_physical_batch_size"
            return JobError(f"rank {rank} was ended by {name}{hint if name == 'SIGKILL' else ''}")
    told = [f.error_file_data for f in failures.values() if f.error_file_data]
    if told:
        return JobError(min(told, key=lambda data: data.get("time", 0))["message"])
    rank, failure = min(failures.items(), key=lambda item: item[1].exitcode < 0)
    if failure.exitcode in (128 + signal.SIGTERM, 128 + signal.SIGINT):
        return Stopped(failure.exitcode - 128)
    return JobError(f"rank {rank} ended with status {failure.exitcode}")
