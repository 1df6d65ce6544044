"""The forms that a use's per-example gradients take. See Note [Vocabulary].

Each stands for B matrices of shape (p, d): the weight, flattened after its first dimension.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_dp.clipping.gradients.matmuls import cross_terms, wide_bmm
from fsdp_dp.precision.dtypes import wide, widen

_ALL = slice(None)


@dataclass
class Materialized:
    """The gradients themselves, (B, ...) in the wide dtype. Their holder may overwrite them."""

    values: Tensor


class Product(ABC):
    """Example b's gradient is left[b]ᵀ right[b], with left (B, T, p) and right (B, T, d)."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, int, int, int]:
        """B, T, p and d."""

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype: ...

    @abstractmethod
    def pick(self, examples: slice | Tensor) -> "Factors":
        """Return the factors of these examples."""

    @abstractmethod
    def runs(self) -> Iterator[tuple[slice | None, "Factors"]]:
        """Yield the factors, a run of examples at a time. None stands for all."""

    @abstractmethod
    def transposed(self) -> "Product": ...

    def whole(self) -> "Factors":
        return self.pick(slice(None))

    def strips(self) -> Iterator[tuple[slice, "Product"]]:
        """Yield runs of the gradients' p rows, each with the product that gives it."""
        yield slice(0, self.sizes[2]), self

    def regrouped(self, change: Callable[[Tensor], Tensor]) -> "Product":
        """Return the product with `change`, which moves rows among examples, on both factors."""
        whole = self.whole()
        return Factors(change(whole.left), change(whole.right))

    @property
    def cheaper_materialized(self) -> bool:
        """Whether the gradients take no more bytes than their factors, in half precision too."""
        _, rows, p, d = self.sizes
        return p * d * wide(self.dtype).itemsize <= rows * (p + d) * self.dtype.itemsize

    def form(self) -> Tensor:
        values = None
        for some, factors in self.runs():
            product = wide_bmm(factors.left.mT, factors.right)
            if some is None:
                return product
            if values is None:
                values = product.new_empty(self.sizes[0], *product.shape[1:])
            values[some] = product
        assert values is not None
        return values


@dataclass
class Factors(Product):
    left: Tensor
    right: Tensor

    @classmethod
    def joined(cls, uses: Sequence[Product]) -> Product:
        """Return the sum of several uses, whose norm then includes their cross terms."""
        if len(uses) == 1:
            return uses[0]
        if any(isinstance(use, InStrips) for use in uses):
            return InStrips.joined(uses)
        each = [use.whole() for use in uses]
        return cls(torch.cat([f.left for f in each], 1), torch.cat([f.right for f in each], 1))

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        examples, rows, p = self.left.shape
        return examples, rows, p, self.right.shape[2]

    @property
    def dtype(self) -> torch.dtype:
        return self.left.dtype

    def pick(self, examples: slice | Tensor) -> "Factors":
        return Factors(self.left[examples], self.right[examples])

    def runs(self) -> Iterator[tuple[slice | None, "Factors"]]:
        yield None, self

    def transposed(self) -> "Factors":
        return Factors(self.right, self.left)


class Deferred(Product):
    """Factors that outgrow what they are made from, so that `make` makes few at a time."""

    def __init__(
        self,
        make: Callable[[slice | Tensor], Factors],
        sizes: Sequence[int],
        dtype: torch.dtype,
        at_once: int,
    ) -> None:
        self._make, self._sizes, self._dtype, self._at_once = make, sizes, dtype, max(at_once, 1)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        examples, rows, p, d = self._sizes
        return examples, rows, p, d

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    def pick(self, examples: slice | Tensor) -> Factors:
        return self._make(examples)

    def runs(self) -> Iterator[tuple[slice | None, Factors]]:
        if self._sizes[0] <= self._at_once:
            yield None, self.whole()
            return
        for first in range(0, self._sizes[0], self._at_once):
            some = slice(first, first + self._at_once)
            yield some, self._make(some)

    def transposed(self) -> "Deferred":
        examples, rows, p, d = self._sizes
        sizes = examples, rows, d, p
        return Deferred(
            lambda some: self._make(some).transposed(), sizes, self._dtype, self._at_once
        )


