"""Layer, RMS, group, instance and frozen batch norms: a scale and a shift on normalised values."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.clipping.forward.param_use import Formula
from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.clipping.gradients.forms import Materialized, PerExampleGrads
from fsdp_dp.clipping.rules.registry import Affine, rule_for
from fsdp_dp.precision.dtypes import wide


@rule_for(F.layer_norm)
def layer_norm(
    context: RuleContext, op: Any, x: Tensor, shape: Any, *, weight: Any, bias: Any, eps: float
) -> Any:
    layer = Affine(context, x, weight, bias)
    if not layer.names:
        return NotImplemented
    output = op(x, shape, layer.weight, layer.bias, eps)
    return _over_last_axes(context, layer, x, output, op, shape, eps)


@rule_for(F.rms_norm)
def rms_norm(context: RuleContext, op: Any, x: Tensor, shape: Any, *, weight: Any, eps: Any) -> Any:
    layer = Affine(context, x, weight, None)
    if not layer.names:
        return NotImplemented
    output = op(x, shape, layer.weight, eps)
    return _over_last_axes(context, layer, x, output, op, shape, eps)


@rule_for(F.group_norm)
def group_norm(
    context: RuleContext, op: Any, x: Tensor, groups: int, *, weight: Any, bias: Any, eps: float
) -> Any:
    layer = Affine(context, x, weight, bias)
    if not layer.names:
        return NotImplemented
    output = op(x, groups, layer.weight, layer.bias, eps)
    return _over_channels(context, layer, x, output, lambda x: op(x, groups, eps=eps))


@rule_for(F.instance_norm)
def instance_norm(
    context: RuleContext, op: Any, x: Tensor, *, weight: Any, bias: Any, **options: Any
) -> Any:
    layer = Affine(context, x, weight, bias)
    if not layer.names:
        return NotImplemented
    output = op(x, weight=layer.weight, bias=layer.bias, **options)
    return _over_channels(context, layer, x, output, lambda x: op(x, **options))


@rule_for(F.batch_norm)
def batch_norm(
    context: RuleContext,
    op: Any,
    x: Tensor,
    *statistics: Any,
    weight: Any,
    bias: Any,
    **options: Any,
) -> Any:
    layer = Affine(context, x, weight, bias)
    if not layer.names:
        return NotImplemented
    output = op(x, *statistics, weight=layer.weight, bias=layer.bias, **options)
    return _over_channels(context, layer, x, output, lambda x: op(x, *statistics, **options))


def _over_last_axes(
    context: RuleContext,
    layer: Affine,
    x: Tensor,
    output: Tensor,
    op: Any,
    shape: torch.Size,
    eps: float | None,
) -> Tensor:
    def normalise(x: Tensor) -> Tensor:
        return op(x, shape, eps=eps)

    def total(values: Tensor) -> Tensor:
        return values.reshape(len(values), -1, math.prod(shape)).sum(1, dtype=wide(values.dtype))

    row_axes, stacks_as = x.dim() - len(shape), layer.stacks_as(op, eps)
    return _record(context, layer, x, output, row_axes, normalise, total, stacks_as)


def _over_channels(
    context: RuleContext,
    layer: Affine,
    x: Tensor,
    output: Tensor,
    normalise: Callable[[Tensor], Tensor],
) -> Tensor:
    def normalise_all(x: Tensor) -> Tensor:
        return normalise(x.flatten(0, 1)).reshape(x.shape)

    def total(values: Tensor) -> Tensor:  # (B, images, channels, ...)
        return values.sum([1, *range(3, values.dim())], dtype=wide(values.dtype))

    return _record(context, layer, x, output, 1, normalise_all, total)


def _record(
    context: RuleContext,
    layer: Affine,
    x: Tensor,
    output: Tensor,
    row_axes: int,
    normalise: Callable[[Tensor], Tensor],
    total: Callable[[Tensor], Tensor],
    stacks_as: Hashable = None,
) -> Tensor:
    weight, bias = layer.traces

    def emit(gradient: Tensor, x: Tensor | None = None) -> PerExampleGrads:
        if weight and x is not None:
            yield from weight.parts(
                Materialized(total(normalise(x.to(gradient.dtype)).mul_(gradient)))
            )
        if bias:
            yield from bias.parts(Materialized(total(gradient)))

    formula, saved = Formula("normalisation", layer.names, emit, stacks_as), (x,) if weight else ()
    return context.tap(output, formula, output.shape[:row_axes], *saved)
