"""Rows looked up in a table: embeddings, bags of them, and `table[ids]`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.clipping.forward.param_use import Formula
from fsdp_dp.clipping.forward.provenance import Trace
from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.clipping.gradients.forms import Lookups, PerExampleGrads
from fsdp_dp.clipping.rules.registry import rule_for
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.operations import named
from fsdp_dp.precision.dtypes import wide


@rule_for(F.embedding)
def embedding(context: RuleContext, op: Any, ids: Tensor, weight: Tensor, **options: Any) -> Any:
    table = context.provenance.trace(weight)
    if table is None:
        return NotImplemented
    padding = _padding(table, options)
    return _record(context, table, ids, op(ids, weight.detach(), **options), padding)


@rule_for(Tensor.__getitem__)
def index(context: RuleContext, op: Any, weight: Tensor, ids: Any) -> Any:
    return _pick(context, weight, ids, lambda table: op(table, ids))


@rule_for(*named("index_select"))
def index_select(context: RuleContext, op: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or args[1] != 0:
        return NotImplemented
    return _pick(context, args[0], args[2], lambda table: op(table, *args[1:]))


@rule_for(F.embedding_bag)
def embedding_bag(
    context: RuleContext, op: Any, ids: Tensor, weight: Tensor, **options: Any
) -> Any:
    table = context.provenance.trace(weight)
    if table is None:
        return NotImplemented
    padding = _padding(table, options)
    if options["mode"] == "max" or ids.is_nested or not ids.numel():
        return NotImplemented
    output = op(ids, weight.detach(), **options)

    scales = options["per_sample_weights"]
    scales = torch.ones_like(ids) if scales is None else scales.detach()
    scales = scales.to(wide(output.dtype))
    if padding is not None:
        scales = scales.masked_fill(ids == padding, 0)
    if ids.dim() == 1:  # fill each bag up to the longest
        edges = F.pad(options["offsets"], (0, 1), value=len(ids))[: len(output) + 1, None]
        positions = edges[:-1] + torch.arange(
            max(int(edges.diff(dim=0).max()), 1), device=ids.device
        )
        beyond = positions >= edges[1:]
        positions = positions.masked_fill(beyond, 0)
        ids, scales = (
            ids[positions].masked_fill(beyond, 0),
            scales[positions].masked_fill(beyond, 0),
        )
    if options["mode"] == "mean":
        scales = scales / scales.sum(1, keepdim=True).clamp(min=1)

    def emit(gradient: Tensor, ids: Tensor, scales: Tensor) -> PerExampleGrads:
        rows = gradient[:, :, None] * scales[..., None]
        return table.parts(Lookups(ids.flatten(1), rows.flatten(1, 2)))

    formula = Formula("embedding bag", table.names, emit)
    return context.tap(output, formula, (len(output),), ids, scales)


def _padding(table: Trace, options: dict[str, Any]) -> int | None:
    if options["scale_grad_by_freq"]:
        raise UnsupportedModelError(
            f"{table.names[0]} has its gradient scaled by counts over the whole batch; "
            "set scale_grad_by_freq=False"
        )
    return None if options["padding_idx"] is None else options["padding_idx"] % table.shape[0]


def _pick(context: RuleContext, weight: Tensor, ids: Any, pick: Callable[[Tensor], Tensor]) -> Any:
    table = context.provenance.trace(weight)
    if table is None or table.is_lookup or not isinstance(ids, Tensor) or not ids.dim():
        return NotImplemented
    if ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    output = pick(weight.detach())
    return _record(context, table, ids, output, None)


def _record(
    context: RuleContext, table: Trace, ids: Tensor, output: Tensor, padding: int | None
) -> Tensor:
    def emit(gradient: Tensor, ids: Tensor) -> PerExampleGrads:
        ids = ids.reshape(len(ids), -1) % table.shape[0]
        rows = gradient.reshape(*ids.shape, -1)
        if padding is not None:
            rows = rows.masked_fill((ids == padding)[..., None], 0)
        return table.parts(Lookups(ids, rows))

    ids = ids.to(output.device) if ids.device != output.device else ids
    output = context.tap(output, Formula("embedding", table.names, emit), ids.shape, ids)
    if context.batch_independent or context.may_be_positions(ids):  # to be broadcast
        kept = ids.clone()
        context.provenance.add_source(
            output, table.names, lambda g: emit(g, kept.expand(len(g), *kept.shape)), lookup=True
        )
    return output
