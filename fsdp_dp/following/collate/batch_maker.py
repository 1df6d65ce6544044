"""Makes trial batches the way a loader does, under a seed."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from fsdp_dp.following import generators
from fsdp_dp.trees import children, leaves_of, tensors_in


class Batch(NamedTuple):
    tree: Any
    leaves: list[Tensor]  # its tensors, and then its NumPy arrays
    drawn: bytes  # the generators' state, if they have moved


class CopyingSubset(Subset[Any]):
    """A subset whose batches a collate function may change, with no effect on the data."""

    def __getitems__(self, indices: list[int]) -> Any:
        return _copy_of_batch(super().__getitems__(indices))


class BatchMaker:
    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset, self.collate = dataset, collate
        self.generators = generators.used_by(collate, dataset)
        self._records: dict[int, Any] = {}
        self._starts: dict[int, bytes] = {}  # the generators' state under each seed

    def make(self, indices: Sequence[int], seed: int) -> Batch:
        by_record = not fetches_batches(self.dataset)
        if by_record and (new := [index for index in indices if index not in self._records]):
            generators.seed(self.generators, seed + len(self._records))
            self._records |= {
                index: copy_of_record(self.dataset[index]) for index in dict.fromkeys(new)
            }
        generators.seed(self.generators, seed)
        if seed not in self._starts:
            self._starts[seed] = generators.digest(self.generators)
        if by_record:
            tree = self.collate([copy_of_record(self._records[index]) for index in indices])
        else:
            tree = self.collate(_copy_of_batch(self.dataset.__getitems__(list(indices))))
        end = generators.digest(self.generators)
        leaves = [tensor.detach().cpu() for tensor in (*tensors_in(tree), *_arrays_in(tree))]
        return Batch(tree, leaves, b"" if end == self._starts[seed] else end)

    def forget(self, index: int) -> None:
        self._records.pop(index, None)


def fetches_batches(dataset: Any) -> bool:
    """Tell whether the data set has code that sees several records at once."""
    return batch_fetcher(dataset) is not None


def batch_fetcher(dataset: Any) -> Any:
    """Return the `__getitems__` that the user gave the data set, behind any subsets, or None."""
    method = getattr(dataset, "__getitems__", None)
    if getattr(method, "__func__", None) in (Subset.__getitems__, CopyingSubset.__getitems__):
        return batch_fetcher(dataset.dataset)
    return method or None


def listed(two: Any, four: Any, arrays: bool) -> list[int]:
    """Return `Findings.listed` from batches of those sizes, for their tensors or their `arrays`."""
    find = _arrays_in if arrays else tensors_in
    entries, more = children(two), children(four)
    if entries is None or more is None:
        return [0] * len(find(two))
    if isinstance(two, list | tuple) and (len(entries), len(more)) == (2, 4):
        return [each] if (each := len(find(two[0]))) else []
    return [each for key in entries for each in listed(entries[key], more.get(key), arrays)]


def _arrays_in(tree: Any) -> list[Tensor]:
    arrays = (leaf for leaf in leaves_of(tree) if isinstance(leaf, np.ndarray))
    return [torch.tensor(array.copy()) for array in arrays if array.dtype.kind in "fiub"]


def _copy_of_batch(records: Any) -> Any:
    """Return a copy of what a data set's `__getitems__` gave, for a collate function to change."""
    return list(map(copy_of_record, records)) if type(records) is list else records


def copy_of_record(record: Any) -> Any:
    """Return a copy that a collate function may change, without the storage around a view."""
    try:
        return copy.deepcopy(record, {id(t): t.detach().clone() for t in tensors_in(record)})
    except TypeError:  # it holds a file or the like
        return copy.copy(record)
