"""Shows the engine a time-major model's arguments and outputs with the examples first."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fsdp_dp.trees import map_tensors, tensors_in


class _Order(enum.Enum):
    """How a tensor holds the examples. Where several fit its shape, the earliest is taken."""

    TIME_FIRST = enum.auto()  # (T, B, ...)
    BATCH_FIRST = enum.auto()  # (B, ...), or not at all
    FLAT = enum.auto()  # (T · B, ...)


class Turn(NamedTuple):
    """Views of the tensors of a tree with the examples first, and the way back."""

    examples: int = 0
    orders: Sequence[_Order] = ()

    def forth(self, tree: Any) -> Any:
        return self._apply(tree, lambda t: t.unflatten(0, (-1, self.examples)).transpose(0, 1))

    def back(self, tree: Any) -> Any:
        return self._apply(tree, lambda t: t.transpose(0, 1).flatten(0, 1))

    def _apply(self, tree: Any, flat: Callable[[Tensor], Tensor]) -> Any:
        if not self.orders:
            return tree
        orders, done = iter(self.orders), dict[int, Tensor]()  # attention compares by identity

        def turn(tensor: Tensor) -> Tensor:
            if (order := next(orders)) is _Order.BATCH_FIRST:
                return tensor
            turned = flat(tensor) if order is _Order.FLAT else tensor.transpose(0, 1)
            return done.setdefault(id(tensor), turned)

        return map_tensors(turn, tree)


class Axes:
    """Reads the layout off shapes. What a call rules out stays so when sizes later coincide.

    A wrong reading makes the examples seem to mix, which the first steps' checks refuse.
    """

    def __init__(self, batch_first: bool) -> None:
        self.batch_first = batch_first
        self._possible: dict[Hashable, list[_Order]] = {}

    def of_arguments(self, arguments: Any) -> Turn:
        if self.batch_first:
            return Turn()
        shapes = [tensor.shape for tensor in tensors_in(arguments) if tensor.dim() > 1]
        return self.of("arguments", arguments, shapes[0][1]) if shapes else Turn()

    def of(self, role: str, tree: Any, examples: int) -> Turn:
        if self.batch_first:
            return Turn()
        tensors = enumerate(tensors_in(tree))
        return Turn(examples, [self._order(role, index, t, examples) for index, t in tensors])

    def _order(self, role: str, index: int, tensor: Tensor, examples: int) -> _Order:
        shape, fitting = tensor.shape, []
        if shape[1:2] == (examples,):
            fitting.append(_Order.TIME_FIRST)
        if shape[:1] == (examples,):
            fitting.append(_Order.BATCH_FIRST)
        rows = shape[0] if shape else 0
        if role != "arguments" and rows and examples and rows % examples == 0:
            fitting.append(_Order.FLAT)
        if not fitting:
            return _Order.BATCH_FIRST
        key = role, index, len(shape)
        left = [order for order in fitting if order in self._possible.get(key, ())] or fitting
        if examples > 1:
            self._possible[key] = left
        return left[0]
