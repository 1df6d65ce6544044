"""Linear layers: `F.linear`, and `addmm` as Hugging Face's Conv1D calls it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.clipping.parts import Factors, Formed
from fsdp_dp.clipping.rules.registry import Affine, Recorder, as_autocast_would, rule_for
from fsdp_dp.clipping.use import Parts, Use
from fsdp_dp.precision.dtypes import wide


@rule_for(F.linear)
def linear(capture: Recorder, op: Any, input: Tensor, weight: Tensor, bias: Any = None) -> Any:
    layer = Affine(capture, weight, bias)
    if not layer.names or weight.dim() != 2 or (layer.bias_name and bias.shape != weight.shape[:1]):
        return NotImplemented
    input = as_autocast_would(input)
    return _record(capture, layer, input, op(input, layer.weight, layer.bias), transposed=False)


@rule_for(torch.addmm)
def addmm(capture: Recorder, op: Any, *args: Tensor, **kwargs: Any) -> Any:
    if kwargs or len(args) != 3:
        return NotImplemented
    bias, input, weight = args
    layer = Affine(capture, weight, bias)
    if not layer.names or (layer.bias_name and bias.shape != weight.shape[1:]):
        return NotImplemented
    input = as_autocast_would(input)
    return _record(capture, layer, input, op(layer.bias, input, layer.weight), transposed=True)


def _record(
    capture: Recorder, layer: Affine, input: Tensor, output: Tensor, transposed: bool
) -> Tensor:
    weight_name, bias_name = layer.weight_name, layer.bias_name

    def emit(gradient: Tensor, input: Tensor | None = None) -> Parts:
        gradient = gradient.reshape(len(gradient), -1, gradient.shape[-1])
        if weight_name and input is not None:
            input = input.reshape(len(input), -1, input.shape[-1])
            yield weight_name, Factors(input, gradient) if transposed else Factors(gradient, input)
        if bias_name:
            yield bias_name, Formed(gradient.sum(1, dtype=wide(gradient.dtype)))

    use = Use("linear", layer.names, output.shape[:-1], emit)
    return capture.tap(output, use, *([input] if weight_name else []))
