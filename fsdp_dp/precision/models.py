"""Gives a model its precision setting, and remembers which it has."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fsdp_dp import torch_compat
from fsdp_dp.closing_hooks import register_closing_hook
from fsdp_dp.precision import quantized
from fsdp_dp.precision.dtypes import HALF, cast_floats
from fsdp_dp.precision.layers import (
    choose_layers,
    compute_in_fp32,
    is_norm,
    outermost,
    widen_inputs_under_autocast,
)
from fsdp_dp.precision.setting import Precision

_SETTINGS: WeakKeyDictionary[nn.Module, Precision] = WeakKeyDictionary()


def setting_of(model: nn.Module) -> Precision | None:
    return _SETTINGS.get(model)


def setting_for(model: nn.Module, given: Any, sharded: bool) -> Precision:
    """Return the setting that `model` has, or the one `given`, if the model can still take that."""
    own = _SETTINGS.get(model, Precision())
    setting = own if given is None else Precision.read(given)
    if setting == own:
        return own
    if own != Precision() or (sharded and (setting.dtype or setting.high_precision_layers)):
        raise ValueError(
            "the model already has its precision, from its wrapper or an earlier make_private; "
            "give the whole setting there, and drop precision= here"
        )
    return setting


def adopt(model: nn.Module, setting: Precision) -> None:
    """Record that `model` has been set up for `setting`, and apply what is global in that."""
    _SETTINGS[model] = setting
    if setting.matmul_precision is not None:
        torch.set_float32_matmul_precision(setting.matmul_precision)


def for_device(setting: Precision, device: torch.device) -> Precision:
    """Return `setting`, with bf16 or else fp32 in place of a dtype that `device` cannot run."""
    choices = [setting.dtype, "bfloat16", "float32"] if setting.dtype else []
    dtype = next((name for name in choices if name and _runs(getattr(torch, name), device)), None)
    if dtype is None or dtype == setting.dtype:
        return setting
    warnings.warn(f"{device} cannot run {setting.dtype}; {dtype} is used.", stacklevel=3)
    return setting.falling_back_to(dtype)


def half_dtype(setting: Precision) -> torch.dtype | None:
    dtype = getattr(torch, setting.dtype or "float32")
    return dtype if dtype in HALF else None


def high_precision_layers(
    model: nn.Module, setting: Precision, given: Any, half_weights: bool
) -> list[nn.Module]:
    """Return the layers that the setting, or a wrapper's own argument, keeps in fp32."""
    layers = [*choose_layers(model, setting.high_precision_layers), *choose_layers(model, given)]
    if half_weights:  # a frozen batch norm's statistics stay fp32, so its weights must too
        layers += filter(torch_compat.is_batch_norm, model.modules())
    return outermost(module for module in model.modules() if module in layers)


def store_in(dtype: torch.dtype, model: nn.Module, spared: Iterable[nn.Module]) -> None:
    """Cast the parameters outside `spared`. Buffers, such as rotary frequencies, keep theirs."""
    kept = {parameter for layer in spared for parameter in layer.parameters()}
    for parameter in model.parameters():
        if parameter.dtype in (torch.float32, *HALF) and parameter not in kept:
            parameter.data, parameter.grad = parameter.data.to(dtype), None


def set_up_whole(model: nn.Module, setting: Precision, given_layers: Any = ()) -> None:
    """Make an unsharded model compute as `setting` says."""
    quantized.adopt(model)
    device = next(model.parameters(), torch.empty(0)).device
    setting = for_device(setting, device)
    dtype = half_dtype(setting)
    stored = dtype is not None and not setting.mixed
    layers = high_precision_layers(model, setting, given_layers, stored)
    if dtype is not None and stored:
        store_in(dtype, model, layers)
    if setting.dtype == "float32":
        store_in(torch.float32, model, ())
    for layer in layers:
        if any(parameter.dtype in HALF for parameter in layer.parameters()):
            layer.float()
        compute_in_fp32(layer, output_dtype=dtype if stored else None)
    covered = {part for layer in layers for part in layer.modules()}
    for module in model.modules():
        if module not in covered and is_norm(module):
            widen_inputs_under_autocast(module)
    if dtype is not None:
        hooks = _InHalf(dtype, stored)
        model.register_forward_pre_hook(hooks.enter, with_kwargs=True, prepend=True)
        register_closing_hook(model, hooks.leave)
    if given_layers:  # so that no later setting casts them
        names = [name for name, module in model.named_modules() if module in layers]
        setting = dataclasses.replace(setting, high_precision_layers=names)
    adopt(model, setting)


class _InHalf:
    """Casts a model's inputs if its weights are `stored` in half precision, else autocasts."""

    def __init__(self, dtype: torch.dtype, stored: bool) -> None:
        self._dtype, self._stored = dtype, stored
        self._open: list[torch.autocast] = []

    @torch.compiler.disable  # Dynamo cannot enter autocast in one hook and leave it in another
    def enter(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._stored:
            return cast_floats((args, kwargs), self._dtype)
        region = torch.autocast(next(model.parameters()).device.type, self._dtype)
        region.__enter__()
        self._open.append(region)
        return None

    @torch.compiler.disable
    def leave(self, *_: Any) -> None:
        if self._open:
            self._open.pop().__exit__(None, None, None)


def _runs(dtype: torch.dtype, device: torch.device) -> bool:
    if device.type == "cuda" and dtype == torch.bfloat16:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    try:
        ones = torch.ones(2, 2, dtype=dtype, device=device)
        ones @ ones
    except (RuntimeError, TypeError):
        return False
    return True
