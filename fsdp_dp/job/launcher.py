"""Starts the ranks on this machine with torchrun."""

import os
import socket
import sys
from collections.abc import Sequence
from typing import NoReturn

from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import Config


def launch(config: Config, arguments: Sequence[str]) -> NoReturn:
    """Become a torchrun that runs `fsdp-dp` with these arguments on each rank."""
    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    ranks = config.nproc or gpus or 2
    if 0 < gpus < ranks:
        raise JobError(f"nproc is {ranks}, but there are {gpus} GPUs; lower it, or leave it unset")
    environment = dict(os.environ)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    environment.setdefault("OMP_NUM_THREADS", str(max(1, (cores or 1) // ranks)))
    # The ranks exchange the key and un-noised sums, so gloo must not listen on the network.
    loopbacks = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if loopbacks:
        environment.setdefault("GLOO_SOCKET_IFNAME", loopbacks[0])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "-m", "fsdp_dp"]
    sys.stdout.flush()
    os.execve(sys.executable, [*command, *arguments], environment)
