"""Charges each step for the batches that it used."""

import hashlib
import logging
import math
import warnings
from collections import Counter
from typing import NamedTuple

from fsdp_dp.privacy.accounting.account import CYCLIC, DROPPED, UNCHECKED, UNKNOWN_BATCHES, Account
from fsdp_dp.privacy.accounting.budget import Budget
from fsdp_dp.privacy.accounting.cycles import Cycles
from fsdp_dp.privacy.accounting.history import Gaussian, History
from fsdp_dp.privacy.accounting.target import Target
from fsdp_dp.privacy.plan import Plan
from fsdp_dp.privacy.sampling.batches import Epoch, MicroBatch
from fsdp_dp.privacy.sampling.epochs import Epochs
from fsdp_dp.privacy.sampling.lengths import Lengths
from fsdp_dp.privacy.sampling.matching import Matcher, Step

_GAPS = (
    "fsdp_dp could not check all of this loop, so ε holds only if each record's gradient is its "
    "own, and the privacy record says so. To have it checked, tokenize, pad and augment in the "
    "data set or the collate function, return tensors with a row for each record, and keep to "
    "torch operations on the whole batch in the loop. Or test the step with fsdp_dp.verify."
)


class Tally(NamedTuple):
    """Counts for one step, which are summed over the ranks."""

    unknown: int  # ranks whose batches were not the loader's next
    copies: int  # see `Step`
    faults: int  # ranks whose loop is refused
    unchecked: int  # ranks whose loop or loss could not be checked
    dropped: int  # ranks that have dropped examples after an error
    plan: int  # a hash, as is the next: a sum that is not a multiple shows that ranks disagree
    batches: int


