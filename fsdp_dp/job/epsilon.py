"""`fsdp-dp epsilon`: recomputes a record's ε, or converts between ε and the noise multiplier."""

import argparse
import math
from pathlib import Path

from fsdp_dp import check
from fsdp_dp.figures import rounded_up
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.record_files import read_record
from fsdp_dp.job.spending import SAME_SEED, may_share_noise
from fsdp_dp.job.terminal import say
from fsdp_dp.privacy.accounting import accountants, record
from fsdp_dp.privacy.accounting.history import History, sampled


def recompute(path: Path, delta: float | None, accountant: str | None, twice: bool) -> bool:
    """Print the ε of the steps in a record, and return whether the record claims no less."""
    path = path / "privacy.json" if path.is_dir() else path
    stated = read_record(path)
    history, claimed = record.history_of(stated), stated["epsilon"]
    own = stated["delta"], stated["accountant"]
    asked = own[0] if delta is None else _checked_delta(delta), accountant or own[1]
    found = accountants.epsilon(history, *asked)
    _show(found, *asked, approximate=stated.get("epsilon_is_approximate") is True)
    if twice:
        _ask_opacus(history, *asked)
    if stated.get("randomness") == "seed":
        say("The run was seeded: its epsilon holds only while the seed stays secret.")
    if may_share_noise(stated.get("runs", {})):
        say(SAME_SEED)
    if asked == own and claimed < found.value * (1 - 1e-3):
        say(f"The record claims {claimed:g}, which is less than its steps give.")
        return False
    return True


def calculate(given: argparse.Namespace) -> None:
    """Print the ε of a noise multiplier, or the noise multiplier for a target ε."""
    if (given.noise_multiplier is None) == (given.target_epsilon is None):
        raise JobError("give a privacy.json, or one of --noise-multiplier and --target-epsilon")
    if (given.steps is None) == (given.epochs is None):
        raise JobError("give one of --steps and --epochs")
    delta, accountant = _checked_delta(given.delta), given.accountant or "prv"
    try:
        rate = _rate(given)
        steps = given.steps
        if steps is None:
            steps = math.ceil(check.positive("--epochs", given.epochs) / rate * (1 - 1e-12))
        steps, sigma = check.count("--steps", steps), given.noise_multiplier
        bands = 1 if given.bands is None else check.count("--bands", given.bands)
        check.rate("--bands times the sample rate", round(bands * rate, 9) or rate)
        if sigma is None:
            target = check.positive("--target-epsilon", given.target_epsilon)
            exact = accountants.calibrate(
                target, delta, accountant, lambda sigma: sampled(sigma, rate, steps, bands)
            )
            sigma = rounded_up(exact, 5)
        history = sampled(check.non_negative("--noise-multiplier", sigma), rate, steps, bands)
    except ValueError as error:
        raise JobError(str(error)) from None
    say(f"noise multiplier = {sigma:g}, sample rate = {rate:g}, steps = {steps}")
    _show(accountants.epsilon(history, delta, accountant), delta, accountant)
    if given.second_opinion:
        _ask_opacus(history, delta, accountant)


def _ask_opacus(history: History, delta: float, accountant: str) -> None:
    from fsdp_dp.job.second_opinion import second_opinion  # which takes seconds

    say(second_opinion(history, delta, accountant))


def _rate(given: argparse.Namespace) -> float:
    sizes = given.batch_size, given.data_size
    if given.sample_rate is not None and sizes == (None, None):
        return check.rate("--sample-rate", given.sample_rate)
    if given.sample_rate is not None or None in sizes:
        raise JobError("give either --sample-rate, or both --batch-size and --data-size")
    rate = check.count("--batch-size", sizes[0]) / check.count("--data-size", sizes[1])
    return check.rate("--batch-size over --data-size", rate)


def _checked_delta(delta: float | None) -> float:
    if delta is None or not 0 < delta < 1:
        raise JobError(f"--delta must lie strictly between 0 and 1, got {delta}")
    return delta


def _show(
    found: accountants.Epsilon, delta: float, accountant: str, approximate: bool = False
) -> None:
    sign = "is approximately" if approximate or accountant == "gdp" else "="
    say(f"epsilon {sign} {rounded_up(found.value, 5):g} at delta = {delta:g} ({accountant})")
    if found.remark:
        say(found.remark)
