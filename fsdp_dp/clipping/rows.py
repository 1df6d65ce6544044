"""Which rows of a tensor belong to which example."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """The examples share `axis` in equal runs (0 0 1 1), or in turn (0 1 0 1) if `interleaved`.

    With no axis there is one example, and the whole tensor is its.
    """

    axis: int | None
    interleaved: bool = False

    def by_example(self, tensor: Tensor, examples: int) -> Tensor:
        """Return a view (B, *shape) in which entry b holds example b's share of each axis."""
        if self.axis is None:
            return tensor.unsqueeze(0)
        if self.axis == 0 and tensor.shape[0] == examples:
            return tensor.unsqueeze(1)
        if self.interleaved:
            return tensor.unflatten(self.axis, (-1, examples)).movedim(self.axis + 1, 0)
        return tensor.unflatten(self.axis, (examples, -1)).movedim(self.axis, 0)


WHOLE = Rows(None)


def possible_rows(shape: tuple[int, ...], examples: int) -> list[Rows]:
    """Return the distinct ways in which two or more examples can share axes of these sizes."""
    found = []
    for axis, size in enumerate(shape):
        if size and size % examples == 0:
            found.append(Rows(axis))
            if size > examples:
                found.append(Rows(axis, interleaved=True))
    return found
