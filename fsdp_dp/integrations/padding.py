"""Finds out whether an example's loss depends on the other records in its batch.

If it does, one record changes the gradients of all the others, by many times the bound.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.clipping.mixing import rounding_allowed
from fsdp_dp.errors import UnsupportedModelError

_RECORDS = 32  # that are looked at, spread over the data
_TIED = "so one record would change the gradients of all the others"


class PaddingCheck:
    """Holds a batch of a short record and a long one, and the shapes of the short one alone."""

    def __init__(self, data: Any, collate: Callable[[list[Any]], Any]) -> None:
        count = min(_RECORDS, len(data))
        records = [data[number * len(data) // count] for number in range(count)]
        shapes = [_shapes(collate([record])) for record in records]
        sizes = [sum(shape.numel() for shape in each.values()) for each in shapes]
        by_size = sorted(range(count), key=sizes.__getitem__)
        short, long = by_size[0], by_size[-1]
        self._pair, self._alone = collate([records[short], records[long]]), shapes[short]
        self.refuse_on_the_left(self._pair)

    def refuse_on_the_left(self, batch: Any) -> None:
        """Raise if `batch` is padded on the left, and not to a fixed width."""
        shape, alone = _shapes(batch).get("attention_mask", ()), self._alone.get("attention_mask")
        varies = len(shape) == 2 and alone is not None and shape[1] != alone[-1]
        if varies and not batch["attention_mask"][:, :1].all():
            raise UnsupportedModelError(
                f"the collator pads on the left to the batch's longest record, {_TIED}; set the "
                "tokenizer's padding_side to 'right', or pad every record to one fixed length"
            )

    def refuse_if_seen(self, losses: Callable[[Any], Tensor], half: bool) -> None:
        """Raise if the short record has another loss without the long one and its padding."""
        shapes, bare = _shapes(self._pair), {}
        if {shape[:1] for shape in shapes.values()} != {(2,)} or len(shapes) < len(self._pair):
            return  # the batch cannot be cut by its rows
        for name, tensor in self._pair.items():
            cut = (slice(size) for size in self._alone.get(name, tensor.shape)[1:])
            bare[name] = tensor[[0, 0]][(slice(None), *cut)].contiguous()
        padded, unpadded = (losses(batch).flatten()[:1].float() for batch in (self._pair, bare))
        allowed = rounding_allowed(half)[1]
        if not torch.allclose(padded, unpadded, allowed, allowed / 100, equal_nan=True):
            raise UnsupportedModelError(
                f"a record's loss depends on the others in its batch, {_TIED}; give the model an "
                "attention_mask, and divide each loss only by the count of its own labels. If the "
                "model sees padding even so, pad every record to one fixed length"
            )


def _shapes(batch: Any) -> dict[str, torch.Size]:
    entries = batch.items() if isinstance(batch, Mapping) else ()
    return {name: value.shape for name, value in entries if isinstance(value, Tensor)}
