"""Notices where padding has gone unchecked, which the privacy record then says."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.following.trace import Node

_ATTEMPTS = 3  # as one fails on a record with no label, or where a batch's size equals its width


class PaddingCoverage:
    def __init__(self, batch_first: bool) -> None:
        self._axis = 0 if batch_first else 1
        self._shapes: dict[tuple[int, int], torch.Size] = {}
        self._checked: set[int] = set()  # the signatures of losses, as are the next keys
        self._failures: Counter[int] = Counter()
        self.idle_records: Counter[int] = Counter()  # that were tried, and got no gradient

    def is_resized(self, call: Node, tensors: Sequence[Tensor], rows: int) -> bool:
        """Tell whether an argument's rows have another shape than in the first such call."""
        resized, axis = False, self._axis
        with torch_compat.subclasses_unheard():  # it is not the loop that reads these sizes
            shapes = [tensor.shape for tensor in tensors]
        for place, shape in enumerate(shapes):
            if shape[axis : axis + 1] == (rows,):
                own = shape[:axis] + shape[axis + 1 :]
                resized |= self._shapes.setdefault((call.inputs, place), own) != own
        return resized

    def note(self, loss: int, complete: bool) -> tuple[bool, bool]:
        """Note a check of the padding. Return whether to try again, and whether to give up."""
        if complete:
            self._checked.add(loss)
        if loss in self._checked:
            return False, False
        self._failures[loss] += 1
        return self._failures[loss] < _ATTEMPTS, self._failures[loss] >= _ATTEMPTS
