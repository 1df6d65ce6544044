"""Reads the many ways in which torch picks and writes rows as one: `tensor[index] = written`."""

from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.operations import named

GET, SET = Tensor.__getitem__, Tensor.__setitem__
SPLIT = named("split split_with_sizes chunk tensor_split")

_SELECT = named("index_select")
_MASKED_SELECT = named("masked_select")
_PUT = named("index_put index_put_")
_WRITE = named("index_add index_add_ index_copy index_copy_")
_ALONG_AN_AXIS = named(
    "gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ index_reduce "
    "index_reduce_"
)
_OTHER = named("take take_along_dim masked_select masked_scatter masked_scatter_ repeat_interleave")
_CUT = SPLIT | named("unbind narrow select")
_BASIC = frozenset([int, slice, EllipsisType, NoneType])
_ALL = slice(None)

INDEXING = {GET, SET, torch_compat.PACK, *_SELECT, *_PUT, *_WRITE, *_ALONG_AN_AXIS, *_OTHER}
CUTTING = {GET, *_CUT}


class Indexing(NamedTuple):
    key: tuple[Any, ...] | None  # as `[]` would take it, if that is known
    written: Any

    def stays_within_rows(self, tensor: Tensor, examples: int) -> bool:
        """Tell whether it picks only within rows, along an axis that is not the examples'."""
        index = self.key
        if index is None or any(entry is None for entry in index[:-1]):
            return False
        along_last_axis = len(index) == 2 and index[0] is Ellipsis and not is_mask(index[1])
        if along_last_axis and tensor.dim() > 1:
            return True
        axis = next(i for i, entry in enumerate(index) if not isinstance(entry, slice))
        return axis > 0 and tensor.shape[axis : axis + 1] != (examples,)

    def positions(self, tensor: Tensor) -> tuple[Tensor, int] | None:
        """Return where each picked row lies, and on how long an axis, if rows are picked."""
        first, *rest = self.key or (None,)
        if not isinstance(first, Tensor) or any(map(is_mask, rest)):
            return None
        if is_mask(first) and not _holds_indices(tuple(rest)):
            positions, length = first.flatten().nonzero()[:, 0], first.numel()
        elif first.dim() == 1 and not is_mask(first) and all(_pairs_with(first, e) for e in rest):
            positions, length = first % max(len(tensor), 1), len(tensor)
        else:
            return None
        return positions.to(tensor.device, torch.int64), length


def read(func: Any, args: Any, kwargs: dict[str, Any]) -> Indexing | None:
    """Return what an operation does to its first operand, if it indexes by a tensor or a list."""
    if func is torch_compat.PACK:
        return Indexing(None, None)
    indices = args[1] if func in (GET, SET) else (*args[1:], *kwargs.values())
    if func not in INDEXING or not _holds_indices(indices):
        return None
    if func in (GET, SET) or (func in _PUT and len(args) > 2):
        index = tuple(args[1]) if func in _PUT or isinstance(args[1], tuple) else (args[1],)
        return Indexing(index, args[2] if len(args) > 2 else None)
    if func in _MASKED_SELECT and len(args) == 2 and args[0].shape == args[1].shape:
        return Indexing((args[1],), None)
    if func in _SELECT or func in _WRITE or func in _ALONG_AN_AXIS:
        given = dict(zip(("input", "dim", "index", "source"), args, strict=False)) | kwargs
        before = given["dim"] % max(given["input"].dim(), 1)
        if before or func not in _ALONG_AN_AXIS:
            return Indexing((*[slice(None)] * before, given["index"]), given.get("source"))
    return Indexing(None, None)


def cuts_first_axis(func: Any, tensor: Tensor, result: Any, args: Any, kwargs: Any) -> bool:
    """Tell whether an operation took a part of the first axis, by numbers and not by indices."""
    if func is GET:
        first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        if isinstance(first, slice):
            return len(result) < len(tensor)
        return isinstance(first, int | Tensor)
    position = 2 if func in SPLIT else 1
    axis = args[position] if len(args) > position else kwargs.get("dim", 0)
    return func in _CUT and axis in (0, -tensor.dim())


def keeps_first_axis(index: Any) -> bool:
    """Tell whether `tensor[index]` takes all of the first axis, and picks by numbers alone."""
    if type(index) is not tuple or not index or not _BASIC.issuperset(map(type, index)):
        return False
    return index[0] is Ellipsis or index[0] == _ALL


def is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bool, torch.uint8)


def _pairs_with(first: Tensor, entry: Any) -> bool:
    return entry.shape == first.shape if isinstance(entry, Tensor) else not _holds_indices(entry)


def _holds_indices(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_indices, value))
    if isinstance(value, Tensor):
        return value.dim() > 0 and not value.is_floating_point()
    return isinstance(value, list | np.ndarray)
