"""One parameter's per-example gradients, over all its uses."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.gradients import rounding
from fsdp_dp.clipping.gradients.forms import (
    Factors,
    InStrips,
    Lookups,
    Materialized,
    PerExampleGrad,
    Product,
    Target,
    in_order,
    materialized,
    matrix,
)
from fsdp_dp.clipping.gradients.matmuls import Grams, add_weighted, norm_terms, row_norms
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel.grad_slot import GradSlot
from fsdp_dp.precision.dtypes import wide

_STRIP = 2**20  # the elements of one example's gradient that exist in float64 at once
_SUMMED_AT_ONCE = 2**22  # the elements of a weighted sum that exist outside its slot


class Squares:
    """The terms of the examples' squared norms, which a few operations then sum all at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._roots: list[Tensor] = []  # (B, k), still to be squared
        self._terms: list[Tensor] = []  # (2, B, k), and their magnitudes

    def add_values(self, values: Tensor) -> None:
        """Add the squares of (B, p, d), row by row: one long fp32 sum would drift."""
        self._roots.append(row_norms(values).to(self._device))

    def add_terms(self, terms: Tensor) -> None:
        self._terms.append(terms.to(self._device))

    def total(self) -> Tensor:
        """Return (2, B): each example's squared norm, and its magnitude. See Note [Rounding]."""
        if not self._roots:
            return _joined(self._terms, 2).sum(2)
        squares = _joined(self._roots, 1).square().sum(1).expand(2, -1)
        return squares + _joined(self._terms, 2).sum(2) if self._terms else squares


