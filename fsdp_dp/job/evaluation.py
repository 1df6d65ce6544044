"""Passes over the records without training. Each record is on exactly one rank."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fsdp_dp.job.data.store import Store
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.loss import JobLoss
from fsdp_dp.job.rank import StopRequest, gathered
from fsdp_dp.job.tasks.task import Batch, Task


def survey(task: Task, records: Store, side: str) -> Counter[str]:
    """Return the task's remarks on all records, or raise at one that it cannot use."""
    found: Counter[str] = Counter()
    mine = range(dist.get_rank(), len(records), dist.get_world_size())

    def remarks(index: int) -> Counter[str]:
        try:
            return task.remarks([records[index]])
        except JobError as error:
            raise JobError(f"{side} record {index + 1}: {error}") from None

    if len(records):
        remarks(0)  # which sets the images' shape, alike on every rank
    for index in mine:
        found.update(remarks(index))
    return sum(gathered(found), Counter())


def evaluate(
    loss: JobLoss, task: Task, records: Any, at_once: int, device: torch.device, stop: StopRequest
) -> tuple[float, float] | None:
    """Return the loss and the accuracy per target, if there are any."""
    totals = torch.zeros(3, dtype=torch.float64, device=device)
    for mine, batch in _batches(task, records, at_once):
        stop.poll()
        own = loss.totals(batch)
        if mine:
            totals += own
    dist.all_reduce(totals)
    total, count, right = totals.tolist()
    return (total / count, right / count) if count else None


def losses_by_record(loss: JobLoss, task: Task, records: Any, at_once: int) -> np.ndarray:
    """Return the sum of the losses in each row of each record, (records, rows), on all ranks."""
    found: dict[int, list[float]] = {}
    for mine, batch in _batches(task, records, at_once):
        rows = loss.by_row(batch).view(-1, len(mine) or 1).T.tolist()
        found.update(zip(mine, rows, strict=False))
    everyones = {index: rows for part in gathered(found) for index, rows in part.items()}
    return np.array([everyones[index] for index in range(len(records))])


def _batches(task: Task, records: Any, at_once: int) -> Iterator[tuple[range, Batch]]:
    """Yield this rank's indices and their batch. A sharded model runs also where there are none."""
    rank, world = dist.get_rank(), dist.get_world_size()
    for first in range(0, len(records), at_once * world):
        mine = range(first + rank, min(first + at_once * world, len(records)), world)
        yield mine, task.collate([records[index] for index in mine or [0]])
