"""The life of one rank that torchrun has started: its process group, its signals and its end."""

import contextlib
import datetime
import json
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from fsdp_dp.job.errors import REPORTED_BY_LAUNCHER, Stopped, sentence


def gathered(value: Any) -> list[Any]:
    """Return every rank's `value`."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def run_on_rank(work: Callable[[torch.device], None]) -> NoReturn:
    """Join the other ranks, do `work` on this rank's device, and end the process."""
    threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
    # An audit's model is not released, and no job writes to its logits in place.
    warnings.filterwarnings("ignore", "This ε holds only while the seed")
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    warnings.filterwarnings("ignore", "fan_in_fan_out is set to False")  # peft mends it itself
    store, status = None, 0
    _note_failure("")  # that of an attempt before is over
    try:
        timeout = datetime.timedelta(seconds=float(os.environ.get("FSDP_DP_TIMEOUT", "900")))
        store = _store(timeout)
        try:
            work(_join(store, timeout))
        except Stopped as stop:  # on every rank
            status = stop.status
        dist.barrier()
        dist.destroy_process_group()
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception as error:
        _tell_once(sentence(error), store)
        status = 2
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # a process group whose peers are gone may hang or abort in its destructor


class StopRequest:
    """Notes SIGTERM and SIGINT, for the loop to act on between two steps."""

    def __init__(self) -> None:
        self.signal = 0
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)

    def _note(self, number: int, _: Any) -> None:
        self.signal = number


def _store(timeout: datetime.timedelta) -> dist.Store:
    store, _, size = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart, with the dead ranks' addresses in it. Only on one node
    # do all ranks count the restarts alike.
    one_node = size == int(os.environ.get("LOCAL_WORLD_SIZE", size))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT") if one_node else None
    return dist.PrefixStore(f"attempt {attempt}", store)


def _join(store: dist.Store, timeout: datetime.timedelta) -> torch.device:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    options: Any = {"store": store, "rank": rank, "world_size": size, "timeout": timeout}
    if not torch.cuda.is_available():
        dist.init_process_group("gloo", **options)
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    # Over gloo the shards agree without waiting for the GPU. Between nodes it must be told its way.
    if rank == 0:
        one_node = size == int(os.environ.get("LOCAL_WORLD_SIZE", 0))
        store.set("with gloo", str(one_node or "GLOO_SOCKET_IFNAME" in os.environ))
    if store.get("with gloo") == b"True":
        dist.init_process_group("cpu:gloo,cuda:nccl", **options)
    else:
        dist.init_process_group("nccl", device_id=device, **options)
    return device


def _note_failure(message: str) -> None:
    with contextlib.suppress(KeyError, OSError):
        Path(os.environ[REPORTED_BY_LAUNCHER]).write_text(message)


def _tell_once(message: str, store: dist.Store | None) -> None:
    _note_failure(message)
    if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        with contextlib.suppress(OSError):
            entry = {"message": message, "timestamp": int(time.time()), "time": time.time()}
            Path(file).write_text(json.dumps(entry))
            if REPORTED_BY_LAUNCHER in os.environ:
                return
    first = True
    # The store of another node may be out of reach, and a call to it would then hang.
    if store is not None and os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE"):
        with contextlib.suppress(RuntimeError):
            first = store.add("failures", 1) == 1
    if first:
        print(f"fsdp-dp: {message}", file=sys.stderr)
    else:
        time.sleep(1)  # torchrun ends all ranks as soon as one has ended


def _follow_parent(parent: int) -> None:
    """End this rank if torchrun is killed, which leaves it no time to do so."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
