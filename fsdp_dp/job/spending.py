"""One ε over several runs: those that a run starts from, and those that share `privacy.account`.

Note [Runs]
A privacy record that counts several runs lists each one's own record, by an id, under "runs". So a
run counts once, on however many ways it is reached. The account's file is such a record too.

A run enters all its planned steps in the account before it takes the first, under a lock. So runs
at the same time, and runs that are killed, stay within one target.

ε adds up only over independent noise. A seeded run's key comes from its seed and its "salt", which
is in its entry, or else 0. No file holds the seed, so equal salts are all that can be seen.
"""

import bisect
import contextlib
import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fsdp_dp.figures import rounded_up
from fsdp_dp.files import lock, write_whole
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.output import OutputDir, trained_on_same_data
from fsdp_dp.job.record_files import read_record, write_record
from fsdp_dp.job.schema import Config
from fsdp_dp.privacy.accounting import accountants, record
from fsdp_dp.privacy.accounting.account import CYCLIC, SEEDED
from fsdp_dp.privacy.accounting.history import Gaussian, cycle_count, sampled

_PLAN = "run.json"  # in the checkpoint's folder

Record = dict[str, Any]
Runs = dict[str, Record]  # by id

SAME_SEED = (
    "Some of these runs were seeded and made apart. If two of them had the same seed, they share "
    "their noise, and this ε does not hold for both together. Train with no seed, or give each run "
    "privacy.account from its start."
)
_SHARED_ACCOUNT = (
    "This run shares an account with others. If runs that began later had a part in choosing this "
    "model, as in tuning, the ε that holds is the account's."
)
_OTHER_DATA = (
    "The model that this run began with was trained privately before. This ε does not count that, "
    "so it holds only for records that the earlier run did not have. To count both, use start_from."
)


class RunPlan(NamedTuple):
    """What a run settles at its first start, and keeps over its resumes."""

    id: str
    steps: int
    noise_multiplier: float | None = None  # None where the run is alone, and the engine chooses
    others: int = 0  # steps before it
    account: str | None = None  # its file, wherever a later command is started
    earlier: Runs | None = None  # those behind its first weights, whose folder may be replaced

    @property
    def salt(self) -> int:
        """A public number that joins the seed, so that one seed gives these runs other noise.

        In an account the steps before a run will not do, as runs give steps back.
        """
        return int(self.id, 16) if self.account else self.others


