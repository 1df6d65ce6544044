"""Decides in which steps the slow checks run."""

from collections import defaultdict
from collections.abc import Hashable

STEPS_CHECKED = 2  # as weights that start at zero hide paths in the first
_FIRST_REPEAT = 4


class CheckSchedule:
    """Keeps each check, known by a key, to the first two steps in which it can run.

    A check that asks `wanted` also runs once in the 4th, 8th, 16th step and so on.
    """

    def __init__(self) -> None:
        self.step = 0  # the mechanism counts the updates
        self._steps_checked: dict[Hashable, set[int]] = defaultdict(set)
        self._latest: dict[Hashable, int] = {}

    def covers(self, check: Hashable) -> bool:
        """Tell whether this step is one of the check's two."""
        steps = self._steps_checked[check]
        return len(steps) < STEPS_CHECKED or self.step in steps

    def due(self, check: Hashable) -> bool:
        """Tell whether this step is covered, and not checked yet."""
        return self.covers(check) and self.step not in self._steps_checked[check]

    def wanted(self, check: Hashable) -> bool:
        """Tell whether the check is `due`, or has not run since the latest power of two."""
        number = self.step + 1
        power = 2 ** (number.bit_length() - 1) if number >= _FIRST_REPEAT else 0
        return self.due(check) or self._latest.get(check, 0) < power

    def done(self, check: Hashable) -> None:
        self._latest[check] = self.step + 1
        if self.due(check):
            self._steps_checked[check].add(self.step)

    def start_over(self, check: Hashable) -> None:
        self._steps_checked[check].clear()
