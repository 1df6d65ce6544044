"""Which rows of a tensor belong to which example."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_dp.documents import Documents


class Rows(NamedTuple):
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

    def stacked(self, tensors: Sequence[Tensor], examples: int) -> Tensor:
        """Return a copy of `by_example` for L tensors of one shape, (L · B, *shape)."""
        if self.axis is None:
            return torch.stack(list(tensors))
        if self.axis == 0 and not self.interleaved:
            return self.by_example(torch.cat(list(tensors)), len(tensors) * examples)
        return torch.cat([self.by_example(tensor, examples) for tensor in tensors])

    def owners(self, positions: Tensor, length: int, examples: int) -> Tensor:
        """Return the example at each of these `positions` on an axis of this `length`."""
        return positions % examples if self.interleaved else positions // (length // examples)


WHOLE = Rows(None)


class Listed:
    """Entry i of `axis` belongs to example `owners[i]`, or to none if that is negative."""

    def __init__(self, axis: int, owners: Tensor) -> None:
        self.axis, self.owners = axis, owners
        self._slots: tuple[Tensor, Tensor] | None = None

    def by_example(self, tensor: Tensor, examples: int) -> Tensor:
        """Like `Rows.by_example`, but a copy, in which zeros fill up the shorter shares."""
        if self._slots is None:
            numbers = torch.arange(examples, device=self.owners.device)
            self._slots = first_chosen(self.owners == numbers[:, None])
        positions, filler = (
            slots.to(tensor.device, non_blocking=not tensor.is_cpu) for slots in self._slots
        )
        self._slots = positions, filler
        picked = tensor.index_select(self.axis, positions.flatten())
        picked.masked_fill_(filler.view(-1, *[1] * (tensor.dim() - self.axis - 1)), 0)
        return picked.unflatten(self.axis, positions.shape).movedim(self.axis, 0)


class Packed(NamedTuple):
    """The tokens of a packed row share an axis as examples would. See Note [Packed rows]."""

    tokens: Rows

    @property
    def axis(self) -> int:
        return self.tokens.axis or 0

    def owners(self, positions: Tensor, length: int, documents: Documents) -> Tensor:
        """Return the document at each of these `positions` on an axis of this `length`."""
        tokens = self.tokens.owners(positions, length, documents.tokens)
        return documents.owners(positions.device)[tokens]

    @functools.lru_cache(8)  # noqa: B019  (so that a call's uses share one)
    def listed(self, length: int, documents: Documents) -> Listed:
        return Listed(self.axis, self.owners(torch.arange(length, device="cpu"), length, documents))


def first_chosen(chosen: Tensor, most: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the positions of the True entries in each row of `chosen`, and which are filler."""
    most = max(int(chosen.sum(1).max()), 1) if most is None else most
    found, positions = chosen.byte().sort(dim=1, descending=True, stable=True)
    return positions[:, :most].contiguous(), found[:, :most] == 0


def possible_rows(shape: tuple[int, ...], examples: int) -> list[Rows]:
    """Return the distinct ways in which two or more examples can share axes of these sizes."""
    found = []
    for axis, size in enumerate(shape):
        if size and size % examples == 0:
            found.append(Rows(axis))
            if size > examples:
                found.append(Rows(axis, interleaved=True))
    return found
