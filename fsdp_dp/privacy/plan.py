"""The mechanism's parameters, checked once and then frozen."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The values that the ledger charges, and by which a step is noised and divided.

    The rate is that of the `Epochs` from which the sampler draws. The clipping and the noise share
    the style's bound, so ε does not depend on it. A schedule replaces the plan, between two steps,
    by one with another noise multiplier or bound.
    """

    noise_multiplier: float
    max_grad_norm: float  # over all parameters
    sample_rate: float | None  # None where the loader keeps its own batches
    batch_size: float  # expected, over all ranks
    loss_reduction: str
    adaptive: bool = False
    coefficients: tuple[float, ...] = (1.0,)  # of the noise, one for each band
    unclipped_num_std: float | None = None

    def __post_init__(self) -> None:
        std, sigma = self.unclipped_num_std, self.noise_multiplier
        if std is not None and sigma and std <= sigma / 2:
            raise ValueError(
                f"unclipped_num_std = {std} would spend the whole budget on the count; it must be "
                f"above half the noise multiplier, {sigma / 2:.4g}"
            )

    @property
    def count_noise_multiplier(self) -> float | None:
        """Of adaptive clipping's votes, whose sensitivity is ½."""
        if not self.adaptive:
            return None
        if self.unclipped_num_std is not None:
            return 2 * self.unclipped_num_std
        sigma = self.noise_multiplier
        return 2 * max(self.batch_size / 20, 2 * sigma) if sigma else 0.0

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
    def divisor(self) -> float:
        """What the noised sum is divided by. It is public: never the size of a draw."""
        return self.batch_size if self.loss_reduction == "mean" else 1
