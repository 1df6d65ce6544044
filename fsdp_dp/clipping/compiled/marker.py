"""The two ends of the way by which a compiled backward reaches the listener."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_dp import torch_compat


class _Mark(torch.autograd.Function):
    """The identity on `output`. The blanks get its gradient, and the values of `saved`."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, blank: Tensor, saved: Tensor | None, saved_blank: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(saved)
        return output.clone()  # which allows writes in place, and which Inductor removes

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, gradient, None, ctx.saved_tensors[0]


# As an operation, it keeps torch's caches on disk in use. They know it by name alone, so a change
# to `_Mark` needs a new name.
_LIBRARY = torch.library.Library("fsdp_dp", "FRAGMENT")
_LIBRARY.define("mark(Tensor output, Tensor blank, Tensor? saved, Tensor? saved_blank) -> Tensor")
_LIBRARY.impl("mark", _Mark.apply, "CompositeImplicitAutograd")
mark = torch.ops.fsdp_dp.mark.default


def blank(shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor that takes no memory."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


class GraphTap(torch.autograd.Function):
    """Gives one call of a graph its blanks, and stands for the taps of all its uses."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, note: tuple[Any, ...]) -> Any:
        ctx.uses, ctx.listener, ctx.sites, blanks = note
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, blanks))

    @staticmethod
    def backward(ctx: Any, *found: Tensor | None) -> Any:
        for use, site in zip(ctx.uses[::-1], ctx.sites[::-1], strict=True):
            if (gradient := found[site.gradient]) is not None:
                ctx.listener(use, gradient, () if site.saved is None else (found[site.saved],))
        return None, None


apply_graph_tap = torch_compat.bare_apply(GraphTap)
