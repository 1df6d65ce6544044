"""Fused experts: a grouped product, in which each run of rows meets its own matrix."""

from typing import Any

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.parts import Factors, Parts
from fsdp_dp.clipping.rows import first_chosen
from fsdp_dp.clipping.rules.registry import Recorder, rule_for
from fsdp_dp.clipping.use import Use


@rule_for(torch_compat.GROUPED_MM)
def grouped_product(
    capture: Recorder,
    op: Any,
    input: Tensor,
    weight: Tensor,
    offs: Any = None,
    *rest: Any,
    **kw: Any,
) -> Any:
    trace = capture.origins.trace(weight)
    plain = not any(isinstance(value, Tensor) for value in (*rest, *kw.values()))
    if not (trace and trace.is_view and plain) or (input.dim(), weight.dim()) != (2, 3):
        return NotImplemented
    count = len(weight)

    def emit(gradient: Tensor, input: Tensor, experts: Tensor) -> Parts:
        examples = torch.arange(len(gradient), device=gradient.device)[:, None]
        chosen = experts == torch.arange(1, count + 1, device=experts.device)[:, None, None]
        for expert, most in enumerate(chosen.sum(2).amax(1).tolist()):
            if most:
                places, filler = first_chosen(chosen[expert], most)
                left, right = (
                    rows[examples, places].masked_fill_(filler[..., None], 0)
                    for rows in (input, gradient)
                )
                yield from trace.entry(expert).parts(Factors(left, right))

    # Counted from 1, as a row of zeros that fills up an example's share belongs to no expert.
    rows = torch.arange(len(input), device=offs.device, dtype=offs.dtype)
    experts = torch.searchsorted(offs, rows, right=True) + 1
    output = op(input, weight.detach(), offs, *rest, **kw)
    return capture.tap(output, Use("experts", trace.names, output.shape[:1], emit), input, experts)