class Spending:
    """For a job that draws from so many `units`. `digest` is that of its data, if they are read."""

    def __init__(self, config: Config, units: int, digest: str | None) -> None:
        self._config, self._units = config, units
        self._rate = config.train.batch_size / units
        self._unit = "user" if config.data.user_column else "record"
        file = config.privacy.account
        self._account = Path(file).expanduser().resolve() if file else None
        self.notes = [_SHARED_ACCOUNT] if self._account else []
        self._earlier = self._runs_before(digest)
        self._others = dict(self._earlier)  # as of the latest look at the account

    def preview(self, steps: int) -> tuple[RunPlan, Counter[Gaussian]]:
        """Return the plan that a new run would get, and what the other runs have spent."""
        shared = self._shared()
        return self._plan(steps, shared), record.history_of_all(self._earlier | shared)

    def begin(self, output: OutputDir, steps: int) -> RunPlan:
        """Return the run's plan, once its steps are in the account."""
        with self._locked():
            shared, file = self._shared(), output.checkpoint / _PLAN
            if not output.resumes:
                plan = self._plan(steps, shared)
                write_whole(file, json.dumps(plan._asdict()) + "\n")
            elif file.exists() or self._account or self._config.start_from:
                plan = _saved_plan(file)
                self._earlier = (plan.earlier or {}) | self._earlier
                if self._account and plan.id not in shared:
                    raise JobError(
                        f"{self._account} does not hold this run, so ε would miss others; restore "
                        f"the account that it began with, {plan.account}, or resume where that is"
                    )
            else:  # a run of format 1
                plan = RunPlan(secrets.token_hex(8), steps)
            self._enter(shared, plan, shared.get(plan.id) or self._as_planned(plan))
        return plan

    def end(self, plan: RunPlan, own: Record) -> None:
        """Put the steps that the run has taken in place of those that it had planned."""
        with self._locked():
            self._enter(self._shared(), plan, own)

    def total(self, plan: RunPlan, own: Record) -> Record:
        """Return the record of this run with all others."""
        if self._others or self._account:
            own = self._composed(self._others | _entry(plan, own))
        return own | {"notes": [*own["notes"], *self.notes]}

    def _plan(self, steps: int, shared: Runs) -> RunPlan:
        privacy, others = self._config.privacy, self._earlier | shared
        name, rate, asked = secrets.token_hex(8), self._rate, (privacy.delta, privacy.accountant)
        if not others and not self._account:
            return RunPlan(name, steps)
        if any(run["unit"] != self._unit for run in others.values()):
            raise JobError(
                "the other runs' ε has another unit than this one's, so they cannot be added; set "
                "data.user_column in all runs or in none"
            )
        before = record.history_of_all(others)

        def epsilon_after(sigma: float, count: int) -> float:
            history = before + sampled(sigma, rate, count, privacy.bands)
            return accountants.epsilon(history, *asked).value

        if (sigma := privacy.noise_multiplier) is None:
            assert privacy.target_epsilon is not None
            self._require_room("target_epsilon", accountants.epsilon(before, *asked).value, 0.99)
            runs_left = max((privacy.runs or 1) - len(shared.keys() - self._earlier.keys()), 1)
            left = runs_left * cycle_count(steps, privacy.bands) * privacy.bands
            sigma = accountants.calibrate_the_rest(
                privacy.target_epsilon,
                *asked,
                before,
                lambda s: sampled(s, rate, left, privacy.bands),
            )
        if (limit := privacy.max_epsilon) is not None and epsilon_after(sigma, steps) > limit:
            self._require_room("max_epsilon", epsilon_after(sigma, 1), 1)
            steps = bisect.bisect(range(1, steps), limit, key=lambda n: epsilon_after(sigma, n))
        their_steps = sum(run["steps"] for run in others.values())
        account = str(self._account) if self._account else None
        return RunPlan(name, steps, sigma, their_steps, account, self._earlier)

    def _require_room(self, key: str, spent: float, share: float) -> None:
        if spent > share * (limit := getattr(self._config.privacy, key)):
            fix = "Raise it"
            if self._account:
                fix += "; in a new account, privacy.runs shares it among several runs"
            raise JobError(
                f"privacy.{key} = {limit:g} is the ε of all runs together, and the earlier ones "
                f"leave no room: they come to {rounded_up(spent):g}. {fix}"
            )

    def _as_planned(self, plan: RunPlan) -> Record:
        config, bands = self._config, self._config.privacy.bands
        charged = sampled(plan.noise_multiplier or 0, self._rate, plan.steps, bands)
        return {
            "history": record.listed(charged),
            "bands": bands,
            "version": record.FORMAT_VERSION,
            "unit": self._unit,
            "units": self._units,
            "max_records_per_user": config.data.max_records_per_user,
            "sampler": CYCLIC if bands > 1 else "poisson",
            "sample_rate": self._rate,
            "noise_multiplier": plan.noise_multiplier,
            "max_grad_norm": config.privacy.max_grad_norm,
            "steps": plan.steps,
            "notes": [] if config.seed is None else [record.NOTES[SEEDED]],
        }

    def _runs_before(self, digest: str | None) -> Runs:
        config = self._config
        folder = config.earlier_model or Path(config.model.name).expanduser()
        if config.start_from is None:
            if not (config.model.pretrained and (folder / "privacy.json").is_file()):
                return {}
            if not trained_on_same_data(folder.resolve().parent, config, digest):
                self.notes.append(_OTHER_DATA)
                return {}
        if _OTHER_DATA in latest_record(folder)["notes"]:
            self.notes.append(_OTHER_DATA)
        return runs_of(folder)

    def _shared(self) -> Runs:
        if not self._account or not self._account.exists():
            return {}
        if "runs" not in (found := read_record(self._account)):
            raise JobError(
                f"{self._account} is one run's record, and no account; name a new file as "
                "privacy.account, or that run as start_from"
            )
        return found["runs"]

    def _enter(self, shared: Runs, plan: RunPlan, own: Record) -> None:
        self._others = {n: run for n, run in (self._earlier | shared).items() if n != plan.id}
        if not self._account:
            return
        if runs := self._others | (_entry(plan, own) if own["steps"] else {}):
            write_record(self._account, self._composed(runs))
        else:
            self._account.unlink(missing_ok=True)

    def _composed(self, runs: Mapping[str, Record]) -> Record:
        privacy = self._config.privacy
        runs = {name: run for name, run in runs.items() if run["steps"]}
        composed = record.compose(runs, privacy.accountant, privacy.delta)
        if may_share_noise(runs):
            composed["notes"].append(SAME_SEED)
        return composed

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            try:
                if self._account:
                    self._account.parent.mkdir(parents=True, exist_ok=True)
                    lock(held.enter_context(Path(f"{self._account}.lock").open("a")).fileno())
                yield
            except OSError as error:
                raise JobError(f"cannot write {error.filename}: {error.strerror}") from None


def may_share_noise(runs: Mapping[str, Record]) -> bool:
    """Tell whether two of the runs would have had the same key, if they had the same seed."""
    salts = [run.get("salt", 0) for run in runs.values() if _is_seeded(run)]
    return len(set(salts)) < len(salts)


def _is_seeded(run: Record) -> bool:
    return record.NOTES[SEEDED] in run.get("notes", ())


def _entry(plan: RunPlan, own: Record) -> Runs:
    return {plan.id: own | {"salt": plan.salt} if _is_seeded(own) else own}


def latest_record(model: Path) -> Record:
    """Return that of the model in this folder, with the runs that have joined its account since."""
    own, file = read_record(model / "privacy.json"), model.resolve().parent / "checkpoint" / _PLAN
    account = _saved_plan(file).account if file.is_file() else None
    if account is None or not Path(account).is_file():
        return own
    shared = read_record(Path(account))
    if not shared.get("runs", {}).keys() >= own.get("runs", {}).keys():
        return own
    if _OTHER_DATA in own["notes"]:
        shared["notes"].append(_OTHER_DATA)
    return shared


def runs_of(model: Path) -> Runs:
    """Return the runs that made the model in this folder. A lone one is known by its weights."""
    if "runs" in (found := latest_record(model)):
        return found["runs"]
    whole = hashlib.sha256()
    for path in sorted(model.glob("*.safetensors")):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return {whole.hexdigest()[:16]: found}


def _saved_plan(file: Path) -> RunPlan:
    try:
        return RunPlan(**json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise JobError(
            f"{file} is missing or damaged, so the run's noise is not known; restore it, or choose "
            "another output_dir"
        ) from None
