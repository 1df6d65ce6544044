"""The training loss that a job logs."""

import torch
from torch import Tensor

from fsdp_dp.job.rank import sum_on_hosts


class StepLosses:
    """A step's losses. Each leaves for the host before its backward is queued.

    So reading them waits only for the last forward, and the device has work in the meantime.
    """

    def __init__(self, device: torch.device) -> None:
        self._copied = torch.get_device_module(device).Event()
        self._means: list[tuple[Tensor, int, int]] = []

    def add(self, mean: Tensor, records: int, counted: int) -> None:
        """Of the `records`, only the `counted` ones have a loss. The others add 0 to the mean."""
        self._means.append((mean.detach().to("cpu", non_blocking=True), records, counted))
        self._copied.record()

    def mean_and_count(self) -> tuple[float | None, int]:
        """Return the mean loss and the number of records. All ranks call this together."""
        self._copied.synchronize()
        total = sum(float(mean) * records for mean, records, _ in self._means if records)
        records, counted = sum(n for _, n, _ in self._means), sum(n for *_, n in self._means)
        total, all_records, all_counted = sum_on_hosts(total, records, counted)
        return total / all_counted if all_counted else None, int(all_records)
