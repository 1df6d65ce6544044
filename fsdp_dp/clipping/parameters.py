"""Follows a model's trainable parameters by name, and refuses the gradients that leak to them."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from fsdp_dp import torch_compat
from fsdp_dp.clipping.origins import Origins, Source
from fsdp_dp.clipping.parts import Formed, Part
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.precision.dtypes import wide


class Parameters:
    """Gives each object that FSDP2 puts in a parameter's place that parameter's canonical name."""

    def __init__(self, model: nn.Module, origins: Origins) -> None:
        self._origins = origins
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self.shapes = {name: parameter.shape for parameter, name in self._names.items()}
        self._places = {
            module: [
                (table, attribute, self._names[parameter])
                for inner in module.modules()
                for table in [torch_compat.own_parameters(inner)]
                for attribute, parameter in table.items()
                if parameter is not None
            ]
            for module in model.modules()
        }
        self._storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._hooks: list[RemovableHandle] = []
        self.follow(model)

    def follow(self, module: nn.Module) -> list[tuple[str, Tensor]]:
        """Take note of, and return, the objects that are now the parameters in `module`."""
        current: list[tuple[str, Tensor]] = []
        for table, attribute, name in self._places[module]:
            parameter = table.get(attribute)
            if parameter is None:
                continue
            current.append((name, parameter))
            if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
                self._storages.add(parameter.untyped_storage())
            if parameter.requires_grad and id(parameter) not in self._origins.by_id:
                source = Source(name, parameter, parameter.numel(), _as_formed)
                self._origins.add_parameter(parameter, source)
                hook = functools.partial(_refuse_leak, self._origins, name)
                self._hooks.append(parameter.register_hook(unserializable_hook(hook)))
        return current

    def keepable(self, tensor: Tensor) -> Tensor:
        """Return `tensor`, or a copy if it views a parameter, whose memory FSDP2 will free."""
        return tensor.clone() if tensor.untyped_storage() in self._storages else tensor

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()


def no_rule_for(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} is used in a way that has no per-example rule, or outside a call of the model. "
        "Use it through a linear, embedding, convolution or normalisation operation, or broadcast "
        "it over the batch, inside model(...); or freeze it with requires_grad_(False). For a "
        "penalty on the weights, use the optimizer's weight_decay"
    )


def _refuse_leak(origins: Origins, name: str, gradient: Any) -> None:
    if gradient is not None and not origins.pulling:
        raise no_rule_for(name)


def _as_formed(gradients: Tensor) -> Part:
    return Formed(gradients.to(wide(gradients.dtype), copy=True))
