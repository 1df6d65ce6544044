"""Linear layers: `F.linear`, `x @ weight`, and `addmm` as Hugging Face's Conv1D calls it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.param_use import Formula
from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.clipping.gradients.forms import Factors, Materialized, PerExampleGrads
from fsdp_dp.clipping.rules.contraction import batched_product
from fsdp_dp.clipping.rules.registry import Affine, as_autocast_would, rule_for
from fsdp_dp.operations import named
from fsdp_dp.precision.dtypes import wide


@rule_for(F.linear)
def linear(context: RuleContext, op: Any, input: Tensor, weight: Tensor, bias: Any = None) -> Any:
    if (output := _plain_layer(context, op, input, weight, bias, False)) is not None:
        return output
    if input.layout != torch.strided:
        return NotImplemented
    layer = Affine(context, input, weight, bias)
    if not layer.names or weight.dim() != 2 or (layer.traces[1] and bias.shape != weight.shape[:1]):
        return NotImplemented
    input = as_autocast_would(input)
    return _record(context, layer, input, op(input, layer.weight, layer.bias), transposed=False)


@rule_for(torch.addmm)
def addmm(context: RuleContext, op: Any, *args: Tensor, **kwargs: Any) -> Any:
    if kwargs or len(args) != 3 or args[1].layout != torch.strided:
        return NotImplemented
    bias, input, weight = args
    if (output := _plain_layer(context, op, input, weight, bias, True)) is not None:
        return output
    layer = Affine(context, input, weight, bias)
    if not layer.names or (layer.traces[1] and bias.shape != weight.shape[1:]):
        return NotImplemented
    input = as_autocast_would(input)
    return _record(context, layer, input, op(layer.bias, input, layer.weight), transposed=True)


@rule_for(*named("matmul mm mv bmm __matmul__"))
def matmul(context: RuleContext, op: Any, *args: Tensor, **kwargs: Any) -> Any:
    if kwargs or context.derivable or any(tensor.layout != torch.strided for tensor in args):
        return NotImplemented
    input, weight = args
    layer = Affine(context, input, weight, None)
    if layer.names and weight.dim() in (1, 2):
        input = as_autocast_would(input)
        output = op(input, layer.weight)
        if weight.dim() == 1:
            column = _record(context, layer, input, output[..., None], transposed=True)
            return column.squeeze(-1)
        return _record(context, layer, input, output, transposed=True)
    weight, input = args
    layer = Affine(context, input, weight, None)
    if not layer.names or weight.dim() != 2 or input.dim() < 2:
        return batched_product(context, op, *args)
    input = as_autocast_would(input)
    return _record(context, layer, input.mT, op(layer.weight, input).mT, transposed=False).mT


def _plain_layer(
    context: RuleContext, op: Any, input: Tensor, weight: Tensor, bias: Any, transposed: bool
) -> Tensor | None:
    """Run the usual layer, whose weight and bias are trainable parameters, in the least time."""
    if type(weight) is not nn.Parameter or type(input) is not Tensor or context.derivable:
        return None
    trace = context.provenance.trace(weight)
    of_bias = None if bias is None else context.provenance.trace(bias)
    if trace is None or (bias is not None and (of_bias is None or not of_bias.is_parameter)):
        return None
    key = "linear", transposed, of_bias
    if key not in trace.memo:
        fits = weight.dim() == 2 and (bias is None or bias.shape == (weight.shape[transposed],))
        plain = trace.is_parameter and fits and weight.is_floating_point()
        layer = Affine(context, input, weight, bias)
        trace.memo[key] = _formula(layer, transposed) if plain else None
    if (formula := trace.memo[key]) is None or input.layout != torch.strided or input.is_nested:
        return None
    autocast = torch_compat.any_autocast()
    input = as_autocast_would(input) if autocast else input
    if autocast:  # which would cache a parameter's cast, without its graph
        with torch.no_grad():
            weight = as_autocast_would(weight)
            bias = None if bias is None else as_autocast_would(bias)
    operands = (bias, input, weight) if transposed else (input, weight, bias)
    tapped = None
    if torch_compat.saved_tensors_hooks() is not None:
        # A checkpoint's recomputation ends at the last tensor that is saved. With the tap before
        # the product, it skips a block's last layer, as it does without privacy.
        shape = *input.shape[:-1], weight.shape[transposed]
        blank = input.new_empty_strided(shape, [0] * len(shape))
        tapped = context.tap_product(blank, formula, input, weight, transposed)
    torch_compat.set_grad_enabled(False)
    try:
        output = op(*operands)
    finally:
        torch_compat.set_grad_enabled(True)
    if torch_compat.is_view(output):  # which would forbid writes in place
        output = output.detach()
    if tapped is None:
        return context.tap_product(output, formula, input, weight, transposed)
    tapped.data = output
    return tapped


def _record(
    context: RuleContext, layer: Affine, input: Tensor, output: Tensor, transposed: bool
) -> Tensor:
    saved = (input,) if layer.traces[0] else ()
    return context.tap(output, _formula(layer, transposed), output.shape[:-1], *saved)


def _formula(layer: Affine, transposed: bool) -> Formula:
    weight, bias = layer.traces

    def emit(gradient: Tensor, input: Tensor | None = None) -> PerExampleGrads:
        examples = gradient.shape[0]
        gradient = gradient.reshape(examples, -1, gradient.shape[-1])
        if weight and input is not None:
            input = input.reshape(examples, -1, input.shape[-1])
            part = Factors(input, gradient) if transposed else Factors(gradient, input)
            yield from weight.parts(part)
        if bias:
            yield from bias.parts(Materialized(gradient.sum(1, dtype=wide(gradient.dtype))))

    return Formula("linear", layer.names, emit, layer.stacks_as("linear", transposed))
