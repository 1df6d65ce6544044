"""Measures the training records, so that each draw can be sorted. See Note [Sorting]."""

from typing import Any

import numpy as np
import torch.distributed as dist

from fsdp_dp.job.rank import gathered
from fsdp_dp.job.tasks.task import Task

_TOKENS = ("input_ids", "decoder_input_ids")


def lengths_of(task: Task, records: Any) -> np.ndarray | None:
    """Return the tokens of each record in a batch of its own, if the task is on text.

    All ranks call this together, and each measures a part.
    """

    def width(index: int) -> int:
        inputs = task.collate([records[index]])[0]
        return max((inputs[name].numel() for name in _TOKENS if name in inputs), default=0)

    if not width(0):
        return None
    rank, ranks, size = dist.get_rank(), dist.get_world_size(), len(records)
    own = range(size * rank // ranks, size * (rank + 1) // ranks)
    return np.concatenate(gathered(np.fromiter(map(width, own), np.int32)))
