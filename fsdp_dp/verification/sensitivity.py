"""Runs the user's whole step with and without one record, and measures how far the sum moves.

The step is real Python, so numbers count that the engine cannot follow, such as those that leave
the tensors through `len()` or NumPy.
"""

import math
import statistics
from collections.abc import Callable, Sized
from typing import Any, cast

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.following.collate.batch_maker import CopyingSubset, copy_of_record, fetches_batches
from fsdp_dp.privacy.sampling.loader import PrivateLoader
from fsdp_dp.random_state import RandomState
from fsdp_dp.verification import copies
from fsdp_dp.verification.copies import Gradient, norm
from fsdp_dp.verification.random_numbers import BatchSlice, RandomNumbers, cannot_judge

_NO_CLIPPING = 1e12  # as a bound
_MOST_RECORDS = 16  # the step runs twice for each, at each bound
_PAIRS = 5  # of records, whose gradients give the bounds
_REFUSED_ARGUMENTS = {
    *("bands", "steps"),
    *("noise_multiplier", "sample_rate", "max_physical_batch_size", "wrap_model"),
    *("user_ids", "max_records_per_user", "lengths", "max_physical_tokens"),
}


def measure(
    model: nn.Module,
    loader: Any,
    step: Callable[..., Any],
    tolerance: float | None,
    arguments: dict[str, Any],
) -> float:
    """Return the farthest that one record moves the sum, in bounds, or raise if that is above 1."""
    if chosen := sorted(arguments.keys() & _REFUSED_ARGUMENTS):
        raise TypeError(
            f"verify takes no {', '.join(chosen)}, as it gives the step the model and one whole "
            "batch of records, with no noise; drop that"
        )
    records = _Records(loader)
    indices, trial = records.indices, _Trial(model, records, step, arguments)
    bounds = [arguments["max_grad_norm"]] if "max_grad_norm" in arguments else trial.bounds(indices)
    half = copies.computes_in_half(model) or "precision" in arguments
    allowed = 1 + (tolerance or (copies.HALF_TOLERANCE if half else 1e-3))
    moves = [
        (trial.move(indices[place + 1 :] + indices[: place + 1], bound, allowed), index)
        for bound in bounds
        for place, index in enumerate(indices)
    ]
    farthest, index = max(moves)
    if farthest <= allowed:
        return farthest
    finding = (
        f"record {index} moves the clipped sum by {farthest:.4g} times the bound, where "
        f"{allowed:g} is allowed"
    )
    if not trial.same_numbers:
        raise UnsupportedModelError(cannot_judge(finding))
    raise UnsupportedModelError(
        f"{finding}, so it changes the other records' gradients or counts more than once. Look in "
        "the collate function and the step for what is taken from the whole batch, such as its "
        "length, its padded width or a statistic, also through Python numbers or NumPy"
    )


