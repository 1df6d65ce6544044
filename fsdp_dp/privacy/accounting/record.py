"""The privacy record: the guarantee as plain data, from which anyone can recompute ε."""

import importlib.metadata
from collections import Counter
from collections.abc import Mapping
from typing import Any

from fsdp_dp import check
from fsdp_dp.privacy.accounting import accountants
from fsdp_dp.privacy.accounting.account import (
    CYCLIC,
    DROPPED,
    ROUNDED,
    SEEDED,
    UNCHECKED,
    UNKNOWN_BATCHES,
    Account,
)
from fsdp_dp.privacy.accounting.history import Gaussian, History

FORMAT_VERSION = 1

_SETTINGS = (
    *("unit", "units", "max_records_per_user"),
    *("sampler", "bands", "sample_rate", "noise_multiplier", "max_grad_norm"),
)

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
        "units": settings.get("units"),
        "adjacency": "add-or-remove" if sampler in ("poisson", CYCLIC) else "zero-out",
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
    if sampler == CYCLIC:
        record["bands"] = settings.get("bands")
    if sampler != "poisson" or None in (record["sample_rate"], record["noise_multiplier"]):
        record["history"] = listed(account.history)
    return record


def listed(history: History) -> list[dict[str, float]]:
    return [
        {"noise_multiplier": sigma, "sample_rate": rate, "steps": count}
        for (sigma, rate), count in history.items()
    ]


def compose(runs: Mapping[str, Mapping[str, Any]], accountant: str, delta: float) -> dict[str, Any]:
    """Return the record of several runs with one unit, each of which has a record of its own."""
    account, each = Account(), runs.values()
    values = {key: {run.get(key) for run in each} for key in _SETTINGS}
    state = {
        "history": [[*step, count] for step, count in history_of_all(runs).items()],
        "steps_by_engine": {name: run["steps"] for name, run in runs.items()},
        "caveats": [
            c for c, note in NOTES.items() if any(note in r.get("notes", ()) for r in each)
        ],
        "settings": {
            key: own.pop() if len(own) == 1 else None for key, own in values.items() if own
        },
    }
    account.load(account.state() | state)
    kept = ("version", "steps", "history", "notes", "salt", *_SETTINGS)
    own = {name: {key: run[key] for key in kept if key in run} for name, run in runs.items()}
    return describe(account, accountant, delta) | {"runs": own}


def history_of_all(runs: Mapping[str, Mapping[str, Any]]) -> Counter[Gaussian]:
    return sum((Counter(history_of(run)) for run in runs.values()), Counter())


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
