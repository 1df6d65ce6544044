"""Lets the engine hear a private model's `zero_grad`, which has no hook."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


class ZeroGrad:
    """Takes the method's place on the instance. A copy of the model gets the plain method."""

    def __init__(self, model: nn.Module, callback: Callable[[], None]) -> None:
        self._model, self._callback = model, callback
        vars(model)["zero_grad"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._callback()
        type(self._model).zero_grad(self._model, *args, **kwargs)

    def remove(self) -> None:
        if vars(self._model).get("zero_grad") is self:
            del vars(self._model)["zero_grad"]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._model).zero_grad, self._model)
