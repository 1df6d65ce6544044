"""The backward passes that a step sums, and the examples in each."""

from collections.abc import Sequence
from dataclasses import dataclass

from fsdp_dp.following.trace import Origin
from fsdp_dp.identity import Identity

NOBODY = -1  # owns a row that was not followed, beside others that were


@dataclass(eq=False)
class Pass:
    """One backward. Row i belongs to `examples[i]` of the `origins`, numbered in a row."""

    rows: int
    calls: list[Identity]  # the inputs of each call of the model that the loss depends on
    training: bool  # the model's mode
    origins: tuple[Origin, ...] = ()
    examples: Sequence[int] | None = None  # None if the rows could not be followed
    serves_inputs: bool = False  # whether it gives the model's arguments a gradient
    fault: str | None = None  # why no update may come of it
    unchecked: str | None = None  # why its loss could not be checked
    has_gaps: bool = False  # whether its padding could not be checked
    zeroed: bool = False  # whether `zero_grad` has been called since

    @property
    def strays(self) -> int:
        """The number of rows that belong to no example."""
        return self.examples.count(NOBODY) if isinstance(self.examples, list) else 0

    @property
    def size(self) -> int:
        """The number of gradients that were clipped."""
        if self.examples is None:
            return self.rows
        return len(set(self.examples) - {NOBODY}) + self.strays

    @property
    def uses_new_records(self) -> bool:
        return any(not origin.trained for origin in self.origins)

    def by_origin(self) -> dict[Origin, set[int]]:
        """Return the examples of each origin that has some in this pass, or has none at all."""
        if self.examples is None:
            return {}
        found, start, examples = {}, 0, set(self.examples)
        for origin in self.origins:
            own = {number - start for number in examples if 0 <= number - start < origin.size}
            if own or not origin.size:
                found[origin] = own
            start += origin.size
        return found

    def overlaps(self, other: "Pass") -> bool:
        """Tell whether the two are known to share an example."""
        if self.examples is None or other.examples is None:
            return bool(self.rows) and any(call in other.calls for call in self.calls)
        if set(self.origins).isdisjoint(other.origins):
            return False
        theirs = other.by_origin()
        return any(own & theirs.get(origin, set()) for origin, own in self.by_origin().items())
