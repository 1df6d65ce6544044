"""Knows the tensors that are a trainable parameter, or were computed from one alone."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fsdp_dp import torch_compat
from fsdp_dp.clipping.parts import Part
from fsdp_dp.errors import UnsupportedModelError


@dataclass(frozen=True, eq=False)
class Source:
    """A parameter, or the rows that an embedding looked up in one."""

    name: str
    edge: Tensor | GradientEdge
    numel: int
    to_part: Callable[[Tensor], Part]  # from (B, *the source's shape)
    is_lookup: bool = False


@dataclass(frozen=True)
class Origin:
    """How a tensor came from its source."""

    source: Source
    same_values: bool  # it is the source, or a copy or cast of it
    version: int | None  # None for a parameter, which the optimizer may write to


class Origins:
    """A table from tensors, by identity, to their origins. It keeps no activation alive."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[Origin, Any]] = {}
        self.pulling = False

    def of(self, tensor: Any) -> Origin | None:
        entry = self.by_id.get(id(tensor))
        if entry is None or not tensor.requires_grad:
            return None
        origin = entry[0]
        # A write in place may have brought in anything.
        return origin if origin.version in (None, torch_compat.version(tensor)) else None

    def parameter_name(self, tensor: Any) -> str | None:
        """Return the name of the trainable parameter that `tensor` is, or is a cast of."""
        origin = self.of(tensor)
        if origin is None or origin.source.is_lookup or not origin.same_values:
            return None
        return origin.source.name

    def add_parameter(self, parameter: Tensor, source: Source) -> None:
        self.by_id[id(parameter)] = (Origin(source, True, None), parameter)

    def add(self, tensor: Tensor, source: Source, same_values: bool) -> None:
        key, table = id(tensor), self.by_id
        origin = Origin(source, same_values, torch_compat.version(tensor))
        table[key] = (origin, weakref.ref(tensor, lambda _: table.pop(key, None)))

    def pull_back(self, tensor: Tensor, origin: Origin, gradients: Tensor) -> Tensor:
        """Turn per-example gradients for `tensor`, (B, *shape), into those for its source."""
        if origin.same_values:
            return gradients
        if origin.version != torch_compat.version(tensor):
            raise UnsupportedModelError(
                f"a tensor made from {origin.source.name} was changed in place after it was used; "
                "use the out-of-place operation"
            )
        self.pulling = True
        try:
            (pulled,) = torch.autograd.grad(
                tensor,
                [origin.source.edge],  # type: ignore[arg-type]
                gradients.to(tensor.dtype),
                retain_graph=True,
                is_grads_batched=True,
            )
        finally:
            self.pulling = False
        return pulled
