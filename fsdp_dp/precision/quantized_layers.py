"""bitsandbytes' linear layers, with a forward that can be clipped and sharded.

Their own forwards write to the bias and the weight, and need a class of parameter that sharding
replaces. The 8-bit one also picks outlier features over the whole batch, so that one example
changes the outputs of all. These keep the weights as they are, and treat each row alone.

Models that are pickled whole name these classes.
"""

import functools
import types
from typing import Any

import bitsandbytes as bnb
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_dp.errors import UnsupportedModelError


class Linear4bit(bnb.nn.Linear4bit):
    def forward(self, x: Tensor) -> Tensor:
        state = _4_bit_state(self)
        if state.absmax.device != x.device:
            state.to(x.device)
        rows = x.to(self.compute_dtype or x.dtype)
        product = _Product.apply(rows, self.weight.detach(), state, _from_4_bits)
        return _with_bias(product, self.bias).to(x.dtype)

    def scales(self) -> list[Tensor]:
        state = _4_bit_state(self)
        return [state.absmax, state.state2.absmax, state.offset] if state.nested else [state.absmax]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        nn.Linear._save_to_state_dict(self, destination, prefix, keep_vars)
        entries = _4_bit_state(self).as_dict(True)
        destination.update({f"{prefix}weight.{key}": value for key, value in entries.items()})


class Linear8bitLt(bnb.nn.Linear8bitLt):
    def forward(self, x: Tensor) -> Tensor:
        scales = _8_bit_scales(self)
        if scales.device != x.device:
            scales = self.state.SCB = self.weight.SCB = scales.to(x.device)
        return _with_bias(_Product.apply(x, self.weight.detach(), scales, _from_8_bits), self.bias)

    def scales(self) -> list[Any]:
        return [_8_bit_scales(self)]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        nn.Linear._save_to_state_dict(self, destination, prefix, keep_vars)
        destination[f"{prefix}SCB"] = _8_bit_scales(self)
        destination[f"{prefix}weight_format"] = torch.tensor(0, dtype=torch.uint8)  # row-major


def _4_bit_state(layer: Any) -> Any:
    """Prefer the weight's own, which is new after adapters are merged. A sharded one has none."""
    return getattr(layer.weight, "quant_state", None) or layer.quant_state


def _8_bit_scales(layer: Any) -> Any:
    """Prefer the weight's own, as in `_4_bit_state`."""
    own = getattr(layer.weight, "SCB", None)
    return layer.state.SCB if own is None else own


def convert(name: str, layer: Any) -> None:
    """Make `layer` one of the classes above, or raise if its weight is not quantized and frozen."""
    if isinstance(layer, Linear4bit | Linear8bitLt):
        return
    old = type(layer).forward
    if old not in (bnb.nn.Linear4bit.forward, bnb.nn.Linear8bitLt.forward):
        raise UnsupportedModelError(
            f"{name} ({type(layer).__name__}) has a forward of its own, which private training "
            "would replace; move it to a module that holds a plain bitsandbytes layer"
        )
    if isinstance(layer, bnb.nn.Linear4bit):
        _convert_4bit(name, layer)
    else:
        _convert_8bit(name, layer)
    for attribute, value in list(vars(layer).items()):  # Accelerate's hooks keep the bound method
        if getattr(value, "__func__", None) is old:
            vars(layer)[attribute] = types.MethodType(type(layer).forward, layer)


def _convert_4bit(name: str, layer: Any) -> None:
    layer.state_dict()  # undoes a layout for inference on CPUs, which has no backward
    weight = layer.weight
    layer.quant_state = _4_bit_state(layer)
    if layer.quant_state is None:
        raise _not_quantized(name)
    if isinstance(weight, bnb.nn.Params4bit) and weight.is_floating_point():  # a cast would ruin it
        weight.data = weight.data.view(torch.uint8).view(-1, 1)
        weight.quant_storage = layer.quant_storage = torch.uint8
    layer.__class__ = Linear4bit


def _convert_8bit(name: str, layer: Any) -> None:
    if layer.state.has_fp16_weights:
        raise UnsupportedModelError(
            f"{name} quantizes its weight's gradient over the whole batch; set "
            "llm_int8_has_fp16_weight=False, and train adapters"
        )
    layer.state.SCB = _8_bit_scales(layer)
    if layer.state.SCB is None:
        raise _not_quantized(name)
    layer.weight.SCB = layer.state.SCB  # where `load_state_dict` looks
    layer.state.CB = None  # a second reference to the whole weight, which sharding would not free
    layer.__class__ = Linear8bitLt


def _not_quantized(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} is a bitsandbytes layer with no scales; move the model to its device, which "
        "quantizes it, and shard it with FSDP2Wrapper in place of fully_shard"
    )


def _with_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else (product + bias).to(product.dtype)


class _Product(torch.autograd.Function):
    """Decodes the weight for the forward, and again for the backward, so that none is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Any, decode: Any) -> Tensor:
        ctx.decoded = functools.partial(decode, weight, scales)
        return F.linear(x, ctx.decoded(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient @ ctx.decoded(gradient.dtype), None, None, None


def _from_4_bits(weight: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    return bnb.functional.dequantize_4bit(weight, state).to(dtype)


def _from_8_bits(weight: Tensor, largest: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row's `largest` magnitude is stored as 127."""
    return weight.to(dtype).mul_(largest[:, None] / 127)
