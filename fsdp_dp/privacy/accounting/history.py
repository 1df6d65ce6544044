"""The form in which the accountants take what was spent."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple


class Gaussian(NamedTuple):
    """A step that holds each example independently with probability `rate`, and adds noise."""

    sigma: float  # in units of the bound
    rate: float


# How often each step ran. A step at rate 1 that holds k copies of an example counts as k² of them.
History = Mapping[Gaussian, int]

_MOST_KINDS = 256


def cycle_count(steps: int, bands: int) -> int:
    """Return how many cycles so many steps in a row begin. Each is charged whole."""
    return -(-steps // bands)


def rate_in_group(rate: float, bands: int) -> float:
    """Return a unit's chance to be in a draw from its group. With one band, that is `rate`."""
    return min(bands * rate, 1.0)


def sampled(sigma: float, rate: float, steps: int, bands: int = 1) -> Counter[Gaussian]:
    """Return what so many steps in a row are charged. With `bands`, see Note [Bands]."""
    return Counter({Gaussian(sigma, rate_in_group(rate, bands)): cycle_count(steps, bands)})


def condensed(history: History) -> tuple[History, bool]:
    """Return few kinds of steps that reveal no less than `history`, and whether they reveal more.

    No step may have σ = 0.
    """
    drawn = {step: count for step, count in history.items() if step.rate < 1 and count}
    kinds: History = drawn
    width = 2.0**-14
    while len(kinds) > _MOST_KINDS:
        kinds, width = _rounded(kinds, width), 2 * width
    # Steps with no sampling compose into one, exactly.
    total = sum(n / step.sigma / step.sigma for step, n in history.items() if step.rate == 1)
    whole = {Gaussian(total**-0.5, 1.0): 1} if total else {}
    return {**kinds, **whole}, kinds is not drawn


def _rounded(history: History, width: float) -> History:
    """Give steps whose logarithms lie within `width` their least noise and highest rate."""
    cells: dict[tuple[int, int], tuple[float, float, int]] = {}
    for (sigma, rate), count in history.items():
        cell = math.floor(math.log(sigma) / width), math.floor(math.log(rate) / width)
        least, highest, before = cells.get(cell, (sigma, rate, 0))
        cells[cell] = min(least, sigma), max(highest, rate), before + count
    return Counter({Gaussian(sigma, rate): count for sigma, rate, count in cells.values()})
