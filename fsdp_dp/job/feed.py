"""What a job trains and evaluates on: its records, with canaries or a pair's reference."""

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from fsdp_dp.job import canaries
from fsdp_dp.job.data.fields import Record
from fsdp_dp.job.data.records import Records
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.evaluation import losses_by_record
from fsdp_dp.job.loss import JobLoss
from fsdp_dp.job.tasks.task import REFERENCE, Task


class Feed:
    """All ranks build it together, while the model is as the run began. `seed` is the canaries'."""

    def __init__(
        self, records: Records, task: Task, loss: JobLoss, at_once: int, seed: str
    ) -> None:
        self._config, self._measuring, self._at_once = records.config, (loss, task), at_once
        self.train: Any = records.train
        self.held_out: Any = records.held_out
        self.owners = list(records.owners) or None
        self._canaries = None
        if self._config.task == "dpo":
            sides = self.train, self.held_out
            self.train, self.held_out = (_Pairs(own, self._losses(own)) for own in sides)
        if count := self._config.privacy.canaries:
            self._canaries = canaries.Canaries(count, seed)
            if task.remarks(self._canaries.secrets).total():
                raise JobError("privacy.canaries do not fit into data.max_length; raise it to 20")
            self._before = self._losses(self._canaries.secrets)[:, 0]
            self.train = ConcatDataset([self.train, self._canaries.records()])  # type: ignore[list-item]
            if self.owners:
                self.owners += range(records.units, records.units + count)

    def memorisation(self) -> dict[str, Any] | None:
        """Return what the trained model shows of the canaries. All ranks call this together."""
        if self._canaries is None:
            return None
        after = self._losses(self._canaries.secrets)[:, 0]
        return self._canaries.findings(self._before, after, self._config.privacy.delta)

    def _losses(self, records: Any) -> np.ndarray:
        return losses_by_record(*self._measuring, records, self._at_once)


class _Pairs:
    def __init__(self, records: Any, losses: np.ndarray) -> None:
        self._records, self._losses = records, losses

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        return self._records[index] | {REFERENCE: self._losses[index].tolist()}
