"""Finds out which rows of each use belong to which example.

Note [Probing]
Shapes cannot tell: a time-major tensor with as many steps as examples looks batch-major. So the
backward is first run a few times on random output gradients, each time with those of about half the
examples set to zero. Zero stays exactly zero, so the rounds in which a row gets a gradient spell
out whose it is. For every two examples there is a round that keeps the one and zeroes the other,
so a row that two examples reach matches neither. One more round keeps all examples, at a larger
scale. A backward that is not linear, such as one that normalises, shows by not scaling alike.

What was found is kept for later forwards that have the same uses and matching shapes. The first
two steps are probed regardless, as weights that start at zero hide paths in the first.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.clipping.backward.graph import Graph
from fsdp_dp.clipping.checks.borders import crosses_borders
from fsdp_dp.clipping.checks.layout_cache import (
    Assignments,
    RowAssignment,
    RowLayout,
    RowLayouts,
    rows_of,
    signature,
)
from fsdp_dp.clipping.checks.rounds import codes_of, kept_examples
from fsdp_dp.clipping.forward.param_use import ParamUse
from fsdp_dp.clipping.gradients.rows import Listed, Packed, Rows, possible_rows
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel.ranks import Ranks

_NOBODY, _SEVERAL = -1, -2
_SCALE = 64  # of the round that keeps all examples


def live_rows(gradient: Tensor, row_axes: int) -> Tensor:
    """Return which rows are non-zero. One that is not finite shows nothing: 0 · NaN is NaN."""
    return _sizes(gradient, row_axes) > 0


def _sizes(gradient: Tensor, row_axes: int) -> Tensor:
    rows = gradient.reshape(*gradient.shape[:row_axes], -1)
    return rows.amax(-1).maximum(-rows.amin(-1)).double().nan_to_num_(0, 0)  # `abs` would copy


class RowProbe:
    """One series of rounds over the uses that one loss depends on."""

    def __init__(self, graph: Graph, uses: Sequence[ParamUse], rounds: int) -> None:
        self._graph, self._uses, self._examples = graph, uses, graph.examples
        self._documents = graph.documents
        self.assignments: Assignments = dict.fromkeys(uses, RowAssignment())
        self.doubted: str | None = None  # why the layouts may not hold for other batches
        # Bit r of a code is set if round r keeps the example, or gives the row a gradient.
        kept = kept_examples(graph.examples, rounds)
        self._codes = codes_of(kept)
        self._seen: dict[ParamUse, Tensor] = {}
        self._distortion: dict[ParamUse, Tensor] = {}  # how far its rows' sizes are off, their sum
        self._random = _RandomGradients(graph)
        expected = {}  # the rows' sizes in that round, over its scale

        def note(use: ParamUse, gradient: Tensor, _: object) -> bool:
            if use in self.assignments and gradient.numel():
                expected[use] = _sizes(gradient, len(use.row_shape)) / _SCALE
            return True

        graph.sweep(note, self._random.times(_SCALE))
        for number, own in enumerate(kept):

            def observe(use: ParamUse, gradient: Tensor, _: object, number: int = number) -> bool:
                if use in self.assignments and gradient.numel():
                    sizes = _sizes(gradient, len(use.row_shape))
                    bit, wanted = (sizes > 0).int() << number, expected.get(use, sizes)
                    pair = torch.stack([(sizes - wanted).abs(), sizes]) * (sizes * wanted > 0)
                    sums = pair.reshape(2, -1).sum(1)
                    self._distortion[use] = self._distortion.get(use, 0) + sums
                    self._seen[use] = self._seen[use] | bit if use in self._seen else bit
                return True

            graph.sweep(observe, self._random.times(own))

    def conclude(self, ranks: Ranks) -> RowLayouts | None:
        """Give each use a layout that holds for this batch. Return them, if beyond doubt.

        Raise if a row that holds something of the examples is reached by more than one.
        """
        layouts: RowLayouts = dict.fromkeys(self._uses)
        unsettled = self._settle_routed(layouts)
        crowded = [use for use in unsettled if not self._settle(use, layouts)]
        self._settle_zero_gradients(unsettled, layouts)
        reached = set(crowded)
        if ranks.most_among_shards(bool(crowded) and any(use.defers for use in self._uses))[0]:
            reached = self._reached_by_the_real_backward(reached)
        for use in reversed(crowded):  # the last lies nearest to the cause
            if use in reached and not use.may_be_crowded:
                raise mixed(use, self._examples, self._documents is not None)
            self._assign(use, general=use in reached)
        self._refuse_distortion([u for u in self._distortion if self.assignments[u].rows])
        return None if self.doubted else layouts

    def _assign(self, use: ParamUse, **changes: Any) -> None:
        self.assignments[use] = self.assignments[use]._replace(**changes)

    def _rows_of(self, use: ParamUse, layout: RowLayout | None) -> Rows | Listed | None:
        return rows_of(use, layout, self._examples, self._documents)

    def _layouts_for(self, shape: tuple[int, ...]) -> list[RowLayout]:
        """Return those that axes of these sizes may have."""
        if self._documents is None:
            return [*possible_rows(shape, self._examples)]
        found: list[RowLayout] = [*map(Packed, possible_rows(shape, self._documents.tokens))]
        if self._documents.tokens > self._examples:  # equal runs of more would fit only by chance
            found += [Rows(axis) for axis, size in enumerate(shape) if size == self._examples]
        return found

    def _doubt(self, use: ParamUse, zero: bool = False) -> None:
        reason = "gets a gradient of exactly zero" if zero else "has rows in no fixed order"
        self.doubted = self.doubted or f"the {use} {reason}"

    def _refuse_distortion(self, uses: list[ParamUse]) -> None:
        sums = {use: self._distortion[use].tolist() for use in uses}
        floor = max((size for _, size in sums.values()), default=0) / 1000  # below it is rounding
        for use, (off, size) in sums.items():
            if off > max(size, floor) / 4:
                raise UnsupportedModelError(
                    f"the gradient that reaches the {use} is not proportional to the loss's, so it "
                    "depends on the rest of the batch. Remove the hook or custom backward after it "
                    "that clips or normalises gradients, and let checkpoints keep the random state"
                )

    def _settle_zero_gradients(self, uses: list[ParamUse], layouts: RowLayouts) -> None:
        """Give a use whose gradient was zero the layout of its like, such as other time steps."""
        found = defaultdict(set)
        for use in uses:
            if not self.assignments[use].unchecked:
                found[signature(use, self._examples), use.row_shape].add(layouts[use])
        for use in uses:
            if self.assignments[use].unchecked and not self.assignments[use].irregular:
                like = found[signature(use, self._examples), use.row_shape]
                if len(like) == 1 and None not in like and use.route is None:
                    layouts[use] = next(iter(like))
                    self._assign(use, rows=self._rows_of(use, layouts[use]), unchecked=False)
                else:
                    self._doubt(use, zero=True)

    def _reached_by_the_real_backward(self, uses: set[ParamUse]) -> set[ParamUse]:
        """Return those `uses` that get a gradient when it stops where the real one will."""
        reached = set()

        def observe(use: ParamUse, gradient: Tensor, _: object) -> bool:
            if use in uses and live_rows(gradient, len(use.row_shape)).any():
                reached.add(use)
            return use not in self.assignments or self.assignments[use].flows(use)

        self._graph.sweep(observe, self._random.times(1))
        return reached

    def _settle_routed(self, layouts: RowLayouts) -> list[ParamUse]:
        """Settle the uses whose routes hold, and return the others. See Note [Routing]."""
        unsettled, kinds = [], defaultdict(list)
        for use in self._uses:
            if use.route is not None:
                kinds[signature(use, self._examples)].append(use)
            elif use in self._seen:
                unsettled.append(use)
        for uses in kinds.values():
            seen = [use for use in uses if use in self._seen]
            assert uses[0].route is not None
            left = [
                rows
                for rows in self._layouts_for((uses[0].route.length,))
                if all(self._route_fits(use, rows) for use in seen)
            ]
            live = any(self._seen[use].any() for use in seen)
            if not live or len(left) != 1:
                self._doubt(uses[0], zero=not live)
            if not (live and left):
                unsettled += seen
                continue
            for use in uses:
                layouts[use] = left[0]
                self._assign(use, rows=self._rows_of(use, left[0]))
        return unsettled

    def _route_fits(self, use: ParamUse, layout: RowLayout) -> bool:
        return use.may_hold_examples_along(0) and self._fits(use, self._rows_of(use, layout))

    def _fits(self, use: ParamUse, rows: Rows | Listed | None) -> bool:
        assert rows is not None
        seen = self._seen[use]
        codes = self._codes.to(seen.device)
        if isinstance(rows, Listed):
            return _within(seen.movedim(rows.axis, 0), codes[rows.owners.to(seen.device)])
        return _within(rows.by_example(seen, self._examples), codes)

    def _unrouted(self, use: ParamUse, layout: RowLayout) -> Rows | Listed:
        if not isinstance(layout, Packed):
            return layout
        return layout.listed(use.row_shape[layout.axis], self._documents)

    def _settle(self, use: ParamUse, layouts: RowLayouts) -> bool:
        """Decide how `use` is handled, unless several examples reach one of its rows."""
        seen = self._seen[use]
        possible = self._layouts_for(use.row_shape)
        left = [rows for rows in possible if self._fits(use, self._unrouted(use, rows))]
        unchecked = not seen.any()
        self._assign(use, unchecked=unchecked)
        if not unchecked and len(left) > 1:
            self._doubt(use)
        if usable := [rows for rows in left if use.may_hold_examples_along(rows.axis)]:
            layouts[use] = usable[0]
            self._assign(use, rows=self._unrouted(use, usable[0]))
            # A table whose rows the examples pick can look like a layout, by chance.
            one_each = use.row_shape[usable[0].axis or 0] == self._examples
            if use.batch_independent and not one_each and not seen.all():
                self._doubt(use, zero=unchecked)
            return True
        if use.defers or unchecked:
            return True
        if left and use.broadcast is not None and use.broadcast.direct:
            raise UnsupportedModelError(
                f"{use.names[0]} has a row of its own for each place in the batch, so an example's "
                "gradient depends on the others' number; give it the size 1 along that axis"
            )
        owners = self._owners(seen)
        if (owners == _SEVERAL).any():
            return False
        for axis in filter(use.may_hold_examples_along, range(owners.dim())):
            along = owners.movedim(axis, 0).reshape(owners.shape[axis], -1)
            first = along.amax(1, keepdim=True)
            if ((along == first) | (along == _NOBODY)).all():
                self._assign(use, rows=Listed(axis, first[:, 0]), unchecked=True, irregular=True)
                self._doubt(use)
                return True
        self._assign(use, general=True)
        return True

    def _owners(self, seen: Tensor) -> Tensor:
        table = torch.full((int(seen.max()) + int(self._codes.max()) + 1,), _SEVERAL, device="cpu")
        table[self._codes] = torch.arange(self._examples, device="cpu")
        table[0] = _NOBODY
        return table.to(seen.device)[seen]


def mixed(use: ParamUse, examples: int, packed: bool = False) -> UnsupportedModelError:
    if packed:
        return crosses_borders(f"something after the {use}", "a token got another's gradient")
    return UnsupportedModelError(
        f"the rows {tuple(use.row_shape)} of the {use} cannot be divided among the {examples} "
        "examples. Something after it mixes examples (a mean, a softmax or attention across the "
        "batch), or the model's inputs and outputs do not hold the examples along their first "
        "dimension. Compute each example's output from that example alone. If all examples share "
        "these rows, make their input a buffer, or an argument whose first dimension is 1"
    )


def _within(seen: Tensor, codes: Tensor) -> bool:
    """Tell whether each `seen[i]` shows only rounds of `codes[i]`."""
    return not (seen.reshape(len(codes), -1) & ~codes[:, None]).any()


class _RandomGradients:
    """Random output gradients that are made anew for each sweep, from one example's worth.

    The examples' differ by a random factor, which is enough for none to cancel another's. In a
    packed row, that goes for the tokens.
    """

    def __init__(self, graph: Graph) -> None:
        self._shapes, self._count = [g.shape for g in graph.gradients], max(graph.examples, 1)
        self._documents = documents = graph.documents
        self._factors = _random_factors(self._count)
        self._of_tokens = _random_factors(documents.tokens if documents else 0)
        self._rows = []
        for gradient in graph.gradients:
            shape = [1, gradient.numel() // self._count]
            if documents and (axes := documents.axes_of(gradient.shape)):
                shape = [1 if axis == axes[0] else size for axis, size in enumerate(gradient.shape)]
            self._rows.append(_random(tuple(shape), gradient, 1 / 16))

    def times(self, weights: Tensor | float) -> list[Tensor]:
        """Return them, with each example's multiplied by its weight."""
        if isinstance(weights, Tensor) and len(weights) < self._count:  # the batch is empty
            weights = 1
        factors, found = self._factors * weights, []
        for row, shape in zip(self._rows, self._shapes, strict=True):
            own = self._documents.spread(factors, shape) if self._documents else None
            own = factors[:, None] if own is None else own * self._of_tokens.view_as(own)
            found.append((row * own.to(row)).view(shape))
        return found


def _random_factors(count: int) -> Tensor:
    factors = _random((count,), torch.empty(0, device="cpu"), 1 / 2)
    return factors + factors.sign() / 2


def _random(shape: tuple[int, ...], like: Tensor, reach: float) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(0)  # leaves the run's randomness alone
    return like.new_empty(shape).uniform_(-reach, reach, generator=generator)
