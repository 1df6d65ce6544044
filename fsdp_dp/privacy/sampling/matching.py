"""Matches the loop's backward passes to the batches that the loader handed out.

Whether a step is due depends on the order alone, which is the same on every rank.
"""

import warnings
from collections import Counter, deque
from collections.abc import Collection
from typing import Any, NamedTuple

from fsdp_dp.following.trace import Origin
from fsdp_dp.identity import Identity
from fsdp_dp.privacy.sampling.batches import MicroBatch
from fsdp_dp.privacy.sampling.passes import Pass
from fsdp_dp.privacy.sampling.recognition import Match, match_by_origin, match_by_size, two_passes
from fsdp_dp.privacy.sampling.row_order import reordered, row_hashes


class Step(NamedTuple):
    """What this rank has summed for one update."""

    batches: list[MicroBatch]
    doubt: str | None  # why it may not be those batches, each once, and nothing else
    copies: int  # how many bounds one example is taken to add if so
    fault: str | None  # see `Pass`, as for the next
    unchecked: str | None
    has_gaps: bool  # whether a check was out of reach, which may be for no fault of the loop's
    dropped: bool  # whether examples are missing, from it or just before it, after an error


class Matcher:
    """Keeps the batches that wait, and the passes of the step. See Note [Recognising batches]."""

    _doubt: str | None  # these three are the coming `Step`'s
    _fault: str | None
    _unchecked: str | None

    def __init__(self, sampled: bool) -> None:
        self._sampled = sampled
        self.waiting: deque[MicroBatch] = deque()  # handed out, not yet trained on
        self.latest: Origin | None = None  # that was handed out
        self.certain = False  # whether the last passes were followed
        self._passes: list[Pass] = []  # since the last `settle`
        self._earlier_calls: list[Identity] = []  # of the passes before those
        self._depths: Counter[int] = Counter()  # how far ahead the loop read, at known steps
        self._current: MicroBatch | None = None  # that the model was last called on
        self._failed: MicroBatch | None = None  # whose forward or backward has raised
        self._latest_then: MicroBatch | None = None  # that had been handed out at that call
        self._dropped = False  # see `Step`
        self._begin_step()

    @property
    def mid_step(self) -> bool:
        """Whether a backward has run since the last update."""
        return bool(self.open or self._passes)

    def hand_out(self, micro_batch: MicroBatch) -> None:
        """Note that the loader has yielded a batch."""
        if self.waiting and self.waiting[-1].epoch is not micro_batch.epoch:
            # What another loop read is dropped, unless training reads ahead across an epoch's end.
            self.waiting = deque(
                b for b in self.waiting if b.epoch.exhausted and b.epoch.trained_on
            )
        self.waiting.append(micro_batch)
        self.latest = micro_batch.origin

    def note_forward(self, origins: Collection[Origin]) -> None:
        """Note a call of the model on rows of these `origins`, or with none, on any others."""
        if origins:
            self._current = next((b for b in self.waiting if b.origin in origins), None)
        elif self.waiting and not self.certain:
            self._current = self.waiting[0]
        self._latest_then = self.waiting[-1] if self.waiting else None

    def note_failure(self) -> None:
        """Note that the latest forward, or its backward, has raised and has added nothing."""
        self._failed = self._current

    def note_lost_sum(self) -> None:
        """Note that an error has cost the step all that it had summed."""
        self._dropped |= self.mid_step

    def has_left_failed_batch(self, origins: Collection[Origin]) -> bool:
        """Tell whether a call on these `origins` is for a later batch than the one that failed."""
        if (failed := self._untouched_failure()) is None:
            return False
        if origins:
            return failed.origin not in origins and any(b.origin in origins for b in self.waiting)
        return self.waiting[-1] is not self._latest_then

    def drop_failed_batch(self) -> MicroBatch:
        self._failed, self._dropped = None, True
        return self.waiting.popleft()

    def drop_abandoned_draw(self) -> bool:
        """Tell whether the loop left a draw unfinished. The caller must then discard its sum."""
        if not self.open or self._passes or not self.waiting or self.waiting[0].part > 0:
            return False
        warnings.warn(
            "The loop left a draw after some of its micro-batches, so they are discarded. Leave "
            "the loop only when optimizer.accumulating is False.",
            stacklevel=2,
        )
        self._begin_step()
        return True

    def people_in(self, coming: Pass, inputs: Any) -> tuple[int, ...]:
        """Return the `people` of the batch that a pass is over, or raise if in doubt."""
        if coming.examples is not None:
            batches = [b for b in self.waiting if (b.origin,) == coming.origins]
            if batches and coming.size == batches[0].size and not coming.strays:
                return batches[0].people
        elif (place := len(self._passes)) < len(self.waiting):
            batch, rows = self.waiting[place], row_hashes(inputs, coming.rows)
            alike = [b for b in self.waiting if any(found in rows for found in b.rows or ())]
            known = place == len(self.waiting) - 1 or not coming.rows or alike == [batch]
            if batch.size == coming.rows and known and not reordered(batch.rows or [], rows):
                return batch.people
        raise RuntimeError(
            f"the engine cannot tell whose the model's {coming.rows} examples are; with user_ids, "
            "train on every batch in turn, whole and with its rows in their order"
        )

    def note_zero_grad(self) -> None:
        for earlier in self._passes:
            earlier.zeroed = True

    def drop_passes_before(self, coming: Pass | None) -> bool:
        """Tell whether the passes since the last `settle` were not meant for the update.

        The caller must then discard its sum. They were not if `zero_grad` came after them and the
        `coming` one is no further part of their batch, or if they ran in eval mode and it does not.
        With none coming, the step itself is next.
        """
        if coming is None:
            void = all(
                p.zeroed and not p.uses_new_records and p.serves_inputs for p in self._passes
            )
        else:
            starts_over = any(map(coming.overlaps, self._passes))
            void = all(
                (p.zeroed and (starts_over or not self._are_parts(p, coming)))
                or (coming.training and not p.training)
                for p in self._passes
            )
        if not void or not self._passes or self.open:
            return False
        self._passes = []
        return True

    def is_aside(self, coming: Pass) -> bool:
        """Tell whether a pass in the middle of a draw is for the model's arguments alone."""
        if not (self.open and coming.serves_inputs and self.certain):
            return False
        return not coming.uses_new_records or (self._training and not coming.training)

    def refuse_repeat(self, coming: Pass) -> None:
        """Raise if a pass has examples that an earlier one of this step had."""
        if any(map(coming.overlaps, self._passes)):
            raise two_passes()

    def note_pass(self, record: Pass) -> None:
        self._passes.append(record)

    def forget_step(self) -> None:
        """Forget all that was summed since the last update."""
        self._passes, self._dropped = [], False
        self._begin_step()

    def settle(self) -> Step | None:
        """Match the passes since the last call, and return the step if one is due."""
        passes = self._passes
        match = self._match(passes)
        used = match.batches
        self._doubt = match.doubt or self._doubt
        self._copies += match.copies
        self._dropped |= match.dropped
        self._passes, self._current, self._failed = [], None, None
        self._earlier_calls = [call for p in passes if p.rows for call in p.calls]
        self._training = any(p.training for p in passes)
        self._fault = self._fault or next((p.fault for p in passes if p.fault), None)
        self._unchecked = self._unchecked or next(
            (p.unchecked for p in passes if p.unchecked), None
        )
        unreached = any(p.rows for p in passes) and not any(p.origins for p in passes)
        self._has_gaps |= unreached or any(p.has_gaps for p in passes)
        for micro_batch in used:
            micro_batch.epoch.trained_on = True
        for origin in (*(b.origin for b in used), *(o for p in passes for o in p.origins)):
            if origin is not None:
                origin.trained = origin.over = True
        self.open += used
        if used and not used[-1].ends_draw:
            return None
        dropped, self._dropped = self._dropped, False
        step = Step(
            self.open,
            self._doubt,
            self._copies,
            self._fault,
            self._unchecked,
            self._has_gaps,
            dropped,
        )
        self._begin_step()
        return step

    def realign(self, known: bool) -> None:
        """After a step that was not `known` on all ranks, wait for as many draws as are usual."""
        if known:
            self._depths[len(self.waiting)] += 1
        elif self._sampled and not self.certain:
            usual = self._depths.most_common(1)[0][0] if self._depths else 0
            while len(self.waiting) > usual and self.waiting[0].parts == 1:
                self.waiting.popleft()

    def _match(self, passes: list[Pass]) -> Match:
        """Take the batches that the passes were over off `waiting`."""
        if self._untouched_failure() is not None:
            return Match([self.drop_failed_batch()])
        followed = bool(passes) and all(p.examples is not None for p in passes)
        if followed:
            match = match_by_origin(passes, self.waiting, self.open, self._sampled, self._failed)
        else:
            match = match_by_size(
                passes, self.waiting, self.open, self._sampled, self.latest, self._earlier_calls
            )
        self.certain = followed
        return match

    def _are_parts(self, first: Pass, second: Pass) -> bool:
        """Tell whether two passes with no example in common may be over parts of one batch."""
        if first.serves_inputs or first.origins != second.origins:
            return False
        return not self.waiting or second.size < self.waiting[0].size

    def _begin_step(self) -> None:
        self.open: list[MicroBatch] = []  # summed since the last step
        self._copies, self._training, self._has_gaps = 0, True, False
        self._doubt = self._fault = self._unchecked = None

    def _untouched_failure(self) -> MicroBatch | None:
        """Return the next batch, if it has failed and no pass has come of it."""
        is_next = self.waiting and self.waiting[0] is self._failed
        return self._failed if is_next and not self._passes else None
