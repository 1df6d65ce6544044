"""From the steps that ran to ε, and from a target ε to a noise multiplier."""

import copy
import logging
import math
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from fsdp_dp.privacy.plan import choice

# (noise multiplier, sampling rate, steps), as Opacus' accountants take it.
_History = list[tuple[float, float, int]]

_RDP_ORDERS = [1 + n / 10 for n in range(1, 100)] + list(range(11, 64)) + [96, 128, 256, 512, 1024]
_MAX_PRV_GRID = 2**22


class Accountant:
    """The record of what was spent, over all `make_private` calls of one engine."""

    def __init__(self, kind: str) -> None:
        self.kind = choice("accountant", kind, ("prv", "rdp"))
        self.unknown_steps = 0  # steps on batches that were not the loader's
        self._sampled: Counter[tuple[float, float]] = Counter()
        self._mu_squared = 0.0  # unsampled Gaussian steps compose into one, of this (Δ / σ)²

    def charge_sampled(self, sigma: float, rate: float, steps: int = 1) -> None:
        """Charge steps that each hold every example independently with probability `rate`."""
        if rate == 1 or sigma == 0:
            self.charge_unsampled(sigma, steps)
        else:
            self._sampled[sigma, rate] += steps

    def charge_unsampled(self, sigma: float, cost: int) -> None:
        """Charge steps with no amplification. One with k copies of an example costs k²."""
        if cost:
            self._mu_squared += cost / sigma**2 if sigma else math.inf

    def epsilon(self, delta: float) -> float:
        """Return an upper bound on ε at `delta` for all that was charged."""
        if self._mu_squared == math.inf:
            return math.inf
        if not self._sampled and not self._mu_squared:
            return 0.0
        if not self._sampled and self.kind == "prv":
            return _gaussian_epsilon(math.sqrt(self._mu_squared), delta)
        history = [(sigma, rate, steps) for (sigma, rate), steps in self._sampled.items()]
        if self._mu_squared:
            history.append((self._mu_squared**-0.5, 1.0, 1))
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")  # Opacus remarks on its orders; any order is valid
            bound = _rdp_epsilon(history, delta)
            if self.kind == "prv":
                bound = min(bound, _prv_epsilon(history, delta, bound))
        return max(bound, 0.0)

    def calibrate(
        self, target: float, delta: float, charge: Callable[["Accountant", float], None]
    ) -> float:
        """Return a σ at which `charge` brings the total ε to within 1% under `target`."""
        if (spent := self.epsilon(delta)) >= target:
            raise ValueError(
                f"this engine has already spent ε = {spent:.4g}, so target_epsilon = {target} "
                "leaves nothing; raise the target"
            )

        def total(sigma: float) -> float:
            trial = copy.deepcopy(self)
            charge(trial, sigma)
            return trial.epsilon(delta)

        return _search(total, target)


def _search(epsilon_at: Callable[[float], float], target: float) -> float:
    """Return a σ whose ε is just under `target`. Only a σ that was seen to meet it is returned."""
    low, high = 0.0, math.inf  # too little noise, and enough
    sigma, slope, last = 1.0, -1.5, None
    while high - low > 1e-6 * low:
        epsilon = epsilon_at(sigma)
        if 0.995 * target <= epsilon <= target:
            return sigma
        low, high = (sigma, high) if epsilon > target else (low, sigma)
        if low > 2**20:
            raise ValueError(f"no noise multiplier reaches target_epsilon = {target}; raise it")
        # An evaluation takes about a second, and log ε is nearly linear in log σ: follow secants.
        x, y = math.log(sigma), math.log(max(epsilon, 1e-9) / (0.9975 * target))
        if last is not None:
            slope = min((y - last[1]) / (x - last[0]), -0.01)
        sigma, last = math.exp(x - max(-2.0, min(2.0, y / slope))), (x, y)
        if not low < sigma < high:
            sigma = (low + high) / 2 if high < math.inf else 2 * low
    return high


def _gaussian_epsilon(mu: float, delta: float) -> float:
    """Return the exact ε, rounded up, of one Gaussian mechanism whose sensitivity is `mu` σ."""
    from scipy.special import log_ndtr, ndtr

    def holds(epsilon: float) -> bool:
        second = math.exp(min(0.0, epsilon + log_ndtr(-mu / 2 - epsilon / mu)))
        return ndtr(mu / 2 - epsilon / mu) - second <= delta

    if holds(0.0):
        return 0.0
    low, high = 0.0, mu * mu / 2 + mu * math.sqrt(-2 * math.log(delta))
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _opacus_accountant(kind: str, history: _History) -> Any:
    # Importing Opacus configures the root logger if that has no handler, which is the user's to do.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        from opacus.accountants import create_accountant
    finally:
        logging.root.removeHandler(placeholder)
    accountant = create_accountant(kind)
    accountant.history = history
    return accountant


def _rdp_epsilon(history: _History, delta: float) -> float:
    return float(_opacus_accountant("rdp", history).get_epsilon(delta, alphas=_RDP_ORDERS))


def _prv_epsilon(history: _History, delta: float, rough: float) -> float:
    """Return the numerical upper bound, or infinity where it cannot be computed."""
    # Its grid has about span / error points. A larger error keeps it in memory, and stays a bound.
    steps = sum(count for _, _, count in history)
    span = 2 * (1.5 * rough + 3) * math.sqrt(steps * math.log(12000 / delta) / 2)
    error = max(0.01 * min(1.0, rough), span / _MAX_PRV_GRID)
    if not error < 1:  # Opacus' choice of domain is proven only below 1
        return math.inf
    try:
        epsilon = float(_opacus_accountant("prv", history).get_epsilon(delta, eps_error=error))
    except (RuntimeError, ValueError):  # δ is below its rounding error, or the grid is too coarse
        return math.inf
    return math.inf if math.isnan(epsilon) else epsilon
