"""Tells the user when examples are dropped because they are not finite."""

import warnings

_FEWEST = 16  # examples, before a share of them says something
_STEPS_TO_LOWER_SCALE = 32  # a dynamic loss scale may start too high, and needs time to come down


class Dropped:
    """Counts this rank's examples. Nothing may reach the weights from here without noise."""

    def __init__(self) -> None:
        self.examples = self.dropped = 0
        self._warned_of_first = False
        self._streak_steps = self._streak_examples = 0  # in a row, in which most were dropped
        self._next_warning = 1  # at this length of the streak
        self.discard_step()

    @property
    def fraction(self) -> float:
        return self.dropped / max(self.examples, 1)

    def discard_step(self) -> None:
        self._examples_in_step = self._dropped_in_step = 0
        self.overflows_in_step = 0  # dropped examples that a lower loss scale might save

    def note(self, examples: int, dropped: int, overflowed: int) -> None:
        self._examples_in_step += examples
        self._dropped_in_step += dropped
        self.overflows_in_step += overflowed

    def end_step(self, scaled: bool) -> None:
        """Warn of the first drop that no dynamic scale explains, and while most are dropped."""
        examples, dropped = self._examples_in_step, self._dropped_in_step
        expected = scaled and self.overflows_in_step == dropped
        self.discard_step()
        self.examples += examples
        self.dropped += dropped
        if dropped and not expected and not self._warned_of_first:
            self._warned_of_first = True
            warnings.warn(
                "An example's loss or gradient is not finite, so it adds nothing to the step. "
                "optimizer.dropped_fraction tells how common that is.",
                stacklevel=4,
            )
        if 2 * dropped <= examples:
            if examples:
                self._streak_steps = self._streak_examples = 0
                self._next_warning = 1
            return
        self._streak_steps += 1
        self._streak_examples += examples
        due = max(self._next_warning, _STEPS_TO_LOWER_SCALE if expected else 1)
        if self._streak_steps >= due and self._streak_examples >= _FEWEST:
            self._next_warning = 2 * self._streak_steps
            warnings.warn(
                f"For {self._streak_steps} steps, most examples have been dropped as not finite, "
                "so the updates are mostly noise, and still spend the budget. Check the data for "
                "NaN. In fp16, lower the loss scale or train in bf16.",
                RuntimeWarning,
                stacklevel=4,
            )
