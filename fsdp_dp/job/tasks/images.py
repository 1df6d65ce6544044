"""Image classification."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsdp_dp.job.errors import JobError
from fsdp_dp.job.records import Records
from fsdp_dp.job.schema import TANH_CNN, Config
from fsdp_dp.job.tasks.task import Batch, save_builtin


def tanh_cnn(classes: int) -> nn.Module:
    """Return the network for 28 × 28 grey images of Tramèr and Boneh (2021)."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Flatten(),
        nn.Linear(512, 32),
        nn.Tanh(),
        nn.Linear(32, classes),
    )


class ImageClassification:
    remark = ""

    def __init__(self, config: Config, records: Records) -> None:
        assert config.data.classes is not None
        self._classes = config.data.classes
        self.train, self.held_out = records.train, records.held_out
        for side in filter(len, (self.train, self.held_out)):
            if (shape := side[0].pixels.shape) != (28, 28):
                raise JobError(f"{TANH_CNN} takes images of 28 × 28, got {shape[0]} × {shape[1]}")
        self.module = tanh_cnn(self._classes)

    def collate(self, rows: list[Any]) -> Batch:
        pixels, labels = zip(*rows, strict=True)
        return torch.from_numpy(np.stack(pixels))[:, None] / 255, torch.tensor(labels)

    def logits(self, inputs: Tensor) -> Tensor:
        return self.module(inputs)

    def save(self, state: dict[str, Tensor], folder: Path) -> None:
        save_builtin(state, {"name": TANH_CNN, "classes": self._classes}, folder)
