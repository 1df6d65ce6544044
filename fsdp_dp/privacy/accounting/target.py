"""Holds the steps that `make_private_with_epsilon` planned to their target."""

from collections import Counter
from itertools import chain

from fsdp_dp.errors import BudgetExhaustedError
from fsdp_dp.privacy.accounting.account import Account
from fsdp_dp.privacy.accounting.budget import Budget
from fsdp_dp.privacy.accounting.history import Gaussian, History


class Target:
    """Lets none of the next `steps` steps of one model take the account's ε past the limit.

    The caller has found that `price` keeps within the limit, so ε is evaluated only for a run that
    spends something else. Steps that a checkpoint brings in count among the planned ones.
    """

    def __init__(self, budget: Budget, account: Account, price: History, steps: int) -> None:
        self._budget, self._account, self._price = budget, account, price
        self._planned = account.history + Counter(price)
        self._steps, self._loaded_before = steps, account.loaded_steps
        self._taken, self._expected_step = 0, account.steps

    def admit(self, cost: History) -> None:
        """Raise if this is a planned step, and its `cost` would pass the target."""
        account = self._account
        if self._taken + account.loaded_steps - self._loaded_before >= self._steps:
            return
        history = account.history
        kinds = chain(cost, reversed(history))
        if all(history[step] + cost.get(step, 0) <= self._planned[step] for step in kinds):
            return
        if account.steps != self._expected_step:
            self._budget.forget()  # it has not seen the steps between
        try:
            self._budget.admit(history, cost)
        except BudgetExhaustedError:
            raise self._exhausted(cost) from None
        self._expected_step = account.steps + 1

    def count_step(self) -> None:
        self._taken += 1

    def _exhausted(self, cost: History) -> BudgetExhaustedError:
        total = Counter(self._account.history)
        total.update(cost)
        return BudgetExhaustedError(
            f"this step would take ε past target_epsilon = {self._budget.limit:g} at delta = "
            f"{self._budget.delta:g} within the {self._steps} planned steps, so it was not taken; "
            f"the model is within the target as it stands. {self._cause(total - self._planned)}"
        )

    def _cause(self, unplanned: Counter[Gaussian]) -> str:
        sigma, rate = next(iter(self._price), Gaussian(0.0, 1.0))
        if rate < 1 and any(step.rate == 1 for step in unplanned):
            return (
                "Steps were charged with no amplification, as their batches were not the private "
                "loader's next draw. Train on each of its batches once, whole and in turn"
            )
        if (least := min((step.sigma for step in unplanned), default=sigma)) < sigma:
            return (
                f"The noise multiplier was {least:.4g}, below the {sigma:.4g} chosen for the "
                "target. Leave it as chosen, and load a checkpoint before "
                "make_private_with_epsilon; for a noise schedule, use make_private with "
                "PrivacyEngine(max_epsilon=...)"
            )
        return (
            "The engine has charged more than was planned: for another model, for a checkpoint's "
            "steps, or for cycles of bands or epochs of fixed batches that were left early or read "
            "out of turn. Load a checkpoint before make_private_with_epsilon, finish each epoch, "
            "or raise the target"
        )
