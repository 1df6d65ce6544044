"""Counts the examples in a call of the model, and lets a model run on none."""

from typing import Any

from torch import Tensor

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.trees import map_tensors, tensors_in


class Inputs:
    """The arguments of one call. The examples lie along the first axis of its tensors."""

    def __init__(self, arguments: Any) -> None:
        self._shapes = [t.shape for t in tensors_in(arguments) if t.dim()]
        self.empty = bool(self._shapes) and self._shapes[0][0] == 0

    def count(self, output: Any) -> tuple[int, int]:
        """Return the number of examples, and the size of the input that shows it."""
        if self.empty:
            return 0, 0
        shapes = self._shapes
        if len({shape[0] for shape in shapes}) > 1:  # some are shared, such as a causal mask
            leading = next((len(t) for t in tensors_in(output) if t.dim() and t.requires_grad), 0)
            shapes = [shape for shape in shapes if shape[0] == leading]
        if not shapes:
            raise UnsupportedModelError(
                "cannot tell how many examples the model got: its inputs' shapes are "
                f"{[tuple(shape) for shape in self._shapes]}; pass and return tensors that hold "
                "the examples along their first dimension"
            )
        return shapes[0][0], shapes[0].numel()


def with_placeholder(arguments: Any) -> Any:
    """Return an empty batch's arguments with one example of zeros.

    Many models cannot reshape an empty tensor, and a sharded one must run on every rank.
    """

    def fill(tensor: Tensor) -> Tensor:
        is_empty = tensor.dim() and len(tensor) == 0
        return tensor.new_zeros(1, *tensor.shape[1:]) if is_empty else tensor

    return map_tensors(fill, arguments)


def without_placeholder(output: Any) -> Any:
    """Return the output for an empty batch, given that for its placeholder."""
    return map_tensors(lambda tensor: tensor[:0] if tensor.dim() else tensor, output)
