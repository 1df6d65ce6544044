"""What the training loop needs from a task."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from torch import Tensor

from fsdp_dp.job.data.fields import Record

IGNORED = -100  # a target that does not count
UNANSWERED = "cut before their answer"  # a remark on records that teach nothing
VIEWS = "views"  # of an image: for each, whether it is flipped, and its shifts down and right
REFERENCE = "reference"  # of a pair, and among the inputs: each row's loss before training

# The inputs by transformers' names, in the order in which another model gets them; the targets.
Batch = tuple[dict[str, Tensor], Tensor]


class Task(Protocol):
    def collate(self, records: list[Record]) -> Batch:
        """Return equally many rows for each record, which are one but for pairs and views."""

    def remarks(self, records: list[Record]) -> Counter[str]:
        """Count the records that lose something on the way, or raise if one cannot be used."""

    def examine(self, run: Callable[[dict[str, Tensor]], Tensor]) -> str | None:
        """Try the model on a made-up record, alike on all ranks. Return what follows from that."""

    def save(self, folder: Path) -> None:
        """Write the tokenizer or the image processor."""
