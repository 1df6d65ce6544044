"""What a job trains and evaluates on: its records, with canaries, views or a pair's reference."""

import hashlib
import secrets
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from fsdp_dp.job import canaries
from fsdp_dp.job.data.fields import Record
from fsdp_dp.job.data.records import Records
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.evaluation import losses_by_record
from fsdp_dp.job.loss import JobLoss
from fsdp_dp.job.schema import Config
from fsdp_dp.job.tasks.task import REFERENCE, VIEWS, Task


class Feed:
    """All ranks build it together, while the model is as the run began. `seed` is the canaries'."""

    def __init__(
        self, records: Records, task: Task, loss: JobLoss, at_once: int, seed: str
    ) -> None:
        self._config, self._task, self._loss, self._at_once = records.config, task, loss, at_once
        self.train: Any = records.train
        self.held_out: Any = records.held_out
        self.owners = list(records.owners) or None
        self._canaries = None
        if self._config.task == "dpo":
            sides = self.train, self.held_out
            self.train, self.held_out = (_Pairs(own, self._losses(own)) for own in sides)
        train = self._config.train
        if train.views > 1 or train.flip or train.shift:
            self.train = _Views(self.train, self._config)
        if count := self._config.privacy.canaries:
            self._canaries = canaries.Canaries(count, seed)
            if task.remarks(self._canaries.secrets).total():
                raise JobError("privacy.canaries do not fit into data.max_length; raise it to 20")
            self._before = self._losses(self._canaries.secrets)[:, 0]
            self.train = ConcatDataset([self.train, self._canaries.records()])  # type: ignore[list-item]
            if self.owners:
                self.owners += range(records.units, records.units + count)

    def begin_step(self, done: int) -> None:
        if isinstance(self.train, _Views):
            self.train.step = done

    def memorisation(self) -> dict[str, Any] | None:
        """Return what the trained model shows of the canaries. All ranks call this together."""
        if self._canaries is None:
            return None
        after = self._losses(self._canaries.secrets)[:, 0]
        return self._canaries.findings(self._before, after, self._config.privacy.delta)

    def _losses(self, records: Any) -> np.ndarray:
        return losses_by_record(self._loss, self._task, records, self._at_once)


class _Views:
    """Chooses each view's flip and shifts by the step and the record, and so alike in any layout.

    Like dropout's masks, they must be secret: one more record gives the later ones other views.
    """

    def __init__(self, records: Any, config: Config) -> None:
        self._records, self._train, self.step = records, config.train, 0
        self._key = secrets.randbits(256) if config.seed is None else config.seed

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        train = self._train
        stream = hashlib.shake_128(f"views {self._key} {self.step} {index}".encode())
        words = np.frombuffer(stream.digest(12 * train.views), "<u4").reshape(-1, 3)
        choices = words % (1 + train.flip, 2 * train.shift + 1, 2 * train.shift + 1)
        return self._records[index] | {VIEWS: (choices - (0, train.shift, train.shift)).tolist()}


class _Pairs:
    def __init__(self, records: Any, losses: np.ndarray) -> None:
        self._records, self._losses = records, losses

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        return self._records[index] | {REFERENCE: self._losses[index].tolist()}
