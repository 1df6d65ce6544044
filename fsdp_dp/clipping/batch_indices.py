"""Tells index tensors that come from the batch from those that are the same for any batch."""

import weakref
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.trees import tensors_in

# How many operands' values these read. The others give only a shape, a dtype or a device.
_READ = {
    **dict.fromkeys((Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as), 1),
    **dict.fromkeys((Tensor.new_ones, Tensor.new_zeros, torch.ones_like, torch.zeros_like), 0),
}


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
        """Mark the model's arguments, except those whose shape shows them to be shared."""
        inputs = [tensor for tensor in tensors_in(arguments) if tensor.dim()]
        for tensor in inputs:
            shared = len(tensor) == 1 or (tensor.dim() == 1 and len(tensor) != len(inputs[0]))
            if not shared and not tensor.is_floating_point():
                self._add(tensor)

    def follow(self, func: Any, result: Any, args: Any, kwargs: Any) -> None:
        """Mark an operation's integer results if any operand may come from the batch."""
        results = result if isinstance(result, tuple | list) else (result,)
        for tensor in results:
            if isinstance(tensor, Tensor) and not tensor.dtype.is_floating_point:
                operands = tensors_in(args[: _READ[func]] if func in _READ else (args, kwargs))
                if any(t in self or t.dtype.is_floating_point for t in operands):
                    self._add(tensor)

    def _add(self, tensor: Tensor) -> None:
        key, table = id(tensor), self._by_id
        table[key] = weakref.ref(tensor, lambda _: table.pop(key, None))
