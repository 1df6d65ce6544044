"""The table that `PrivacyEngine.explain` prints."""

from typing import cast

from torch import nn

from fsdp_dp.clipping.hooks import ModelHooks
from fsdp_dp.parallel.fsdp import fsdp_modules
from fsdp_dp.parallel.layout import Slice


def describe(hooks: ModelHooks, clipping: str) -> str:
    """Return a line for each parameter, under one for the whole."""
    recorder = hooks.recorder
    ranks, passes = recorder.layout.ranks, hooks.clipper.passes
    blocks = {module: name or "root" for name, module in recorder.model.named_modules()}

    # The layers that keep a high precision are sharded as a group that is no part of the model.
    groups = [block for block in fsdp_modules(recorder.model) if block not in blocks]
    in_fp32 = {id(m) for block in groups for m in cast(nn.Module, block).modules()}
    high = {
        name
        for prefix, module in recorder.model.named_modules()
        if id(module) in in_fp32
        for name, _ in module.named_parameters(prefix, recurse=False)
    }

    def row(piece: Slice) -> tuple[str, ...]:
        method = hooks.clipper.methods.get(piece.name, "unused" if passes else "not run yet")
        dtypes = dict.fromkeys([piece.parameter.dtype, recorder.parameters.computed_in[piece.name]])
        group = "not sharded" if piece.block is None else blocks[piece.block]
        return (
            piece.name,
            method if piece.parameter.requires_grad else "frozen",
            " as ".join(str(dtype).removeprefix("torch.") for dtype in dtypes),
            "high-precision layers" if piece.name in high else group,
        )

    rows = [("parameter", "method", "dtype", "shard group"), *map(row, recorder.layout.slices)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    title = f"{clipping} clipping"
    if passes:
        title += " in one pass" if passes == 1 else " in two passes"
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]
    grid = f"{ranks.replicas.size} x {ranks.shards.size} ranks (replicas x shards)"
    if (reason := hooks.clipper.planner.always_probed) is not None:
        title += f", probed in every step (as {reason})"
    return "\n".join([f"{title}, on {grid}", *lines])
