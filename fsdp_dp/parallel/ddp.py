"""DPDDP: a whole copy of the model on every rank."""

from typing import TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from fsdp_dp.parallel.ranks import (
    Axis,
    Ranks,
    adopt_first_ranks_state,
    communication_device,
    require_process_group,
)
from fsdp_dp.precision.dtypes import HALF
from fsdp_dp.precision.layers import (
    compute_in_fp32,
    is_norm,
    outermost,
    widen_inputs_under_autocast,
)
from fsdp_dp.selection import Selection, select_modules

M = TypeVar("M", bound=nn.Module)

_REPLICAS: WeakKeyDictionary[nn.Module, Axis] = WeakKeyDictionary()


def DPDDP(
    model: M,
    *,
    high_precision_layers: Selection = (),
    process_group: dist.ProcessGroup | None = None,
) -> M:
    """Replicate `model` for private training, in place, starting from rank 0's weights.

    The private optimizer sums the ranks' gradients, once a step. Without `make_private` nothing
    does. Under autocast, normalisation layers compute in fp32 on every device type.

    Args:
        model: The model, already on this rank's device.
        high_precision_layers: Types, names or modules that compute in fp32 and hand their output
            on in the surrounding precision.
        process_group: The ranks that train together. The default is all of them.
    """
    require_process_group("DPDDP")
    require_unwrapped(model, "DPDDP")
    layers = outermost(select_modules(model, high_precision_layers, "high_precision_layers"))
    replicas = Axis(process_group or dist.group.WORLD)
    adopt_first_ranks_state(model, Ranks(communication_device(model, process_group), replicas))

    for layer in layers:
        if any(parameter.dtype in HALF for parameter in layer.parameters()):
            layer.float()
        compute_in_fp32(layer)
    covered = {part for layer in layers for part in layer.modules()}
    for module in model.modules():
        if module not in covered and is_norm(module):
            widen_inputs_under_autocast(module)
    _REPLICAS[model] = replicas
    return model


def replicas_of(model: nn.Module) -> Axis | None:
    """Return the ranks over which `DPDDP` replicated `model`, if it did."""
    return _REPLICAS.get(model)


def require_unwrapped(model: nn.Module, wrapper: str) -> None:
    """Raise unless `model` is a module that no strategy has claimed yet."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{wrapper} takes a torch.nn.Module, got {type(model).__name__}")
    if any(isinstance(m, FSDPModule) or m in _REPLICAS for m in model.modules()):
        raise ValueError(
            f"{wrapper} got a model that is already sharded or replicated; "
            "pass that model to make_private as it is"
        )
