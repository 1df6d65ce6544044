"""Matches the loop's backward passes to the batches that the loader handed out.

Note [Recognising batches]
Rows that were followed (Note [Following]) name their batch and their examples. Others, such as
those that went through NumPy or a tokenizer, are known only by their order and number. A wrong
Poisson draw soon shows by its size. Fixed batches all have one size, so they are believed only
while the loop reads little ahead.

Whether a step is due depends on the order alone, which is the same on every rank.
"""

import math
import warnings
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.following.trace import Origin
from fsdp_dp.identity import Identity
from fsdp_dp.privacy.sampling.passes import Pass
from fsdp_dp.privacy.sampling.row_order import Prints, prints_of, reordered

_MOST_AHEAD = 2  # batches; a framework and its user may each prefetch one
_EMPTY = "the loop seems to skip empty batches, which makes its steps depend on the data"


@dataclass(eq=False)
class Epoch:
    """One loop over the loader."""

    order: Any  # see `Sampler.choose_order`
    start: int = 0  # its first batch, if it was resumed
    paid_at: float = math.inf  # the noise multiplier at which its fixed batches are charged
    handed_out: int = 0  # micro-batches
    draws_handed_out: int = 0  # to their last micro-batch
    trained_on: bool = False
    exhausted: bool = False
    closed: bool = False  # exhausted, or left


