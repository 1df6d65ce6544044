"""The forms that a use's per-example gradients take. See Note [Vocabulary].

Each stands for B matrices of shape (p, d): the weight, flattened after its first dimension.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_dp.precision.dtypes import HALF, wide, widen


@dataclass
class Formed:
    """The gradients themselves, (B, ...) in the wide dtype. Their holder may overwrite them."""

    values: Tensor


@dataclass
class Factors:
    """Example b's gradient is left[b]ᵀ right[b], with left (B, T, p) and right (B, T, d)."""

    left: Tensor
    right: Tensor

    @classmethod
    def joined(cls, uses: Sequence["Factors"]) -> "Factors":
        """Return the sum of several uses, whose norm then includes their cross terms."""
        if len(uses) == 1:
            return uses[0]
        return cls(torch.cat([u.left for u in uses], 1), torch.cat([u.right for u in uses], 1))

    @staticmethod
    def formed_is_cheaper(rows: int, p: int, d: int) -> bool:
        """Tell whether gradients take no more memory or arithmetic than their factors."""
        return p * d <= rows * (p + d)

    @property
    def cheaper_formed(self) -> bool:
        return self.formed_is_cheaper(self.left.shape[1], self.left.shape[2], self.right.shape[2])

    def form(self) -> Tensor:
        return wide_bmm(self.left.mT, self.right)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Return Σ weights[b] · gradient[b], with no rounding coarser than 2⁻¹⁶ on the way."""
        if self.left.shape[2] <= self.right.shape[2]:
            return _weighted_product(self.left, self.right, weights)
        return _weighted_product(self.right, self.left, weights, swap=True)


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
        first = torch.searchsorted(ordered, ids)  # equal ids get the same place
        first += torch.arange(examples, device=ids.device)[:, None] * count
        sums = rows.new_zeros(examples * count, width, dtype=wide(rows.dtype))
        sums.index_add_(0, first.flatten(), widen(rows).reshape(-1, width))
        return cls(ordered, sums.view(examples, count, width))

    def add_to(self, formed: Tensor) -> Tensor:
        """Add the gradients to `formed`, (B, p, d)."""
        return formed.scatter_add_(1, self.ids[..., None].expand_as(self.rows), self.rows)

    def inner_products(self, factors: Factors) -> Tensor:
        """Return each example's inner product with its gradient in `factors`."""
        rows = factors.left.shape[1]
        picked = factors.left.gather(2, self.ids[:, None, :].expand(-1, rows, -1))
        return (picked * wide_bmm(factors.right, self.rows.mT)).sum((1, 2))


Part = Formed | Factors | Lookups


class Target(NamedTuple):
    """The run of a parameter's elements that a part is for: all, or one expert's matrix, say."""

    name: str
    start: int
    shape: tuple[int, int]

    @property
    def end(self) -> int:
        return self.start + self.shape[0] * self.shape[1]


Parts = Iterable[tuple[Target, Part]]


def matrix(shape: Sequence[int]) -> tuple[int, int]:
    """Return (p, d) for a weight of this shape."""
    return shape[0] if shape else 1, math.prod(shape[1:])


def formed(part: Part, shape: tuple[int, int]) -> Tensor:
    """Return the gradients that `part` stands for, (B, p, d). Lookups must be merged."""
    if isinstance(part, Lookups):
        return part.add_to(part.rows.new_zeros(len(part.rows), *shape))
    values = part.values if isinstance(part, Formed) else part.form()
    return values.reshape(len(values), *shape)


def wide_bmm(first: Tensor, second: Tensor) -> Tensor:
    """Multiply batches of matrices with no rounding to half precision."""
    if first.is_cuda and first.dtype == second.dtype and first.dtype in HALF:
        return torch.bmm(first, second, out_dtype=torch.float32)
    return torch.bmm(widen(first), widen(second))


def _weighted_product(small: Tensor, large: Tensor, weights: Tensor, swap: bool = False) -> Tensor:
    scaled = (small * weights[:, None, None]).flatten(0, 1)
    large = large.flatten(0, 1)
    if not (large.is_cuda and large.dtype == torch.bfloat16):
        return widen(large).T @ scaled if swap else scaled.T @ widen(large)

    def product(half: Tensor) -> Tensor:
        left, right = (large, half) if swap else (half, large)
        return torch.mm(left.T, right, out_dtype=torch.float32)

    # Rounding the scaled factor to bf16 would undo any cancellation between an example's rows that
    # its norm counted on, so what the rounding leaves over is multiplied too.
    rounded = scaled.bfloat16()
    return product(rounded).add_(product(scaled.sub_(rounded).bfloat16()))
