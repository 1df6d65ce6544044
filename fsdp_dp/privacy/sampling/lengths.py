"""Deals a draw to the ranks by tokens, and cuts each share into micro-batches of like lengths.

Note [Sorting]
The draw comes first, and lengths only decide where its records go. Whatever they are, each drawn
record is in exactly one micro-batch of one rank, so wrong lengths change neither the sum nor ε. But
ranks with different lengths would deal differently, and could both take a record. So they compare a
hash once, and then each computes the whole deal with no message.

The checks of the model and the loop fall on a step's first micro-batch. In records of one length
they would see nothing of a divisor that counts the batch's tokens, and in short ones nothing that
sets in at some width. So that micro-batch holds the share's shortest record beside its longest.

A *unit* is a person's drawn records, or else one record. It is never divided.
"""

import hashlib
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from fsdp_dp import check

_LONGEST = 2**40

Units = list[list[int]]  # the records of each


class _Unit(NamedTuple):
    records: list[int]
    longest: int
    tokens: int


_Group = list[_Unit]


class Lengths:
    """Each record's number of tokens, and the most that a micro-batch may have, with its padding.

    That serves packed rows too, as their documents are padded alike for the norms and the sums.
    """

    def __init__(self, lengths: Any, records: int, max_tokens: int | None) -> None:
        self._lengths = _checked(lengths, records)
        self.max_tokens = max_tokens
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

    def parts(self, share: Units, most: int | None) -> int:
        """Return how many micro-batches of at most `most` units this share needs."""
        return len(self._filled(self._in_order(share), most, self.max_tokens or math.inf))

    def cut(self, share: Units, most: int | None, parts: int) -> list[Units]:
        """Return `parts` micro-batches, at least as many as it needs, with about equal tokens.

        One is empty only if each of the others has one unit.
        """
        units = self._in_order(share)
        groups = self._filled(units, most, self.max_tokens or math.inf)
        assert len(groups) <= parts
        if groups:  # bisect for the lowest limit that gives no more, and keeps the first two
            too_few, enough = self._tokens(groups[0][:2]) - 1, max(map(self._tokens, groups))
            enough = min(enough, self.max_tokens or enough)
            while enough - too_few > 1:
                limit = (too_few + enough) // 2
                if len(finer := self._filled(units, most, limit)) <= parts:
                    groups, enough = finer, limit
                else:
                    too_few = limit
        while len(groups) < min(parts, len(share)):
            divisible = [place for place, group in enumerate(groups) if len(group) > 1]
            place = max(divisible, key=lambda place: (place > 0, self._tokens(groups[place])))
            half = (len(groups[place]) + 1) // 2
            groups[place : place + 1] = groups[place][:half], groups[place][half:]
        groups += [[] for _ in range(parts - len(groups))]
        return [[unit.records for unit in group] for group in groups]

    def _in_order(self, share: Units) -> list[_Unit]:
        """Return the shortest unit, the longest that fits beside it, and so on downwards."""
        if not share:
            return []
        *others, shortest = _longest_first(self._measured(share))
        limit = self.max_tokens or math.inf
        fitting = (p for p, unit in enumerate(others) if self._tokens([shortest, unit]) <= limit)
        start = next(fitting, 0)
        return [shortest, *others[start:], *others[:start]]

    def _filled(self, units: list[_Unit], most: int | None, limit: float) -> list[_Group]:
        """Fill one micro-batch after another, up to `most` units and `limit` tokens."""
        groups: list[_Group] = []
        records = longest = 0
        for unit in units:
            records, longest = records + len(unit.records), max(longest, unit.longest)
            if not groups or len(groups[-1]) == most or records * longest > limit:
                groups.append([])
                records, longest = len(unit.records), unit.longest
            groups[-1].append(unit)
        return groups

    def _tokens(self, group: _Group) -> int:
        return sum(len(unit.records) for unit in group) * max(unit.longest for unit in group)

    def _measured(self, units: Units) -> list[_Unit]:
        lengths = iter(self._lengths[[index for unit in units for index in unit]].tolist())
        each = ([next(lengths) for _ in unit] for unit in units)
        return [_Unit(unit, max(own), sum(own)) for unit, own in zip(units, each, strict=True)]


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
