"""A moving average of the weights. It is made from released weights, and so costs no ε."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fsdp_dp import check
from fsdp_dp.mechanism import reshard_models_with
from fsdp_dp.precision.dtypes import wide

_AVERAGE, _COUNT = "weight_average", "weights_averaged"  # in a parameter's state
_AVERAGED: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class WeightAverage:
    """Keeps an exponential moving average (EMA) of the parameters that `optimizer` trains.

    It is updated after each step, and lies in the optimizer's state. So it is sharded as the
    parameters are, and is in every checkpoint of the optimizer. The first steps weigh no more than
    they should, as the average does not start from the initial weights.

    Args:
        optimizer: The private optimizer, or any other. If the model is not private and was sharded
            by `fully_shard` alone, call its `reshard()` after each evaluation.
        decay: From 0 to 1. The average spans about 1 / (1 − decay) steps.
    """

    def __init__(self, optimizer: Optimizer, decay: float) -> None:
        self._optimizer = getattr(optimizer, "original_optimizer", optimizer)
        self._kept: list[tuple[Tensor, Tensor]] = []  # each parameter's own values, while `applied`
        decay = check.probability("decay", decay)
        if self._optimizer in _AVERAGED:
            raise ValueError(
                "this optimizer already has a WeightAverage, and its state holds only one; use that"
            )
        _AVERAGED.add(self._optimizer)
        self._optimizer.register_step_pre_hook(self._refuse_step_while_applied)
        self._optimizer.register_step_post_hook(functools.partial(_update, decay))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Return a context in which the model has the averaged weights, to evaluate or export."""
        outer, self._kept = self._kept, [(p, p.detach().clone()) for p, _ in self._averages()]
        try:
            self.copy_to_model()
            yield
        finally:
            _copy(self._kept)
            self._kept = outer

    def copy_to_model(self) -> None:
        """Replace the model's weights by the average, for good."""
        _copy(self._averages())

    def _averages(self) -> list[tuple[Tensor, Tensor]]:
        return [(p, own[_AVERAGE]) for p, own in self._optimizer.state.items() if _AVERAGE in own]

    def _refuse_step_while_applied(self, *_: Any) -> None:
        if self._kept:
            raise RuntimeError(
                "a step under WeightAverage.applied() would be undone; leave it first"
            )


@torch.no_grad()
def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    reshard_models_with(parameter for parameter, _ in pairs)
    for parameter, values in pairs:
        parameter.copy_(values)


@torch.no_grad()
def _update(decay: float, optimizer: Optimizer, *_: Any) -> None:
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        # An optimizer takes a state that is not empty for one that it has made.
        if parameter.grad is None and _AVERAGE not in optimizer.state.get(parameter, ()):
            continue
        state, now = optimizer.state[parameter], parameter.detach().to(wide(parameter.dtype))
        count = state[_COUNT] = state.get(_COUNT, 0) + 1
        average = state[_AVERAGE].to(now.dtype) if count > 1 else now.clone()
        state[_AVERAGE] = average.lerp_(now, (1 - decay) / (1 - decay**count))
