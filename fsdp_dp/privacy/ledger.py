"""Matches the loop's backward passes to the loader's batches, and charges each step for them."""

import warnings
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.privacy.accounting import Accountant
from fsdp_dp.privacy.plan import Plan
from fsdp_dp.privacy.sampling import Epochs


@dataclass(eq=False)
class Epoch:
    """One loop over the loader."""

    trained_on: bool = False
    charged: bool = False
    exhausted: bool = False


@dataclass(frozen=True)
class MicroBatch:
    """Part `part` of `parts` of this rank's share of one draw."""

    epoch: Epoch
    draw: int
    part: int
    parts: int
    size: int


class Tally(NamedTuple):
    """Counts for one step."""

    unknown: int  # ranks whose batches were not the loader's next
    passes: int


class Ledger:
    """Charges a step as sampled only if it used the loader's next draw, whole and once.

    Batches are recognised by their order and size. Whether a step is due depends on the order
    alone, which is the same on every rank.
    """

    def __init__(self, plan: Plan, epochs: Epochs, accountant: Accountant) -> None:
        self.epochs = epochs
        self._plan = plan
        self._accountant = accountant
        self._waiting: deque[MicroBatch] = deque()  # handed out, not yet trained on
        self._passes: list[int] = []  # the sizes of the backward passes since the last `settle`
        self._open: list[MicroBatch] = []  # summed since the last step
        self._passes_in_step = 0

    @property
    def mid_draw(self) -> bool:
        return bool(self._open)

    def hand_out(self, micro_batch: MicroBatch) -> None:
        """Note that the loader has yielded a batch."""
        if self._waiting and self._waiting[-1].epoch is not micro_batch.epoch:
            # What another loop read is dropped, unless training reads ahead across an epoch's end.
            self._waiting = deque(
                b for b in self._waiting if b.epoch.exhausted and b.epoch.trained_on
            )
        self._waiting.append(micro_batch)

    def drop_abandoned_draw(self) -> bool:
        """Tell whether the loop left a draw unfinished. The caller must then discard its sum."""
        if not self._open or self._passes or not self._waiting or self._waiting[0].part > 0:
            return False
        warnings.warn(
            "The loop left a draw after some of its micro-batches, so they are discarded. Leave "
            "the loop only when optimizer.accumulating is False.",
            stacklevel=2,
        )
        self._open, self._passes_in_step = [], 0
        return True

    def note_pass(self, examples: int, calls: int) -> None:
        """Note a backward pass over this many examples, which were all in each of the calls."""
        if calls > 1 and self._waiting and 0 < examples * calls == self._waiting[0].size:
            raise UnsupportedModelError(
                f"one loss depends on {calls} calls of the model that each hold a part of the "
                "batch; give each call all examples in the same order, or call backward once per "
                "call"
            )
        self._passes.append(examples)

    def settle(self) -> Tally | None:
        """Match the passes since the last call. If a step is due, return this rank's tally.

        The caller must then sum the tallies of all ranks and `charge` them.
        """
        used = self._match(self._passes)
        if used is None:
            self._settle_unknown(self._passes)
        else:
            self._check_one_draw(self._open + used)
            for micro_batch in used:
                self._waiting.popleft()
                micro_batch.epoch.trained_on = True
            self._open += used
        self._passes_in_step += len(self._passes)
        self._passes = []
        if used is not None and used[-1].part + 1 < used[-1].parts:
            return None
        return Tally(unknown=int(used is None), passes=self._passes_in_step)

    def charge(self, total: Tally) -> None:
        """Charge the step. If it was not the loader's on one rank, all ranks count it so."""
        sigma = self._plan.noise_multiplier
        if total.unknown:
            # Nothing is known of these batches, except that each is taken to hold an example once.
            self._accountant.charge_unsampled(sigma, total.passes**2)
            self._accountant.unknown_steps += 1
        elif self._plan.poisson:
            self._accountant.charge_sampled(sigma, self._plan.sample_rate)
        else:
            self._accountant.charge_unsampled(sigma, self._cost_of_fixed_batches(self._open))
        self._open, self._passes_in_step = [], 0

    def _match(self, passes: list[int]) -> list[MicroBatch] | None:
        first = [self._waiting[i] for i in range(min(len(passes) or 1, len(self._waiting)))]
        if passes and [b.size for b in first] == passes:
            return first
        # The loop may cut a batch into pieces of its own, or skip the backward of an empty one.
        if first and first[0].size == sum(passes):
            return first[:1]
        return None

    def _check_one_draw(self, used: list[MicroBatch]) -> None:
        if self._plan.poisson and len({(b.epoch, b.draw) for b in used}) > 1:
            raise RuntimeError(
                "one step summed two Poisson draws, which can hold an example twice; call "
                "optimizer.step() after every backward, and get a larger batch from the loader's "
                "batch_size with max_physical_batch_size"
            )

    def _settle_unknown(self, passes: list[int]) -> None:
        if not passes:
            raise RuntimeError(
                "optimizer.step() has no new gradients to apply; call loss.backward() on the "
                "model's output before each step"
            )
        if self._open or (self._waiting and self._waiting[0].parts > 1):
            raise RuntimeError(
                f"the model got {sum(passes)} examples, which is not the loader's next "
                "micro-batch; with max_physical_batch_size, train on every batch that the loader "
                "yields, empty ones too, in order"
            )
        if self._waiting and self._waiting.popleft().size == 0 and self._waiting:
            warnings.warn(
                "The loop seems to skip empty batches, which makes its steps depend on the data "
                "and costs the amplification in ε. Train on an empty batch as on any other.",
                stacklevel=2,
            )

    def _cost_of_fixed_batches(self, used: list[MicroBatch]) -> int:
        # The worst-placed example may be in an epoch's first batch, so that step pays for it all.
        # These batches have one size, so the step may as well have used any that is waiting.
        unpaid = {b.epoch for b in (*used, *self._waiting) if not b.epoch.charged}
        for epoch in unpaid:
            epoch.charged = True
        cost = self.epochs.cost * len(unpaid)
        # Copies that the epochs' cost takes to be apart can meet when a step sums several batches.
        epochs, last = len({b.epoch for b in used}), self.epochs.batches - 1
        if epochs > 1 or (last and {0, last} <= {b.draw for b in used}):
            cost += (self.epochs.copies * epochs) ** 2 - self.epochs.cost * epochs
        return cost
