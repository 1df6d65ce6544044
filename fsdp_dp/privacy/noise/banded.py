"""Noise that is correlated from step to step, so that much of it cancels in the weights.

Note [Bands]
This is banded matrix factorisation with cyclic Poisson sampling (Choquette-Choo et al., arXiv
2306.08153). With b coefficients c of norm 1 and fresh noise z, step t adds its σ · C times

    w[t] = (z[t] − c[1] w[t−1] − … − c[b−1] w[t−b+1]) / c[0].

Divide each step's release by its σ · C, and filter it by c. That loses nothing, and leaves z plus
the filtered sums. A unit's gradient at step t is then in the rows t to t + b − 1, with norm 1 / σ
at most. Each unit is in one of b groups, and the draws take the groups in turn. So its rows never
overlap, and each cycle of b steps is one subsampled Gaussian mechanism, at b times the rate and at
the cycle's least σ. A count with noise of its own joins that mechanism as it joins a plain step.

Emptying the buffers only cuts rows off, so that is always safe. A step that does not follow its
predecessor's draw could overlap with it. So it empties them, and begins a cycle: see `Cycles`.

With the weights, the buffers would give the gradients with no noise. They are never stored.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.signal import lfilter
from torch import Tensor

from fsdp_dp.privacy.noise.runs import Runs
from fsdp_dp.privacy.noise.step_noise import Noise


class BandedNoise:
    """Holds this rank's slices of the last b − 1 noises, in units of σ · C."""

    def __init__(self, coefficients: Sequence[float]) -> None:
        self._first, *self._others = coefficients
        self._buffers: dict[Runs, list[Tensor]] = {}  # the latest first
        self._of_last_step: dict[Runs, list[Tensor]] = {}
        self._trainable: list[bool] = []

    def begin_step(self, continues: bool, trainable: list[bool]) -> None:
        """Freezing or unfreezing empties all buffers: the layout decides which buckets change."""
        keeps = continues and trainable == self._trainable
        self._of_last_step, self._buffers = self._buffers if keeps else {}, {}
        self._trainable = trainable

    def add_(self, fresh: Noise, std: float, values: Tensor, runs: Runs, divisor: float) -> None:
        """Like `Noise.add_`, with the correlated noise. `fresh` has a standard deviation of 1."""
        if runs and std:
            low = min(offset for _, _, offset, _ in runs)
            own = values[low : max(offset + count for _, _, offset, count in runs)]
            noise = torch.zeros_like(own)
            fresh.add_(noise, tuple((name, start, at - low, n) for name, start, at, n in runs), 1.0)
            earlier = [buffer.to(noise) for buffer in self._of_last_step.pop(runs, ())]
            for coefficient, buffer in zip(self._others, earlier, strict=False):
                noise.add_(buffer, alpha=-coefficient)
            self._buffers[runs] = [noise.div_(self._first), *earlier][: len(self._others)]
            own.add_(noise, alpha=std)
        values.div_(divisor)

    def __reduce__(self) -> str:
        raise TypeError("the noise of earlier steps must stay secret, and cannot be saved")


@functools.cache
def best_coefficients(bands: int, steps: int) -> tuple[float, ...]:
    """Return those of norm 1 whose noise has the least `squared_error` over so many steps."""
    used = min(bands, steps)
    places = np.arange(1, used)
    # The root of the running sum, cut off. It is the best with all bands and no end of steps.
    found = np.r_[1.0, np.cumprod(1 - 0.5 / places)]
    if used > 1:
        options = {"ftol": 1e-13, "gtol": 1e-9}
        with np.errstate(all="ignore"):
            found = minimize(_log_error, found, (steps,), "L-BFGS-B", True, options=options).x
    return tuple(np.r_[found / np.linalg.norm(found), np.zeros(bands - used)].tolist())


def squared_error(coefficients: Sequence[float], steps: int) -> float:
    """Return the mean over the steps of the variance of the noise's running sum, at σ · C = 1."""
    response = lfilter([1.0], coefficients, np.ones(steps))
    return float(np.arange(steps, 0, -1) @ response**2 / steps)


def _log_error(coefficients: np.ndarray, steps: int) -> tuple[float, np.ndarray]:
    """Return the logarithm of the error once they are scaled to norm 1, and its gradient."""
    response = lfilter([1.0], coefficients, np.ones(steps))
    weighted, twice = np.arange(steps, 0, -1) * response, lfilter([1.0], coefficients, response)
    error, square = weighted @ response, coefficients @ coefficients
    slopes = np.array([weighted[lag:] @ twice[: steps - lag] for lag in range(len(coefficients))])
    value, gradient = np.log(error * square), 2 * (coefficients / square - slopes / error)
    if not np.isfinite([value, *gradient]).all():  # a filter that does not settle
        return 1e3, np.zeros_like(coefficients)
    return value, gradient
