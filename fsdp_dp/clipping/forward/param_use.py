"""What is recorded of one use of a parameter. See Note [Vocabulary]."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fsdp_dp.clipping.forward.routing import Route
from fsdp_dp.clipping.gradients.forms import PerExampleGrads

# Takes the output's gradient and the saved tensors, each with a leading axis of examples.
Emit = Callable[..., PerExampleGrads]


class Broadcast(NamedTuple):
    """How a tensor was expanded to meet the batch."""

    axes: frozenset[int]  # along which it is the same for all rows
    defers: bool  # the gradient flows on to an earlier use, if the examples lie along none of them
    direct: bool  # it is a parameter itself, or a view of one


class Formula(NamedTuple):
    """How a rule turns an output's gradient into per-example gradients, whatever the batch."""

    operation: str
    names: tuple[str, ...]  # of the trainable parameters involved
    emit: Emit
    stacks_as: Hashable = None  # equal for formulas that differ only in `names`, unless None
    broadcast: Broadcast | None = None
    may_be_crowded: bool = False  # whether several examples may reach one row without mixing


@dataclass(eq=False, slots=True)  # freezing it would double the time that making one takes
class ParamUse:
    """Made from a `Formula` and the operation's tensors, and never changed."""

    operation: str
    names: tuple[str, ...]
    emit: Emit
    stacks_as: Hashable
    broadcast: Broadcast | None
    may_be_crowded: bool
    row_shape: tuple[int, ...]  # the output's leading axes, along one of which the examples lie
    batch_independent: bool  # its output is
    route: Route | None  # of the output's first axis
    size: int  # the elements of the output and of the saved tensors
    dtype: torch.dtype  # of the output
    device: torch.device
    checkpointed: bool
    input_sizes: list[int]  # of the model's arguments that hold examples, once the forward ends

    @property
    def formula(self) -> Formula:
        return Formula(*(getattr(self, field) for field in Formula._fields))

    @property
    def defers(self) -> bool:
        return self.broadcast is not None and self.broadcast.defers

    def may_hold_examples_along(self, axis: int | None) -> bool:
        return self.broadcast is None or axis in self.broadcast.axes

    def __str__(self) -> str:
        return f"{self.operation} on {' and '.join(self.names)}"
