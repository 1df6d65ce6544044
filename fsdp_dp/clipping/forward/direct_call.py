"""Makes a loop's `model.forward(x)` a call of the model, which torch would run without hooks."""

import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn


class DirectCall:
    """Stands in for a model's `forward`. Copies and pickles of the model get the plain method.

    A `forward` that other code has set on the instance, before or after, is left to itself: a call
    of the model would run that code a second time.
    """

    def __init__(self, model: nn.Module, needs_hooks: Callable[[], bool]) -> None:
        self._model, self._needs_hooks = model, needs_hooks
        self._stand_ins = {"forward": self, "__getstate__": _StateWithoutStandIns(model)}
        if inspect.isfunction(forward := inspect.getattr_static(type(model), "forward")):
            self.__wrapped__ = types.MethodType(forward, model)  # for `inspect.signature`
            own = vars(model).get("forward", self.__wrapped__)
            if own == self.__wrapped__ or isinstance(own, DirectCall):
                vars(model).update(self._stand_ins)

    def remove(self) -> None:
        for name, stand_in in self._stand_ins.items():
            if vars(self._model).get(name) is stand_in:
                del vars(self._model)[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        if self._needs_hooks() and vars(model).get("forward") is self:
            return nn.Module.__call__(model, *args, **kwargs)
        return type(model).forward(model, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._model, "forward")


class _StateWithoutStandIns:
    """A model's `__getstate__`. It keeps a bound `forward` out of the attributes of a copy.

    The replicas that `nn.DataParallel` makes of such a copy would all run on the copy's weights.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(self) -> Any:
        state = type(self._model).__getstate__(self._model)
        if not isinstance(state, dict):
            return state
        return {
            name: value
            for name, value in state.items()
            if value is not self and not (name == "forward" and isinstance(value, DirectCall))
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._model, "__getstate__")
