"""A model inside torch's DDP wrapper or Opacus', either of which then stays only to be called."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel.ddp import note_replicas


def model_in(wrapper: Any) -> nn.Module:
    """Return the model in such a wrapper, as if `DPDDP` had it, or else the argument."""
    if isinstance(wrapper, DistributedDataParallel):
        if wrapper.static_graph or wrapper.mixed_precision is not None:
            raise UnsupportedModelError(
                "DistributedDataParallel's static_graph and mixed_precision handle gradients "
                "before they are clipped; drop them, or use fsdp_dp.DPDDP"
            )
    elif type(wrapper).__name__ != "DifferentiallyPrivateDistributedDataParallel":
        if not isinstance(wrapper, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(wrapper).__name__}")
        return wrapper
    note_replicas(wrapper.module, getattr(wrapper, "process_group", dist.group.WORLD))
    return wrapper.module


def set_reducing(wrapper: nn.Module, reducing: bool) -> None:
    """Switch the wrapper's own reduction of gradients on or off, if it has one."""
    if isinstance(wrapper, DistributedDataParallel):
        wrapper.require_backward_grad_sync = reducing
