"""Finds out whether a model sees its padding.

If it does, padding a batch to its longest row would let one record change the gradients of all
the others. A record is run three times: bare, padded, and with other values as its padding.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_dp.clipping.checks.tolerances import rounding_allowed

Inputs = dict[str, Tensor]
Run = Callable[[Inputs], Tensor]


class Finding(NamedTuple):
    sees_padding: bool  # beyond doubt, and so a reason to refuse
    may_see_padding: bool  # a reason to pad every record to one width, which costs only time
    reads_later_tokens: bool


def examine(run: Run, bare: Inputs, padded: Inputs, half: bool) -> Finding:
    """Run one record three times. Its second token serves as the other padding."""
    shapes = {name: tensor.shape for name, tensor in bare.items()}
    filler = {name: tensor[0, 1 % tensor.shape[1]] for name, tensor in bare.items()}
    return compare(run(bare), run(padded), run(refill(padded, shapes, filler)), half)


def refill(
    padded: Mapping[str, Tensor], bare: Mapping[str, torch.Size], filler: Mapping[str, Tensor]
) -> Inputs:
    """Return a copy of the batch, with `filler` where its first row goes beyond the `bare` shapes.

    Masks and labels stay as they are.
    """
    refilled = {name: tensor.clone() for name, tensor in padded.items()}
    for name, tensor in padded.items():
        if "mask" not in name and "label" not in name:
            own = first_row(bare.get(name, tensor.shape))
            refilled[name][0] = filler[name]
            refilled[name][own] = tensor[own]
    return refilled


def compare(bare: Tensor, padded: Tensor, refilled: Tensor, half: bool) -> Finding:
    """Compare the first record's logits in the three runs."""
    own = first_row(bare.shape)
    bare, padded, refilled = (logits[own].detach().float() for logits in (bare, padded, refilled))
    size, by_width, by_content = (
        float(t.norm()) for t in (padded, bare - padded, padded - refilled)
    )
    same_kernels, other_kernels = rounding_allowed(half)
    within_rounding = by_width <= other_kernels * size and by_content <= same_kernels * size
    blind = by_width <= 1e-5 * size or within_rounding
    # Small logits may be differences of larger numbers, and carry those numbers' rounding.
    rounded_as = max(size, padded.numel() ** 0.5 * (1 if half else 1e-2))
    certain = by_width > other_kernels * rounded_as or by_content > same_kernels * size
    return Finding(
        sees_padding=not blind and certain,
        may_see_padding=not blind,
        reads_later_tokens=by_content > other_kernels * size,
    )


def first_row(shape: torch.Size) -> tuple[Any, ...]:
    """Return the index of as much of the first row as a batch of this shape has."""
    return 0, *map(slice, shape[1:])
