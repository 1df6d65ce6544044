"""One parameter's per-example gradients, over all its uses."""

import itertools

import torch
from torch import Tensor

from fsdp_dp.clipping.parts import Factors, Formed, Lookups, Part, Target, formed, matrix, wide_bmm
from fsdp_dp.precision.dtypes import widen

# The least normal fp32 number, with a margin that keeps four digits of a trusted norm.
_UNDERFLOW = 1e-31


class Grams:
    """The last few Gram matrices, so that layers with one input, such as q, k and v, share it.

    Matrices are known by their address, so they must all outlive this object.
    """

    def __init__(self) -> None:
        self._recent: dict[object, Tensor] = {}

    def of(self, rows: Tensor) -> Tensor:
        key = (rows.data_ptr(), rows.shape, rows.stride(), rows.dtype)
        gram = self._recent.pop(key, None)
        if gram is None:
            rows = rows if rows.is_cuda else widen(rows)
            gram = wide_bmm(rows, rows.mT)
        self._recent[key] = gram
        if len(self._recent) > 3:
            del self._recent[next(iter(self._recent))]
        return gram


class ExampleGradients:
    """The sum of the parts for one matrix. Add them all, call `settle`, then read."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._shape = shape
        self._formed: Tensor | None = None
        self._factors: list[Factors] = []
        self._lookups: list[Lookups] = []

    def add(self, part: Part) -> None:
        if isinstance(part, Lookups):
            self._lookups.append(part)
        elif isinstance(part, Formed):
            self._add_formed(part.values)
        elif part.cheaper_formed:
            self._add_formed(part.form())
        else:
            self._factors.append(part)

    def settle(self) -> None:
        """Reduce the parts to formed gradients alone, or to at most one of each other kind."""
        if self._factors:
            self._factors = [Factors.joined(self._factors)]
            if self._formed is not None or self._factors[0].cheaper_formed:
                self._add_formed(self._factors.pop().form())
        if self._lookups:
            self._lookups = [Lookups.merged(self._lookups)]
            if self._formed is not None:
                self._lookups.pop().add_to(self._formed)

    @property
    def method(self) -> str:
        if self._formed is not None:
            return "formed"
        return "ghost" if self._factors else "rows"

    def form(self) -> Tensor:
        """Return the gradients, (B, p, d)."""
        if self._formed is not None:
            return self._formed
        parts: list[Part] = [*self._factors, *self._lookups]
        first, *others = (formed(part, self._shape) for part in parts)
        return sum(others, first)

    def squared_norms(self, grams: Grams) -> tuple[Tensor, Tensor]:
        """Return each example's squared norm, and the sum of the magnitudes of its terms.

        Where the second is much the larger, the terms cancelled or underflowed, and
        the first is unreliable.
        """
        if self._formed is not None:
            squares = _squared_norms(self._formed)
            return squares, squares
        if not self._factors:
            squares = _squared_norms(self._lookups[0].rows)
            return squares, squares
        factors = self._factors[0]
        left, right = grams.of(factors.left), grams.of(factors.right)
        terms = left * right
        squares, magnitudes = terms.sum((1, 2)), terms.abs_().sum((1, 2))
        # What underflowed in one Gram matrix would have been multiplied by the other.
        traces = (left.diagonal(0, 1, 2) + right.diagonal(0, 1, 2)).sum(1)
        magnitudes.add_(traces, alpha=_UNDERFLOW * left.shape[1] * max(self._shape))
        for lookups in self._lookups:
            own = _squared_norms(lookups.rows)
            squares += own + 2 * lookups.inner_products(factors)
            magnitudes += own
        return squares, magnitudes

    def form_one(self, example: int) -> Tensor:
        """Return one example's gradient, (p, d), in float64."""
        if self._formed is not None:
            return self._formed[example].double()
        device = (self._factors[0].left if self._factors else self._lookups[0].rows).device
        gradient = torch.zeros(self._shape, dtype=torch.float64, device=device)
        for factors in self._factors:
            gradient.addmm_(factors.left[example].double().T, factors.right[example].double())
        for lookups in self._lookups:
            gradient.index_add_(0, lookups.ids[example], lookups.rows[example].double())
        return gradient

    def size_of_terms(self, example: int) -> float:
        """Return a bound on the terms that `form_one` sums, to which its rounding error is due."""
        return sum(
            float(f.left[example].double().norm() * f.right[example].double().norm())
            for f in self._factors
        )

    def only(self, examples: Tensor) -> "ExampleGradients":
        """Return the gradients of the examples with these indices."""
        some = ExampleGradients(self._shape)
        some._formed = None if self._formed is None else self._formed[examples]
        some._factors = [Factors(f.left[examples], f.right[examples]) for f in self._factors]
        some._lookups = [Lookups(k.ids[examples], k.rows[examples]) for k in self._lookups]
        return some

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Return Σ weights[b] · gradient[b], (p, d), in the wide dtype."""
        if self._formed is not None:
            return (weights.to(self._formed) @ self._formed.flatten(1)).view(self._shape)
        if self._factors:
            total = self._factors[0].weighted_sum(weights.to(self._factors[0].left.device))
        else:
            total = self._lookups[0].rows.new_zeros(self._shape)
        for lookups in self._lookups:
            rows = lookups.rows * weights.to(lookups.rows)[:, None, None]
            total.index_add_(0, lookups.ids.flatten(), rows.flatten(0, 1).to(total.dtype))
        return total

    def _add_formed(self, values: Tensor) -> None:
        values = values.reshape(len(values), *self._shape)
        self._formed = values if self._formed is None else self._formed.add_(values)


class ParameterGradients:
    """One parameter's gradients, in pieces that do not overlap once it is settled."""

    def __init__(self, name: str, shape: torch.Size) -> None:
        self.whole = Target(name, 0, matrix(shape))
        self.pieces: dict[Target, ExampleGradients] = {}
        self.operations: set[str] = set()  # none on the general path

    @property
    def method(self) -> str:
        if not self.operations:
            return "general"
        forms = "/".join(sorted({piece.method for piece in self.pieces.values()}))
        return f"{forms} ({', '.join(sorted(self.operations))})"

    def add(self, target: Target, part: Part) -> None:
        if target not in self.pieces:
            self.pieces[target] = ExampleGradients(target.shape)
        self.pieces[target].add(part)

    def settle(self) -> None:
        for piece in self.pieces.values():
            piece.settle()
        if any(one.end > other.start for one, other in itertools.pairwise(sorted(self.pieces))):
            values, self.pieces = self.form(), {}
            self.add(self.whole, Formed(values))

    def form(self) -> Tensor:
        """Return the settled gradients, (B, elements)."""
        total = None
        for target, piece in self.pieces.items():
            values = piece.form().flatten(1)
            total = values.new_zeros(len(values), self.whole.end) if total is None else total
            total[:, target.start : target.end] += values
        assert total is not None
        return total


def _squared_norms(values: Tensor) -> Tensor:
    """Return the squared norms of (B, p, d), row by row: one long fp32 sum would drift."""
    return torch.linalg.vector_norm(values, dim=2).square_().sum(1)
