"""Raises on a rank that has come alone to a call for all ranks, where a collective would hang."""

import contextlib
import math
import time
import warnings

import torch.distributed as dist

from fsdp_dp import torch_compat

_WARN_AFTER = 20  # seconds
_ON_ALL_RANKS = "call it on all ranks, and not under `if rank == 0`"
_ARRIVED = "fsdp_dp ranks that have arrived"


def await_all_ranks(
    group: dist.ProcessGroup | None,
    call: str,
    error: type[Exception] = RuntimeError,
    seconds: float = math.inf,
) -> None:
    """Have the group's first rank wait for the others, for so many `seconds` or its timeout."""
    if group is None or group.size() == 1:
        return
    store = torch_compat.store_of(group)
    with contextlib.suppress(dist.DistError):  # a store in a file, on a disk that is full
        if group.rank() > 0:
            store.add(_ARRIVED, 1)
            return
        # Ranks that have gone on to another collective time out too, and that would end this one
        # before it has named the cause.
        timeout = torch_compat.timeout_of(group).total_seconds()
        patience = min(seconds, timeout - min(5, timeout / 20))
        limit = f"{seconds:g} s"
        if patience < seconds:
            limit = f"the process group's timeout of {timeout:g} s"
        began, warned = time.monotonic(), False
        while store.add(_ARRIVED, 0) < group.size() - 1:
            waited = time.monotonic() - began
            if waited > patience:
                raise error(f"not every rank has called {call} within {limit}; {_ON_ALL_RANKS}")
            if waited > _WARN_AFTER and not warned:
                warned = True
                warnings.warn(
                    f"{call} waits for the other ranks, up to {limit}. If they are not just late, "
                    f"{_ON_ALL_RANKS}.",
                    stacklevel=5,
                )
            time.sleep(0.01)
        store.add(_ARRIVED, 1 - group.size())
