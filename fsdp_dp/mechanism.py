"""One private model's mechanism: from clipped sums to noised gradients that are paid for."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from fsdp_dp.clipping.backward.scale import GradientScale
from fsdp_dp.clipping.clipper import Clipper
from fsdp_dp.clipping.forward.recorder import ForwardRecorder
from fsdp_dp.clipping.hooks import ModelHooks
from fsdp_dp.clipping.styles import ClippingStyle
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel.accumulator import Accumulator
from fsdp_dp.parallel.buckets import AddNoise
from fsdp_dp.precision.loss_scale import LossScale
from fsdp_dp.precision.setting import Precision
from fsdp_dp.privacy.accounting.ledger import Ledger, Tally, different_draws
from fsdp_dp.privacy.keys import Key
from fsdp_dp.privacy.noise.banded import BandedNoise
from fsdp_dp.privacy.noise.step_noise import Noise
from fsdp_dp.privacy.plan import Plan
from fsdp_dp.privacy.sampling.batches import Epoch
from fsdp_dp.privacy.sampling.matching import Step

# The mechanism that each private model has now. The model's hooks keep it alive.
_BY_MODEL: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Mechanism]]"
_BY_MODEL = weakref.WeakKeyDictionary()


class Mechanism:
    """Leaves no gradient in the model that was not noised and charged.

    It replaces the model's earlier one, and goes on with that one's loss scale. `plan` is always
    that of the coming step: a schedule, or adaptive clipping, replaces it.
    """

    def __init__(
        self,
        recorder: ForwardRecorder,
        plan: Plan,
        style: ClippingStyle,
        precision: Precision,
        ledger: Ledger,
        noise_key: Key,
        plain_loss: bool,
    ) -> None:
        self.layout, self.plan, self.ledger, model = recorder.layout, plan, ledger, recorder.model
        self._first_plan, self._style, self._noise_key = plan, style, noise_key
        self._accumulator = Accumulator(self.layout, precision, plan.batch_size)
        self._banded = BandedNoise(plan.coefficients) if len(plan.coefficients) > 1 else None
        self.loss_scale = LossScale.of(precision)
        self._scalers_counts: list[tuple[float, float]] | None = None
        recorder.own_losses.mean = plan.loss_reduction == "mean"
        scale = GradientScale(plan, self.loss_scale, plain_loss)
        self.clipper = Clipper(recorder, style, scale, self._accumulator, ledger)
        self.hooks = ModelHooks(recorder, self.clipper, owner=self)
        self._accumulator.clear_gradients()
        if (earlier := mechanism_of(model)) is not None:
            earlier.retire()
            if earlier.loss_scale and self.loss_scale:
                self.loss_scale.load(earlier.loss_scale.state())
        _BY_MODEL[model] = weakref.ref(self)

    def retire(self) -> None:
        """Take the hooks off the model."""
        self.hooks.detach()
        del _BY_MODEL[self.hooks.recorder.model]

    def compile_blocks(self, **options: Any) -> None:
        """Train as after `torch.compile(model, **options)`, and leave evaluation eager."""
        self.hooks.recorder.regions.compile_blocks(options)

    def set_noise_multiplier(self, sigma: float) -> None:
        if sigma != self.plan.noise_multiplier and self.ledger.mid_draw:
            raise changed_mid_draw("noise_multiplier")
        self.plan = dataclasses.replace(self.plan, noise_multiplier=sigma)

    def set_bound(self, bound: float) -> None:
        if bound == self.plan.max_grad_norm:
            return
        if self.ledger.mid_draw:
            raise changed_mid_draw("max_grad_norm")
        if self.ledger.matcher.mid_step:
            raise RuntimeError(
                "max_grad_norm changed after the gradients were clipped, so the noise would not "
                "fit them; change it after optimizer.step()"
            )
        self._style.rescale(bound)
        self.plan = dataclasses.replace(self.plan, max_grad_norm=bound)

    @contextlib.contextmanager
    def counting_overflows(self, counts: list[tuple[float, float]]) -> Iterator[None]:
        """Have each update append its noised count of overflows, and that noise's deviation."""
        self._scalers_counts = counts
        try:
            yield
        finally:
            self._scalers_counts = None

    def step(self) -> bool:
        """Write the noised gradients and return True, unless the draw has further micro-batches."""
        self.clipper.recovery.notice_failure()
        self.clipper.drop_passes_before(None)
        self.clipper.drop_abandoned_draw()
        self._require_equal_parts()
        if (step := self.ledger.matcher.settle()) is None:
            self.clipper.settle()
            self.clipper.loop.end_step()
            return False
        try:
            self._release(step)
        except BaseException:
            self._discard()
            raise
        finally:
            self.hooks.recorder.schedule.step += 1
            self.clipper.loop.end_step()
        return True

    def schedule_state(self) -> dict[str, tuple[float, float]]:
        """Return the first and the current value of what a schedule, or adaptation, changes."""
        first = self._first_plan
        return {
            "noise_multiplier": (first.noise_multiplier, self.plan.noise_multiplier),
            "max_grad_norm": (first.max_grad_norm, self.plan.max_grad_norm),
        }

    def resume(self, schedule: Mapping[str, Any], epoch: Epoch | None) -> None:
        """Drop the step that is under way. Go on with `schedule` where it began as this one did."""
        self.ledger.resume(epoch)
        self._discard()
        setters = {"noise_multiplier": self.set_noise_multiplier, "max_grad_norm": self.set_bound}
        for name, (first, _) in self.schedule_state().items():
            if schedule[name][0] == first:
                setters[name](schedule[name][1])

    def _release(self, step: Step) -> None:
        scalers_counts, plan, scale = self._scalers_counts, self.plan, self.loss_scale
        tally, overflows, votes = self._sum_counts(step)
        self.layout.reshard()
        if tally.faults:
            raise UnsupportedModelError(self.layout.ranks.first_text(step.fault))
        self.ledger.warn_of(step, plan, tally)
        self._accumulator.clear_gradients()
        counted = scalers_counts is not None or (scale is not None and scale.dynamic)
        std = plan.gradient_noise_multiplier(counted) * plan.max_grad_norm
        add_noise: AddNoise
        if self._banded is None:
            noise = Noise(self._noise_key, self.ledger.account.steps, std)
            add_noise = noise.add_
        else:
            noise = Noise(self._noise_key, self.ledger.account.steps, 1.0)
            trainable = [piece.parameter.requires_grad for piece in self.layout.slices]
            self._banded.begin_step(self.ledger.continues_cycle(step, tally), trainable)
            add_noise = functools.partial(self._banded.add_, noise, std)
        self._accumulator.release(add_noise, plan.divisor, plan.max_grad_norm)
        self.ledger.charge(step, plan, tally)
        if (sigma := plan.count_noise_multiplier) is not None:
            noised = noise.noised_count("votes", votes, sigma / 2)  # a vote is ±½
            self._style.adapt(noised / plan.batch_size)
            self.plan = dataclasses.replace(plan, max_grad_norm=self._style.bound)
        if scale is not None:
            scale.log(self.ledger.account.steps)
        if counted:
            std = plan.overflow_noise_multiplier
            count = noise.noised_count("overflows", overflows, std), std
            if scalers_counts is not None:
                scalers_counts.append(count)
            if scale is not None and scale.dynamic:
                scale.observe(*count)
        self.clipper.dropped.end_step(scaled=counted)

    def _sum_counts(self, step: Step) -> tuple[Tally, float, float]:
        """Settle the last micro-batch. Return the tally, overflows and votes of all ranks.

        One message between the hosts carries those, and whether any has set examples aside.
        """
        clipper, ranks = self.clipper, self.layout.ranks
        incomplete, own = clipper.is_incomplete(), self.ledger.tally(step, self.plan)
        totals = ranks.count_on_hosts(*own, incomplete, *self._counts_to_noise())
        tally, (anywhere, *counts) = Tally(*totals[: len(own)]), totals[len(own) :]
        clipper.settle(bool(anywhere))
        if anywhere:
            counts = ranks.count_on_hosts(*self._counts_to_noise())
        clipper.votes = 0.0
        return tally, counts[0], sum(counts[1:]) / 2

    def _counts_to_noise(self) -> list[int]:
        """Return this rank's overflows and, under adaptive clipping, its votes in halves."""
        overflows, votes = self.clipper.dropped.overflows_in_step, self.clipper.votes
        return [overflows, round(2 * votes)] if self.plan.adaptive else [overflows]

    def _require_equal_parts(self) -> None:
        """Raise if shards would run unequally many micro-batches, and so wait for each other."""
        ledger, ranks = self.ledger, self.layout.ranks
        if ledger.cuts_draws and ranks.shards.size > 1 and not ledger.mid_draw:
            parts = ledger.matcher.waiting[0].parts if ledger.matcher.waiting else 1
            if any(ranks.differs(parts.to_bytes(4))):
                raise different_draws()

    def _discard(self) -> None:
        self.clipper.discard()
        self._accumulator.clear_gradients()


def mechanism_of(model: nn.Module) -> Mechanism | None:
    return _BY_MODEL[model]() if model in _BY_MODEL else None


def reshard_models_with(parameters: Iterable[Tensor]) -> None:
    """Free what their private models have gathered, so that a forward sees a change to them."""
    own = set(map(id, parameters))
    for mechanism in filter(None, map(mechanism_of, list(_BY_MODEL))):
        if not own.isdisjoint(mechanism.layout.parameter_ids):
            mechanism.layout.reshard()


def changed_mid_draw(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} changed between two micro-batches of one draw. Their number depends on the data, "
        "so the schedule would too; write `if not optimizer.accumulating: scheduler.step()`"
    )
