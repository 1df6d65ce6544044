"""Knows the numbers that `item` has returned when they come back as operands.

They stay plain floats and ints, as loggers need them. So one is known by its identity, or by a
value that no constant has: that of `1 / math.sqrt(number + 1e-8)` or of a part of that formula, or
the ratio or difference of two numbers.
"""

import itertools
import marshal
import math
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST, _COMPARED = 256, 8  # numbers that are kept, and the latest whose values are compared
_DIGITS = 5  # a number with no more may be a constant that is equal by chance


class Numbers(Generic[T]):
    def __init__(self) -> None:
        self._by_id: dict[int, tuple[float, T]] = {}

    def note(self, number: float, source: T) -> float:
        """Return `number` as an object of its own, which `source_of` then knows."""
        if type(number) is int and 1 < number <= 256:  # Python shares one object for each of these
            # marshal's format for a long integer of one digit, which it does not look up there
            number = marshal.loads(b"l\x01\x00\x00\x00" + number.to_bytes(2, "little"))
        if type(number) is float or (type(number) is int and not -5 <= number <= 1):
            if len(self._by_id) == _MOST:
                self.clear()
            self._by_id[id(number)] = number, source
        return number

    def source_of(self, operand: float) -> T | None:
        if not self._by_id:
            return None
        if (found := self._by_id.get(id(operand))) is not None:
            return found[1]
        if type(operand) is int or not 1e-30 < abs(operand) < 1e30 or _is_round(operand):
            return None
        latest = list(self._by_id.values())[-_COMPARED:]
        floats = [entry for entry in latest if _is_measured(entry[0])]
        for (first, source), (second, _) in itertools.combinations(floats, 2):
            latest += [(first / second, source), (first - second, source)]
        for value in (abs(operand) ** power for power in (1, -1, 2, -2)):
            for number, source in latest:
                if _is_made_of(value, abs(number)):
                    return source
        return None

    def clear(self) -> None:
        self._by_id = {}


def _is_round(value: float) -> bool:
    return math.isclose(value, float(f"{value:.{_DIGITS}g}"), rel_tol=1e-14)


def _is_measured(number: float) -> bool:
    return type(number) is float and 1e-30 < abs(number) < 1e30 and not _is_round(number)


def _is_made_of(value: float, number: float) -> bool:
    """Tell whether `value` is `number` plus an epsilon, or is `number` and not by chance."""
    if math.isclose(value, number, rel_tol=1e-14):
        return not _is_round(number) and not _is_round(1 / number)
    if not 0 < value - number < 2e-3:
        return False
    epsilon = 10.0 ** round(math.log10(value - number))
    return number > 0 and math.isclose(value, number + epsilon, rel_tol=1e-14)
