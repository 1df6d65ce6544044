"""Decides in which steps the slow checks run."""

from collections import defaultdict
from collections.abc import Hashable

STEPS_CHECKED = 2  # as weights that start at zero hide paths in the first
_FIRST_REPEAT = 4


class CheckSchedule:
    """Keeps each check, known by a key, to the first two steps in which it can run.

    A check that asks `wanted` also runs once after 4, 8, 16 steps and so on.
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
        power = 2 ** (self.step.bit_length() - 1) if self.step >= _FIRST_REPEAT else -1
        return self.due(check) or self._latest.get(check, -1) < power

    def done(self, check: Hashable) -> None:
        self._latest[check] = self.step
        if self.due(check):
            self._steps_checked[check].add(self.step)

    def start_over(self, check: Hashable) -> None:
        self._steps_checked[check].clear()
