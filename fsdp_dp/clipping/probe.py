"""Finds out which rows of each use belong to which example.

Note [Probing]
Shapes cannot tell: a time-major tensor with as many steps as examples looks batch-major. So the
backward is first run a few times on random output gradients, each time with those of about half the
examples set to zero. Zero stays exactly zero, so a layout is refuted as soon as a row that it gives
to a silenced example gets a gradient. For every two examples there is a round that keeps the one
and silences the other, so a layout that survives proves that no gradient passes between examples.

What was found is kept for later forwards that have the same uses and matching shapes. The first
two steps are probed regardless, as weights that start at zero hide paths in the first.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import torch
from torch import Tensor

from fsdp_dp.clipping.rows import WHOLE, Rows, possible_rows
from fsdp_dp.clipping.use import Use

_STEPS_PROBED = 2
_PROGRAMS_KEPT = 64

# For each use its layout, and the length of the examples' axis over the size of the model's input.
# The second is None where the axis has one entry per example.
_Solution = list[tuple[Rows | None, Fraction | None]]


def rounds_for(examples: int) -> int:
    """Return the fewest rounds in which each example can be kept by a different half of them."""
    return next(n for n in itertools.count(2) if math.comb(n, n // 2) >= examples)


def kept_examples(examples: int, rounds: int) -> Tensor:
    """Return (rounds, B), True where a round keeps an example. No column contains another."""
    halves = itertools.islice(itertools.combinations(range(rounds), rounds // 2), examples)
    kept = torch.zeros(rounds, examples, dtype=torch.bool, device="cpu")
    for example, half in enumerate(halves):
        kept[half, example] = True
    return kept


def live_rows(gradient: Tensor, row_axes: int) -> Tensor:
    """Return which rows are non-zero. One that is not finite shows nothing: 0 · NaN is NaN."""
    largest = gradient.abs().reshape(*gradient.shape[:row_axes], -1).amax(-1)
    return (largest > 0) & largest.isfinite()


def reaches_silenced(live: Tensor, rows: Rows, kept: Tensor) -> Tensor:
    """Return whether a row is live that `rows` gives to an example which is not `kept`."""
    touched = rows.by_example(live, len(kept)).reshape(len(kept), -1).any(1)
    return (touched & ~kept.to(live.device)).any()


class Schedule:
    """Keeps a check to the first two steps in which it can run."""

    def __init__(self) -> None:
        self._steps_checked: set[int] = set()

    def covers(self, step: int) -> bool:
        return len(self._steps_checked) < _STEPS_PROBED or step in self._steps_checked

    def due(self, step: int) -> bool:
        """Tell whether `step` is covered, and not checked yet."""
        return self.covers(step) and step not in self._steps_checked

    def done(self, step: int) -> None:
        if self.due(step):
            self._steps_checked.add(step)


class Probe:
    """One series of rounds over the uses of one forward."""

    def __init__(self, uses: Sequence[Use], examples: int, rounds: int) -> None:
        self._examples = examples
        self._rounds = kept_examples(examples, rounds)
        self._kept = self._rounds[0]
        self._candidates = {use: possible_rows(use.row_shape, examples) for use in uses}
        # For each use that a gradient reached: whether any was live, then which layouts it refuted.
        self._seen: dict[Use, Tensor] = {}

    def output_gradients(self, like: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Yield each round's gradients for outputs that hold the examples along axis 0."""
        random = [_random_like(tensor) for tensor in like]
        for kept in self._rounds:
            self._kept = kept.to(like[0].device)
            yield [self._silence(tensor) for tensor in random]

    def observe(self, use: Use, gradient: Tensor, saved: tuple[Tensor, ...]) -> bool:
        """Listen to a tap."""
        if use not in self._candidates or not gradient.numel():
            return True
        live = live_rows(gradient, len(use.row_shape))
        refuted = (reaches_silenced(live, rows, self._kept) for rows in self._candidates[use])
        seen = torch.stack([live.any(), *refuted])
        self._seen[use] = self._seen[use] | seen if use in self._seen else seen
        return True

    def conclude(self) -> bool:
        """Give each use a layout that holds for this batch. Return whether all are beyond doubt."""
        certain = True
        for use, candidates in self._candidates.items():
            use.rows = None
            if use in self._seen:
                live, *refuted = self._seen[use].tolist()
                left = [rows for rows, out in zip(candidates, refuted, strict=True) if not out]
                use.rows, use.unchecked = left[0] if left else None, not live
                certain = certain and live and len(left) <= 1 and not use.after_indexing
        return certain

    def _silence(self, tensor: Tensor) -> Tensor:
        if self._examples == 0:
            return tensor
        kept = self._kept.to(tensor.device)[:, None]
        return (tensor.reshape(self._examples, -1) * kept).view(tensor.shape)


class Findings:
    """The layouts that earlier probes established."""

    def __init__(self) -> None:
        self._solutions: dict[object, list[_Solution]] = {}

    def recall(self, program: object, uses: Sequence[Use], examples: int, input_size: int) -> bool:
        """Give each use its layout and return True, if they are known."""
        if examples < 2:
            for use in uses:
                use.rows = WHOLE
            return True
        for solution in self._solutions.get(program, ()):
            layouts = [rows for rows, _ in solution]
            if solution == _describe(uses, layouts, examples, input_size):
                for use, rows in zip(uses, layouts, strict=True):
                    use.rows = rows
                return True
        return False

    def forget(self, program: object) -> None:
        self._solutions.pop(program, None)

    def remember(
        self, program: object, uses: Sequence[Use], examples: int, input_size: int
    ) -> None:
        solution = _describe(uses, [use.rows for use in uses], examples, input_size)
        self._solutions.setdefault(program, []).insert(0, solution)
        if len(self._solutions) > _PROGRAMS_KEPT:
            del self._solutions[next(iter(self._solutions))]


def _describe(
    uses: Sequence[Use], layouts: Sequence[Rows | None], examples: int, input_size: int
) -> _Solution:
    # A flattened axis that does not grow with the input may hold, say, only the unpadded tokens.
    def density(use: Use, rows: Rows | None) -> Fraction | None:
        if rows is None or rows.axis is None or use.row_shape[rows.axis] == examples:
            return None
        return Fraction(use.row_shape[rows.axis], max(input_size, 1))

    return [(rows, density(use, rows)) for use, rows in zip(uses, layouts, strict=True)]


def _random_like(tensor: Tensor) -> Tensor:
    generator = torch.Generator(tensor.device).manual_seed(0)  # leaves the run's randomness alone
    random = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return random.uniform_(-1 / 16, 1 / 16, generator=generator)
