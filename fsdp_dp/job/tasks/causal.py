"""Causal language modelling, with one record a row."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from fsdp_dp.job.records import Records
from fsdp_dp.job.schema import Config
from fsdp_dp.job.tasks.language_models import load_language_model
from fsdp_dp.job.tasks.task import IGNORED, Batch


class CausalLanguageModelling:
    def __init__(self, config: Config, records: Records) -> None:
        self._model, length = load_language_model(config), config.data.max_length
        self.module = self._model.module
        self.train = Examples(self._model.encode(records.train), length)
        self.held_out = Examples(self._model.encode(records.held_out), length)
        self.remark = f" ({self.train.cut} cut to {length} tokens)"

    def collate(self, rows: list[Tensor]) -> Batch:
        return collate(rows)

    def logits(self, inputs: Tensor) -> Tensor:
        return self._model.logits(inputs)

    def save(self, state: dict[str, Tensor], folder: Path) -> None:
        self._model.save(state, folder)


class Examples(Dataset[Tensor]):
    """Encoded records, cut to `max_length` predictions. None is packed with another, or split."""

    def __init__(self, encoded: list[list[int]], max_length: int) -> None:
        self.cut = sum(len(ids) > max_length + 1 for ids in encoded)
        self._rows = [ids[: max_length + 1] for ids in encoded]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor(self._rows[index])


def collate(rows: list[Tensor]) -> Batch:
    """Return the inputs and their next tokens, padded on the right."""
    inputs = pad_sequence([row[:-1] for row in rows], batch_first=True)
    return inputs, pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)
