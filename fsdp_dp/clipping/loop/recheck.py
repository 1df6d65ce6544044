"""Notices a batch whose examples differ in a way in which those of all checked batches agreed.

Replacing examples shows only what differs between them. A mean over the labels that count mixes
nothing until a label is ignored, which may first happen late. This looks at the loader's tensors,
on the host, for the values that the loop's operations single out.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch

from fsdp_dp.following.collate.findings import RecordLayout
from fsdp_dp.following.trace import Node, Origin
from fsdp_dp.trees import leaves_of

_COMPARISONS = {"eq", "ne", "gt", "ge", "lt", "le"}
_MOST_FLOATS, _MOST_VALUES = 2**16, 8
_LENGTHS = -1  # in place of a tensor's: those of a packed row's documents


class RecheckTrigger:
    def __init__(self) -> None:
        # None stands for any difference between the rows.
        self._values: list[float | None] = [None]
        self._seen: set[tuple[int, float | None]] = set()  # by the place of a batch's tensor
        self._latest = -1

    def watch(self, nodes: Iterable[Node], origins: Iterable[Origin]) -> None:
        """Note the values that these checked nodes compare with, and what these batches show."""
        for node in nodes:
            found = [node.arguments[1].get("ignore_index")]
            if node.name in _COMPARISONS:
                found += leaves_of(node.arguments[0])
            elif node.name in ("isnan", "isfinite"):
                found.append(math.nan)
            new = [v for v in found if type(v) in (int, float) and v not in self._values]
            self._values = [*self._values, *new][:_MOST_VALUES]
        for origin in origins:
            self._look(origin)

    def is_set_off_by(self, origin: Origin) -> bool:
        """Tell whether this batch shows a difference that none has shown before."""
        if origin.number == self._latest:
            return False
        self._latest = origin.number
        return self._look(origin)

    def _look(self, origin: Origin) -> bool:
        if origin.size < 2:
            return False
        before = len(self._seen)
        if origin.documents and len(set(origin.documents.lengths)) > 1:
            self._seen.add((_LENGTHS, None))
        for node in filter(None, (source() for source in origin.sources)):
            unseen = [value for value in self._values if (node.leaf, value) not in self._seen]
            (tensor,), layout = node.values, origin.collation.findings.layout_of(node.leaf)
            readable = tensor.is_cpu and tensor.dtype != torch.bfloat16
            documents = origin.documents if unseen and readable and tensor.dim() == 2 else None
            if documents and documents.axes_of(tensor.shape):
                tensor, layout = documents.by_document(tensor), RecordLayout()
            if not (unseen and readable and layout and layout.fits(tensor, origin.size)):
                continue
            if tensor.is_floating_point() and tensor.numel() > _MOST_FLOATS:
                unseen = [value for value in unseen if value is None]
            if unseen and tensor.numel():
                rows = np.moveaxis(tensor.numpy(), layout.axis, 0)
                rows = rows.reshape(len(rows), -1)
                self._seen.update((node.leaf, value) for value in unseen if _differ(rows, value))
        return len(self._seen) > before


def _differ(rows: np.ndarray, value: float | None) -> bool:
    """Tell whether some rows have `value`, or less, more often than others."""
    if value is None:
        return bool((rows != rows[0]).any())
    if not math.isnan(value) and not rows.min() <= value:
        return False
    tests = [rows != rows] if math.isnan(value) else [rows == value, rows < value]
    return any((counts != counts[0]).any() for counts in (test.sum(1) for test in tests))
