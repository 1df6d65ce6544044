"""Starts this node's ranks with torchrun, and tells once why they ended."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from fsdp_dp.job.errors import REPORTED_BY_LAUNCHER, JobError, Stopped

# Seconds. torchrun gives failing ranks 30 to end, and the nodes 600 to meet again.
_GRACE, _RESTART_GRACE = 40, 660
_TORCHRUN_KILLS_AFTER = 29  # those 30, by stamps in whole seconds
_TIME_TO_SAVE = 300  # after a signal. A large model needs more than torchrun's default.

_STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGINT)  # exit statuses


class Cluster(NamedTuple):
    nodes: int = 1
    host: str | None = None  # the first node's address, with a port if need be
    address: str | None = None  # this node's, if its host name will not do
    restarts: int = 0
    job: str = "fsdp-dp"

    def options(self) -> list[str]:
        """Return torchrun's options, and set the environment to match."""
        if self.nodes < 1 or self.restarts < 0 or (self.nodes > 1 and self.host is None):
            raise JobError("give --nodes from 1 up, with --host for several, and --restarts from 0")
        options = [f"--max-restarts={self.restarts}"]
        if self.host is None or self.nodes == 1:
            # The ranks exchange the key and un-noised sums, so gloo must not listen on the network.
            if loopbacks := [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", loopbacks[0])
            return [*options, "--standalone", "--local-addr=127.0.0.1"]
        # A store that outlived a restart would still hold the addresses of the ranks before it.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        options += [f"--nnodes={self.nodes}", "--rdzv-backend=c10d", f"--rdzv-id={self.job}"]
        options += [f"--rdzv-endpoint={self.host}"]
        if self.address is not None:
            options.append(f"--local-addr={self.address}")
            if self.address in (self.host, self.host.rpartition(":")[0]):
                options.append("--rdzv-conf=is_host=true")
        return options


def rank_count(nproc: int | None) -> int:
    return nproc or _gpus() or 2


def _gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def launch(nproc: int | None, arguments: Sequence[str], cluster: Cluster) -> None:
    """Run `fsdp-dp` with these arguments on each rank."""
    from torch.distributed import DistError, run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    gpus, ranks = _gpus(), rank_count(nproc)
    if 0 < gpus < ranks:
        raise JobError(f"nproc is {ranks}, but there are {gpus} GPUs; lower it, or leave it unset")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (cores or 1) // ranks)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_TIME_TO_SAVE))
    logging.disable(logging.ERROR)  # torchrun's own account of a failure fills a screen
    options = [*cluster.options(), f"--nproc-per-node={ranks}"]
    try:
        parsed = run.parse_args([*options, "-m", "fsdp_dp"])
        parsed.training_script_args = list(arguments)  # its parser would take --nproc for its own
        with _watching(_RESTART_GRACE if cluster.restarts else _GRACE):
            run.run(parsed)
    except SignalException as stop:
        raise Stopped(stop.sigval) from None
    except ChildFailedError as failed:
        raise _cause(failed.failures) from None
    except (RendezvousError, DistError) as error:
        raise JobError(
            f"contact with another rank's node was lost or never made ({type(error).__name__}); "
            "see to the nodes, the network and --host"
        ) from None


@contextlib.contextmanager
def _watching(grace: float) -> Iterator[None]:
    """End this process if a rank has failed and torchrun, cut off from its store, sits waiting."""
    done = threading.Event()

    def watch(notice: Path) -> None:
        while not done.wait(1):
            with contextlib.suppress(OSError):
                if (text := notice.read_text()) and time.time() - notice.stat().st_mtime > grace:
                    print(f"fsdp-dp: {text}", file=sys.stderr, flush=True)
                    shutil.rmtree(notice.parent)
                    os._exit(2)  # the other ranks follow

    with tempfile.TemporaryDirectory() as folder:
        os.environ[REPORTED_BY_LAUNCHER] = str(notice := Path(folder, "failure"))
        threading.Thread(target=watch, args=(notice,), daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _cause(failures: dict[int, Any]) -> Exception:
    """Return the failure that the others followed from. They are in the order of their ends."""
    # For a rank that left no report, torchrun makes up an entry.
    reported = {rank for rank, failure in failures.items() if "time" in failure.error_file_data}
    reports = sorted((failures[rank].error_file_data for rank in reported), key=itemgetter("time"))
    first_end = min(failure.timestamp for failure in failures.values())
    crashes = []
    for rank, failure in failures.items():
        if rank in reported or failure.exitcode >= 0 or failure.exitcode == -signal.SIGTERM:
            continue
        if failure.exitcode != -signal.SIGKILL:
            crashes.append(f"rank {rank} was ended by {failure.signal_name()}")
        elif failure.timestamp - first_end < _TORCHRUN_KILLS_AFTER:
            return JobError(
                f"rank {rank} was ended by SIGKILL; if memory ran out, lower "
                "train.max_physical_batch_size"
            )
    errors = [report["message"] for report in reports if not report["lost_contact"]]
    exits = [
        f"rank {rank} ended with status {failure.exitcode}"
        for rank, failure in failures.items()
        if rank not in reported and failure.exitcode > 0 and failure.exitcode not in _STOPPED
    ]
    if causes := [*errors, *crashes, *exits, *(report["message"] for report in reports)]:
        return JobError(causes[0])
    rank, failure = min(failures.items(), key=lambda item: item[1].exitcode < 0)
    if failure.exitcode in _STOPPED:
        return Stopped(failure.exitcode - 128)
    return JobError(f"rank {rank} was ended by {failure.signal_name()}")
