"""Finds the layers of a model that bitsandbytes has quantized. It needs no such library itself."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def adopt(model: nn.Module) -> None:
    """Give those layers the forward of `quantized_layers`, in place. Call this before any cast."""
    for name, layer in _layers(model):
        from fsdp_dp.precision import quantized_layers

        quantized_layers.convert(name or "the model", layer)


def scales(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the tensors that decode adopted weights. They are no parameters or buffers."""
    return [(name, scale) for name, layer in _layers(model) for scale in layer.scales()]


def entries_of(model: nn.Module, state: dict[str, Any]) -> set[str]:
    """Return the keys of the model's `state` that hold quantized weights and their scales."""
    prefixes = tuple(f"{name}." if name else "" for name, _ in _layers(model))
    return {key for key in state if key.startswith(prefixes) and key.rpartition(".")[2] != "bias"}


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    if (library := sys.modules.get("bitsandbytes.nn")) is not None:
        kinds = library.Linear4bit, library.Linear8bitLt
        yield from ((name, m) for name, m in model.named_modules() if isinstance(m, kinds))
