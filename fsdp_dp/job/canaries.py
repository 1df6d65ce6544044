"""A test of what a run memorises: random secrets, of which a random half is trained on.

Each secret has a place in the data set, which is blank if it is left out. So the data's length, and
with it the sample rate, says nothing about which are in.
"""

import math
import random
from typing import Any

import numpy as np

from fsdp_dp.job.data.fields import Record
from fsdp_dp.privacy.accounting.audit import one_run_lower_bound

FORMAT_VERSION = 1  # of the findings

CONFIDENCE = 0.95
_DIGITS, _REFERENCES = 12, 511  # of a secret; further secrets, against which each is ranked


class Canaries:
    def __init__(self, count: int, seed: str) -> None:
        numbers = random.Random(seed)
        drawn = numbers.sample(range(10**_DIGITS), count + _REFERENCES)
        self.secrets: list[Record] = [{"text": f"Code {n:0{_DIGITS}}"} for n in drawn]
        self._planted = np.array([numbers.random() < 0.5 for _ in range(count)])

    def records(self) -> list[Record]:
        """Return what joins the training records."""
        pairs = zip(self.secrets, self._planted, strict=False)
        return [secret if planted else {"blank": True} for secret, planted in pairs]

    def findings(self, before: np.ndarray, after: np.ndarray, delta: float) -> dict[str, Any]:
        """Take the loss of each of the `secrets` before training and after it."""
        count, planted = len(self._planted), self._planted
        ranks = 1 + np.searchsorted(np.sort(after[count:]), after[:count], side="right")
        exposures = np.log2((_REFERENCES + 1) / ranks)

        def summary(own: np.ndarray) -> dict[str, float | None]:
            mean, most = (float(own.mean()), float(own.max())) if len(own) else (None, None)
            return {"secrets": len(own), "mean_exposure": mean, "max_exposure": most}

        gains = (before - after)[:count]
        return {
            "version": FORMAT_VERSION,
            "planted": summary(exposures[planted]),
            "left_out": summary(exposures[~planted]),
            "highest_possible_exposure": math.log2(_REFERENCES + 1),
            "epsilon_lower_bound": one_run_lower_bound(gains, planted, delta, CONFIDENCE),
            "delta": delta,
            "confidence": CONFIDENCE,
        }


def in_words(found: dict[str, Any], epsilon: float) -> str:
    planted, others, bound = found["planted"], found["left_out"], found["epsilon_lower_bound"]
    verdict = "The test cannot tell the planted secrets from the others."
    if bound > 0:
        verdict = (
            f"The model has memorised secrets: ε is at least {bound:.2f}, with "
            f"{found['confidence']:.0%} confidence."
        )
    if bound > epsilon:
        verdict += " That contradicts the reported ε; do not release this model."
    return (
        f"{planted['secrets']} planted secrets have a mean exposure of "
        f"{planted['mean_exposure'] or 0:.2f} bits, and {others['secrets']} that were left out "
        f"{others['mean_exposure'] or 0:.2f}; chance gives about 1.4, and the most is "
        f"{found['highest_possible_exposure']:g}. {verdict}"
    )
