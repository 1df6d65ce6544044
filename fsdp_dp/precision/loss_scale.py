"""The loss scale for fp16, and how a noised count of overflows moves it."""

import logging
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fsdp_dp import check
from fsdp_dp.precision.setting import Precision

FORMAT_VERSION = 1  # of `state`

_LOG = logging.getLogger("fsdp_dp")


@dataclass(kw_only=True)
class LossScale:
    """A scale that depends on the data only through the counts that `observe` gets."""

    value: float
    dynamic: bool = True
    growth: float = 2.0
    backoff: float = 0.5
    interval: int = 2000  # steps with no sign of overflow before the scale grows
    lowest: float = 1.0
    highest: float = 2.0**64
    logged: bool = False
    calm_steps: int = 0
    evidence: float = 0.0  # of overflow: the running excess of the counts

    @classmethod
    def of(cls, setting: Precision) -> "LossScale | None":
        factor, logged = setting.loss_scaling_factor, setting.log_loss_scale
        if not isinstance(factor, str):
            return None if factor is None else cls(value=factor, dynamic=False, logged=logged)
        return cls(
            value=setting.initial_loss_scale,
            interval=setting.steps_per_increase,
            lowest=setting.min_loss_scale,
            highest=setting.max_loss_scale,
            logged=logged,
        )

    def observe(self, count: float, std: float) -> None:
        """Take in one step's count of overflowed examples, which has noise of this `std`.

        This is a cumulative-sum test. It lets `std` / 2 examples a step pass, and noise alone sets
        it off about once in twenty growth intervals. With no noise, any overflow sets it off.
        """
        self.evidence = max(0.0, self.evidence + count - std / 2)
        self.calm_steps += 1
        if self.evidence > std * math.log(3 * max(self.interval, 10)):
            self.value = max(self.value * self.backoff, self.lowest)
            self.evidence, self.calm_steps = 0.0, 0
        elif self.calm_steps >= self.interval:
            self.value, self.calm_steps = min(self.value * self.growth, self.highest), 0

    def log(self, step: int) -> None:
        if self.logged:  # as a warning, which shows without any set-up of logging
            _LOG.warning("step %d: loss scale %g", step, self.value)

    def state(self) -> dict[str, Any]:
        """Return what changes during a run, under the keys of `torch.amp.GradScaler`."""
        own = {"version": FORMAT_VERSION, "evidence": self.evidence}
        return {"scale": self.value, "_growth_tracker": self.calm_steps, **own}

    def load(self, state: Mapping[str, Any] | None) -> None:
        if not state:
            warnings.warn(
                f"The checkpoint holds no loss scale, so it starts at {self.value:g}.", stacklevel=3
            )
            return
        if state.get("version", FORMAT_VERSION) > FORMAT_VERSION:
            raise ValueError(
                f"the saved loss scale has format version {state['version']}; upgrade fsdp_dp"
            )
        value = check.positive("the saved loss scale", state.get("scale"))
        if self.dynamic:
            self.value = min(value, self.highest)
            self.lowest = min(self.lowest, self.value)
            self.calm_steps = int(state.get("_growth_tracker", 0))
            self.evidence = float(state.get("evidence", 0.0))
