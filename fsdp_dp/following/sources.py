"""Starts to follow a batch."""

import weakref
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.following.tensor import can_follow, mark, plain
from fsdp_dp.following.trace import TRACE, Kind, Node, Origin
from fsdp_dp.trees import map_tensors, tensors_in


def follow(batch: Any, origin: Origin) -> Any:
    """Return `batch` with followed views of its tensors."""
    TRACE.sweep(stepped=False)
    views: dict[int, Tensor] = {}
    for leaf, tensor in enumerate(tensors_in(batch)):
        if can_follow(tensor) and id(tensor) not in views:
            with torch.enable_grad():
                view = views[id(tensor)] = plain(tensor).as_subclass(Tensor)
            node = as_source(view, leaf)
            node.origins = frozenset([origin])
            origin.sources.append(weakref.ref(node))
            if origin.width == 1 and tensor.dim() > 1:
                origin.width = node.results[0].shape[1]
    return map_tensors(lambda tensor: views.get(id(tensor), tensor), batch)


def as_source(tensor: Tensor, leaf: int) -> Node:
    """Follow `tensor` itself from here on. It has no origin yet."""
    node = Node(Kind.SOURCE, None, ((), {}), (), hash((Kind.SOURCE.value, leaf)))
    node.values, node.leaf = [tensor.detach()], leaf
    mark(tensor, node)
    return node
