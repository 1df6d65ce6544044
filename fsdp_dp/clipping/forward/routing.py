"""Follows rows that the data picks, such as the tokens that a router sends to an expert.

Note [Routing]
Indexing along the first axis gives its result a *route*: where each row was before. Operations that
keep that axis pass the route on, and the probe checks, in the first steps, that routes do predict
whose each row is. A route ends where its rows are written back or reshaped. Unless they are then
back in their places, the forward has *strayed*. What was found in earlier steps then counts for
nothing, and the probe finds each row's example anew. A *doubt* is a flag that is true if it has.

A forward also strays wherever the data may move rows in a way that is not followed: by indexing
that is not understood, by picking rows before the first trainable layer or from a computed table,
or by cutting up the batch when Python has seen the data.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.clipping.forward import indexing
from fsdp_dp.clipping.forward.indexing import CUTTING, GET, INDEXING, SET, SPLIT, Indexing
from fsdp_dp.clipping.forward.operations import TO_PYTHON
from fsdp_dp.clipping.forward.provenance import Provenance
from fsdp_dp.clipping.forward.tables import ByIdentity
from fsdp_dp.operations import named
from fsdp_dp.trees import tensors_in

_JOIN = named("cat concat concatenate")
_MOVING = {*INDEXING, *CUTTING, F.embedding, F.embedding_bag}
# Other operations matter only if an operand is in one of `Routes.tables`.
FOLLOWED_ALWAYS = {*_MOVING, *TO_PYTHON}


class Route(NamedTuple):
    """Row i was row `positions[i]` of an axis of this `length`."""

    positions: Tensor
    length: int


class Routes:
    """The routes of one forward's tensors."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._routes = ByIdentity[Route]()
        self.of = self._routes.get
        self.moved = ByIdentity[bool]()  # tensors with no gradient whose rows were picked
        self.examples = 1
        self.tokens = 0  # of a packed row, within which no move is harmless
        self.python_saw_data = False
        self.without_gradients = False  # whether to follow all floats, in a replay that has none
        self._pieces = ByIdentity[bool]()  # cut from the first axis by numbers
        self.pieces_cut = 0
        self.rows_were_cut = False  # whether such a piece was used
        self._doubts: list[Tensor | bool] = []
        self.tables = self._routes.entries, self.moved.entries, self._pieces.entries

    def of_use(self, output: Tensor, operands: Sequence[Tensor]) -> Route | None:
        """Return the route of a use's output."""
        if self.moved.holds_any(operands):
            self._doubts.append(True)
        return self._inherited(output, operands) if self._routes.entries else None

    @contextlib.contextmanager
    def separate_doubts(self) -> Iterator[list[Tensor | bool]]:
        """Collect the doubts that arise here, which count only once they are given to `doubt`."""
        before, self._doubts = self._doubts, []
        try:
            yield self._doubts
        finally:
            self._doubts = before

    def note_unseen(self, inputs: Sequence[Tensor], cuts_rows: bool, shows_python: bool) -> None:
        """Take note of a compiled graph on these `inputs`, which moves no rows otherwise."""
        self.rows_were_cut |= cuts_rows or self._pieces.holds_any(inputs)
        self.python_saw_data |= shows_python

    def doubt(self, doubts: Sequence[Tensor | bool]) -> None:
        self._doubts += doubts

    def finish(self, outputs: Any) -> list[Tensor | bool]:
        """End the forward, and return flags of which one is true if it strayed."""
        if self._routes.entries:
            for output in tensors_in(outputs):
                self._end(self.of(output))
        if self.rows_were_cut and self.python_saw_data:
            self._doubts.append(True)
        doubts = self._doubts
        self._doubts, self.rows_were_cut, self.python_saw_data = [], False, False
        self.pieces_cut = 0
        self._routes.entries.clear()
        return doubts

    def follow(
        self, func: Any, result: Any, operands: list[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> None:
        """Take note of an operation on tensors that may hold something of the examples."""
        if func in TO_PYTHON:
            self.python_saw_data = True
        if self._pieces.entries and self._pieces.holds_any(operands):
            self.rows_were_cut = True
        if self.moved.entries and self.moved.holds_any(operands if func in _JOIN else operands[:1]):
            self._mark_moved(result)
        if func in _MOVING and self._follow_move(func, result, operands, args, kwargs):
            return
        if not self._routes.holds_any(operands):
            return
        routes = [route for route in map(self.of, operands) if route]
        if self._follow_pieces(func, result, routes, args):
            return
        for tensor in tensors_in(args[0] if func is SET else result):
            route = self._inherited(tensor, operands) if tensor.is_floating_point() else None
            if route and (tensor.requires_grad or not torch.is_grad_enabled()):
                self._routes.put(tensor, route)
            if not tensor.requires_grad:
                continue
            for other in routes:
                if route is None:
                    self._end(other)
                elif other is not route:
                    self._require_agreement(route, other)

    def _inherited(self, result: Tensor, operands: Sequence[Tensor]) -> Route | None:
        """Return the route that `result` takes over from an operand with the same first axis."""
        routes = (route for route in map(self.of, operands) if route)
        return next((r for r in routes if r.positions.shape == result.shape[:1]), None)

    def _follow_move(
        self, func: Any, result: Any, operands: list[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> bool:
        """Follow an operation that may move rows, and tell whether that is all it does."""
        tensor, origin_of = operands[0], self._provenance.of
        if func in (F.embedding, F.embedding_bag):
            if args[1].requires_grad and self._provenance.trace(args[1]) is None:
                self._doubts.append(True)
            return False
        move = indexing.read(func, args, kwargs)
        if move is None:
            plain = func in CUTTING and tensor.is_floating_point() and not self.of(tensor)
            if (
                plain
                and self._may_hold_examples(tensor)
                and indexing.cuts_first_axis(func, tensor, result, args, kwargs)
            ):
                for piece in tensors_in(result):
                    self._pieces.put(piece, True)
                    self.pieces_cut += 1
            return False
        examples = self.tokens or self.examples
        if self._may_hold_examples(tensor) and move.stays_within_rows(tensor, examples):
            return False
        with_grad = [t for t in operands if t.requires_grad] if torch.is_grad_enabled() else []
        if self.without_gradients:
            with_grad = [t for t in operands if t.is_floating_point()]
        if any(origin_of(t) is None for t in with_grad):
            return self._follow_indexing(move, tensor, result)
        # A batch-independent tensor's rows are no example's, but a computed table's may seem so.
        trace = self._provenance.trace(tensor)
        if tensor.requires_grad and with_grad and (trace is None or trace.is_lookup):
            self._doubts.append(True)
        by_data = len(operands) == 1 or any(origin_of(t) is None for t in operands[1:])
        if not with_grad and by_data and (origin_of(tensor) is None or move.written is not None):
            self._mark_moved(tensor if func is SET else result)
        return False

    def _follow_indexing(self, move: Indexing, tensor: Tensor, result: Any) -> bool:
        written = move.written
        has_grad = isinstance(written, Tensor) and (written.requires_grad or self.without_gradients)
        if written is not None and not has_grad:
            return False
        found, own = move.positions(tensor), self.of(tensor)
        if found is None or (own and found[1] != len(tensor)):
            self._doubts.append(True)
            return True
        route = Route(own.positions[found[0]], own.length) if own else Route(*found)
        if written is None:
            self._routes.put(result, route)
        elif (came := self.of(written)) is None:
            self._doubts.append(True)
        else:
            self._require_agreement(route, came)
            if isinstance(result, Tensor) and own:
                self._routes.put(result, own)
        return True

    def _may_hold_examples(self, tensor: Tensor) -> bool:
        if self.of(tensor):
            return True
        whole = tensor.dim() > 0 and len(tensor) % self.examples == 0
        return whole and self._provenance.of(tensor) is None

    def _mark_moved(self, result: Any) -> None:
        for tensor in tensors_in(result):
            if not tensor.requires_grad:
                self.moved.put(tensor, True)

    def _follow_pieces(self, func: Any, result: Any, routes: list[Route], args: Any) -> bool:
        """Follow a tensor that is cut, or put together, along its first axis."""
        route, count = routes[0], len(routes[0].positions)
        if func is GET:
            first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            if isinstance(first, slice) and len(result) < count:
                self._routes.put(result, route._replace(positions=route.positions[first]))
                return True
        elif func in SPLIT and sum(map(len, result)) == count:
            positions = route.positions.split([len(piece) for piece in result])
            for piece, own in zip(result, positions, strict=True):
                self._routes.put(piece, route._replace(positions=own))
            return True
        elif func in _JOIN and sum(len(r.positions) for r in routes) == len(result):
            if any(other.length != route.length for other in routes):
                return False
            self._routes.put(
                result, route._replace(positions=torch.cat([r.positions for r in routes]))
            )
            return True
        return False

    def _end(self, route: Route | None) -> None:
        if route is not None:
            count = len(route.positions)
            in_place = Route(torch.arange(count, device=route.positions.device), count)
            self._require_agreement(route, in_place)

    def _require_agreement(self, first: Route, second: Route) -> None:
        """Doubt the forward unless both routes start at the same rows, or at repeats of them."""
        short, long = sorted((first, second), key=lambda route: route.length)
        comparable = short.length and long.length % short.length == 0
        if comparable and len(short.positions) == len(long.positions):
            repeats = long.length // short.length
            self._doubts.append((long.positions // repeats != short.positions).any())
        else:
            self._doubts.append(True)


def strayed(doubts: Sequence[Tensor | bool]) -> bool:
    """Tell whether any of the flags from `Routes.finish` is true. This may wait for the device."""
    flags = [doubt for doubt in doubts if isinstance(doubt, Tensor)]
    if len(flags) < len(doubts):
        return True
    return bool(flags) and bool(torch.stack([flag.to(flags[0].device) for flag in flags]).any())
