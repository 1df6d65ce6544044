"""Deals a draw to the ranks by tokens, and cuts each share into micro-batches of like lengths.

Note [Sorting]
The draw comes first, and lengths only decide where its records go. Whatever they are, each drawn
record is in exactly one micro-batch of one rank, so wrong lengths change neither the sum nor ε. But
ranks with different lengths would deal differently, and could both take a record. So they compare a
hash once, and then each computes the whole deal with no message.

The checks of the model and the loop fall on a step's first micro-batch. In records of one length
they would see nothing of a divisor that counts the batch's tokens. So that micro-batch holds the
share's shortest record beside some of its longer half, which are others from draw to draw.

A *unit* is a person's drawn records, or else one record. It is never divided.
"""

import hashlib
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fsdp_dp import check

_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples, modulo 1, spread evenly
_LONGEST = 2**40

Units = list[list[int]]  # the records of each


class _Unit(NamedTuple):
    records: list[int]
    longest: int
    tokens: int


_Group = list[_Unit]


class Lengths:
    """Each record's number of tokens, and the most that a micro-batch may have, with its padding.

    Records that the collate function `packs` into one row have no padding, and are not sorted.
    """

    def __init__(self, lengths: Any, records: int, max_tokens: int | None) -> None:
        self._lengths = _checked(lengths, records)
        self.max_tokens, self.packs = max_tokens, False
        self.digest = hashlib.sha256(self._lengths.tobytes()).hexdigest()
        if max_tokens is not None and self._lengths.max() > max_tokens:
            warnings.warn(
                f"Some record is longer than max_physical_tokens = {max_tokens}. It gets a "
                "micro-batch of its own; truncate it if memory runs out.",
                stacklevel=4,
            )

    def deal(self, units: Units, ranks: int) -> list[Units]:
        """Return each rank's share. They differ by at most one unit, and by its tokens at most."""
        ordered = _longest_first(self._measured(units))
        shares: list[Units] = [[] for _ in range(ranks)]
        tokens = [0] * ranks
        for start in range(0, len(ordered), ranks):
            heaviest = sorted(ordered[start : start + ranks], key=lambda unit: -unit.tokens)
            lightest = sorted(range(ranks), key=tokens.__getitem__)
            for rank, unit in zip(lightest, heaviest, strict=False):
                shares[rank].append(unit.records)
                tokens[rank] += unit.tokens
        return [sorted(share) for share in shares]

    def parts(self, share: Units, most: int | None, number: int) -> int:
        """Return how many micro-batches of `most` units this share of draw `number` needs."""
        return len(self._cutter(share, most, number).groups(math.inf))

    def cut(self, share: Units, most: int | None, number: int, parts: int) -> list[Units]:
        """Return `parts` micro-batches, at least as many as it needs, with about equal tokens.

        One is empty only if each of the others has one unit.
        """
        cutter = self._cutter(share, most, number)
        groups = cutter.groups(math.inf)
        assert len(groups) <= parts
        too_few, enough = 0, max(map(cutter.tokens, groups), default=0)
        while enough - too_few > 1:
            tokens = (too_few + enough) // 2
            if len(finer := cutter.groups(tokens)) <= parts:
                groups, enough = finer, tokens
            else:
                too_few = tokens
        while len(groups) < min(parts, len(share)):
            divisible = [place for place, group in enumerate(groups) if len(group) > 1]
            place = max(divisible, key=lambda place: (place > 0, cutter.tokens(groups[place])))
            half = (len(groups[place]) + 1) // 2
            groups[place : place + 1] = groups[place][:half], groups[place][half:]
        groups += [[] for _ in range(parts - len(groups))]
        return [[unit.records for unit in group] for group in groups]

    def _cutter(self, share: Units, most: int | None, number: int) -> "_Cutter":
        limits = most or math.inf, self.max_tokens or math.inf
        if self.packs:
            return _Cutter(self._measured(share), *limits)
        return _SortingCutter(self._measured(share), *limits, number)

    def _measured(self, units: Units) -> list[_Unit]:
        lengths = iter(self._lengths[[index for unit in units for index in unit]].tolist())
        each = ([next(lengths) for _ in unit] for unit in units)
        return [_Unit(unit, max(own), sum(own)) for unit, own in zip(units, each, strict=True)]


