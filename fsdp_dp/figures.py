"""How ε and the noise multiplier are shown."""

import math


def rounded_up(value: float, digits: int = 4) -> float:
    """Return `value` with so many digits. Rounded down, ε would be untrue, and σ too low for it."""
    if not 0 < value < math.inf:
        return value
    unit = 10.0 ** (math.floor(math.log10(value)) + 1 - digits)
    return math.ceil(value / unit) * unit
