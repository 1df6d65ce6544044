"""DPDDP: a whole copy of the model on every rank."""

from typing import Any, TypeVar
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
from fsdp_dp.platforms import require_supported_device
from fsdp_dp.precision import quantized
from fsdp_dp.precision.layers import choose_layers
from fsdp_dp.precision.models import set_up_whole
from fsdp_dp.precision.setting import Precision

M = TypeVar("M", bound=nn.Module)

_REPLICAS: WeakKeyDictionary[nn.Module, Axis] = WeakKeyDictionary()


def DPDDP(
    model: M,
    *,
    precision: Any = None,
    high_precision_layers: Any = (),
    process_group: dist.ProcessGroup | None = None,
) -> M:
    """Replicate `model` for private training, in place, starting from rank 0's weights.

    The private optimizer sums the ranks' gradients, once a step. Without `make_private` nothing
    does. Under autocast, normalisation layers compute in fp32 on every device type.

    Args:
        model: The model, already on this rank's device.
        precision: A dtype, its name, or a dict of the keys in docs/precision.md.
        high_precision_layers: Types, name patterns, modules, predicates or "norms". These layers
            compute in fp32, and hand their output on in the surrounding precision.
        process_group: The ranks that train together. The default is all of them.
    """
    require_process_group("DPDDP")
    require_unwrapped(model, "DPDDP")
    require_supported_device(model)
    quantized.adopt(model)
    setting, layers = Precision.read(precision), choose_layers(model, high_precision_layers)
    replicas = Axis(process_group or dist.group.WORLD)
    adopt_first_ranks_state(model, Ranks(communication_device(model, process_group), replicas))

    set_up_whole(model, setting, layers)
    note_replicas(model, replicas.group)
    return model


def note_replicas(model: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Have the engine take `model` to be the same on all ranks of `group`."""
    _REPLICAS[model] = Axis(group)


def replicas_of(model: nn.Module) -> Axis | None:
    """Return the ranks over which `DPDDP` replicated `model`, if it did."""
    return _REPLICAS.get(model)


def is_wrapped(model: nn.Module) -> bool:
    return any(isinstance(m, FSDPModule) or m in _REPLICAS for m in model.modules())


def require_unwrapped(model: nn.Module, wrapper: str) -> None:
    """Raise unless `model` is a module that no strategy has claimed yet."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{wrapper} takes a torch.nn.Module, got {type(model).__name__}")
    if is_wrapped(model):
        raise ValueError(
            f"{wrapper} got a model that is already sharded or replicated; "
            "pass that model to make_private as it is"
        )
