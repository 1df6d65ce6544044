"""Lets a model run on a batch of no examples.

Many models cannot reshape an empty tensor, and a sharded one must run on every rank. So it runs on
a placeholder, whose output and gradient are discarded.
"""

from typing import Any

import torch
from torch import Tensor

from fsdp_dp.trees import map_tensors, tensors_in


class Placeholder:
    """The latest call's first example, as zeros are not a valid input to every model."""

    def __init__(self) -> None:
        self._rows: list[Tensor | None] = []

    def remember(self, tensors: list[Tensor], examples: int) -> None:
        self._rows = [
            t.detach()[:1].clone() if t.shape[:1] == (examples,) else None for t in tensors
        ]

    def put_into(self, arguments: Any) -> Any:
        """Return an empty batch's arguments with one example."""
        tensors = tensors_in(arguments)
        rows = self._rows if len(self._rows) == len(tensors) else [None] * len(tensors)
        pairs = [(t, r) for t, r in zip(tensors, rows, strict=True) if t.shape[:1] == (0,)]
        known = {id(t): r for t, r in pairs if r is not None and r.dim() == t.dim() and r.numel()}
        resized = any(r.shape[1:] != t.shape[1:] for t, r in pairs if r is not None)

        def fill(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != (0,):
                return tensor
            if (row := known.get(id(tensor))) is None:
                return tensor.new_zeros(1, *tensor.shape[1:])
            for axis, size in list(enumerate(tensor.shape))[1:]:  # cut, or repeat the last
                positions = torch.arange(size, device=row.device).clamp_(max=row.shape[axis] - 1)
                row = row.index_select(axis, positions)
            is_length = resized and row.dim() == 1 and row.dtype in (torch.int32, torch.int64)
            return (row.clamp(max=1) if is_length else row).to(tensor, copy=True)

        def fill_and_attach(tensor: Tensor) -> Tensor:
            filled = fill(tensor)
            # Its backward must run as on the other ranks, in a frozen model too.
            return (
                filled + tensor.sum(0) if tensor.requires_grad and filled is not tensor else filled
            )

        return map_tensors(fill_and_attach, arguments)


def with_one_token(arguments: Any) -> Any:
    """Return the arguments of a packed row of no documents with one, of a single token."""

    def fill(tensor: Tensor) -> Tensor:
        if tensor.shape == (0,) and tensor.dtype == torch.int32:  # the offsets
            return torch.arange(2, dtype=tensor.dtype, device=tensor.device)
        if tensor.numel():
            return tensor
        filled = tensor.new_zeros([max(size, 1) for size in tensor.shape])
        return filled + tensor.sum() if tensor.requires_grad else filled

    return map_tensors(fill, arguments)


def without_placeholder(output: Any, packed: bool) -> Any:
    """Return the output for an empty batch, given that for its placeholder."""

    def cut(tensor: Tensor) -> Tensor:
        if packed and tensor.shape[:2] == (1, 1):
            return tensor[:, :0]
        return tensor[:0] if tensor.dim() else tensor

    return map_tensors(cut, output)
