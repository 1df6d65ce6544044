"""Fused experts: a grouped product, in which each run of rows meets its own matrix."""

import functools
from typing import Any

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.param_use import Formula
from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.clipping.gradients.forms import Deferred, Factors, PerExampleGrads
from fsdp_dp.clipping.gradients.rows import first_chosen
from fsdp_dp.clipping.rules.registry import rule_for


@rule_for(torch_compat.GROUPED_MM)
def grouped_product(
    context: RuleContext,
    op: Any,
    input: Tensor,
    weight: Tensor,
    offs: Any = None,
    *rest: Any,
    **kw: Any,
) -> Any:
    trace = context.provenance.trace(weight)
    plain = not any(isinstance(value, Tensor) for value in (*rest, *kw.values()))
    if not (trace and trace.is_view and plain) or (input.dim(), weight.dim()) != (2, 3):
        return NotImplemented
    count = len(weight)

    def emit(gradient: Tensor, input: Tensor, experts: Tensor) -> PerExampleGrads:
        examples, rows = experts.shape
        chosen = experts == torch.arange(1, count + 1, device=experts.device)[:, None, None]
        most = chosen.sum(2).amax(1).tolist()
        positions, filler = first_chosen(chosen.flatten(0, 1), max(most))
        positions = positions.view(count, examples, -1)
        positions += torch.arange(examples, device=positions.device)[:, None] * rows
        pair = input.flatten(0, 1), gradient.flatten(0, 1)
        for expert, (own, mask) in enumerate(
            zip(positions, filler.view_as(positions), strict=True)
        ):
            if size := most[expert]:
                make = functools.partial(_picked, *pair, own[:, :size], mask[:, :size])
                sizes = examples, size, input.shape[2], gradient.shape[2]
                yield from trace.entry(expert).parts(Deferred(make, sizes, input.dtype, examples))

    # Counted from 1, as a row of zeros that fills up an example's share belongs to no expert.
    rows = torch.arange(len(input), device=offs.device, dtype=offs.dtype)
    experts = torch.searchsorted(offs, rows, right=True) + 1
    output = op(input, weight.detach(), offs, *rest, **kw)
    formula = Formula("experts", trace.names, emit)
    return context.tap(output, formula, output.shape[:1], input, experts)


def _picked(
    input: Tensor, gradient: Tensor, positions: Tensor, filler: Tensor, examples: slice | Tensor
) -> Factors:
    positions = positions[examples]
    left, right = (
        rows.index_select(0, positions.flatten()).view(*positions.shape, rows.shape[1])
        for rows in (input, gradient)
    )
    for factor in (left, right):
        factor.masked_fill_(filler[examples][..., None], 0)
    return Factors(left, right)
