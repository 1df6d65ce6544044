"""Puts off a head's product until the model does more than to scale or cap it.

See Note [The head].
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.operations import operands_of
from fsdp_dp.clipping.head.chunks import Step
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.operations import getters, named
from fsdp_dp.precision.dtypes import autocast_dtype
from fsdp_dp.trees import map_tensors

_MARK = "_fsdp_dp_stands_for_logits"
_USE_WHOLE = "use language_model_loss on the whole logits in place of ChunkedLoss"
_METADATA = named("size dim numel is_floating_point __len__") | getters("shape dtype device ndim")
# Given no second tensor, they work on each element alone.
_POINTWISE = named(
    "mul div true_divide add sub neg tanh sigmoid clamp to float double half bfloat16 contiguous "
    "clone __mul__ __rmul__ __truediv__ __add__ __radd__ __sub__"
)
_IN_PLACE = {
    in_place: getattr(Tensor, name)
    for name, special in [("mul", "mul"), ("div", "truediv"), ("add", "add"), ("tanh", "tanh")]
    for in_place in named(f"{name}_ __i{special}__")
}


@dataclasses.dataclass
class PendingLogits:
    """Logits that are not computed yet: `steps`, applied to a linear layer's output."""

    stand_in: Tensor  # has their shape, no memory, and NaN as its value
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # of the product
    with_gradient: bool
    version: int  # of `hidden`
    steps: tuple[Step, ...] = ()
    computed: Tensor | None = None

    def compute(self) -> Tensor:
        if self.computed is not None:
            return self.computed
        if self.with_gradient and not torch_compat.outside_autograd_functions():
            raise UnsupportedModelError(
                f"the model gives its logits to an autograd function; {_USE_WHOLE}"
            )
        self.require_intact()
        device, lowered = self.hidden.device.type, self.dtype != self.weight.dtype
        with torch.set_grad_enabled(self.with_gradient):
            with torch.autocast(device, self.dtype if lowered else None, lowered):
                logits = F.linear(self.hidden.to(self.dtype), self.weight, self.bias)
            for step in self.steps:
                logits = step(logits)
        self.computed = logits
        return logits

    def require_intact(self) -> None:
        if torch_compat.version(self.hidden) != self.version:
            raise UnsupportedModelError(
                f"the model overwrites its head's input after the head has run; {_USE_WHOLE}"
            )


class DeferredLogits(TorchFunctionMode):
    """Active from the head's call to the end of the model's, above the interceptor."""

    def __init__(self) -> None:
        super().__init__()
        self._deferred: dict[int, PendingLogits] = {}
        self.needed_by: str | None = None  # the first operation that got real logits

    def defer(self, head: nn.Linear, hidden: Tensor) -> Tensor:
        """Return a stand-in for `head(hidden)`."""
        weight, bias = head.weight, head.bias
        dtype = autocast_dtype(hidden.device) or weight.dtype
        dtype = weight.dtype if weight.dtype == torch.float64 else dtype
        stand_in = _stand_in((*hidden.shape[:-1], weight.shape[0]), dtype, hidden.device)
        state = torch.is_grad_enabled(), torch_compat.version(hidden)
        return self._add(PendingLogits(stand_in, hidden, weight, bias, dtype, *state))

    def behind(self, tensor: Any) -> PendingLogits | None:
        return self._deferred.get(id(tensor))

    def computed(self, tree: Any) -> Any:
        """Return `tree` with real logits in the place of each stand-in."""
        return map_tensors(lambda t: own.compute() if (own := self.behind(t)) else t, tree)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = operands_of(args, kwargs)
        if func in _METADATA or not any(map(self.behind, operands)):
            return func(*args, **kwargs)
        own = self.behind(args[0]) if args and len(operands) == 1 else None
        alike = own and own.computed is None and own.with_gradient == torch.is_grad_enabled()
        if own and alike and (result := self._note(own, func, args[1:], kwargs)) is not None:
            return result
        self.needed_by = self.needed_by or getattr(func, "__name__", str(func))
        args, kwargs = self.computed((args, kwargs))
        return func(*args, **kwargs)

    def _note(self, own: PendingLogits, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Return a stand-in for the operation's result, if it can be applied to each chunk."""
        if func not in _POINTWISE and func not in _IN_PLACE:
            return None
        step = functools.partial(_apply, _IN_PLACE.get(func, func), args, kwargs)
        with torch_compat.unwatched():
            result = step(empty := own.stand_in.new_empty(0))
            if result.device != empty.device or not result.is_floating_point():
                return None
        if result is empty:  # a cast that changes nothing
            return own.stand_in
        if func in _IN_PLACE:
            own.steps += (step,)
            return own.stand_in
        stand_in = _stand_in(own.stand_in.shape, result.dtype, result.device)
        return self._add(dataclasses.replace(own, stand_in=stand_in, steps=(*own.steps, step)))

    def _add(self, deferred: PendingLogits) -> Tensor:
        self._deferred[id(deferred.stand_in)] = deferred
        return deferred.stand_in


def is_stand_in(tensor: Tensor) -> bool:
    """Tell whether reading `tensor` would make the whole logits."""
    return _MARK in vars(tensor)


def _apply(func: Any, args: Any, kwargs: Any, logits: Tensor) -> Tensor:
    return func(logits, *args, **kwargs)


def _stand_in(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch_compat.unwatched():
        stand_in = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
    vars(stand_in)[_MARK] = True
    return stand_in
