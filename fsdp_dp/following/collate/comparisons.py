"""Compares trial batches that differ in one record, under each layout that they may have."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsdp_dp.following.collate.findings import RecordLayout

RECORDS = 6  # in a trial batch
_MOST_CHOICES = 64  # of layouts for the whole batch

Fields = list[Tensor | list[Tensor]]
Column = list[bytes]  # a hash of each record's part of a field


class Comparison(NamedTuple):
    """What changed when one record was replaced."""

    columns: dict[tuple[int, RecordLayout], tuple[Column, Column]]  # of the fields that changed
    resized: set[int]  # the fields that could not be compared
    shared: set[int]  # those that changed, and have no entry for each record
    orders: set[int]  # those that hold the order of the records

    def mixes(self, layouts: dict[int, RecordLayout]) -> bool:
        """Tell whether the second batch lacks several records of the first, in whichever order."""
        columns = [self.columns[way] for way in layouts.items() if way in self.columns]
        if not columns:
            return False
        before, after = (Counter(zip(*side, strict=True)) for side in zip(*columns, strict=True))
        return (before - after).total() > 1


def compare(before: Fields, after: Fields, layouts: dict[int, RecordLayout]) -> Comparison:
    found = Comparison({}, set(), set(), set())
    for field, (old, new) in enumerate(zip(before, after, strict=True)):
        if isinstance(old, list) or isinstance(new, list):
            found.columns[field, RecordLayout()] = _by_entry(old), _by_entry(new)
        elif old.shape != new.shape:
            found.resized.add(field)
        elif digest([old]) == digest([new]):
            continue
        elif field not in layouts:
            if RECORDS not in old.shape:
                found.shared.add(field)
        elif not layouts[field].fits(old, RECORDS):
            found.resized.add(field)
        elif _is_an_order(old) and _is_an_order(new):
            found.orders.add(field)
        else:
            for way in _ways(layouts[field]):
                found.columns[field, way] = _by_row(old, way), _by_row(new, way)
    return found


def best_layouts(
    comparisons: Sequence[Comparison], layouts: dict[int, RecordLayout], unsteady: set[int]
) -> dict[int, RecordLayout]:
    """Return the layouts under which the fewest comparisons show mixing.

    Fields that fit either way, as masks and labels may, follow those that fit only one. If there
    are none, an `unsteady` field that has several rows for each record gets no layout.
    """

    def misfits(choice: dict[int, RecordLayout]) -> int:
        steady = {field: way for field, way in choice.items() if field not in unsteady}
        return sum(comparison.mixes(steady) for comparison in comparisons)

    possible, votes = {}, []
    for field, layout in layouts.items():
        counts = {way: misfits({field: way}) for way in _ways(layout)}
        possible[field] = [way for way in counts if counts[way] == min(counts.values())]
        if len(possible[field]) < len(counts):
            votes.append(possible[field][0].interleaved)
    if 2 * sum(votes) > len(votes):
        possible = {field: ways[::-1] for field, ways in possible.items()}
    possible = {f: w for f, w in possible.items() if votes or f not in unsteady or len(w) == 1}
    choices = itertools.islice(itertools.product(*possible.values()), _MOST_CHOICES)
    return min((dict(zip(possible, ways, strict=True)) for ways in choices), key=misfits)


def digest(tensors: Sequence[Tensor]) -> bytes:
    found = hashlib.sha256()
    for tensor in tensors:
        found.update(repr(tensor.shape).encode())
        found.update(_bytes_of(tensor).data)
    return found.digest()


def _bytes_of(tensor: Tensor) -> np.ndarray:
    values = tensor.clone(memory_format=torch.contiguous_format).flatten()
    return values.view(torch.uint8).numpy() if values.numel() else np.zeros(0, np.uint8)


def _ways(layout: RecordLayout) -> list[RecordLayout]:
    return [layout] if layout.rows == 1 else [layout, layout._replace(interleaved=True)]


def _by_row(tensor: Tensor, layout: RecordLayout) -> Column:
    parts = _bytes_of(layout.by_record(tensor)).reshape(RECORDS, -1)
    return [hashlib.sha256(part).digest() for part in parts]


def _by_entry(tensors: Tensor | list[Tensor]) -> Column:
    each = len(tensors) // RECORDS
    return [digest(list(tensors[first : first + each])) for first in range(0, len(tensors), each)]


def _is_an_order(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and sorted(tensor.tolist()) == list(range(RECORDS))
