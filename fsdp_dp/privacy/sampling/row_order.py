"""Sees when a batch's rows are reordered, which would mix up whose they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.trees import tensors_in

RowHashes = list[tuple[int, ...]]  # of each tensor that has the examples first

_VALUES = 4096  # of a row that are read, at most


def row_hashes(tree: Any, rows: int) -> RowHashes:
    """Return hashes that a cast or a move to another device leaves equal, largest tensor first."""
    tensors = [t for t in tensors_in(tree) if t.shape[:1] == (rows,) and t.layout == torch.strided]
    return [_hashes(t) for t in sorted(tensors, key=Tensor.numel, reverse=True) if t.numel()]


def reordered(before: RowHashes, after: RowHashes) -> bool:
    """Tell whether a tensor of `after` has the rows of one of `before`, in another order."""
    return any(
        later not in before and sorted(later) == sorted(earlier)
        for earlier in before
        for later in after
    )


class KeepingOrder:
    """A collate function that raises if the user's is seen to reorder the examples."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate

    def __call__(self, examples: list[Any]) -> Any:
        backwards = row_hashes(self._collate(examples[::-1]), len(examples))[:1]
        batch = self._collate(examples)
        if reordered([rows[::-1] for rows in backwards], row_hashes(batch, len(examples))[:1]):
            raise ValueError(
                "the loader's collate_fn reorders the examples, so the engine cannot tell whose "
                "rows they are; with user_ids, keep their order"
            )
        return batch


def _hashes(tensor: Tensor) -> tuple[int, ...]:
    rows = tensor.detach().reshape(len(tensor), -1)
    rows = rows[:, :: -(-rows.shape[1] // _VALUES)]
    rows = rows.bfloat16().view(torch.int16) if rows.is_floating_point() else rows.long()
    return tuple(hash(row.tobytes()) for row in rows.cpu().numpy())
