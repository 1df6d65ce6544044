"""What is kept of one loss, from its backward until the host has read its flags.

See Note [Setting aside].
"""

import dataclasses

import torch
from torch import Tensor

from fsdp_dp.clipping.backward.set_aside import SetAside
from fsdp_dp.clipping.forward.call import Call
from fsdp_dp.clipping.gradients.people import People
from fsdp_dp.transfers import HostCopies


class MicroBatch:
    """`scale` turns its outputs' gradients into the examples' own."""

    def __init__(self, calls: list[Call], people: People | None, scale: float) -> None:
        self.calls, self.people, self.scale = calls, people, scale
        self.gradients: list[Tensor] = []  # of the outputs, for a second run
        self.set_aside = SetAside(waits=True)
        self.on_trial = False  # whether it is to show that micro-batches can be run again
        self.incomplete = False  # whether its flags show that examples were set aside
        self._flags: dict[str, Tensor] = {}
        self._copies: HostCopies | None = None

    def begin(self, waits: bool) -> None:
        """Start the first run, which `waits` for the device or else sets examples aside."""
        self.set_aside = SetAside(waits)

    def keep_for_second_run(self, gradients: list[Tensor]) -> None:
        """Keep copies of the calls' arguments, and the outputs' `gradients`."""
        self.calls = [dataclasses.replace(c, recording=c.recording.kept()) for c in self.calls]
        for call in self.calls:
            call.release(keep_arguments=True)
        if self.set_aside.waits:  # it would add nothing, and only gather with the other shards
            gradients = [gradient.new_zeros(()).expand_as(gradient) for gradient in gradients]
        self.gradients = list(gradients)

    def send_flags(self, votes: Tensor | None) -> None:
        """Start copying to the host all that it must learn of this run."""
        if votes is not None:
            self._flags["votes"] = votes
        if (left_out := self.set_aside.left_out()) is not None:
            self._flags["left out"] = left_out.any()
        if self._flags:
            self._copies = HostCopies([torch.stack([f.float() for f in self._flags.values()])])

    def read_flags(self) -> float:
        """Wait for the flags that were sent, if any. Return the votes among them."""
        if self._copies is None:
            return 0.0
        values = dict(zip(self._flags, self._copies.wait()[0].tolist(), strict=True))
        self._flags, self._copies = {}, None
        self.incomplete = bool(values.get("left out"))
        return values.get("votes", 0.0)

    def has_spread_nan(self) -> bool:
        """Tell whether one example of a packed row may have made others not finite."""
        finite = self.set_aside.refined.values()
        return self.calls[0].documents is not None and sum(not own for own in finite) > 1

    def count_dropped(self) -> tuple[int, int]:
        """Return how many examples were not finite, and how many a lower scale may save."""
        dropped = {example for example, finite in self.set_aside.refined.items() if not finite}
        if not dropped:
            return 0, 0
        masks = [mask for call in self.calls for mask in call.non_finite]
        at_any_scale = {row for mask in masks for row in mask.nonzero()[:, 0].tolist()}
        if self.people:
            at_any_scale = {self.people.owners[row] for row in at_any_scale}
        return len(dropped), len(dropped - at_any_scale)
