"""The table of rules, and what several rules share.

A rule is called as `rule(context, operation, *args, **kwargs)` when an operand is a trainable
parameter or comes from one. It returns the operation's result, or NotImplemented to let the
operation run as it is. A parameter that it leaves attached takes the general path.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.precision.dtypes import autocast_dtype

Rule = Callable[..., Any]

RULES: dict[Any, Rule] = {}


def rule_for(*operations: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, rule))
        return rule

    return register


class Affine:
    """An operation's weight and bias: detached, and traced, where they come from parameters.

    `names` is empty if neither does, or if the input too is a function of parameters alone. The
    layer is `stackable` if each trace is that of a whole parameter.
    """

    def __init__(self, context: RuleContext, input: Tensor, weight: Any, bias: Any) -> None:
        of_weight = context.provenance.trace(weight)
        of_bias = None if bias is None else context.provenance.trace(bias)
        self.traces, self.weight, self.bias = (of_weight, of_bias), weight, bias
        names: tuple[str, ...] = ()
        self.stackable = True
        if of_weight:
            self.weight, names = weight.detach(), of_weight.names
            self.stackable = of_weight.is_parameter
        if of_bias:
            self.bias, both = bias.detach(), names + of_bias.names
            names = tuple(dict.fromkeys(both))
            self.stackable &= of_bias.is_parameter and names == both
        self.names = () if context.derivable and input.requires_grad else names

    def stacks_as(self, *settings: Hashable) -> Hashable:
        """Return `ParamUse.stacks_as`, given all else on which the rule's `emit` depends."""
        weight, bias = self.traces
        return (weight and weight.shape, bias and bias.shape, settings) if self.stackable else None


def as_autocast_would(tensor: Tensor) -> Tensor:
    """Cast a product's input here, so that the copy kept for the backward is the small one."""
    dtype = autocast_dtype(tensor.device)
    return tensor if dtype is None or tensor.element_size() == 8 else tensor.to(dtype)
