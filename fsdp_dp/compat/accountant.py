"""`engine.accountant`: a view of the engine's account."""

from collections.abc import Callable, Mapping
from typing import Any

import fsdp_dp
from fsdp_dp.missing import lacks
from fsdp_dp.privacy.accounting.account import Account


class Accountant:
    """Reads, saves and loads the account. Only the private optimizer adds to it."""

    __slots__ = ("_account", "_name", "get_epsilon")

    def __init__(self, account: Account, name: str, get_epsilon: Callable[..., float]) -> None:
        self._account, self._name, self.get_epsilon = account, name, get_epsilon

    @property
    def history(self) -> tuple[tuple[float, float, int], ...]:
        """Each noise multiplier and sampling rate that was charged, and how often."""
        return tuple((*step, count) for step, count in self._account.history.items())

    @history.setter
    def history(self, _: object) -> None:
        raise AttributeError(
            "history cannot be set, as it lacks the counters that keep noise from being reused; "
            "carry the account over with engine.accountant.load_state_dict(old.state_dict())"
        )

    def mechanism(self) -> str:
        return self._name

    def state_dict(self) -> dict[str, Any]:
        return self._account.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what `state_dict` of this class, or of one of Opacus' accountants, returned."""
        if "mechanism" in state_dict:
            self._account.load_foreign(state_dict["history"])
        else:
            self._account.load(state_dict)

    def take_over(self, other: object) -> None:
        """Load `other`, and make it a view of this account, so that it misses no later step."""
        if not isinstance(other, Accountant):
            raise TypeError(
                f"{type(other).__name__} would not count this engine's steps; load its own with "
                "engine.accountant.load_state_dict(old.state_dict()), and keep engine.accountant. "
                "To choose the method, pass accountant= to PrivacyEngine"
            )
        self.load_state_dict(other.state_dict())
        other._account, other._name, other.get_epsilon = self._account, self._name, self.get_epsilon

    def __len__(self) -> int:
        return self._account.steps

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._name, self.state_dict())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(lacks("the accountant", name))


def _restored(name: str, state: Mapping[str, Any]) -> Accountant:
    """Return the accountant of a new engine, with this state and no key. Pickles name this."""
    accountant: Accountant = fsdp_dp.PrivacyEngine(accountant=name, secure_mode=True).accountant
    accountant.load_state_dict(state)
    return accountant
