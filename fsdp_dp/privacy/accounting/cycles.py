"""What the steps cost if their noise is correlated. See Note [Bands]."""

import math

from fsdp_dp.privacy.accounting.history import Gaussian, History


class Cycles:
    """Charges each cycle at its first step, and again if a later step of it has less noise.

    For each step, call `begin`, and if it has a draw and is released, `cost` and then `advance`.
    """

    def __init__(self, bands: int, rate_in_group: float) -> None:
        self._bands, self._rate = bands, rate_in_group
        self._next: int | None = None  # the draw with which the steps so far can go on
        self._steps = 0  # of this cycle so far
        self._paid_at = math.inf  # their least σ
        self.interrupted = False  # whether the latest step could not go on with the one before

    def begin(self, draw: int | None) -> bool:
        """Tell whether a step on this `draw`, or on none of the loader's, continues the last."""
        expected = self._next
        self._next = None  # until `advance`: no step builds on one that was not released
        continues = draw is not None and draw == expected
        self.interrupted = expected is not None and not continues
        if not continues or self._steps == self._bands:
            self._steps, self._paid_at = 0, math.inf
        return continues

    def cost(self, sigma: float) -> History:
        """Return what a step adds to the history: the cycle at this σ, less its earlier charge."""
        if sigma >= self._paid_at:
            return {}
        refund = {Gaussian(self._paid_at, self._rate): -1} if self._steps else {}
        return {Gaussian(sigma, self._rate): 1} | refund

    def advance(self, draw: int, sigma: float) -> None:
        self._next = draw + 1
        self._steps += 1
        self._paid_at = min(self._paid_at, sigma)
