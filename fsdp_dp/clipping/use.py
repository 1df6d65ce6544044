"""What is recorded of one use of a parameter. See Note [Vocabulary]."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fsdp_dp.clipping.parts import Part
from fsdp_dp.clipping.rows import Rows

Parts = Iterable[tuple[str, Part]]

# Takes the output's gradient and the saved tensors, each with a leading axis of examples.
Emit = Callable[..., Parts]


@dataclass(eq=False)
class Use:
    operation: str
    names: tuple[str, ...]  # of the trainable parameters involved
    row_shape: tuple[int, ...]  # the output's leading axes, along one of which the examples lie
    emit: Emit
    # For a tensor that was broadcast, the axes along which it is the same for all rows.
    broadcast_axes: frozenset[int] | None = None
    # Whether the gradient flows on to an earlier use when the examples lie along no such axis.
    defers: bool = False
    # Whether rows were picked by an index tensor earlier in the forward.
    after_indexing: bool = False
    # Set before the backward, by the probe. None: no layout keeps the examples apart.
    rows: Rows | None = None
    # Set if the probe found the gradient to be zero, so that it could not check `rows`.
    unchecked: bool = False

    def __str__(self) -> str:
        return f"{self.operation} on {' and '.join(self.names)}"
