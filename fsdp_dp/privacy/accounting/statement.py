"""The guarantee in words, for a model card and for whoever has to sign it."""

import datetime
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from scipy.optimize import minimize_scalar
from scipy.special import expit

from fsdp_dp.figures import rounded_up
from fsdp_dp.privacy.accounting import accountants
from fsdp_dp.privacy.accounting.history import Gaussian
from fsdp_dp.privacy.accounting.record import history_of

_FALSE_POSITIVE_RATES = (0.01, 0.001)
_SAMPLERS = {
    "poisson": "Poisson: each {unit} is in each step independently, at the sample rate",
    "cyclic poisson": "cyclic Poisson: each {unit} is in one group, and the steps draw from the "
    "groups in turn, with correlated noise",
    "fixed": "the loader's own batches, charged with no amplification by sampling",
    "unknown": "batches of unknown origin, charged with no amplification by sampling",
    "mixed": "several, each step charged as it ran",
}
_CHECKED = (
    "On the first steps, and whenever the step changed, the engine tested that the batching, the "
    "model and the loss keep the records apart. It matched each step with its draw, and charged "
    "it as it ran. These tests can miss a fault, and prove nothing about code outside of torch."
)
_NOT_CHECKED = (
    "The engine has **not** tested that the batching and the loss keep the records apart."
)
_NOT_COVERED = (
    "What a pretrained model had learnt before.",
    "Other runs on the same data, tuning among them, unless they are counted above.",
    "Losses, accuracies, logs and checkpoints, and whatever was chosen by looking at them.",
    "The number of {units}, and the names of labels, which are taken to be public.",
    "What holds for many {units}: the model is meant to learn that.",
    "Anyone with access to the machines or their network during training, and attacks on the "
    "rounding of floating-point numbers.",
)


def as_markdown(record: Mapping[str, Any], a_record: str = "one example of the data set") -> str:
    """Return the section of a model card that states the guarantee."""
    if not math.isfinite(record["epsilon"]):
        return (
            "## Privacy\n\nThis model was trained with no noise. **It has no privacy guarantee.**"
        )
    of_people = record["unit"] == "user"
    words = (
        {"unit": "person", "units": "people"}
        if of_people
        else {"unit": "record", "units": "records"}
    )
    whom = "all the records of one person" if of_people else "one record"
    change = f"adding or removing {whom}"
    if record["adjacency"] == "zero-out":
        change = f"replacing {whom} by a blank that adds nothing to the gradient"
    sign = "≈" if record["epsilon_is_approximate"] else "="
    table = (f"| {name} | {value} |" for name, value in _settings(record, a_record, words))
    left_out = [line.format(**words) for line in _NOT_COVERED]
    if not of_people:
        left_out.insert(
            0, "A person as a whole: with k records or copies, their ε is about k times as high."
        )
    rates = (
        f"{rounded_up(100 * best_true_positive_rate(record, rate), 3):g}% at {rate:.1%}"
        for rate in _FALSE_POSITIVE_RATES
    )
    parts = [
        "## Privacy",
        f"This model was trained with DP-SGD. It is (ε, δ)-differentially private with "
        f"**ε {sign} {rounded_up(record['epsilon']):g}, δ = {record['delta']:g}**: {change} in its "
        "training data changes the chance of any outcome by at most a factor exp(ε), plus δ. That "
        "also holds for all that is computed from the model, such as synthetic data.",
        *record["notes"],
        "\n".join(["| Setting | Value |", "|---|---|", *table]),
        "`privacy.json` holds these, and `fsdp-dp epsilon privacy.json` recomputes ε from it.",
        "### Membership attacks",
        f"An attack tries to tell whether a given {words['unit']} was in the training data. Even "
        "if it knows all the others and sees every step, its true-positive rate is at most "
        f"{' false positives, and '.join(rates)}. For a mere guess, the two are equal.",
        "### What was checked",
        _CHECKED if record.get("epsilon_is_checked", True) else _NOT_CHECKED,
        "### What is not covered",
        "\n".join(f"- {line}" for line in left_out),
    ]
    return "\n\n".join(parts)


def best_true_positive_rate(record: Mapping[str, Any], false_positive_rate: float) -> float:
    """Return a bound on that of any membership attack on the steps in `record`."""
    return _best_rate(frozenset(history_of(record).items()), false_positive_rate)


@functools.lru_cache(maxsize=len(_FALSE_POSITIVE_RATES))
def _best_rate(steps: frozenset[tuple[Gaussian, int]], false: float) -> float:
    """The steps are (ε, δ)-private at every δ, and each such pair gives a bound."""

    def bound(logit: float) -> float:
        delta = float(expit(logit))
        epsilon = min(accountants.epsilon(dict(steps), delta, "prv").value, 700)
        return math.log(math.exp(epsilon) * false + delta)

    options = {"xatol": 0.02}
    return min(math.exp(minimize_scalar(bound, bounds=(-16, 8), options=options).fun), 1.0)


def _settings(
    record: Mapping[str, Any], a_record: str, words: Mapping[str, str]
) -> Iterator[tuple[str, Any]]:
    def stated(key: str) -> Any:
        return "varied or unknown" if record.get(key) is None else record[key]

    yield "A record is", a_record
    yield "Unit of privacy", f"one {words['unit']}"
    if record["unit"] == "user":
        yield "Most records of a person in a step", stated("max_records_per_user")
    yield f"Number of {words['units']}", stated("units")
    yield "Adjacency", record["adjacency"]
    yield "Sampler", _SAMPLERS[record["sampler"]].format(**words)
    if "bands" in record:
        yield "Groups (bands)", stated("bands")
    yield "Sample rate", stated("sample_rate")
    yield "Noise multiplier (σ)", stated("noise_multiplier")
    yield "Clipping bound (C)", stated("max_grad_norm")
    yield "Steps", record["steps"]
    if "runs" in record:
        yield "Runs that ε counts", len(record["runs"])
    yield "ε, δ", f"{record['epsilon']!r}, {record['delta']:g}"
    yield "Accountant", record["accountant"]
    yield (
        "Source of the noise's key",
        "a seed" if record["randomness"] == "seed" else "the operating system",
    )
    yield (
        "Versions",
        ", ".join(f"{name} {own or 'unknown'}" for name, own in record["versions"].items()),
    )
    yield "Date", datetime.datetime.now(datetime.UTC).date()
