"""Follows rows that the data picks, such as the tokens that a router sends to an expert.

Note [Routing]
Indexing along the first axis gives its result a *route*: where each row was before. Operations that
keep that axis pass the route on, and the probe checks, in the first steps, that routes do predict
whose each row is. A route ends where its rows are written back or reshaped. Unless they are then at
home, the forward has *strayed*, as it has after any indexing that is not understood here. What was
found in earlier steps then counts for nothing, and the probe finds each row's example anew.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.operations import named
from fsdp_dp.trees import tensors_in

_GET, _SET = Tensor.__getitem__, Tensor.__setitem__
_SELECT = named("index_select")
_PUT = named("index_put index_put_")
_WRITE = named("index_add index_add_ index_copy index_copy_")
_ALONG_AN_AXIS = named(
    "gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ index_reduce "
    "index_reduce_"
)
_OTHER = named("take take_along_dim masked_select masked_scatter masked_scatter_ repeat_interleave")
_SPLIT, _JOIN = named("split split_with_sizes chunk tensor_split"), named("cat concat concatenate")

INDEXING = {_GET, _SET, torch_compat.PACK, *_SELECT, *_PUT, *_WRITE, *_ALONG_AN_AXIS, *_OTHER}


class Route(NamedTuple):
    """Row i was row `places[i]` of an axis of this `length`."""

    places: Tensor
    length: int


class Routes:
    """The routes of one forward's tensors, by identity."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[Route, Any]] = {}
        self.examples = 1
        self._doubts: list[Tensor | bool] = []

    def of(self, tensor: Any) -> Route | None:
        entry = self.by_id.get(id(tensor))
        return entry[0] if entry else None

    def inherited(self, result: Tensor, operands: Sequence[Tensor]) -> Route | None:
        """Return the route that `result` takes over from an operand with the same first axis."""
        routes = (route for route in map(self.of, operands) if route)
        return next((r for r in routes if r.places.shape == result.shape[:1]), None)

    def finish(self, outputs: Any) -> list[Tensor | bool]:
        """End the forward, and return flags of which one is true if it strayed."""
        for output in tensors_in(outputs):
            self._end(self.of(output))
        doubts, self._doubts = self._doubts, []
        self.by_id.clear()
        return doubts

    def follow(
        self, func: Any, result: Any, operands: list[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> None:
        """Take note of an operation on tensors that may hold something of the examples."""
        if func in INDEXING and self._follow_indexing(func, result, operands, args, kwargs):
            return
        routes = [route for route in map(self.of, operands) if route]
        if not routes or self._follow_pieces(func, result, routes, args):
            return
        for tensor in tensors_in(args[0] if func is _SET else result):
            route = self.inherited(tensor, operands) if tensor.is_floating_point() else None
            if route and (tensor.requires_grad or not torch.is_grad_enabled()):
                self._add(tensor, route)
            for other in routes if tensor.requires_grad else ():
                if route is None:
                    self._end(other)
                elif other is not route:
                    self._require_agreement(route, other)

    def _follow_indexing(
        self, func: Any, result: Any, operands: list[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> bool:
        if not torch.is_grad_enabled() or not any(t.requires_grad for t in operands):
            return False  # rows that move here must be moved back later, where that is seen
        if func is not torch_compat.PACK and not _holds_indices((*args[1:], *kwargs.values())):
            return False
        tensor, index, written = _parse(func, args, kwargs)
        if written is not None and not (isinstance(written, Tensor) and written.requires_grad):
            return False
        if index is not None and self._spares_the_examples(tensor, index):
            return False
        route = None if index is None else self._route_of(tensor, index)
        if route is None or (written is not None and self.of(written) is None):
            self._doubts.append(True)
        elif written is None:
            self._add(result, route)
        else:
            self._require_agreement(route, self.by_id[id(written)][0])
            if isinstance(result, Tensor) and (own := self.of(tensor)):
                self._add(result, own)
        return True

    def _spares_the_examples(self, tensor: Tensor, index: tuple[Any, ...]) -> bool:
        """Tell whether `index` picks only within rows, along an axis that holds no examples."""
        if index[0] is Ellipsis and len(index) == 2 <= tensor.dim() and not _is_mask(index[1]):
            axis = tensor.dim() - 1
        else:
            axis = next(i for i, entry in enumerate(index) if not isinstance(entry, slice))
        if axis == 0 or any(entry is None for entry in index[:-1]):
            return False
        holds_them = self.of(tensor) is not None or len(tensor) % self.examples == 0
        return holds_them and self.examples not in tensor.shape[axis : len(index)][:1]

    def _route_of(self, tensor: Tensor, index: tuple[Any, ...]) -> Route | None:
        first, own = index[0], self.of(tensor)
        if not isinstance(first, Tensor) or any(_is_mask(entry) for entry in index[1:]):
            return None
        if _is_mask(first) and not _holds_indices(index[1:]) and (first.dim() == 1 or not own):
            places, length = first.flatten().nonzero()[:, 0], first.numel()
        elif first.dim() == 1 and all(_pairs_with(first, entry) for entry in index[1:]):
            places, length = first % max(len(tensor), 1), len(tensor)
        else:
            return None
        places = places.to(tensor.device, torch.int64)
        return Route(own.places[places], own.length) if own else Route(places, length)

    def _follow_pieces(self, func: Any, result: Any, routes: list[Route], args: Any) -> bool:
        """Follow a tensor that is cut, or put together, along its first axis."""
        route, count = routes[0], len(routes[0].places)
        if func is _GET:
            first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            if isinstance(first, slice) and len(result) < count:
                self._add(result, route._replace(places=route.places[first]))
                return True
        elif func in _SPLIT and sum(map(len, result)) == count:
            places = route.places.split([len(piece) for piece in result])
            for piece, own in zip(result, places, strict=True):
                self._add(piece, route._replace(places=own))
            return True
        elif func in _JOIN and sum(len(r.places) for r in routes) == len(result):
            if any(other.length != route.length for other in routes):
                return False
            self._add(result, route._replace(places=torch.cat([r.places for r in routes])))
            return True
        return False

    def _end(self, route: Route | None) -> None:
        if route is not None:
            count = len(route.places)
            home = Route(torch.arange(count, device=route.places.device), count)
            self._require_agreement(route, home)

    def _require_agreement(self, first: Route, second: Route) -> None:
        """Doubt the forward unless both routes start at the same rows, or at repeats of them."""
        short, long = sorted((first, second), key=lambda route: route.length)
        if not short.length or long.length % short.length or len(short[0]) != len(long[0]):
            self._doubts.append(True)
        else:
            self._doubts.append((long.places // (long.length // short.length) != short[0]).any())

    def _add(self, tensor: Tensor, route: Route) -> None:
        key, table = id(tensor), self.by_id
        table[key] = (route, weakref.ref(tensor, lambda _: table.pop(key, None)))


def strayed(doubts: Sequence[Tensor | bool]) -> bool:
    """Tell whether any of the flags from `Routes.finish` is true. This may wait for the device."""
    flags = [doubt for doubt in doubts if isinstance(doubt, Tensor)]
    if len(flags) < len(doubts):
        return True
    return bool(flags) and bool(torch.stack([flag.to(flags[0].device) for flag in flags]).any())


def _parse(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...] | None, Any]:
    """Return the indexed tensor, the index as `[]` would take it if known, and what is written."""
    if func in (_GET, _SET) or (func in _PUT and len(args) > 2):
        index = tuple(args[1]) if func in _PUT or isinstance(args[1], tuple) else (args[1],)
        return args[0], index, args[2] if len(args) > 2 else None
    if func in _SELECT or func in _WRITE or func in _ALONG_AN_AXIS:
        given = dict(zip(("input", "dim", "index", "source"), args, strict=False)) | kwargs
        tensor, before = given["input"], given["dim"] % max(given["input"].dim(), 1)
        if before or func not in _ALONG_AN_AXIS:
            return tensor, (*[slice(None)] * before, given["index"]), given.get("source")
    return None, None, None


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bool, torch.uint8)


def _pairs_with(first: Tensor, entry: Any) -> bool:
    return entry.shape == first.shape if isinstance(entry, Tensor) else not _holds_indices(entry)


def _holds_indices(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_indices, value))
    if isinstance(value, Tensor):
        return value.dim() > 0 and not value.is_floating_point()
    return isinstance(value, list | np.ndarray)
