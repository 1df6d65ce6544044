"""Counts what occurs more than once: whole records, and ids that may name a person."""

import array
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


class Repeats:
    """Keeps 8 bytes of each value."""

    def __init__(self) -> None:
        self._records = array.array("q")
        self._ids: dict[str, array.array[int]] = defaultdict(lambda: array.array("q"))

    def note(self, digest: bytes, ids: Mapping[str, Any]) -> None:
        """Take a training record's hash, and its values in columns that look like ids."""
        self._records.frombytes(digest[:8])
        for column, value in ids.items():
            name = str(value).strip().casefold().encode(errors="replace")
            self._ids[column].frombytes(hashlib.sha256(name).digest()[:8])

    def warnings(self, per_record: bool) -> Iterator[str]:
        counts = np.unique(self._records, return_counts=True)[1]
        if copies := int((counts - 1).sum()):
            cost = (
                "; ε holds for each copy, so such a record is less protected" if per_record else ""
            )
            yield f"{copies} training records are exact duplicates of another{cost}"
        if not per_record:
            return
        for column, hashes in self._ids.items():
            if (most := np.unique(hashes, return_counts=True)[1].max()) > 1:
                yield (
                    f"{column} repeats, in up to {most} records, and ε is per record, not per "
                    f"person; to protect people, set data.user_column={column} and "
                    "data.max_records_per_user"
                )
