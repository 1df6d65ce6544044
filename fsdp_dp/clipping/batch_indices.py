"""Tells index tensors that come from the batch from those that are the same for any batch."""

import weakref
from typing import Any

from torch import Tensor

from fsdp_dp.trees import tensors_in


class BatchIndices:
    """The integer and boolean tensors that may hold something of the examples.

    Rows looked up by positions may be shared by all examples. Rows looked up by one example's ids
    may not, or that example would reach into the others' gradients.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, weakref.ref[Tensor]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._by_id

    def add_inputs(self, arguments: Any) -> None:
        """Mark the model's arguments, except those with one row, which any examples share."""
        inputs = [tensor for tensor in tensors_in(arguments) if tensor.dim()]
        for tensor in inputs:
            if not tensor.is_floating_point() and len(tensor) > 1:
                self._add(tensor)

    def follow(self, result: Any, args: Any, kwargs: Any) -> None:
        """Mark an operation's integer results if any operand may come from the batch."""
        results = result if isinstance(result, tuple | list) else (result,)
        for tensor in results:
            if isinstance(tensor, Tensor) and not tensor.dtype.is_floating_point:
                operands = tensors_in((args, kwargs))
                if any(t in self or t.dtype.is_floating_point for t in operands):
                    self._add(tensor)

    def _add(self, tensor: Tensor) -> None:
        key, table = id(tensor), self._by_id
        table[key] = weakref.ref(tensor, lambda _: table.pop(key, None))