class MicroBatch(NamedTuple):
    """Part `part` of `parts` of this rank's share of one draw."""

    epoch: Epoch
    draw: int  # its place in the epoch
    number: int  # see `Share`
    part: int
    parts: int
    size: int
    people: tuple[int, ...]  # how many of the examples each has, in order, if they are the unit
    origin: Origin | None = None
    rows: Prints | None = None  # if it has people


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
    """See Note [Recognising batches]."""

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
            batch, rows = self.waiting[place], prints_of(inputs, coming.rows)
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
            raise _two_passes()

    def note_pass(self, record: Pass) -> None:
        self._passes.append(record)

    def forget_step(self) -> None:
        """Forget all that was summed since the last update."""
        self._passes, self._dropped = [], False
        self._begin_step()

    def settle(self) -> Step | None:
        """Match the passes since the last call, and return the step if one is due."""
        passes = self._passes
        followed = bool(passes) and all(p.examples is not None for p in passes)
        if self._untouched_failure() is not None:
            used = [self.drop_failed_batch()]
        else:
            used = self._by_origin(passes) if followed else self._by_size(passes)
            self.certain = followed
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
        if used and used[-1].part + 1 < used[-1].parts:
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

    def _by_origin(self, passes: list[Pass]) -> list[MicroBatch]:
        """Take the batches that followed passes were over, and all before them, off `waiting`."""
        counts: Counter[Origin | None] = Counter()
        for record in passes:
            counts.update({origin: len(own) for origin, own in record.by_origin().items()})
        places = [place for place, b in enumerate(self.waiting) if b.origin in counts]
        taken = list(islice(self.waiting, places[-1] + 1 if places else 0))
        draws = {(b.epoch, b.draw) for b in (*self.open, *(taken[place] for place in places))}
        used = [
            b for b in taken if b.origin in counts or (not b.size and (b.epoch, b.draw) in draws)
        ]
        skipped = [b for b in taken if b not in used]
        if self._sampled and len(draws) > 1:
            raise _two_draws()
        split = self.open or any(b.parts > 1 for b in (*taken, *islice(self.waiting, 1)))
        if split and (
            not used or any(self._sampled or (b.epoch, b.draw) in draws for b in skipped)
        ):
            raise _not_the_next(sum(record.rows for record in passes))
        for _ in taken:
            self.waiting.popleft()

        strays = sum(record.strays for record in passes)
        origins = [origin for record in passes for origin in record.origins]
        copied = any(origin.left_torch for origin in origins)
        self._copies += max(len(counts), 1) + (strays if copied else 0)
        partial = [b for b in used if counts[b.origin] < b.size]
        self._dropped |= any(b is self._failed for b in partial)
        if len(places) < len(counts):
            self._doubt = "its batch was trained on before, or is another loader's"
        elif strays:
            self._doubt = "the model got rows that were not made from the loader's batch"
        elif any(b is not self._failed for b in partial):
            self._doubt = "the model got only some of the batch's examples"
        elif skipped and self._sampled:
            self._doubt = "the loop skipped a batch" if all(b.size for b in skipped) else _EMPTY
        return used

    def _by_size(self, passes: list[Pass]) -> list[MicroBatch]:
        """Take the batches that have as many examples as the passes off `waiting`."""
        used = self._match([record.size for record in passes])
        if used is None:
            self._refuse_misuse(passes)
        elif self._sampled and len({b.number for b in (*self.open, *used)}) > 1:
            raise _two_draws()
        self._copies += self._most_copies(passes, matched=used is not None)
        if used is None:
            skips = len(self.waiting) > 1 and self.waiting[0].size == 0
            self._doubt = _EMPTY if skips else "the model's rows are not the loader's next batch"
            if self.waiting and not self._sampled:
                self.waiting.popleft()
            return []
        for _ in used:
            self.waiting.popleft()
        own = {b.origin for b in used}
        others = any(p.origins and own.isdisjoint(p.origins) for p in passes)
        if others or any(c in self._earlier_calls for p in passes if p.rows for c in p.calls):
            self._doubt = "its batch was trained on before, or is not the loader's next"
        elif (
            not self._sampled
            and len(self.waiting) > _MOST_AHEAD
            and not any(p.origins for p in passes)
        ):
            self._doubt = "the loop reads so far ahead that its batches cannot be told apart"
        return used

    def _match(self, sizes: list[int]) -> list[MicroBatch] | None:
        first = list(islice(self.waiting, len(sizes) or 1))
        if sizes and [b.size for b in first] == sizes:
            return first
        # The loop may cut or join batches itself, or skip the backward of an empty one.
        for count, total in enumerate(accumulate(b.size for b in self.waiting), 1):
            joined = total > first[0].size > 0 and len(self.waiting) - count <= _MOST_AHEAD
            if total == sum(sizes) and (count == 1 or joined):
                return list(islice(self.waiting, count))
            if total > sum(sizes):
                break
        if not self._sampled and sizes and not self.open and len(self.waiting) > 1:
            last, following = islice(self.waiting, 2)
            if last.epoch is not following.epoch:  # the loop skipped an epoch's short last batch
                self.waiting.popleft()
                return self._match(sizes)
        return None

    def _refuse_misuse(self, passes: list[Pass]) -> None:
        if not passes:
            raise RuntimeError(
                "optimizer.step() has no new gradients to apply; call loss.backward() on the "
                "model's output before each step"
            )
        size, total = self.waiting[0].size if self.waiting else 0, sum(p.size for p in passes)
        if size and sum(p.size * len(set(p.calls)) for p in passes) == size:
            raise UnsupportedModelError(
                "one loss depends on calls of the model that each hold a part of the batch; give "
                "each call all examples in the same order, or call backward once per call"
            )
        if len(passes) > 1 and total > size:
            if self._sampled and total in accumulate(b.size for b in self.waiting):
                raise _two_draws()
            if size and total % size == 0:
                raise _two_passes()
        if self.open or (self.waiting and self.waiting[0].parts > 1):
            raise _not_the_next(total)

    def _most_copies(self, passes: list[Pass], matched: bool) -> int:
        """Return how many clipped gradients of one example these passes may hold."""
        copies = len(passes)
        if len(self.waiting) > 1 and any(len(set(p.calls)) > 1 for p in passes):
            copies *= 2  # rows of two batches may have been clipped as one
        if matched or self.latest is None:
            return copies
        if any(p.examples is not None for p in passes) and not self.latest.left_torch:
            return copies  # the others are generated
        # Every row beyond one for each example may be a copy of the same.
        size = self.waiting[0].size if self.waiting else self.latest.size
        copies += sum(max(p.size - max(size, 1), 0) for p in passes)
        # A row that all examples are packed into is replaced by another, which moves twice as far.
        return copies + sum(p.size == 1 < size and bool(p.origins) for p in passes)


def _not_the_next(rows: int) -> RuntimeError:
    return RuntimeError(
        f"the model got {rows} examples, which is not the loader's next micro-batch; where draws "
        "are split, train on every batch that the loader yields, empty ones too, in order"
    )


def _two_passes() -> RuntimeError:
    return RuntimeError(
        "two backward passes over the same examples in one step would count each of them twice; "
        "add the losses and call backward once. For the gradient by the model's input, use "
        "torch.autograd.grad"
    )


def _two_draws() -> RuntimeError:
    return RuntimeError(
        "one step summed two Poisson draws, which can hold an example twice; call "
        "optimizer.step() after every backward, and get a larger batch from the loader's "
        "batch_size with max_physical_batch_size"
    )
