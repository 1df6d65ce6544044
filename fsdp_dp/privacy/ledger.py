"""Matches the loop's backward passes to the loader's batches, and charges each step for them."""

import hashlib
import math
import warnings
from collections import Counter, deque
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.privacy.account import UNKNOWN_BATCHES, Account
from fsdp_dp.privacy.epochs import Epochs
from fsdp_dp.privacy.history import Gaussian, History
from fsdp_dp.privacy.plan import Plan


@dataclass(eq=False)
class Epoch:
    """One loop over the loader."""

    order: Any  # see `Sampler.choose_order`
    start: int = 0  # its first batch, if it was resumed
    paid_at: float = math.inf  # the noise multiplier at which its fixed batches are charged
    trained_on: bool = False
    exhausted: bool = False


@dataclass(frozen=True)
class MicroBatch:
    """Part `part` of `parts` of this rank's share of one draw."""

    epoch: Epoch
    draw: int  # its place in the epoch
    number: int  # see `Share`
    part: int
    parts: int
    size: int


class Tally(NamedTuple):
    """Counts for one step, which are summed over the ranks."""

    unknown: int  # ranks whose batches were not the loader's next
    passes: int
    plan: int  # a hash, as is the next: a sum that is not a multiple shows that ranks disagree
    batches: int


