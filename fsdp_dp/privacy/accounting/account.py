"""What an engine has spent and used up, over all its `make_private` calls and resumes."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fsdp_dp import check
from fsdp_dp.errors import CheckpointError
from fsdp_dp.privacy.accounting.budget import Budget
from fsdp_dp.privacy.accounting.history import Gaussian, History
from fsdp_dp.privacy.sampling.batches import Epoch

FORMAT_VERSION = 1  # of `state`

CYCLIC = "cyclic poisson"  # the sampler of steps with bands

# What may weaken the guarantee. Once one holds, it holds for good.
SEEDED = "seeded"
UNKNOWN_BATCHES = "unknown batches"
DROPPED = "dropped after an error"
UNCHECKED = "loop not checked"
ROUNDED = "rounded sums"
ROUNDED_UNACCEPTED = "rounded sums, not accepted"


class Account:
    """The history and the counters. Loading never takes back a step."""

    def __init__(self, budget: Budget | None = None) -> None:
        self.budget = budget
        self.engine = ""  # a random name, agreed with the key
        self.history: Counter[Gaussian] = Counter()
        self.draws = 0  # the number of the next Poisson draw
        self.first_fresh_draw = 0  # earlier ones belong to the run that this one resumed
        self.epochs = 0  # that were trained to their end
        self.caveats: set[str] = set()
        self.settings: dict[str, Any] = {}  # of the steps so far; None where they differed
        self._steps_by_engine: Counter[str] = Counter()
        self._prepaid: Epoch | None = None

    @property
    def steps(self) -> int:
        """The number of the next step, and so of its noise."""
        return self._steps_by_engine.total()

    @property
    def loaded_steps(self) -> int:
        """The number of steps that other engines took."""
        return self.steps - self._steps_by_engine[self.engine]

    @property
    def unit(self) -> str:
        return self.settings.get("unit", "record")

    def charge(self, cost: History, settings: Mapping[str, Any]) -> None:
        """Count a step, or raise and change nothing if the budget does not allow it."""
        if self.steps and settings["unit"] != self.unit:
            raise RuntimeError(
                f"this engine's ε is per {self.unit}, and it can hold only one unit of privacy; "
                "give user_ids to every make_private call or to none"
            )
        if self.budget is not None:
            self.budget.admit(self.history, cost)
        self.history.update(cost)
        for step in cost:
            if not self.history[step]:
                del self.history[step]
        self._steps_by_engine[self.engine] += 1
        self.settings = {
            key: value if self.settings.get(key, value) == value else None
            for key, value in settings.items()
        }

    def credit_resumed_epoch(self, epoch: Epoch, paid_at: float, steps: int) -> None:
        """Credit an epoch with what was paid for it by `steps`, unless another loop can use it."""
        if self._prepaid is not None and not self._prepaid.trained_on:
            self._prepaid.paid_at = math.inf
        if steps == self.steps and not self._steps_by_engine[self.engine]:
            self._prepaid, epoch.paid_at = epoch, paid_at

    def state(self) -> dict[str, Any]:
        """Return all of it as plain data, which holds neither key nor seed."""
        return {
            "version": FORMAT_VERSION,
            "history": [[*step, count] for step, count in self.history.items()],
            "steps_by_engine": dict(self._steps_by_engine),
            "draws": self.draws,
            "epochs": self.epochs,
            "caveats": sorted(self.caveats),
            "settings": dict(self.settings),
        }

    def covers(self, other: "Account") -> bool:
        """Tell whether this account counts every step of `other`."""
        return other._steps_by_engine <= self._steps_by_engine

    def is_ahead_of(self, state: Mapping[str, Any]) -> bool:
        """Tell whether this account has gone on from `state`. Raise if that cannot be loaded."""
        if state["version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"the saved privacy account has format version {state['version']}; upgrade fsdp_dp"
            )
        ours, theirs = self._steps_by_engine, Counter(state["steps_by_engine"])
        if ours <= theirs:
            return False
        if theirs <= ours:
            return True
        raise CheckpointError(
            "this engine and the saved run each count steps that the other has not, and one "
            "account cannot replace the other; load into a new PrivacyEngine"
        )

    def load_foreign(self, history: Iterable[Sequence[float]]) -> None:
        """Start from another library's Poisson steps: (noise multiplier, rate, how many)."""
        spent: Counter[Gaussian] = Counter()
        for sigma, rate, count in history:
            step = Gaussian(check.non_negative("σ", sigma), check.rate("the sample rate", rate))
            spent[step] += check.count("the number of steps", count)
        if self.steps:
            raise CheckpointError("this engine has counted steps; load into a new PrivacyEngine")
        if spent:
            settings = dict.fromkeys(("sample_rate", "noise_multiplier", "max_grad_norm"))
            self.settings = settings | {"sampler": "poisson", "unit": "record"}
            self.history, self._steps_by_engine = spent, Counter(foreign=spent.total())

    def load(self, state: Mapping[str, Any]) -> None:
        """Take over a saved account, unless this one is ahead of it."""
        if self.is_ahead_of(state):
            return
        if (theirs := Counter(state["steps_by_engine"])) != self._steps_by_engine:
            self._steps_by_engine, self.first_fresh_draw = theirs, state["draws"]
        self.history = Counter({Gaussian(sigma, rate): n for sigma, rate, n in state["history"]})
        self.draws, self.epochs = max(self.draws, state["draws"]), state["epochs"]
        self.caveats.update(state["caveats"])
        self.settings = dict(state["settings"])
        if self.budget is not None:
            self.budget.forget()