class ExampleGradients:
    """The sum of the parts for one matrix. Add them all, call `settle`, then read."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._shape = shape
        self._materialized: Tensor | None = None
        self._factors: list[Product] = []
        self._lookups: list[Lookups] = []

    def add(self, part: PerExampleGrad) -> bool:
        """Add a part, and tell whether it is kept as it is."""
        if isinstance(part, Lookups):
            self._lookups.append(part)
        elif isinstance(part, Product) and not part.cheaper_materialized:
            self._factors.append(part)
        else:
            self._add_materialized(part.values if isinstance(part, Materialized) else part.form())
            return False
        return True

    def settle(self) -> None:
        """Reduce the parts to formed gradients alone, or to at most one of each other kind."""
        if self._factors:
            self._factors = [Factors.joined(self._factors)]
            if self._materialized is not None or self._factors[0].cheaper_materialized:
                self._add_materialized(self._factors.pop().form())
        if self._lookups:
            self._lookups = [Lookups.merged(self._lookups)]
            if self._materialized is not None:
                self._lookups.pop().add_to(self._materialized)

    @property
    def method(self) -> str:
        if self._materialized is not None:
            return "formed"
        return "ghost" if self._factors else "rows"

    def form(self) -> Tensor:
        """Return the gradients, (B, p, d)."""
        if self._materialized is not None:
            return self._materialized
        parts: list[PerExampleGrad] = [*self._factors, *self._lookups]
        first, *others = (materialized(part, self._shape) for part in parts)
        return sum(others, first)

    def measure(self, squares: Squares, grams: Grams) -> None:
        if self._is_in_strips():
            for _, strip in self._strips(slice(None)):
                strip.measure(squares, grams)
            return
        if self._materialized is not None:
            squares.add_values(self._materialized)
        for product in self._factors:
            terms = [norm_terms(some.left, some.right, grams) for _, some in product.runs()]
            if len(terms) > 1:  # a short last run may have taken another way, with other terms
                terms = [own.sum(2, keepdim=True) for own in terms]
            squares.add_terms(_joined(terms, 1))
        for lookups in self._lookups:
            squares.add_values(lookups.rows)
            for product in self._factors:
                squares.add_terms(lookups.cross_terms(product.whole()))

    def in_float64(self, example: int) -> Iterator[tuple[int, Tensor, float]]:
        """Yield one example's gradient as new strips of rows, each after the index of its start.

        Last comes a bound on the terms that the strip sums, to which its rounding error is due.
        """
        if self._is_in_strips():
            for start, own in self._strips(slice(example, example + 1)):
                yield from ((start + offset, b, size) for offset, b, size in own.in_float64(0))
            return
        p, d = self._shape
        each = [product.pick(slice(example, example + 1)) for product in self._factors]
        rights = [factors.right[0].double() for factors in each]
        height = max(_STRIP // max(d, *(len(right) for right in rights), 1), 1)
        for top in range(0, p, height):
            rows, size_of_terms = slice(top, min(top + height, p)), 0.0
            if self._materialized is not None:
                yield top * d, self._materialized[example, rows].to(torch.float64, copy=True), 0.0
                continue
            like = rights[0] if rights else self._lookups[0].rows
            strip = like.new_zeros(rows.stop - top, d, dtype=torch.float64)
            for factors, right in zip(each, rights, strict=True):
                left = factors.left[0, :, rows].double()
                strip.addmm_(left.T, right)
                size_of_terms += float(left.norm() * right.norm())
            for lookups in self._lookups:
                ids = lookups.ids[example]
                inside = (ids >= top) & (ids < rows.stop)
                strip.index_add_(0, ids[inside] - top, lookups.rows[example, inside].double())
            yield top * d, strip, size_of_terms

    def add_weighted(self, weights: Tensor, slot: GradSlot, start: int) -> None:
        """Add Σ weights[b] · gradient[b] to `slot` from `start` on, in place where it can be.

        An example of weight 0 adds nothing, even if it is not finite.
        """
        if (values := self._materialized) is not None:
            if not (rounding.worth_a_look(values) and weights.all()):
                values.nan_to_num_()
            flat, weights = values.flatten(1), weights.to(values)
            for first in range(0, flat.shape[1], _SUMMED_AT_ONCE):
                slot.add(start + first, weights @ flat[:, first : first + _SUMMED_AT_ONCE])
            return
        if self._is_in_strips():
            for offset, strip in self._strips(slice(None)):
                strip.add_weighted(weights, slot, start + offset)
            return
        view = out = slot.matrices(start, self._shape)
        if view is not None and self._lookups and len(view) > 1:
            out = None

        def fit(like: Tensor) -> Tensor:
            if out is not None and out.device == like.device:
                return out
            return like.new_zeros(1, *self._shape, dtype=wide(like.dtype))

        for product in self._factors:
            for some, factors in product.runs():
                out, own = fit(factors.left), weights if some is None else weights[some]
                add_weighted(out, factors.left, factors.right, own.to(out.device))
        for lookups in self._lookups:
            out = fit(lookups.rows)
            rows = (lookups.rows * weights.to(lookups.rows)[:, None, None]).nan_to_num_()
            out[0].index_add_(0, lookups.ids.flatten(), rows.flatten(0, 1).to(out.dtype))
        if out is not view and out is not None:
            slot.add(start, out)

    def _is_in_strips(self) -> bool:
        return bool(self._factors) and isinstance(self._factors[0], InStrips)

    def _strips(self, examples: slice) -> Iterator[tuple[int, "ExampleGradients"]]:
        """Yield each strip of rows as a matrix of its own, after the index of its start."""
        (product,), d = self._factors, self._shape[1]
        assert isinstance(product, InStrips)
        for rows, factors in product.strips(examples):
            strip = ExampleGradients((rows.stop - rows.start, d))
            strip._factors = [factors]
            strip._lookups = [lookups.within(rows, examples) for lookups in self._lookups]
            yield rows.start * d, strip

    def _add_materialized(self, values: Tensor) -> None:
        values = values.reshape(len(values), *self._shape)
        self._materialized = (
            values if self._materialized is None else self._materialized.add_(values)
        )


class ParameterGradients:
    """One parameter's gradients, in pieces that do not overlap once it is settled."""

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        self.whole = Target(name, 0, matrix(shape))
        self.pieces: dict[Target, ExampleGradients] = {}
        self.operations: set[str] = set()  # none on the general path
        self._viewed: dict[int, tuple[Tensor, int]] = {}  # with their versions

    @property
    def method(self) -> str:
        forms = frozenset([piece.method for piece in self.pieces.values()])
        return method_name(forms, frozenset(self.operations))

    def add(self, target: Target, part: PerExampleGrad, viewed: Sequence[Tensor] = ()) -> None:
        """Add a part. If it is kept as it is, the `viewed` tensors must stay as they are."""
        if target not in self.pieces:
            self.pieces[target] = ExampleGradients(target.shape)
        if self.pieces[target].add(part):
            self._viewed.update({id(t): (t, torch_compat.version(t)) for t in viewed})

    def settle(self) -> None:
        viewed, self._viewed = self._viewed, {}
        if any(torch_compat.version(tensor) != version for tensor, version in viewed.values()):
            raise overwritten(self.whole.name)
        for piece in self.pieces.values():
            piece.settle()
        pairs = itertools.pairwise(sorted(self.pieces)) if len(self.pieces) > 1 else ()
        if any(one.end > other.start for one, other in pairs):
            values, self.pieces = self.form(), {}
            self.add(self.whole, Materialized(values))

    def form(self) -> Tensor:
        """Return the settled gradients, (B, elements)."""
        total = None
        for target, piece in self.pieces.items():
            values = in_order(piece.form(), target.interleaved).flatten(1)
            total = values.new_zeros(len(values), self.whole.end) if total is None else total
            total[:, target.start : target.end] += values
        assert total is not None
        return total


@functools.cache
def method_name(forms: frozenset[str], operations: frozenset[str]) -> str:
    """Return what `explain` shows for a parameter."""
    if not operations:
        return "general"
    return f"{'/'.join(sorted(forms))} ({', '.join(sorted(operations))})"


def overwritten(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"a backward overwrote the input or the output's gradient of {name}'s layer, which "
        "clipping still needs; make the hook or custom backward before that layer work out of place"
    )


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]