class Ledger:
    """Charges a step as sampled only if it used the loader's next draw, whole and once.

    Batches are recognised by their order and size. Whether a step is due depends on the order
    alone, which is the same on every rank.
    """

    def __init__(self, epochs: Epochs, account: Account, ranks: int) -> None:
        self.epochs, self.account, self._ranks = epochs, account, ranks
        self.resume(None)

    def resume(self, epoch: Epoch | None) -> None:
        """Forget all batches and passes, and have the next loop continue `epoch`, if given."""
        self.unfinished = epoch
        self._waiting: deque[MicroBatch] = deque()  # handed out, not yet trained on
        self._passes: list[int] = []  # the sizes of the backward passes since the last `settle`
        self._calls: list[object] = []  # of those passes
        self._latest: MicroBatch | None = None  # of the latest step
        self._begin_step()

    @property
    def mid_draw(self) -> bool:
        return bool(self._open)

    @property
    def mid_step(self) -> bool:
        """Whether a backward has run since the last update."""
        return bool(self._open or self._passes)

    def bookmark(self) -> tuple[int, Epoch | None]:
        """Return the draw, and the epoch if one is under way, at which a resumed run goes on."""
        draws, latest = self.account.draws, self._latest
        ahead = [b.number for b in self._waiting if b.epoch.trained_on or not b.epoch.exhausted]
        if self.epochs.sample_rate is not None and ahead:
            # A batch that was read ahead is drawn again, unless another loader has drawn since.
            in_turn = len(set(ahead)) == draws - ahead[0]
            draws = max(ahead[0], self.account.first_fresh_draw) if in_turn else draws
        if latest is None:
            return draws, self.unfinished
        if latest.draw + 1 == self.epochs.batches:
            return draws, None
        return draws, Epoch(latest.epoch.order, latest.draw + 1, latest.epoch.paid_at)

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
        self._begin_step()
        return True

    def note_pass(self, examples: int, calls: list[object]) -> None:
        """Note a backward pass over this many examples, which were all in each of the calls.

        Calls on the very same tensors are equal.
        """
        if len(calls) > 1 and self._waiting and 0 < examples * len(calls) == self._waiting[0].size:
            raise UnsupportedModelError(
                f"one loss depends on {len(calls)} calls of the model that each hold a part of the "
                "batch; give each call all examples in the same order, or call backward once per "
                "call"
            )
        if examples and any(call in self._calls for call in calls):
            raise _two_passes()
        self._calls += calls
        self._passes.append(examples)

    def settle(self, plan: Plan) -> Tally | None:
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
        self._passes, self._calls = [], []
        if used is not None and used[-1].part + 1 < used[-1].parts:
            return None
        sampled = self.epochs.sample_rate is not None
        unknown = used is None or (sampled and used[0].number < self.account.first_fresh_draw)
        return Tally(
            unknown=int(unknown),
            passes=self._passes_in_step,
            plan=self._hash(f"{plan.noise_multiplier:.6g} {plan.max_grad_norm:.6g}"),
            batches=self._hash(repr([(b.number, 0 if sampled else b.draw) for b in self._open])),
        )

    def charge(self, plan: Plan, bound: float, own: Tally, total: Tally) -> None:
        """Charge the step, or raise if it must not be released.

        If its batch was not the loader's on one rank, all ranks count it so.
        """
        used, sigma, rate = self._open, plan.noise_multiplier, plan.sample_rate
        self._begin_step()
        self._refuse_disagreement(own, total)
        unpaid: set[Epoch] = set()
        if total.unknown:
            # Nothing is known of these batches, except that each is taken to hold an example once.
            sampler, rate = "unknown", None
            cost: History = {Gaussian(sigma, 1.0): total.passes**2}
        elif rate is not None:
            sampler, cost = "poisson", {Gaussian(sigma, rate): 1}
        else:
            # These batches have one size, so the step may as well have used any that is waiting.
            unpaid = {b.epoch for b in (*used, *self._waiting) if sigma < b.epoch.paid_at}
            sampler, cost = "fixed", self._cost_of_fixed_batches(used, unpaid, sigma)
        settings = {"sample_rate": rate, "noise_multiplier": sigma, "max_grad_norm": bound}
        self.account.charge(cost, {"sampler": sampler, **settings})
        for epoch in unpaid:
            epoch.paid_at = sigma
        if total.unknown:
            self.account.caveats.add(UNKNOWN_BATCHES)
        self.account.epochs += len({b.epoch for b in used if b.draw + 1 == self.epochs.batches})
        self._latest = used[-1] if used else self._latest

    def _begin_step(self) -> None:
        self._open: list[MicroBatch] = []  # summed since the last step
        self._passes_in_step = 0
        self._calls = []

    def _hash(self, text: str) -> int:
        """Return a hash of `text` and the step's number, whose sum over the ranks fp32 holds."""
        digest = hashlib.sha256(f"{self.account.steps} {text}".encode()).digest()
        return int.from_bytes(digest[:8]) % (2**24 // self._ranks)

    def _refuse_disagreement(self, own: Tally, total: Tally) -> None:
        if total.plan != self._ranks * own.plan:
            raise RuntimeError(
                "the ranks disagree about the noise multiplier, the bound or the number of steps "
                "so far; step every scheduler, and load every checkpoint, on all ranks"
            )
        if total.batches != self._ranks * own.batches and not total.unknown:
            raise RuntimeError(
                "the ranks trained on different draws, which can hold an example twice; read the "
                "loader, and call sampler.set_epoch, alike on all ranks"
            )

    def _match(self, passes: list[int]) -> list[MicroBatch] | None:
        first = [self._waiting[i] for i in range(min(len(passes) or 1, len(self._waiting)))]
        if passes and [b.size for b in first] == passes:
            return first
        # The loop may cut a batch into pieces of its own, or skip the backward of an empty one.
        if first and first[0].size == sum(passes):
            return first[:1]
        return None

    def _check_one_draw(self, used: list[MicroBatch]) -> None:
        if self.epochs.sample_rate is not None and len({b.number for b in used}) > 1:
            raise _two_draws()

    def _settle_unknown(self, passes: list[int]) -> None:
        if not passes:
            raise RuntimeError(
                "optimizer.step() has no new gradients to apply; call loss.backward() on the "
                "model's output before each step"
            )
        sizes = [b.size for b in self._waiting]
        if len(passes) > 1 and sizes and sum(passes) > sizes[0]:
            if self.epochs.sample_rate is not None and sum(passes) in accumulate(sizes):
                raise _two_draws()
            if sizes[0] and sum(passes) % sizes[0] == 0:
                raise _two_passes()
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

    def _cost_of_fixed_batches(
        self, used: list[MicroBatch], unpaid: set[Epoch], sigma: float
    ) -> History:
        # The worst-placed example may be in any batch, so the step with the least noise so far
        # pays for the whole epoch.
        cost = Counter({Gaussian(sigma, 1.0): self.epochs.cost * len(unpaid)})
        for epoch in unpaid:
            if epoch.paid_at < math.inf:
                cost[Gaussian(epoch.paid_at, 1.0)] -= self.epochs.cost
        # Copies that the epochs' cost takes to be apart can meet when a step sums several batches.
        epochs, last = len({b.epoch for b in used}), self.epochs.batches - 1
        if epochs > 1 or (last and {0, last} <= {b.draw for b in used}):
            met = (self.epochs.copies * epochs) ** 2
            cost[Gaussian(sigma, 1.0)] += met - self.epochs.cost * epochs
        return {step: count for step, count in cost.items() if count}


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
