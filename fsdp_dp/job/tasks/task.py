"""What the training loop needs from a task."""

import json
from pathlib import Path
from typing import Any, Protocol

from safetensors.torch import save_file
from torch import Tensor, nn

IGNORED = -100  # a target that does not count

Batch = tuple[Tensor, Tensor]


class Task(Protocol):
    module: nn.Module
    train: Any  # data sets, with one record at each index
    held_out: Any
    remark: str  # on what was done to the records, if anything

    def collate(self, rows: list[Any]) -> Batch:
        """Return the inputs and the targets."""

    def logits(self, inputs: Tensor) -> Tensor:
        """Run the module. The result has the targets' shape, and then the classes."""

    def save(self, state: dict[str, Tensor], folder: Path) -> None: ...


def save_builtin(state: dict[str, Tensor], description: dict[str, Any], folder: Path) -> None:
    """Write a model that comes with the package."""
    save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"version": 1, **description}, indent=2) + "\n")
