"""From what a run released about its canaries to a lower bound on its ε.

Note [Auditing]
Each canary has coordinates of its own in the weights. Half of the canaries are in the data set. An
attack scores each by what the steps released in its coordinates, and calls it a member above a
threshold. Any (ε, δ)-private mechanism keeps

    true positive rate ≤ exp(ε) · false positive rate + δ,

so confidence bounds on the two rates give one on ε. They take the canaries to be independent, as
they are under the claimed mechanism, and assume nothing about the noise's shape.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq
from scipy.signal import lfilter
from scipy.special import expit, logsumexp
from scipy.stats import beta, binom


def lower_bound(
    members: np.ndarray,
    others: np.ndarray,
    *,
    sigma: float,
    rate: float,
    delta: float,
    confidence: float,
    coefficients: Sequence[float] = (1.0,),
    drawn: np.ndarray | None = None,
) -> float:
    """Return a number that the true ε at `delta` exceeds, with probability `confidence` or more.

    `members` and `others` hold the released sums, as (steps, canaries), in units of the bound.
    `sigma`, `rate` and the noise's `coefficients`, the claimed ones, only sharpen the attack.
    `drawn` marks the steps that each member was in. Give it only where the guarantee does not rest
    on that being secret, as when each group is drawn whole.
    """
    bands, steps = len(coefficients), len(members)
    in_group = min(bands * rate, 1.0)
    # Near the end, the steps that would hold the rest of a gradient's trace are missing.
    squares = np.cumsum(np.square(coefficients))[np.arange(steps)[::-1].clip(max=bands - 1), None]

    def traces(sums: np.ndarray) -> np.ndarray:
        """Whiten the noise, and return what lies along the trace of each step's gradient."""
        whitened = lfilter(coefficients, [1.0], sums, axis=0)
        return lfilter(coefficients, [1.0], whitened[::-1], axis=0)[::-1]

    def likelihood(sums: np.ndarray) -> np.ndarray:
        """Of a member in any group."""
        each = math.log(in_group) + (traces(sums) - squares / 2) / sigma**2
        with np.errstate(divide="ignore"):
            each = np.logaddexp(np.log1p(-in_group), each)
        return logsumexp([each[group::bands].sum(0) for group in range(bands)], axis=0)

    def informed(sums: np.ndarray) -> np.ndarray:
        """The likelihood, if the steps are known. The others are given those of members."""
        assert drawn is not None
        own = drawn[:, np.arange(sums.shape[1]) % drawn.shape[1]]
        return (own * traces(sums - own / 2)).sum(0)

    def spread(sums: np.ndarray) -> np.ndarray:
        """Shows the members if steps share their noise."""
        return np.ptp(sums, axis=0)

    attacks = [likelihood if drawn is None else informed]
    if steps > 1:
        attacks.append(spread)
    count = others.shape[1]
    ranks = np.unique(np.geomspace(1, max(count // 2, 1), 16).astype(int))
    risk = (1 - confidence) / (2 * len(attacks) * len(ranks))  # each of the bounds below may fail
    best = 0.0
    for attack in attacks:
        # The k-th highest of the others' scores has a false positive rate that is Beta(k, n+1−k).
        thresholds = np.sort(attack(others))[count - ranks]
        false = beta.isf(risk, ranks, count + 1 - ranks)
        scores = np.sort(attack(members))
        hits = len(scores) - np.searchsorted(scores, thresholds, side="right")
        true = np.where(hits > 0, beta.ppf(risk, hits.clip(min=1), len(scores) + 1 - hits), 0)
        best = max(best, math.log(max(((true - delta) / false).max(), 1)))
    return best


def one_run_lower_bound(
    scores: np.ndarray, members: np.ndarray, delta: float, confidence: float
) -> float:
    """Return a number that the true ε at `delta` exceeds, with probability `confidence` or more.

    Each canary was one of the `members` by a fair coin, and one run gave all `scores`. The attack
    calls the highest members and as many of the lowest not. The bound is that of Steinke, Nasr and
    Jagielski, "Privacy Auditing with One (1) Training Run", which lets the canaries interact.
    """
    ordered = members[np.argsort(scores, kind="stable")]
    sides = {max(len(scores) // share, 1) for share in (2, 4, 10, 30)}
    risk = (1 - confidence) / len(sides)  # each of them may fail
    rights = {side: int(ordered[-side:].sum() + (~ordered[:side]).sum()) for side in sides}
    return max(refuted_epsilon(len(scores), 2 * s, n, delta, risk) for s, n in rights.items())


def refuted_epsilon(canaries: int, guesses: int, right: int, delta: float, risk: float) -> float:
    """Return the largest ε under which so many guesses are right with a chance below `risk`."""
    fewer = np.arange(1, right + 1)

    def excess(epsilon: float) -> float:
        at_least = binom.sf(right - 1 - np.r_[0, fewer], guesses, expit(epsilon))
        slope = ((at_least[1:] - at_least[0]) / fewer).max(initial=0)
        return at_least[0] + 2 * canaries * delta * slope - risk

    return 0.0 if excess(0) >= 0 else brentq(excess, 0, 50, xtol=1e-4)
