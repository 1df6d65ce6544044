"""What `fsdp-dp plan` says of other settings. Of the data it takes only their length."""

import functools
import math
from collections import Counter
from collections.abc import Iterator

from fsdp_dp.job.memory import in_words
from fsdp_dp.job.schema import Config
from fsdp_dp.privacy.accounting import accountants
from fsdp_dp.privacy.accounting.history import Gaussian, sampled
from fsdp_dp.privacy.noise.banded import best_coefficients, squared_error

_FAR_TOO_SMALL = 10  # times the noise on the mean gradient of a batch that is large enough
_BANDS = (2, 4, 8, 16, 32, 64)
_WORTH_IT = 0.85  # of the error of independent noise


class Advice:
    """For a total `epsilon`, of which other runs have spent `before`."""

    def __init__(
        self, config: Config, units: int, epsilon: float, before: Counter[Gaussian]
    ) -> None:
        self._config, self._units, self._epsilon, self._before = config, units, epsilon, before
        self._sigma = functools.cache(self._calibrate)

    def on_batches(self, steps: int) -> Iterator[str]:
        """Compare batch sizes and lengths of training, with independent noise."""
        own, units = self._config.train.batch_size, self._units
        saturation = units * math.sqrt(self._epsilon / steps)
        enough = min(units, math.ceil(float(f"{saturation:.2g}")))  # to two digits
        sizes = {min(size, units) for size in (max(own // 4, 1), own, 4 * own, enough)}
        rows = [(size, steps) for size in sorted(sizes)]
        rows += [(own, other) for other in (max(steps // 4, 1), 4 * steps) if other != steps]
        yield f"other settings at epsilon {self._epsilon:.3g}, with independent noise:"
        yield "       batch     steps    epochs     sigma   sigma/batch      cost"
        for size, count in rows:
            sigma = self._sigma(size, count, 1)
            mark = "  <- this job" if (size, count) == (own, steps) else ""
            yield (
                f"  {size:10,}{count:10,}{size * count / units:10.3g}{sigma:10.3f}"
                f"{sigma / size:14.2e}{size * count / own / steps:9.3g}x{mark}"
            )
        yield (
            "sigma/batch is the noise on the mean gradient. A larger batch lowers it up to about "
            f"{enough:,}, and then stops paying."
        )
        excess = self._sigma(own, steps, 1) / own / (self._sigma(enough, steps, 1) / enough)
        if excess > _FAR_TOO_SMALL:
            yield (
                f"The batch is far too small to get the most from this epsilon: it has "
                f"{excess:.0f} times that noise. Raise train.batch_size as far as your time allows."
            )

    def on_bands(self, steps: int, bytes_per_band: float) -> str:
        """Tell what correlated noise would gain, and what it would cost a rank."""
        size, own = self._config.train.batch_size, self._config.privacy.bands

        def error(bands: int) -> float:
            variance = squared_error(best_coefficients(bands, steps), steps)
            return self._sigma(size, steps, bands) * math.sqrt(variance)

        possible = [1, *(b for b in _BANDS if b <= steps and b * size <= self._units)]
        errors = {bands: error(bands) for bands in {own, *possible}}
        best = min(possible, key=errors.__getitem__)

        def verdict(bands: int) -> str:
            return (
                f"privacy.bands={bands} leaves {errors[bands] / errors[1]:.2f} times the noise "
                f"in the weights, and takes {in_words((bands - 1) * bytes_per_band)} a rank"
            )

        lines = [verdict(own)] if own > 1 else []
        if errors[best] > _WORTH_IT * errors[1]:
            lines.append("correlated noise (privacy.bands) gains next to nothing for this job")
        elif best != own:
            lines.append(verdict(best))
        return "\n".join(lines)

    def _calibrate(self, size: int, steps: int, bands: int) -> float:
        privacy, rate = self._config.privacy, size / self._units
        asked = self._epsilon, privacy.delta, privacy.accountant, self._before
        return accountants.calibrate_the_rest(*asked, lambda s: sampled(s, rate, steps, bands))