class _Records:
    """The records of a loader that are tried. Their `indices` are spread over the data."""

    def __init__(self, loader: Any) -> None:
        loader = loader.original if isinstance(loader, PrivateLoader) else loader
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            raise TypeError(
                "with step=, verify needs a DataLoader over a data set with indices, got "
                f"{type(getattr(loader, 'dataset', loader)).__name__}"
            )
        size = len(cast(Sized, loader.dataset))
        count = min(loader.batch_size or size, size, _MOST_RECORDS)
        if count < 3:
            raise ValueError(f"with step=, verify needs a batch of at least 3 records, got {count}")
        self.indices = [number * size // count for number in range(count)]
        self.collate, self._dataset = loader.collate_fn, loader.dataset
        self._fetched: dict[int, Any] | None = None
        if not fetches_batches(self._dataset):
            self._fetched = {index: self._dataset[index] for index in self.indices}

    def subset(self, indices: list[int]) -> Any:
        """Return a data set of these. A `__getitems__` may mix them, and so runs for each batch."""
        if self._fetched is None:
            return CopyingSubset(self._dataset, indices)
        return [copy_of_record(self._fetched[index]) for index in indices]


class _Trial:
    """Runs the step on new copies of the model.

    Attributes:
        same_numbers: Whether each record is known to have had the same random numbers in both
            runs, wherever the sum moved too far.
    """

    def __init__(
        self,
        model: nn.Module,
        records: _Records,
        step: Callable[..., Any],
        arguments: dict[str, Any],
    ) -> None:
        self._model, self._records, self._step = model, records, step
        self._arguments, self._device = dict(arguments), copies.device_of(model)
        self._after_collation: RandomState | None = None
        self._draws_numbers: bool | None = None
        self.same_numbers = True

    def bounds(self, records: list[int]) -> list[float]:
        """Return a bound that clips about half of the gradients, and one that clips all.

        Only the first shows a change in the others' lengths, and only the second leaves no slack
        that hides a change in their directions. The norms are those of pairs, as some steps cannot
        run on one record.
        """
        self._arguments["max_grad_norm"] = _NO_CLIPPING
        pairs = [records[first : first + 2] for first in range(min(_PAIRS, len(records) - 1))]
        norms = []
        for pair in pairs:
            self._after_collation = None
            norms.append(norm(self._sums(pair)[0]) * _NO_CLIPPING / math.sqrt(2))
        if not (finite := [size for size in norms if 0 < size < math.inf]):
            raise ValueError("no record has a finite, non-zero gradient; verify other records")
        return [statistics.median(finite), min(finite) / 20]

    def move(self, records: list[int], bound: Any, allowed: float) -> float:
        """Return how far the last of the `records` moves the sum."""
        self._arguments["max_grad_norm"] = bound
        numbers, self._after_collation = RandomNumbers(self._device), None
        if self._draws_numbers is None:
            first, second = self._sums(records), self._sums(records)
            self._draws_numbers = numbers.moved() or _distance(first, second) > 0
        if self._draws_numbers:
            self._after_collation = None
            with numbers.recording():
                within = self._sums(records)
        else:
            within = self._sums(records)
        outside_torch = numbers.moved_outside_torch()

        def distance(stacked: bool) -> float:
            with numbers.replaying(BatchSlice(0, len(records) - 1, len(records), stacked)):
                return _distance(within, self._sums(records[:-1]))

        moved = distance(stacked=False)
        if moved > allowed and numbers.several_rows:
            moved = min(moved, distance(stacked=True))
        if moved > allowed and self.same_numbers:
            numbers.rewind()
            repeatable = _distance(within, self._sums(records)) <= allowed - 1
            self.same_numbers = repeatable and not outside_torch and not numbers.unmatched
        return moved

    def _sums(self, records: list[int]) -> list[Gradient]:
        """Return the clipped sum of each update that the step makes, in units of the bound."""
        model, optimizer, *criterion, loader = copies.private_copy(
            self._model, self._records.subset(records), self._records.collate, **self._arguments
        )
        mean = self._arguments.get("loss_reduction", "mean") == "mean"
        divisor = (optimizer.expected_batch_size if mean else 1) / optimizer.max_grad_norm
        sums: list[Gradient] = []
        optimizer.register_step_pre_hook(lambda *_: sums.append(copies.clipped_sum(model, divisor)))
        for batch in loader:
            # A collate function may draw once for each record, which would shift the step's draws.
            self._after_collation = self._after_collation or RandomState(self._device)
            self._after_collation.restore()
            self._step(model, optimizer, *criterion, batch)
        if not sums:
            raise ValueError(
                "step made no update; have it call step() on the optimizer it is given"
            )
        return sums


def _distance(first: list[Gradient], second: list[Gradient]) -> float:
    """Return the farthest that two runs' updates are apart."""
    if len(first) != len(second):
        return math.inf
    pairs = zip(first, second, strict=True)
    distances = [norm(b | {n: a[n] - b.get(n, 0) for n in a}) for a, b in pairs]
    return math.inf if any(map(math.isnan, distances)) else max(distances)
