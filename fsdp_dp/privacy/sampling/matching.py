"""Matches the loop's backward passes to the batches that the loader handed out.

Note [Recognising batches]
A loop moves and transforms a batch before the model gets it, so batches are known by their order
and size. A wrong Poisson draw soon shows by its size. Fixed batches all have one size, so they are
believed only while the loop reads little ahead, or the model gets the batch's very memory.

Whether a step is due depends on the order alone, which is the same on every rank.
"""

import math
import warnings
from collections import Counter, deque
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.identity import Identity
from fsdp_dp.privacy.sampling.row_order import Prints, prints_of, reordered

_MOST_AHEAD = 2  # batches; a framework and its user may each prefetch one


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
    identity: Identity = Identity((), ())
    rows: Prints | None = None  # if it has people


class Step(NamedTuple):
    """What this rank has summed for one update."""

    batches: list[MicroBatch]
    known: bool  # whether it is those batches, each once, and nothing else
    copies: int  # how many bounds one example is taken to add if not


class _Pass(NamedTuple):
    examples: int
    calls: list[Identity]  # the inputs of each call of the model that the loss depends on


class Matcher:
    """See Note [Recognising batches]."""

    def __init__(self, sampled: bool) -> None:
        self._sampled = sampled
        self.waiting: deque[MicroBatch] = deque()  # handed out, not yet trained on
        self.certain = False  # whether the last batch was shown to be the one it was taken for
        self._passes: list[_Pass] = []  # since the last `settle`
        self._earlier_calls: list[Identity] = []  # of the passes before those
        self._depths: Counter[int] = Counter()  # how far ahead the loop read, at known steps
        self._multiple: int | None = None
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

    def people_in(self, examples: int, inputs: Any) -> tuple[int, ...]:
        """Return the `people` of the batch that the coming pass is over, or raise if in doubt."""
        place = len(self._passes)
        if place < len(self.waiting) and (batch := self.waiting[place]).size == examples:
            rows = prints_of(inputs, examples)
            alike = [b for b in self.waiting if any(found in rows for found in b.rows or ())]
            known = place == len(self.waiting) - 1 or not examples or alike == [batch]
            if known and not reordered(batch.rows or [], rows):
                return batch.people
        raise RuntimeError(
            f"the engine cannot tell whose the model's {examples} examples are; with user_ids, "
            "train on every batch in turn, whole and with its rows in their order"
        )

    def note_pass(self, examples: int, calls: list[Identity]) -> None:
        """Note a backward pass over this many examples, which were all in each of the calls."""
        if examples and any(call in earlier.calls for earlier in self._passes for call in calls):
            raise _two_passes()
        if len(calls) > 1 and len(sources := {self._source(call) for call in calls} - {None}) > 1:
            raise UnsupportedModelError(
                f"one loss depends on {len(sources)} batches, whose examples would be clipped in "
                "pairs; call backward once for each batch"
            )
        self._passes.append(_Pass(examples, calls))

    def settle(self) -> Step | None:
        """Match the passes since the last call, and return the step if one is due."""
        passes, used = self._passes, self._match([p.examples for p in self._passes])
        if used is None:
            self._refuse_misuse(passes)
        elif self._sampled and len({b.number for b in (*self.open, *used)}) > 1:
            raise _two_draws()
        calls = [call for p in passes if p.examples for call in p.calls]
        repeated = any(call in self._earlier_calls for call in calls)
        self._passes, self._earlier_calls = [], calls
        self._copies += self._count_copies(passes, matched=used is not None)
        if used is None:
            self._pass_over()
            return self._end_step(known=False)
        for micro_batch in used:
            self.waiting.popleft()
            micro_batch.epoch.trained_on = True
        self.open += used
        self.certain = all(any(map(b.identity.shares_memory, calls)) for b in used)
        plausible = self._sampled or self.certain or len(self.waiting) <= _MOST_AHEAD
        self._doubted |= repeated or not plausible
        return None if used[-1].part + 1 < used[-1].parts else self._end_step(not self._doubted)

    def realign(self, known: bool) -> None:
        """After a step that was not `known` on all ranks, wait for as many draws as are usual."""
        if known:
            self._depths[len(self.waiting)] += 1
        elif self._sampled:
            usual = self._depths.most_common(1)[0][0] if self._depths else 0
            while len(self.waiting) > usual and self.waiting[0].parts == 1:
                self.waiting.popleft()

    def _begin_step(self) -> None:
        self.open: list[MicroBatch] = []  # summed since the last step
        self._copies, self._doubted = 0, False

    def _end_step(self, known: bool) -> Step:
        step = Step(self.open, known, self._copies)
        self._begin_step()
        return step

    def _source(self, call: Identity) -> int | None:
        """Return the place of the one waiting batch whose memory `call` got."""
        places = [i for i, b in enumerate(self.waiting) if b.identity.shares_memory(call)]
        return places[0] if len(places) == 1 else None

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

    def _refuse_misuse(self, passes: list[_Pass]) -> None:
        if not passes:
            raise RuntimeError(
                "optimizer.step() has no new gradients to apply; call loss.backward() on the "
                "model's output before each step"
            )
        size, total = self.waiting[0].size if self.waiting else 0, sum(p.examples for p in passes)
        if size and sum(p.examples * len(set(p.calls)) for p in passes) == size:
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
            raise RuntimeError(
                f"the model got {total} examples, which is not the loader's next micro-batch; "
                "where draws are split, train on every batch that the loader yields, empty ones "
                "too, in order"
            )

    def _count_copies(self, passes: list[_Pass], matched: bool) -> int:
        copies = len(passes)
        if len(self.waiting) > 1 and any(len(set(p.calls)) > 1 for p in passes):
            copies *= 2  # rows of two batches may have been clipped as one
        if not matched and self.waiting and self.waiting[0].size:
            # Step after step at k times the batch's size is k views of each example.
            multiple, rest = divmod(sum(p.examples for p in passes), self.waiting[0].size)
            multiple = 1 if rest else max(multiple, 1)
            copies *= multiple if self._multiple in (None, multiple) else 1
            self._multiple = multiple
        return copies

    def _pass_over(self) -> None:
        if len(self.waiting) > 1 and self.waiting[0].size == 0:
            warnings.warn(
                "The loop seems to skip empty batches, which makes its steps depend on the data "
                "and costs the amplification in ε. Train on an empty batch as on any other.",
                stacklevel=2,
            )
        if self.waiting and not self._sampled:
            self.waiting.popleft()


def _two_passes() -> RuntimeError:
    return RuntimeError(
        "two backward passes over the same examples in one step would count each of them twice; "
        "add the losses and call backward once"
    )


def _two_draws() -> RuntimeError:
    return RuntimeError(
        "one step summed two Poisson draws, which can hold an example twice; call "
        "optimizer.step() after every backward, and get a larger batch from the loader's "
        "batch_size with max_physical_batch_size"
    )
