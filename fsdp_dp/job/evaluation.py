"""Passes over the records without training. Each record is on exactly one rank."""

from collections import Counter

import torch
import torch.distributed as dist

from fsdp_dp.job.data.store import Store
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.loss import JobLoss
from fsdp_dp.job.rank import StopRequest, gathered
from fsdp_dp.job.tasks.task import Task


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
    loss: JobLoss, task: Task, records: Store, at_once: int, device: torch.device, stop: StopRequest
) -> tuple[float, float] | None:
    """Return the loss and the accuracy per target, if there are any."""
    rank, world = dist.get_rank(), dist.get_world_size()
    totals = torch.zeros(3, dtype=torch.float64, device=device)
    for first in range(0, len(records), at_once * world):
        stop.poll()
        mine = range(first + rank, min(first + at_once * world, len(records)), world)
        # A sharded model runs on every rank, needed or not.
        own = loss.totals(task.collate([records[index] for index in mine or [0]]))
        if mine:
            totals += own
    dist.all_reduce(totals)
    total, count, right = totals.tolist()
    return (total / count, right / count) if count else None
