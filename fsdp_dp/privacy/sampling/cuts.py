"""Into how many micro-batches an epoch's draws are cut, where a loop must know that in advance."""

import heapq
import math
import warnings
from collections.abc import Sequence

import numpy as np
from scipy.special import gammaln, logsumexp

from fsdp_dp.privacy.sampling.epochs import Epochs

_CHANCE_OF_MORE = 1e-6  # that an epoch needs more micro-batches than `enough_parts`


def enough_parts(epochs: Epochs, ranks: int, most: int, least: int) -> int:
    """Return a number of micro-batches that all but surely holds an epoch of Poisson draws.

    It depends on no draw. Each draw has `least` micro-batches or more, of at most `most` units.
    """
    size, rate = epochs.data_size, epochs.sample_rate
    assert rate is not None
    if rate == 1:
        return epochs.batches * max(least, math.ceil(size / ranks / most))
    mean, reach = rate * size, 12 * math.sqrt(rate * size) + 30
    drawn = np.arange(max(0, int(mean - reach)), min(size, int(mean + reach)) + 1)
    ways = gammaln(size + 1) - gammaln(drawn + 1) - gammaln(size - drawn + 1)
    log_chances = ways + drawn * math.log(rate) + (size - drawn) * math.log1p(-rate)
    parts = np.maximum(least, np.ceil(drawn / (ranks * most)))
    # Chernoff's bound on the sum over the draws, at the best of these exponents.
    exponents = np.geomspace(1e-4, 50, 200)
    cumulants = logsumexp(log_chances + exponents[:, None] * parts, axis=1)
    bounds = (epochs.batches * cumulants - math.log(_CHANCE_OF_MORE)) / exponents
    return int(min(bounds.min(), epochs.batches * parts[-1]))


def spread(parts: Sequence[int], units: Sequence[int], total: int) -> list[int]:
    """Return each draw's `parts`, raised until they sum to `total`, the fullest first.

    No draw is given more parts than it has `units`, so the sum can stay lower.
    """
    raised = list(parts)
    fullest = [(-count / raised[draw], draw) for draw, count in enumerate(units)]
    heapq.heapify(fullest)
    for _ in range(total - sum(raised)):
        draw = fullest[0][1]
        if raised[draw] >= units[draw]:
            break
        raised[draw] += 1
        heapq.heapreplace(fullest, (-units[draw] / raised[draw], draw))
    return raised


def warn_of_stopping_at_len(length: int) -> None:
    warnings.warn(
        f"The loop left the private loader after len(loader) = {length} micro-batches, and so "
        "lost the epoch's other steps: that length counts draws, which max_physical_batch_size "
        "or max_physical_tokens cuts into several batches. Read the loader to its end, or take it "
        "from fsdp_dp.BatchMemoryManager, whose length counts micro-batches.",
        stacklevel=3,
    )