class Ledger:
    """Charges a step as sampled only if it used the loader's next draw, whole and once.

    Unless it `follows` the batches, it knows them by their size, and says so in the account.
    """

    def __init__(
        self,
        epochs: Epochs,
        account: Account,
        ranks: int,
        max_size: int | None,
        lengths: Lengths | None,
        follows: bool,
    ) -> None:
        self.epochs, self.account, self._ranks, self.follows = epochs, account, ranks, follows
        self.lengths = lengths
        self.target: Target | None = None
        self.limit_batches(max_size)
        self.resume(None)

    def limit_batches(self, max_size: int | None) -> None:
        """Set the most examples that the loader gives a rank at once."""
        users = self.epochs.users
        if users and max_size and max_size < users.cap:
            raise ValueError(
                "max_physical_batch_size must be at least max_records_per_user, as a person's "
                "examples are clipped together"
            )
        self.max_size = max_size
        self.max_units = max_size and max_size // (users.cap if users else 1)

    @property
    def max_tokens(self) -> int | None:
        return None if self.lengths is None else self.lengths.max_tokens

    @property
    def cuts_draws(self) -> bool:
        """Whether a draw's number of micro-batches depends on what was drawn."""
        return bool(self.max_size or self.max_tokens)

    def resume(self, epoch: Epoch | None) -> None:
        """Forget all batches and passes, and have the next loop continue `epoch`, if given."""
        self.unfinished = epoch
        self.matcher = Matcher(sampled=self.epochs.sample_rate is not None)
        self._latest: MicroBatch | None = None  # of the latest step
        bands = self.epochs.bands
        self._cycles = Cycles(bands, self.epochs.rate_in_group) if bands > 1 else None

    @property
    def mid_draw(self) -> bool:
        return bool(self.matcher.open)

    def resume_point(self) -> tuple[int, Epoch | None]:
        """Return the draw, and the epoch if one is under way, at which a resumed run goes on."""
        draws, latest, matcher = self.account.draws, self._latest, self.matcher
        unused = [*matcher.open, *matcher.waiting]
        ahead = [b.number for b in unused if b.epoch.trained_on or not b.epoch.closed]
        if self.epochs.sample_rate is not None and ahead:
            # A batch that was read ahead is drawn again, unless another loader has drawn since.
            in_turn = len(set(ahead)) == draws - ahead[0]
            draws = max(ahead[0], self.account.first_fresh_draw) if in_turn else draws
        if latest is None:
            return draws, self.unfinished
        if latest.draw + 1 == self.epochs.batches:
            return draws, None
        # A batch that seems to wait may be the one that was trained on, after one was skipped.
        in_doubt = not matcher.certain and any(b.epoch is latest.epoch for b in matcher.waiting)
        paid_at = math.inf if in_doubt else latest.epoch.paid_at
        return draws, Epoch(latest.epoch.order, latest.draw + 1, paid_at)

    def price_of_the_rest(self, sigma: float, steps: int) -> Counter[Gaussian]:
        """Return no less than so many further steps will be charged, after a resume."""
        if self.epochs.sample_rate is None and (epoch := self.unfinished) is not None:
            paid = self.epochs.batches if sigma >= epoch.paid_at else 0
            steps = max(epoch.start + steps - paid, 0)
        return self.epochs.price(sigma, steps)

    def hold_to(self, target: Budget, price: History, steps: int) -> None:
        """Keep the next `steps` steps within `target`, which `price` was found to meet."""
        self.target = Target(target, self.account, price, steps)

    def tally(self, step: Step, plan: Plan) -> Tally:
        """Return this rank's counts. The caller must sum those of all ranks, and `charge` them."""
        sampled = self.epochs.sample_rate is not None
        stale = sampled and any(b.number < self.account.first_fresh_draw for b in step.batches)
        # An adapted bound comes from noise, which processors may round differently.
        bound = "adaptive" if plan.adaptive else f"{plan.max_grad_norm:.6g}"
        draws = dict.fromkeys((b.number, 0 if sampled else b.draw) for b in step.batches)
        return Tally(
            unknown=int(stale or step.doubt is not None),
            copies=step.copies,
            faults=int(step.fault is not None),
            unchecked=int(step.unchecked is not None or step.has_gaps),
            dropped=int(step.dropped),
            plan=self._hash(f"{plan.noise_multiplier:.6g} {bound}"),
            batches=self._hash(repr(list(draws))),
        )

    def continues_cycle(self, step: Step, total: Tally) -> bool:
        """With bands, tell before each `charge` whether the noise may build on the last step's."""
        assert self._cycles is not None
        is_a_draw = not (total.unknown or total.dropped)
        continues = self._cycles.begin(step.batches[0].number if is_a_draw else None)
        if self._cycles.interrupted and is_a_draw:
            warnings.warn(
                "This step's draw does not follow the last step's, so its noise cancels none of "
                "the earlier noise, and a new cycle of bands is charged. Train on each draw in "
                "turn, and do not leave a loop that has read ahead.",
                stacklevel=5,
            )
        return continues

    def charge(self, step: Step, plan: Plan, total: Tally) -> None:
        """Charge the step, or raise if it must not be released.

        If its batch was not the loader's on one rank, all ranks count it so.
        """
        used, sigma, rate = step.batches, plan.noise_multiplier, plan.sample_rate
        self._refuse_disagreement(self.tally(step, plan), total)
        unpaid: set[Epoch] = set()
        if total.unknown:
            sampler, rate = "unknown", None
            cost: History = {Gaussian(sigma, 1.0): total.copies**2}
        elif rate is not None and total.dropped:
            sampler, rate, cost = "unknown", None, {Gaussian(sigma, 1.0): 1}
        elif self._cycles is not None:
            sampler, cost = CYCLIC, self._cycles.cost(sigma)
        elif rate is not None:
            sampler, cost = "poisson", {Gaussian(sigma, rate): 1}
        else:
            # These batches have one size, so the step may as well have used any that is waiting.
            unpaid = {b.epoch for b in (*used, *self.matcher.waiting) if sigma < b.epoch.paid_at}
            sampler, cost = "fixed", self._cost_of_fixed_batches(used, unpaid, sigma)
        settings = {
            "sample_rate": rate,
            "noise_multiplier": sigma,
            "max_grad_norm": plan.max_grad_norm,
            "bands": self.epochs.bands,
            "units": self.epochs.data_size,
        }
        users = self.epochs.users
        unit = {"unit": "user" if users else "record", "max_records_per_user": users and users.cap}
        if self.target is not None:
            self.target.admit(cost)
        self.account.charge(cost, {"sampler": sampler, **settings, **unit})
        if self.target is not None:
            self.target.count_step()
        for epoch in unpaid:
            epoch.paid_at = sigma
        if self._cycles is not None and sampler == CYCLIC:
            self._cycles.advance(used[0].number, sigma)
        if total.unknown:
            self.account.caveats.add(UNKNOWN_BATCHES)
        if total.dropped:
            self.account.caveats.add(DROPPED)
        if total.unchecked or not self.follows:
            self.account.caveats.add(UNCHECKED)
        self.account.epochs += len({b.epoch for b in used if b.draw + 1 == self.epochs.batches})
        self.matcher.realign(known=not total.unknown)
        self._latest = used[-1] if used else self._latest
        self.unfinished = None  # an older loop has gone on instead

    def warn_of(self, step: Step, plan: Plan, total: Tally) -> None:
        """Say at once what weakens the guarantee, or differs from Opacus, in a step."""
        messages = []
        if step.unchecked and UNCHECKED not in self.account.caveats:
            messages.append(step.unchecked)
        if total.dropped:
            price = " So this step is charged with no amplification." if plan.sample_rate else ""
            messages.append(
                "A forward or backward has raised and was not retried, so its examples are "
                f"dropped. Whether that happens may depend on the data.{price} Retry the batch, "
                "whole or in pieces, or lower max_physical_batch_size."
            )
        if step.has_gaps and not messages and UNCHECKED not in self.account.caveats:
            logging.getLogger("fsdp_dp").warning(_GAPS)  # no warning, as the loop may be sound
        if total.unknown:
            messages.append(
                "This step is charged with no amplification, which costs far more ε, as "
                f"{step.doubt or 'its batch was not the next of the loader on every rank'}. Step "
                "once on each batch of the private loader, whole and in turn, empty ones too. "
                "Train on public data under engine.non_private()."
            )
        elif plan.loss_reduction == "mean" and len({(b.epoch, b.draw) for b in step.batches}) > 1:
            messages.append(
                "One step sums several batches, and divides by the size of one, where Opacus takes "
                "their mean. For a larger batch, raise the loader's batch_size and set "
                "max_physical_batch_size."
            )
        for message in messages:
            warnings.warn(message, stacklevel=5)

    def _hash(self, text: str) -> int:
        """Return a hash of `text` and the step's number, which can be summed over the ranks."""
        digest = hashlib.sha256(f"{self.account.steps} {text}".encode()).digest()
        return int.from_bytes(digest[:8]) % (2**24 // self._ranks)

    def _refuse_disagreement(self, own: Tally, total: Tally) -> None:
        if total.plan != self._ranks * own.plan:
            raise RuntimeError(
                "the ranks disagree about the noise multiplier, the bound or the number of steps "
                "so far; step every scheduler, and load every checkpoint, on all ranks"
            )
        if total.batches != self._ranks * own.batches and not total.unknown:
            raise _left_after_an_error() if total.dropped else different_draws()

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


def _left_after_an_error() -> RuntimeError:
    return RuntimeError(
        "only some ranks went on to the next draw after a forward or backward had raised, and two "
        "draws can hold an example twice; retry the batch, or call optimizer.step() all the same"
    )


def different_draws() -> RuntimeError:
    return RuntimeError(
        "the ranks trained on different draws, which can hold an example twice; read the "
        "loader, and call sampler.set_epoch, alike on all ranks"
    )
