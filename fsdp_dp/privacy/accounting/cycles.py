"""What the steps cost if their noise is correlated. See Note [Bands]."""

import math

from fsdp_dp.privacy.accounting.history import Gaussian, History


class Cycles:
    """Charges each cycle at its first step, and again if a later step of it has less noise.

    For each step, call `begin`, and if it has a draw and is released, `cost` and then `advance`.
    """

    def __init__(self, bands: int, rate: float) -> None:
        self._bands, self._rate = bands, min(bands * rate, 1.0)
        self._next: int | None = None  # the draw with which the steps so far can go on
        self._place, self._paid_at = 0, math.inf
        self.interrupted = False  # whether the latest step could not go on with the one before

    def begin(self, draw: int | None) -> bool:
        """Tell whether a step on this `draw`, or on none of the loader's, continues the last."""
        expected, self._next = self._next, None
        continues = draw is not None and draw == expected
        self.interrupted = expected is not None and not continues
        if not continues or self._place == self._bands:
            self._place, self._paid_at = 0, math.inf
        return continues

    def cost(self, sigma: float) -> History:
        if sigma >= self._paid_at:
            return {}
        refund = {Gaussian(self._paid_at, self._rate): -1} if self._place else {}
        return {Gaussian(sigma, self._rate): 1} | refund

    def advance(self, draw: int, sigma: float) -> None:
        self._next, self._place, self._paid_at = (
            draw + 1,
            self._place + 1,
            min(self._paid_at, sigma),
        )
