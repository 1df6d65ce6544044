"""Finds dependence on padding that the loop's checks can miss.

Those replay recorded operations at two widths, which rounding also tells apart. The Trainer's loss
can be called again, with its Python, and its inputs have names. So this also reads the attention
mask, and puts other values in the padding at the same width.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_dp.clipping.checks import padding
from fsdp_dp.clipping.checks.tolerances import rounding_allowed
from fsdp_dp.clipping.loop import faults
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.following.lines import quoted
from fsdp_dp.trees import map_tensors, tensors_in

_RECORDS = 32  # that are looked at, spread over the data
_TIED = "so one record would change the gradients of all the others"


class PaddingCheck:
    """Holds a batch of a short record and a long one, and the shapes of the short one alone."""

    def __init__(self, data: Any, collate: Callable[[list[Any]], Any]) -> None:
        count = min(_RECORDS, len(data))
        records = [data[number * len(data) // count] for number in range(count)]
        shapes = [_shapes(collate([copy.copy(record)])) for record in records]
        sizes = [sum(shape.numel() for shape in each.values()) for each in shapes]
        by_size = sorted(range(count), key=sizes.__getitem__)
        short, long = by_size[0], by_size[-1]
        self._pair = collate([copy.copy(records[short]), copy.copy(records[long])])
        self._alone = shapes[short]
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

    def refuse_if_seen(
        self, model: nn.Module, losses: Callable[[Any], Tensor], half: bool, source: Any = None
    ) -> None:
        """Raise if the model or the loss treats the short record otherwise when it is not padded.

        `losses` calls the model, with the same random numbers each time. `source` is the user's
        function behind it. Each batch holds the record twice, so mixing is left to the engine.
        """
        if not isinstance(self._pair, Mapping) or not all(map(_has_rows, self._pair.values())):
            return  # the batch cannot be cut by its rows
        bare = {name: _twice(t, self._alone.get(name, t.shape)) for name, t in self._pair.items()}
        padded = {name: _twice(t, t.shape) for name, t in self._pair.items()}
        if _shapes(bare) == _shapes(padded):
            return
        long = {name: tensor[1] for name, tensor in self._pair.items()}
        refilled = padding.refill(padded, self._alone, long)
        loss, outputs = _run(model, losses, padded, [])
        other_padding = _run(model, losses, refilled, [])[1]
        # The loss gets the first run's outputs again, so that their rounding plays no part.
        loss_alone, alone = _run(model, losses, bare, outputs)
        tolerance = 10 * rounding_allowed(half).same_kernels
        same = torch.allclose(loss.flatten()[:1], loss_alone.flatten()[:1], tolerance, 1e-6, True)
        if loss.dim() and not same:  # a scalar may be the model's own, with its rounding
            code = getattr(source, "__code__", None)
            line = quoted([code and (code, code.co_firstlineno)])
            raise UnsupportedModelError(faults.LOSS_SEES_PADDING + line)
        calls = filter(all, zip(alone, outputs, other_padding, strict=False))
        if any(padding.compare(a[0], b[0], c[0], half).sees_padding for a, b, c in calls):
            raise UnsupportedModelError(
                f"the model sees how far a record is padded, {_TIED}; give it an attention_mask, "
                "or pad every record to one fixed length"
            )


def _run(
    model: nn.Module, losses: Callable[[Any], Tensor], batch: Any, instead: list[list[Tensor]]
) -> tuple[Tensor, list[list[Tensor]]]:
    """Return the losses, and the outputs with a row per record, call by call.

    The losses are taken of the first rows of the outputs in `instead`, if there are any.
    """
    calls: list[list[Tensor]] = []

    def exchange(_: nn.Module, __: Any, output: Any) -> Any:
        given = instead[len(calls)] if len(calls) < len(instead) else []
        calls.append([t for t in tensors_in(output) if t.is_floating_point() and _has_rows(t)])
        pairs = zip(calls[-1], given, strict=False)
        others = {id(own): _twice(other, own.shape) for own, other in pairs}
        return map_tensors(lambda tensor: others.get(id(tensor), tensor), output)

    with model.register_forward_hook(exchange):
        return losses(dict(batch)).float(), calls


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (2,)


def _twice(tensor: Tensor, shape: torch.Size) -> Tensor:
    """Return a batch that holds the first row twice, cut to this shape."""
    return torch.stack([tensor[padding.first_row(shape)]] * 2)


def _shapes(batch: Any) -> dict[str, torch.Size]:
    entries = batch.items() if isinstance(batch, Mapping) else ()
    return {name: value.shape for name, value in entries if isinstance(value, Tensor)}
