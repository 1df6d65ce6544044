"""Joins the rows of each person, or of each example, so that they are clipped together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fsdp_dp.clipping.gradients.forms import Lookups, Materialized, PerExampleGrad, Product
from fsdp_dp.clipping.gradients.rows import Listed, Rows
from fsdp_dp.transfers import to_device


class People:
    """Row i belongs to `owners[i]`, whose sum is divided by that entry of `divisors`.

    `layout` says the same, if the rows have one.
    """

    def __init__(
        self,
        owners: Sequence[int],
        divisors: Sequence[int],
        device: torch.device,
        layout: Rows | None = None,
    ) -> None:
        self.owners, self.divisors = owners, to_device(divisors, torch.float64, device)
        self._rows = layout or Listed(0, torch.tensor(self.owners, device="cpu"))
        self._owners = to_device(self.owners, torch.int64, device)

    def __len__(self) -> int:
        return len(self.divisors)

    def join(self, part: PerExampleGrad, layers: int = 1) -> PerExampleGrad:
        """Return the part for the sum of each person's gradients, in each of a stack's `layers`."""
        if isinstance(part, Product) and part.cheaper_materialized:
            part = Materialized(part.form())
        if isinstance(part, Product):
            return part.regrouped(lambda factor: self._joined(factor, layers))
        if isinstance(part, Lookups):
            return Lookups(self._joined(part.ids, layers), self._joined(part.rows, layers))
        values = part.values.unflatten(0, (layers, -1))
        sums = values.new_zeros(layers, len(self), *values.shape[2:])
        return Materialized(sums.index_add_(1, self._owners.to(sums.device), values).flatten(0, 1))

    def _joined(self, tensor: Tensor, layers: int) -> Tensor:
        """Turn (L · B, T, ...) into (L · people, the most examples of one · T, ...)."""
        by_layer = tensor.unflatten(0, (layers, -1)).transpose(0, 1)
        by_person = self._rows.by_example(by_layer, len(self))
        return by_person.movedim(2, 0).flatten(2, 3).flatten(0, 1)
