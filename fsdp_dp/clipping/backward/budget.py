"""Chooses the parameters whose per-example gradients a second pass must compute again.

Note [Two passes]
A clip factor needs the norms of all layers, so one pass keeps every layer's records until the
backward ends. That would undo the saving of activation checkpointing. There the records are kept
only as far as a memory budget goes, from the lowest block upwards. The others are dropped once
their norms are known, and a second sweep over just those blocks computes them again for the sums.

The embeddings and the head lie outside the blocks and the checkpoints, and are always kept.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fsdp_dp.clipping.forward.param_use import ParamUse
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.precision.dtypes import wide


def default_budget(layout: Layout, output_gradients: Sequence[Tensor]) -> int:
    """Return the bytes that the step needs in any case, but not during its first sweep.

    Those are this rank's share of the sum, and the outputs with the loss's copy of them.
    """
    trained = sum(piece.padded_size for piece in layout.slices if piece.parameter.requires_grad)
    return 4 * trained + 2 * sum(g.numel() * g.element_size() for g in output_gradients)


def over_budget(
    uses: Sequence[ParamUse],
    shapes: Mapping[str, torch.Size],
    examples: int,
    blocks: tuple[str, ...],
    budget: float,
) -> set[str]:
    """Return the parameters that do not fit. `blocks` holds the prefixes of the blocks' names."""
    sizes: dict[tuple[str, ...], int] = {}  # in the forward's order
    for use in uses:
        if use.checkpointed or any(name.startswith(blocks) for name in use.names):
            formed = examples * sum(shapes[name].numel() for name in use.names)
            size = min(use.size * use.dtype.itemsize, formed * wide(use.dtype).itemsize)
            sizes[use.names] = sizes.get(use.names, 0) + size
    dropped: set[str] = set()
    for names, size in sizes.items():
        budget -= size
        if budget < 0:
            dropped.update(names)
    return dropped
