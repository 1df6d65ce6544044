"""The table of rules, and what a rule may ask of the capture.

A rule is called as `rule(capture, operation, *args, **kwargs)` when an operand is a trainable
parameter or comes from one. It returns the operation's result, or NotImplemented to let the
operation run as it is. A parameter that it leaves attached becomes a leak, and is refused.
"""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from fsdp_dp.clipping.batch_indices import BatchIndices
from fsdp_dp.clipping.origins import Origins
from fsdp_dp.clipping.use import Use
from fsdp_dp.precision.dtypes import autocast_dtype

Rule = Callable[..., Any]

RULES: dict[Any, Rule] = {}


class Recorder(Protocol):
    origins: Origins
    batch_indices: BatchIndices

    def tap(self, output: Tensor, use: Use, *saved: Tensor) -> Tensor: ...


def rule_for(*operations: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, rule))
        return rule

    return register


class Affine:
    """An operation's weight and bias: detached, and named, where they are trainable parameters."""

    def __init__(self, capture: Recorder, weight: Any, bias: Any) -> None:
        self.weight_name = capture.origins.parameter_name(weight)
        self.bias_name = capture.origins.parameter_name(bias)
        self.weight = weight.detach() if self.weight_name else weight
        self.bias = bias.detach() if self.bias_name else bias
        self.names = tuple(name for name in (self.weight_name, self.bias_name) if name)


def as_autocast_would(tensor: Tensor) -> Tensor:
    """Cast a product's input here, so that the copy kept for the backward is the small one."""
    dtype = autocast_dtype(tensor.device)
    return tensor if dtype is None or tensor.element_size() == 8 else tensor.to(dtype)
