"""The mechanism's parameters, checked once and then frozen."""

import math
import numbers
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What the sampler, the clipping, the noise and the accountant all read."""

    noise_multiplier: float
    max_grad_norm: float  # over all parameters; adaptive clipping starts from it
    batch_size: int  # expected, over all ranks
    data_size: int
    poisson: bool
    loss_reduction: str
    count_noise_multiplier: float | None = None  # of adaptive clipping's count

    @property
    def sample_rate(self) -> float:
        return self.batch_size / self.data_size

    @property
    def overflow_noise_multiplier(self) -> float:
        """Of the count of overflows, where a step has one. It costs 0.5% to 6% more noise."""
        rest = self.gradient_noise_multiplier(counts_overflows=False)
        return min(max(self.batch_size / 20, 3 * rest), 10 * rest)

    def gradient_noise_multiplier(self, counts_overflows: bool) -> float:
        """Return the σ at which the gradient and the counts are one mechanism: σ⁻² = Σ σᵢ⁻²."""
        counts = [] if self.count_noise_multiplier is None else [self.count_noise_multiplier]
        counts += [self.overflow_noise_multiplier] if counts_overflows else []
        if not counts or self.noise_multiplier == 0:
            return self.noise_multiplier
        return (self.noise_multiplier**-2 - sum(sigma**-2 for sigma in counts)) ** -0.5

    @property
    def divisor(self) -> int:
        """What the noised sum is divided by. It is public: never the size of a draw."""
        return self.batch_size if self.loss_reduction == "mean" else 1


def positive(name: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it is positive and finite."""
    if not 0 < _real(name, value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it is zero or more, and finite."""
    if not 0 <= _real(name, value) < math.inf:
        raise ValueError(f"{name} must be zero or more, and finite, got {value}")
    return float(value)


def probability(name: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it lies strictly between 0 and 1."""
    if not 0 < _real(name, value) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, got {value}")
    return float(value)


def count(name: str, value: Any) -> int:
    """Return `value` as an int, or raise unless it is a whole number from 1 up."""
    if not 1 <= _real(name, value) < math.inf or value != int(value):
        raise ValueError(f"{name} must be a whole number from 1 up, got {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """Return `value`, or raise unless it is True or False."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return value


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """Return `value`, or raise unless it is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def _real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"{name} must be a number, got {value!r}")
    return float(value)
