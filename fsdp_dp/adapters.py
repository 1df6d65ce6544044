"""Tells peft's adapters from the frozen model under them."""

from collections.abc import Mapping
from typing import Any

from torch import nn

_REPLACED = "original_module"  # peft's name for a layer of which it trains a copy


def has_adapters(model: nn.Module) -> bool:
    return bool(_adapter_names(model))


def frozen_base(model: nn.Module, state: Mapping[str, Any]) -> set[str]:
    """Return the keys of the frozen parameters that a script gets by loading its model again.

    `state` is from `state_dict(keep_vars=True)`. A frozen adapter is none of them, and neither is
    the original of a trained head: both may have started at random.
    """
    others = {_REPLACED, *_adapter_names(model)}
    return {
        name
        for name, value in state.items()
        if isinstance(value, nn.Parameter)
        and not value.requires_grad
        and not any(f".{other}." in f".{name}." for other in others)
    }


def _adapter_names(model: nn.Module) -> set[str]:
    return {name for module in model.modules() for name in vars(module).get("peft_config", ())}
