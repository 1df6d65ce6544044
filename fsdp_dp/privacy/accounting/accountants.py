"""From the steps that ran to ε, and from a target ε to a noise multiplier."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr

from fsdp_dp.privacy.accounting import loss_distribution, renyi
from fsdp_dp.privacy.accounting.history import Gaussian, History, condensed

ACCOUNTANTS = ("prv", "rdp", "gdp")

_LEAST_SIGMA, _MOST_SIGMA = 1e-3, 1e12  # that a target can get

_APPROXIMATE = (
    "The 'gdp' accountant's ε is an approximation, and can be below the true one. Publish that of "
    "'prv' or 'rdp'."
)
_LOOSE = "This ε is a valid bound, but may be looser than usual: {}."


class Epsilon(NamedTuple):
    value: float
    remark: str | None = None  # why it is loose, or no bound


def epsilon(history: History, delta: float, accountant: str) -> Epsilon:
    """Return ε at `delta`, which is never negative. Except for "gdp" it is an upper bound."""
    remark = _APPROXIMATE if accountant == "gdp" else None
    if any(count and step.sigma < 1e-100 for step, count in history.items()):
        return Epsilon(math.inf, remark)
    history, rounded = condensed(history)
    if not history:
        return Epsilon(0.0, remark)
    if rounded and remark is None:
        remark = _LOOSE.format("the schedule has many noise multipliers, which are rounded down")
    with np.errstate(all="ignore"):
        if accountant == "rdp":
            return Epsilon(renyi.epsilon(history, delta), remark)
        if accountant == "gdp" or all(step.rate == 1 for step in history):
            return Epsilon(_gaussian_epsilon(_central_limit(history), delta), remark)
        tight, fine = loss_distribution.epsilon(history, delta)
        if not tight <= (loose := renyi.epsilon(history, delta)):
            return Epsilon(loose, _LOOSE.format("it is the Rényi bound, as 'prv' gave none lower"))
    coarse = _LOOSE.format("to stay within memory, it was computed on a coarse grid")
    return Epsilon(tight, remark if fine or not tight else coarse)


def calibrate(
    target: float, delta: float, accountant: str, history_at: Callable[[float], History]
) -> float:
    """Return a σ whose history has an ε within 1% under `target`, and never over it.

    Where steps are so few and so rarely sampled that any noise will do, ε stays further under.
    """
    low, high = 0.0, math.inf  # too little noise, and enough
    sigma, slope, last = 1.0, -1.5, None
    while high - low > 1e-6 * low and high > _LEAST_SIGMA:
        found = epsilon(history_at(sigma), delta, accountant).value
        if 0.998 * target <= found <= target:
            return sigma
        low, high = (sigma, high) if found > target else (low, sigma)
        if low > _MOST_SIGMA:
            raise ValueError(f"no noise multiplier reaches target_epsilon = {target}; raise it")
        # log ε is nearly linear in log σ: follow secants, and halve where they do not help.
        x, y = math.log(sigma), math.log(max(found, 1e-9) / (0.999 * target))
        stalled = last is not None and abs(y) > abs(last[1]) / 2 and low > 0 and high < math.inf
        if last is not None:
            slope = min((y - last[1]) / (x - last[0]), -0.01)
        sigma, last = math.exp(x - max(-2.0, min(2.0, y / slope))), (x, y)
        if stalled or not low < sigma < high:
            sigma = (low + high) / 2 if high < math.inf else 2 * low
    return high


def calibrate_the_rest(
    target: float,
    delta: float,
    accountant: str,
    history: Counter[Gaussian],
    price: Callable[[float], Counter[Gaussian]],
) -> float:
    """Like `calibrate`, for steps of this `price` that come after those in `history`."""
    if (spent := epsilon(history, delta, accountant).value) >= target:
        raise ValueError(
            f"this engine has already spent ε = {spent:.4g}, so target_epsilon = {target} "
            "leaves nothing; raise the target"
        )
    return calibrate(target, delta, accountant, lambda sigma: history + price(sigma))


def _central_limit(history: History) -> float:
    """Return the sensitivity, in σ, of the one Gaussian mechanism that many sampled steps near."""
    return math.sqrt(
        sum(
            count * (sigma**-2 if rate == 1 else rate * rate * float(np.expm1(sigma**-2)))
            for (sigma, rate), count in history.items()
        )
    )


def _gaussian_epsilon(mu: float, delta: float) -> float:
    """Return the exact ε, rounded up, of one Gaussian mechanism whose sensitivity is `mu` σ."""

    def holds(epsilon: float) -> bool:
        second = math.exp(min(0.0, epsilon + log_ndtr(-mu / 2 - epsilon / mu)))
        return ndtr(mu / 2 - epsilon / mu) - second <= delta

    if mu == 0 or holds(0.0):
        return 0.0
    low, high = 0.0, mu * mu / 2 + mu * math.sqrt(-2 * math.log(delta))
    if not mu < 1e5:  # `holds` would lose its digits
        return high
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