class _Cutter:
    """Fills one micro-batch after another, up to `most` units and `max_tokens`."""

    def __init__(self, units: list[_Unit], most: float, max_tokens: float) -> None:
        self._units, self._most, self._max_tokens = units, most, max_tokens

    def groups(self, tokens: float) -> list[_Group]:
        """Return micro-batches that also keep to `tokens`, unless they cannot be smaller."""
        return self._filled(self._units, tokens)

    def tokens(self, group: _Group) -> int:
        return self._cost(
            sum(len(unit.records) for unit in group),
            max(unit.longest for unit in group),
            sum(unit.tokens for unit in group),
        )

    def _cost(self, records: int, longest: int, real: int) -> int:
        return real

    def _filled(self, units: Sequence[_Unit], tokens: float) -> list[_Group]:
        groups: list[_Group] = []
        records = longest = real = 0
        tokens = min(tokens, self._max_tokens)
        for unit in units:
            records, real = records + len(unit.records), real + unit.tokens
            longest = max(longest, unit.longest)
            full = not groups or len(groups[-1]) >= self._most
            if full or self._cost(records, longest, real) > tokens:
                groups.append([])
                records, longest, real = len(unit.records), unit.longest, unit.tokens
            groups[-1].append(unit)
        return groups


class _SortingCutter(_Cutter):
    """For padded batches. The first holds unequal lengths, and the rest go from long to short."""

    def __init__(self, units: list[_Unit], most: float, max_tokens: float, number: int) -> None:
        super().__init__(_longest_first(units), most, max_tokens)
        *others, shortest = self._units or [_Unit([], 0, 0)]
        places = range(len(others) if most > 1 else 0)
        fitting = [p for p in places if self.tokens([shortest, others[p]]) <= max_tokens]
        longer = [p for p in fitting if others[p].longest > shortest.longest] or fitting[:1]
        quantile = (0.5 + number * _GOLDEN) % 1 / 2
        self._partner = longer[int(quantile * len(longer))] if longer else None

    def groups(self, tokens: float) -> list[_Group]:
        plain = self._filled(self._units, tokens)
        if self._partner is None or len(plain) == 1:
            return plain
        *others, shortest = self._units
        start = self._partner
        first = self._filled([shortest, *others[start:]], tokens)[0]
        first = first if len(first) > 1 else [shortest, others[start]]
        del others[start : start + len(first) - 1]
        return [first, *self._filled(others, tokens)]

    def _cost(self, records: int, longest: int, real: int) -> int:
        return records * longest


def read_lengths(
    lengths: Any, max_tokens: int | None, records: int, poisson: bool
) -> Lengths | None:
    """Check those arguments of `make_private`."""
    if max_tokens is not None:
        max_tokens = check.count("max_physical_tokens", max_tokens)
        if lengths is None:
            raise ValueError("max_physical_tokens needs lengths=, each example's number of tokens")
        if not poisson:
            raise ValueError(
                "max_physical_tokens needs Poisson sampling; with poisson_sampling=False, use "
                "max_physical_batch_size"
            )
    return None if lengths is None else Lengths(lengths, records, max_tokens)


def _longest_first(units: list[_Unit]) -> list[_Unit]:
    return sorted(units, key=lambda unit: -unit.longest)


def _checked(lengths: Any, records: int) -> np.ndarray:
    """Return a copy, in which an empty record counts as one token."""
    wanted = f"lengths must hold one number of tokens for each of the {records} examples"
    if isinstance(lengths, torch.Tensor):
        lengths = lengths.tolist()
    try:
        given = np.asarray(lengths)
    except ValueError:
        raise ValueError(f"{wanted}, got lists of unequal sizes") from None
    if given.shape != (records,):
        found = f"the shape {given.shape}" if given.ndim else f"a {type(lengths).__name__}"
        raise ValueError(f"{wanted}, got {found}")
    if given.dtype.kind in "iuf":
        given = given.astype(np.float64)
        wrong = np.flatnonzero(~((given >= 0) & (given < _LONGEST) & (given == np.floor(given))))
        entries = [(place, given[place].item()) for place in wrong[:1]]
    else:
        entries = [(place, n) for place, n in enumerate(lengths) if not _is_length(n)]
    if entries:
        place, entry = entries[0]
        raise ValueError(f"lengths[{place}] must be a whole number from 0 up, got {entry!r}")
    return np.maximum(given.astype("<i8"), 1)


def _is_length(entry: Any) -> bool:
    return type(entry) is int and 0 <= entry < _LONGEST
