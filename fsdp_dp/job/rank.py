"""The life of one rank that torchrun has started: its process group, its signals and its end."""

import contextlib
import datetime
import hashlib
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

from fsdp_dp.files import write_whole
from fsdp_dp.job.errors import REPORTED_BY_LAUNCHER, Stopped, is_lost_contact, sentence
from fsdp_dp.parallel.ranks import Axis, Ranks

_POLL_SECONDS, _MOST_SKIPPED = 1.0, 15  # see `StopRequest.poll`


def gathered(value: Any) -> list[Any]:
    """Return every rank's `value`."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def sum_on_hosts(*values: float) -> list[float]:
    """Return each value's sum over all ranks, without waiting for the device."""
    return Ranks(torch.device("cpu"), Axis(dist.group.WORLD)).sum_on_hosts(*values)


def seed_torch(seed: int, stream: int) -> None:
    """Seed by a hash, as a new layer's weights would give the seed away."""
    torch.manual_seed(
        int.from_bytes(hashlib.sha256(f"torch {seed} {stream}".encode()).digest()[:7])
    )


def run_on_rank(work: Callable[[torch.device], None]) -> NoReturn:
    """Join the other ranks, do `work` on this rank's device, and end the process."""
    _clear_notice()  # that of an attempt before
    threading.Thread(target=_watch, args=(os.getppid(),), daemon=True).start()
    # An audit's model is not released, and no job writes to its logits in place.
    warnings.filterwarnings("ignore", "This ε holds only while the seed")
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    store, status = None, 0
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
        _tell_once(error, store)
        status = 2
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # a process group whose peers are gone may hang or abort in its destructor


class StopRequest:
    """Notes SIGTERM and SIGINT on any rank, so that all ranks stop at the same point."""

    def __init__(self) -> None:
        self.signal = 0
        self._calls, self._to_skip, self._checked_at = 0, 0, time.monotonic()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)

    def check(self) -> None:
        """Raise `Stopped` on all ranks if one has had a signal. All ranks call this together."""
        self._exchange()
        self._to_skip = 0  # the calls of `poll` that follow may have another pace

    def poll(self) -> None:
        """Check about once a second, so that replicas do not wait for each other at each call."""
        self._calls += 1
        if (calls := self._calls) > self._to_skip:
            seconds = max(self._exchange(), 1e-9)
            self._to_skip = min(int(calls * _POLL_SECONDS / seconds), _MOST_SKIPPED)

    def _exchange(self) -> float:
        """Raise on a signal, or return the ranks' mean time since the exchange before."""
        number, now = self.signal, time.monotonic()
        terminated, interrupted, seconds = sum_on_hosts(
            number == signal.SIGTERM, number == signal.SIGINT, now - self._checked_at
        )
        if terminated or interrupted:
            raise Stopped(signal.SIGTERM if terminated else signal.SIGINT)
        self._calls, self._checked_at = 0, now
        return seconds / dist.get_world_size()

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


def _clear_notice() -> None:
    with contextlib.suppress(KeyError, OSError):
        Path(os.environ[REPORTED_BY_LAUNCHER]).write_text("")


def _notice() -> str:
    """Return the first failure among the ranks of this launcher, if there is one."""
    with contextlib.suppress(KeyError, OSError):
        return Path(os.environ[REPORTED_BY_LAUNCHER]).read_text(errors="replace")
    return ""


def _tell_once(error: Exception, store: dist.Store | None) -> None:
    message = sentence(error)
    if not _notice():
        with contextlib.suppress(KeyError, OSError):
            Path(os.environ[REPORTED_BY_LAUNCHER]).write_text(message, errors="replace")
    if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        with contextlib.suppress(OSError):
            entry = {"message": message, "timestamp": int(time.time()), "time": time.time()}
            entry["lost_contact"] = is_lost_contact(error)
            write_whole(Path(file), json.dumps(entry))  # torchrun fails on half a file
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


def _watch(parent: int) -> None:
    """End this rank if torchrun is killed, or if another rank has failed.

    A rank in a collective runs no signal handler, and NCCL does not see that its peer has gone.
    """
    while os.getppid() == parent and not _notice():
        time.sleep(0.2)
    if os.getppid() == parent:
        time.sleep(2)  # for this rank's own report, if it has one
    os._exit(128 + signal.SIGTERM)
