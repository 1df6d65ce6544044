"""What is known of a collate function: where a batch holds each record, and how it is padded."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Shapes = Mapping[int, Sequence[int]]  # of a batch's tensors, by their places
Widths = set[tuple[int, tuple[float, ...]]]


class RecordLayout(NamedTuple):
    """Each record has `rows` entries on `axis`: together (0 0 1 1) or `interleaved` (0 1 0 1)."""

    axis: int = 0
    rows: int = 1
    interleaved: bool = False

    def fits(self, tensor: Tensor, records: int) -> bool:
        return tensor.dim() > self.axis and tensor.shape[self.axis] == self.rows * records

    def by_record(self, tensor: Tensor) -> Tensor:
        """Return a view in which entry i is record i's."""
        if self.interleaved:
            return tensor.unflatten(self.axis, (self.rows, -1)).movedim(self.axis + 1, 0)
        return tensor.unflatten(self.axis, (-1, self.rows)).movedim(self.axis, 0)


class Padded(NamedTuple):
    """The tensors of a batch that holds a short record and a long one, and of the short alone."""

    beside_long: list[Tensor]
    alone: list[Tensor]


class Findings(NamedTuple):
    """What holds for the batch's tensors, each of which is known by its place, its leaf.

    A field is one tensor, or a list with an entry for each record. Up to the first such list,
    fields and leaves have the same numbers.
    """

    # Of the fields. By default, each record has one row on the first axis.
    layouts: dict[int, RecordLayout] | None = None
    statistics: frozenset[int] = frozenset()  # the leaves that all records share, and all change
    padded: tuple[Padded, ...] = ()  # of several short records, as one may have no gradient
    has_numbers: bool = False  # whether it holds some outside of tensors
    fault: str | None = None
    unchecked: str | None = None  # why it could not be tried
    has_gaps: bool = False  # whether the trials left something open
    ragged: bool = False  # whether some field is neither padded nor of one size for all records
    # If a field is a list, the tensors of one record in each field, and 0 for those that are not.
    listed: tuple[int, ...] = ()
    packed: bool = False  # whether it packs the records into one row. See Note [Packed rows].
    reorders: bool = False  # whether it packs them in another order than it got them in
    shared_rows: frozenset[int] = frozenset()  # the other leaves with rows of several records

    def layout_of(self, leaf: int) -> RecordLayout | None:
        """Return the layout of a leaf that comes before all lists."""
        if self.layouts is None:
            return RecordLayout()
        return None if any(self.listed[: leaf + 1]) else self.layouts.get(leaf)

    def widths(self, shapes: Shapes, records: int) -> Widths:
        """Return the leaves that have a layout, each with the shape of one record's part."""
        found = set()
        for leaf, shape in shapes.items():
            if records and (layout := self.layout_of(leaf)):
                sizes = (n / records if axis == layout.axis else n for axis, n in enumerate(shape))
                found.add((leaf, tuple(sizes)))
        return found

    def fits(self, records: int, leaves: int) -> bool:
        """Tell whether the lists hold as many tensors for each record as in the trials."""
        return not self.listed or leaves == sum(each * records or 1 for each in self.listed)

    def locate(self, leaf: int, records: int, leaves: int) -> RecordLayout | list[int] | None:
        """Return the layout of a leaf in a batch of that size.

        For one in a list, return the same leaf of each record.
        """
        if not (self.listed and self.layouts and self.fits(records, leaves)):
            return self.layout_of(leaf)
        start = 0
        for field, each in enumerate(self.listed):
            end = start + (each * records or 1)
            if leaf < end and each:
                return list(range(start + (leaf - start) % each, end, each))
            if leaf < end:
                return self.layouts.get(field)
            start = end
        return None


def may_index(tensor: Tensor) -> bool:
    """Tell whether it may hold lengths or places, which fit no other record of a ragged batch."""
    return not tensor.is_floating_point() and tensor.dtype != torch.uint8
