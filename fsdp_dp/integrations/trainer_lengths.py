"""Reads the lengths of a Trainer's records, by which each draw is sorted. See Note [Sorting].

The data set and the collator run in a forked process, so that their state, their open files and the
random generators stay as they are. Each rank reads a part, and all get the same result.
"""

import copy
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch.distributed as dist

from fsdp_dp.following import generators, isolation

T = TypeVar("T")
Collate = Callable[[list[Any]], Any]

_SECONDS = 30  # that reading may take
_FORECAST_AFTER = 2  # seconds, from which on it stops as soon as it would take longer
_ROWS_AT_ONCE = 10_000  # of an Arrow table
_ALIKE = 1.02  # of lengths within this ratio, only the longest record is collated


class Reading(NamedTuple):
    lengths: np.ndarray | None = None
    failure: str | None = None  # why there are none, unless the records hold no tokens


def read(data: Any, collate: Collate, fields: Sequence[str]) -> Reading:
    """Return the length of the longest of each record's `fields`. All ranks call this together."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    own = range(len(data) * rank // ranks, len(data) * (rank + 1) // ranks)
    try:
        part = _isolated(functools.partial(_read, own, fields), data, collate)
    except Exception as error:  # if that matters, training meets it again
        part = Reading(failure=f"reading them raised {error}")
    parts = [part] * ranks
    if ranks > 1:
        dist.all_gather_object(parts, part)
    if failed := [part for part in parts if part.lengths is None]:
        return failed[0]
    return Reading(np.concatenate([part.lengths for part in parts]))


def stored(table: Any, column: str) -> np.ndarray:
    """Return the length of each list in a column of a Hugging Face data set."""
    lists = table.with_format("arrow", columns=[column])
    starts = range(0, len(table), _ROWS_AT_ONCE)
    return np.concatenate([_stored_lengths(lists, range(s, s + _ROWS_AT_ONCE)) for s in starts])


def _isolated(work: Callable[[Any, Collate], T], data: Any, collate: Collate) -> T:
    def seeded(data: Any, collate: Collate) -> T:
        with generators.kept(used := generators.used_by(data, collate)):
            generators.seed(used, 0)
            return work(data, collate)

    if isolation.CAN_FORK:
        return isolation.in_child(functools.partial(seeded, data, collate), 2 * _SECONDS)
    return seeded(*isolation.copies(data, collate))


def _read(own: range, fields: Sequence[str], data: Any, collate: Collate) -> Reading:
    def collated(record: Any) -> int:
        batch = collate([copy.copy(record)])
        if not isinstance(batch, Mapping) or fields[0] not in batch:
            return 0
        return max(int(np.prod(np.shape(batch[field]))) for field in fields if field in batch)

    def one_by_one(rows: range) -> list[int]:
        record = data[rows[0]]
        if isinstance(record, Mapping) and fields[0] in record:
            return [max(len(record[field]) for field in fields if field in record)]
        return [collated(record)]

    measure: Callable[[range], Any] = one_by_one
    is_table = hasattr(data, "with_format") and data.format["type"] != "custom"  # a transform
    at_once, columns = 1, data.column_names if is_table else ()
    if fields[0] in columns:
        table = data.with_format("arrow", columns=[f for f in fields if f in columns])
        measure, at_once = functools.partial(_stored_lengths, table), _ROWS_AT_ONCE
    if not own:
        return Reading(np.zeros(0, np.int64))
    if not collated(data[own[0]]):
        return Reading()
    found, began = [], time.monotonic()
    for start in range(0, len(own), at_once):
        found.extend(measure(own[start : start + at_once]))
        spent = time.monotonic() - began
        if spent > _FORECAST_AFTER and spent * len(own) / len(found) > _SECONDS:
            return Reading(failure=f"reading them all would take more than {_SECONDS} s")
    return Reading(_widths(np.array(found), lambda place: collated(data[own[place]])))


def _widths(lengths: np.ndarray, collated: Callable[[int], int]) -> np.ndarray:
    """Return the records' widths after the collator, which may pad them, cut them or add tokens."""
    longest_first = np.argsort(-lengths, kind="stable")
    steps = np.ceil(np.log(np.maximum(lengths, 1)) / np.log(_ALIKE))
    known, firsts = np.unique(steps[longest_first], return_index=True)
    widths = np.array([collated(place) for place in longest_first[firsts].tolist()])
    return widths[np.searchsorted(known, steps)]


def _stored_lengths(table: Any, rows: range) -> list[int]:
    """Read a Hugging Face data set's columns, without decoding a record."""
    columns = table[rows.start : rows.stop].columns
    each = [np.concatenate([chunk.value_lengths() for chunk in own.chunks]) for own in columns]
    return np.max(each, axis=0).tolist()
