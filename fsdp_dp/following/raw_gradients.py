"""Warns when an optimizer applies plain gradients that came from a private loader's batch.

Those reach parameters outside the private model, such as a separate head's or a conditional
generator's. A backward alone does no harm, as their gradients may be dropped.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from fsdp_dp import torch_compat
from fsdp_dp.following.lines import quoted
from fsdp_dp.following.trace import Node, upstream
from fsdp_dp.graphs import walk
from fsdp_dp.trees import tensors_in

_RAW = WeakIdKeyDictionary()  # from a gradient to the line that used its parameter


@contextlib.contextmanager
def watched(loss: Node) -> Iterator[None]:
    """Note the gradients that a backward of `loss` leaves in parameters that met records."""
    nodes = [node for node in upstream([loss]) if node.origins and node.differentiable]
    before = [(p, node.line, _state(p)) for node in nodes for p in _parameters_in(node)]
    yield
    for parameter, line, state in before:
        if parameter.grad is not None and _state(parameter) != state:
            _RAW[parameter.grad] = line
            _watch_optimizers()


def _parameters_in(node: Node) -> list[Tensor]:
    constants = [tensor for tensor in tensors_in(node.arguments) if tensor.requires_grad]
    if not constants:
        return []
    behind = map(torch_compat.leaf_of, walk(tensor.grad_fn for tensor in constants))
    return [tensor for tensor in (*constants, *behind) if isinstance(tensor, nn.Parameter)]


def _state(parameter: Tensor) -> tuple[int, Any] | None:
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), torch_compat.version(gradient))


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_warn)


def _warn(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    groups = optimizer.param_groups if _RAW else []
    gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
    if lines := [_RAW.pop(gradient) for gradient in gradients if gradient in _RAW]:
        warnings.warn(
            "An optimizer applies gradients of the private loader's records to parameters outside "
            "the private model, with no clipping and no noise. ε covers neither those parameters "
            "nor a model that trains with them. Put them in the module that make_private gets, or "
            f"freeze them, and give a generator no labels from the batch.{quoted(lines, most=1)}",
            stacklevel=3,
        )
