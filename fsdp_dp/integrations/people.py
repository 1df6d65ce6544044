"""Reads whose each record is from a column of the data set, where the person is the unit."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from fsdp_dp.privacy.sampling.epochs import refuse_stream
from fsdp_dp.privacy.sampling.users import Users


def ids_in(data: Any, column: str) -> list[int | str]:
    """Return each record's value in `column`, or raise if one names nobody."""
    refuse_stream(data)
    given = _values(data, column)
    ids: list[Any] = [v.item() if isinstance(v, Tensor | np.generic) else v for v in given]
    for place, person in enumerate(ids):
        if not isinstance(person, int | str):
            raise ValueError(
                f"user_column {column!r} holds a {type(person).__name__} in record {place}; give "
                "every record an integer or a string there"
            )
    return ids


def count(ids: Any) -> int:
    return len(Users(ids, 1, len(ids)))


def with_user_ids(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` of `make_private`, with `user_ids` for a `user_column`.

    The collate function no longer gets that column.
    """
    rest = dict(arguments)
    if (column := rest.pop("user_column", None)) is None:
        return rest
    if rest.get("user_ids") is not None or rest.get("max_records_per_user") is None:
        raise ValueError("give user_column with max_records_per_user, and without user_ids")
    loader: DataLoader[Any] = copy.copy(rest["data_loader"])
    loader.collate_fn = _WithoutColumn(loader.collate_fn, column)
    return rest | {"data_loader": loader, "user_ids": ids_in(loader.dataset, column)}


def _values(data: Any, column: str) -> list[Any]:
    if isinstance(data, Subset):
        values = _values(data.dataset, column)
        return [values[index] for index in data.indices]
    if column in getattr(data, "column_names", ()):  # read without decoding the records
        return data.with_format("arrow", columns=[column])[:][column].to_pylist()
    values = []
    for place in range(len(data)):
        if not isinstance(record := data[place], Mapping) or column not in record:
            has = sorted(record) if isinstance(record, Mapping) else "no named columns"
            raise ValueError(
                f"user_column is {column!r}, but record {place} has {has}; keep that column when "
                "you prepare the data"
            )
        values.append(record[column])
    return values


class _WithoutColumn:
    def __init__(self, collate: Callable[[list[Any]], Any], column: str) -> None:
        self.collate, self._column = collate, column

    def __call__(self, records: list[Any]) -> Any:
        return self.collate([{k: v for k, v in r.items() if k != self._column} for r in records])
