"""The privacy record: the guarantee as plain data, from which anyone can recompute ε."""

import importlib.metadata
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from fsdp_dp import check
from fsdp_dp.figures import rounded_up
from fsdp_dp.privacy.accounting import accountants
from fsdp_dp.privacy.accounting.account import (
    DROPPED,
    ROUNDED,
    SEEDED,
    UNCHECKED,
    UNKNOWN_BATCHES,
    Account,
)
from fsdp_dp.privacy.accounting.history import Gaussian, History

FORMAT_VERSION = 1

NOTES = {
    SEEDED: (
        "This ε holds only while the seed stays secret and cannot be guessed. For a model that is "
        "to be released, use PrivacyEngine(secure_mode=True), or a config with no seed."
    ),
    UNKNOWN_BATCHES: (
        "Some steps did not train on the private loader's next batch. They are charged with no "
        "amplification, and on the assumption that no batch held an example twice. If the data "
        "decided which steps those were, this ε is itself not private. For a tight ε, step once "
        "on each batch, whole and as the loader yields it, empty ones too."
    ),
    DROPPED: (
        "Some examples were dropped, as their forward or backward raised and was not retried. "
        "Those steps are charged with no amplification. If the data decided what failed, as when a "
        "long example uses up the memory, one example may have removed others, and ε omits that."
    ),
    UNCHECKED: (
        "This ε was not checked: it holds only if the collate function, the loop and the loss "
        "compute each example's gradient from that example alone. The engine was told not to check "
        "that (check_loop=False), or could not follow the batch or the loss."
    ),
    ROUNDED: "Sums were rounded to half precision before the noise, so ε is no true bound.",
}


def describe(account: Account, accountant: str, delta: float) -> dict[str, Any]:
    """Return the record. It depends on the data only through the data's length."""
    epsilon, settings = accountants.epsilon(account.history, delta, accountant), account.settings
    sampler = settings.get("sampler", "poisson") or "mixed"
    notes = [note for caveat, note in NOTES.items() if caveat in account.caveats]
    record = {
        "version": FORMAT_VERSION,
        "epsilon": epsilon.value,
        "delta": delta,
        "epsilon_is_approximate": accountant == "gdp" or ROUNDED in account.caveats,
        "unit": account.unit,
        "adjacency": "add-or-remove" if sampler == "poisson" else "zero-out",
        "sampler": sampler,
        **{key: settings.get(key) for key in ("sample_rate", "noise_multiplier", "max_grad_norm")},
        "steps": account.steps,
        "accountant": accountant,
        "randomness": "seed" if SEEDED in account.caveats else "system",
        "versions": {name: _version(name) for name in ("fsdp-dp", "torch")},
        "notes": [*notes, *filter(None, [epsilon.remark])],
    }
    if UNCHECKED in account.caveats:
        record["epsilon_is_checked"] = False
    if account.unit == "user":
        record["max_records_per_user"] = settings["max_records_per_user"]
    if record["sample_rate"] is None or record["noise_multiplier"] is None:
        record["history"] = [
            {"noise_multiplier": sigma, "sample_rate": rate, "steps": count}
            for (sigma, rate), count in account.history.items()
        ]
    return record


def as_markdown(record: Mapping[str, Any]) -> str:
    """Return the section of a model card that states the guarantee."""
    unit = "all the records of one person" if record["unit"] == "user" else "one record"
    sign = "≈" if record["epsilon_is_approximate"] else "="
    statement = "This model was trained with no noise. **It has no privacy guarantee.**"
    if math.isfinite(record["epsilon"]):
        statement = (
            f"This model was trained with DP-SGD. It is (ε, δ)-differentially private with "
            f"**ε {sign} {rounded_up(record['epsilon']):g}, δ = {record['delta']:g}**: "
            f"adding or removing {unit} in its training data changes the chance of any outcome by "
            "at most a factor exp(ε), plus δ. The size of the training data is taken to be public. "
            "The guarantee does not cover what a pretrained model had learnt before, or other runs "
            "on the same data."
        )
    keys = "unit", "sampler", "sample_rate", "steps", "noise_multiplier", "max_grad_norm"
    rows = [f"| {key} | {record[key]} |" for key in (*keys, "accountant", "randomness")]
    table = "\n".join(["| Setting | Value |", "|---|---|", *rows])
    file = "`privacy.json` holds these, and `fsdp-dp epsilon privacy.json` recomputes ε from it."
    return "\n\n".join(["## Privacy", statement, *record["notes"], table, file])


def history_of(record: Mapping[str, Any]) -> History:
    """Return the steps that a record states, or raise a `ValueError` that names what is wrong."""
    if check.count("version", record.get("version")) > FORMAT_VERSION:
        raise ValueError(f"its format version is {record['version']}; upgrade fsdp_dp")
    if "history" not in record and record.get("sampler") != "poisson":
        raise ValueError("it needs either a history, or the sampler 'poisson'")
    entries = record.get("history", [record])
    if not isinstance(entries, list) or not all(isinstance(entry, Mapping) for entry in entries):
        raise ValueError("history must be a list of objects")
    history: Counter[Gaussian] = Counter()
    for entry in entries:
        sigma = check.non_negative("noise_multiplier", entry.get("noise_multiplier"))
        rate = check.rate("sample_rate", entry.get("sample_rate"))
        history[Gaussian(sigma, rate)] += check.count("steps", entry.get("steps"))
    return history


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # run from a checkout
        return None
