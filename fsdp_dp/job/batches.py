"""Next-token batches, with one record a row."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

IGNORED = -100


class Examples(Dataset[Tensor]):
    """Encoded records, cut to `max_length` predictions. None is packed with another, or split."""

    def __init__(self, encoded: list[list[int]], max_length: int) -> None:
        self.cut = sum(len(ids) > max_length + 1 for ids in encoded)
        self._rows = [ids[: max_length + 1] for ids in encoded]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor(self._rows[index])


def collate(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the inputs and their next tokens, padded on the right."""
    inputs = pad_sequence([row[:-1] for row in rows], batch_first=True)
    return inputs, pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)
