"""Every use of a torch API that is private, or that differs between supported releases."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class NotifiedByGradScaler:
    """An optimizer on which `GradScaler.step` sets `grad_scale` before it steps."""

    _step_supports_amp_scaling = True


def version(tensor: Tensor) -> int:
    """Return a counter that each in-place write to `tensor`, or to a view of it, raises."""
    return 0 if tensor.is_inference() else tensor._version


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """Return the live table of `module`'s direct parameters, in which FSDP2 swaps the entries."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the live table of `module`'s direct buffers."""
    return module._buffers


def is_batch_norm(module: nn.Module) -> bool:
    """Tell whether `module` is any of torch's batch norms, lazy and synchronised ones included."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def unwatched() -> AbstractContextManager[Any]:
    """Return a context in which no `TorchFunctionMode` sees, and so slows, the operations."""
    return torch._C.DisableTorchFunction()


def start_reduce_scatter(output: Tensor, source: Tensor, group: dist.ProcessGroup) -> Any:
    """Start summing `source` over `group`, one equal part into each rank's `output`."""
    # torch 2.13 renamed the call and deprecated the old name.
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return call(output, source, group=group, async_op=True)