class InStrips(Product):
    """Factors whose left one is too wide to hold, so that `left` makes `height` columns at a time.

    `left` takes a slice of the p columns and one of the examples. For the same two, it must give
    the same bits.
    """

    def __init__(
        self, left: Callable[[slice, slice], Tensor], right: Tensor, p: int, height: int
    ) -> None:
        self._left, self._right, self._p, self._height = left, right, p, height

    @classmethod
    def joined(cls, uses: Sequence[Product]) -> "InStrips":
        each = [use if isinstance(use, InStrips) else cls._of(use.whole()) for use in uses]

        def left(columns: slice, examples: slice) -> Tensor:
            return torch.cat([use._left(columns, examples) for use in each], 1)

        right = torch.cat([use._right for use in each], 1)
        return cls(left, right, each[0]._p, min(use._height for use in each))

    @classmethod
    def _of(cls, factors: Factors) -> "InStrips":
        p = factors.sizes[2]
        return cls(lambda columns, some: factors.left[some, :, columns], factors.right, p, p)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        examples, rows, d = self._right.shape
        return examples, rows, self._p, d

    @property
    def dtype(self) -> torch.dtype:
        return self._right.dtype

    def strips(self, examples: slice = _ALL) -> Iterator[tuple[slice, Factors]]:
        for top in range(0, self._p, self._height):
            columns = slice(top, min(top + self._height, self._p))
            yield columns, Factors(self._left(columns, examples), self._right[examples])

    def regrouped(self, change: Callable[[Tensor], Tensor]) -> "InStrips":
        def left(columns: slice, examples: slice) -> Tensor:
            return change(self._left(columns, _ALL))[examples]

        return InStrips(left, change(self._right), self._p, self._height)

    def pick(self, examples: slice | Tensor) -> Factors:
        left = torch.cat([strip.left[examples] for _, strip in self.strips()], 2)
        return Factors(left, self._right[examples])

    def runs(self) -> Iterator[tuple[slice | None, Factors]]:
        yield None, self.whole()

    def transposed(self) -> Factors:
        return self.whole().transposed()

    def form(self) -> Tensor:
        examples, _, p, d = self.sizes
        values = self._right.new_empty(examples, p, d, dtype=wide(self.dtype))
        for rows, strip in self.strips():
            values[:, rows] = strip.form()
        return values


@dataclass
class Lookups:
    """Example b's gradient has rows[b, t] added to its row ids[b, t]; ids is (B, T)."""

    ids: Tensor
    rows: Tensor

    @classmethod
    def merged(cls, uses: Sequence["Lookups"]) -> "Lookups":
        """Return the sum of the uses, with at most one non-zero row per example and id."""
        ids = torch.cat([u.ids for u in uses], 1).long()
        rows = uses[0].rows if len(uses) == 1 else torch.cat([u.rows for u in uses], 1)
        examples, count, width = rows.shape
        ordered = ids.sort(dim=1).values
        first = torch.searchsorted(ordered, ids)  # equal ids get the same index
        first += torch.arange(examples, device=ids.device)[:, None] * count
        sums = rows.new_zeros(examples * count, width, dtype=wide(rows.dtype))
        sums.index_add_(0, first.flatten(), widen(rows).reshape(-1, width))
        return cls(ordered, sums.view(examples, count, width))

    def within(self, strip: slice, examples: slice) -> "Lookups":
        """Return these examples' lookups in a strip of the table, as if that were all of it."""
        ids, height = self.ids[examples] - strip.start, strip.stop - strip.start
        outside = (ids < 0) | (ids >= height)
        return Lookups(ids % height, self.rows[examples].masked_fill(outside[..., None], 0))

    def add_to(self, materialized: Tensor) -> Tensor:
        """Add the gradients to `materialized`, (B, p, d)."""
        return materialized.scatter_add_(1, self.ids[..., None].expand_as(self.rows), self.rows)

    def cross_terms(self, factors: Factors) -> Tensor:
        """Return the terms that the squared norm of the sum with `factors` has beyond their own."""
        rows = factors.left.shape[1]
        picked = factors.left.gather(2, self.ids[:, None, :].expand(-1, rows, -1))
        return cross_terms(picked, factors.right, self.rows)


PerExampleGrad = Materialized | Product | Lookups


class Target(NamedTuple):
    """The run of a parameter's elements that a part is for: all, or one expert's matrix, say."""

    name: str
    start: int
    shape: tuple[int, int]
    interleaved: int = 1  # see `in_order`

    @property
    def end(self) -> int:
        return self.start + self.shape[0] * self.shape[1]


PerExampleGrads = Iterable[tuple[Target, PerExampleGrad]]


def matrix(shape: Sequence[int]) -> tuple[int, int]:
    """Return (p, d) for a weight of this shape."""
    return shape[0] if shape else 1, math.prod(shape[1:])


def in_order(values: Tensor, interleaved: int) -> Tensor:
    """Return matrices whose columns were (`interleaved`, rest) with columns (rest, that)."""
    return values if interleaved == 1 else values.unflatten(-1, (interleaved, -1)).mT.flatten(-2)


def materialized(part: PerExampleGrad, shape: tuple[int, int]) -> Tensor:
    """Return the gradients that `part` stands for, (B, p, d). Lookups must be merged."""
    if isinstance(part, Lookups):
        return part.add_to(part.rows.new_zeros(len(part.rows), *shape))
    values = part.values if isinstance(part, Materialized) else part.form()
    return values.reshape(len(values), *shape)
