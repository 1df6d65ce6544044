"""Has Opacus' accountant compute ε for the same steps, as a check by other people's code."""

import math
import warnings

import opacus
from opacus.accountants import PRVAccountant, RDPAccountant

from fsdp_dp.figures import rounded_up
from fsdp_dp.privacy.accounting.history import History, condensed

_POINTS = 2**22  # of its numerical accountant's grids, together
_MOST_KINDS = 8  # of steps, each of which takes a grid


def second_opinion(history: History, delta: float, accountant: str) -> str:
    """Return a line with Opacus' bound: its Rényi one for "rdp", or where the other is too slow."""
    who = f"Opacus {opacus.__version__}"
    if any(step.sigma < 1e-100 for step in history):
        return f"{who} takes no steps without noise."
    steps = [(*step, count) for step, count in condensed(history)[0].items()]
    renyi, numerical = RDPAccountant(), PRVAccountant()
    renyi.history = numerical.history = steps
    with warnings.catch_warnings(action="ignore"):
        found, how = renyi.get_epsilon(delta), "rdp"
        if accountant != "rdp" and 0 < len(steps) <= _MOST_KINDS:
            error = _affordable_error(renyi.get_epsilon(delta / 4000), steps, delta)
            try:
                tight = numerical.get_epsilon(delta, eps_error=error) if error < 1 else math.inf
            except (ArithmeticError, RuntimeError, ValueError):  # its sums overflow at a large ε
                tight = math.inf
            if tight < math.inf:
                found, how = tight, f"prv, with a margin of {error:.2g}"
    return f"{who}: epsilon = {rounded_up(max(found, 0), 5):g} at delta = {delta:g} ({how})"


def _affordable_error(reach: float, steps: list[tuple[float, float, int]], delta: float) -> float:
    """Its grid spans ±`reach` and a little more, in cells that shrink with the error."""
    cells_per_error = math.sqrt(sum(count for *_, count in steps) * math.log(12_000 / delta) / 2)
    return max(0.01, 2 * (reach + 3) * cells_per_error * len(steps) / _POINTS)
