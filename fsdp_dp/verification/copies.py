"""The copies of the user's model that `verify` runs."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.data import DataLoader

from fsdp_dp.clipping.forward.replay import WithoutDropout
from fsdp_dp.engine import PrivacyEngine
from fsdp_dp.following.tensor import Followed
from fsdp_dp.precision.dtypes import HALF, autocast_dtype
from fsdp_dp.precision.models import half_dtype, setting_of
from fsdp_dp.precision.setting import Precision
from fsdp_dp.trees import tensors_in

Gradient = dict[str, Tensor]  # by parameter, in float64

HALF_TOLERANCE = 5e-2


class NoDropout(WithoutDropout):
    """Also holds for what a backward recomputes.

    A mode is off within a call that is given a tensor, so the backward starts from an edge. A
    followed loss first has its say, and then comes back here as a plain one.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        plain = options.get("gradient") is None and options.get("inputs") is None
        if func is not Tensor.backward or not plain or args[0].numel() != 1:
            return super().__torch_function__(func, types, args, kwargs)
        if type(args[0]) is Followed:
            with self:
                return Followed.__torch_function__(func, types, args, kwargs)
        edges: Any = [get_gradient_edge(args[0])]
        seeds = [torch.ones(args[0].shape, dtype=args[0].dtype, device=args[0].device)]
        with self:
            return torch.autograd.backward(
                edges, seeds, options.get("retain_graph"), options.get("create_graph", False)
            )


def copy_of(model: nn.Module) -> nn.Module:
    """Return a deep copy, in which what a forward left in attributes is cut from its graph."""
    left = (t for m in model.modules() for t in tensors_in(list(vars(m).values())) if t.grad_fn)
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in left})


def private_copy(
    model: nn.Module, records: Any, collate: Callable[[list[Any]], Any], **arguments: Any
) -> tuple[Any, ...]:
    """Return the result of `make_private`, with no noise, no update, and all records in a draw."""
    model = copy_of(model)
    return PrivacyEngine(seed=0).make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(records, batch_size=len(records), collate_fn=collate),
        noise_multiplier=0.0,
        **arguments,
    )


def clipped_sum(model: nn.Module, divisor: float) -> Gradient:
    """Return the sum from which the latest step made the model's gradients."""
    named = model.named_parameters()
    return {name: p.grad.double() * divisor for name, p in named if p.grad is not None}


def norm(gradient: Gradient) -> float:
    return math.hypot(*(float(values.norm()) for values in gradient.values()))


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def computes_in_half(model: nn.Module) -> bool:
    dtypes = {autocast_dtype(device_of(model)), half_dtype(setting_of(model) or Precision())}
    return not dtypes.union(p.dtype for p in model.parameters()).isdisjoint(HALF)
