"""Tests that a document's gradient from the loss does not depend on the others' lengths.

Replacing documents keeps the borders, and so shows nothing of a mean over the row's tokens. Here
the loss is run again on rows that hold one short document, with its outputs, and parts of it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.clipping.checks.tolerances import relative_change, rounding_allowed
from fsdp_dp.clipping.loop import faults
from fsdp_dp.clipping.loop.loss import Loss, OutputGradients, sketch_of_row
from fsdp_dp.documents import Documents
from fsdp_dp.following import operations as ops
from fsdp_dp.following.lines import quoted
from fsdp_dp.following.replay import Replay
from fsdp_dp.following.trace import Node
from fsdp_dp.trees import leaves_of, map_leaves


def check(loss: Loss) -> tuple[str | None, bool]:
    """Return a fault if there is one, and whether the loss could be run at other lengths."""
    documents = loss.documents
    assert documents is not None
    real = _Repacked(loss, documents, list(range(documents.count)), documents.lengths)
    if not real.can_move_borders() or (before := real.gradients()) is None:
        return None, False
    live = [n for n in range(documents.count) if any(own[n].any() for own in before)]
    if not live:
        return None, False
    short = min(live, key=documents.lengths.__getitem__)
    length, count = documents.lengths[short], documents.count
    # Half precision would hide lengths that differ little. If none do, a mean over all is sound.
    others = (length + 1) // 2 if len(set(documents.lengths)) > 1 else length
    rows = [[length, *[others] * (count - 1)], [*[others] * (count - 1), length]]
    first, last = (_Repacked(loss, documents, [short] * count, row).gradients() for row in rows)
    if first is None or last is None:
        return None, False
    allowed = rounding_allowed(real.half).other_kernels
    for own, at_the_start, at_the_end in zip(before, first, last, strict=True):
        for moved in (at_the_start[0], at_the_end[-1]):
            # One label more is little in a long document, but its token had no gradient.
            same_labels = own[short].any(-1).equal(moved.any(-1))
            if not same_labels or relative_change(own[short], moved) > allowed:
                lines = [node.line for node in reversed(real.inner)]
                return faults.LOSS_CROSSES_BORDERS + quoted(lines, most=2), True
    return None, True


class _Repacked(Replay):
    """Replays the loss on a row that holds the `documents` of this `order`, cut to `lengths`."""

    def __init__(
        self, loss: Loss, documents: Documents, order: list[int], lengths: Sequence[int]
    ) -> None:
        super().__init__([loss.value], (), list(loss.calls))
        self._loss, self._real, self._order = loss, documents, order
        self._documents = Documents(lengths)
        self._gradients = OutputGradients(loss)
        # The shift of the labels takes one token off. Factors are left to the reduction's check.
        shifts = (0, 1) if loss.may_hold_sizes else ()
        self._sizes = {documents.tokens - n: self._documents.tokens - n for n in shifts}

    def can_move_borders(self) -> bool:
        """Tell whether Python holds no border, and no other size passes for the row's length."""
        if any(origin.left_torch for origin in self._loss.value.node.origins):
            return False
        ends = {leaf.stop for leaf in leaves_of(self.arguments) if isinstance(leaf, slice)}
        if not ends.isdisjoint(set(self._real.edges[1:-1]) - {1}):
            return False
        outputs = [call.results[slot] for call, own in self._loss.calls.items() for slot in own]
        features = {size for output in outputs for size in output.shape[2:]}
        return self._sizes.keys().isdisjoint({self._real.count, *features})

    def gradients(self) -> list[list[Tensor]] | None:
        """Return each output's, by document, unless the loss could not be run."""
        found = self._gradients.take(self.run(differentiable=True))
        if self.lost or self.drew or not self._gradients.all_reached:
            return None
        return [self._documents.split(sketch_of_row(own, self._documents)) for own in found]

    def source(self, node: Node) -> Tensor:
        return self._repacked(super().source(node))

    def row_wise(self, node: Node, arguments: Any) -> list[Any]:
        results = super().row_wise(node, arguments)
        results = [t if t is None else self._repacked(t) for t in results]
        return self._gradients.attach(node, results) if node in self.stops else results

    def operation(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node.func not in ops.ARITHMETIC:
            args, kwargs = map_leaves(self._resized, (args, kwargs))
        return super().operation(node, args, kwargs)

    def _repacked(self, tensor: Tensor) -> Tensor:
        return self._real.repacked(tensor, self._order, self._documents)

    def _resized(self, value: Any) -> Any:
        if isinstance(value, Documents):
            return self._documents
        if isinstance(value, torch.Size):
            return torch.Size(map(self._resized, value))
        if isinstance(value, slice):
            return slice(value.start, self._resized(value.stop), value.step)
        return self._sizes.get(value, value) if type(value) is int else value
