"""Recognises tensors again, without reading them or keeping them alive."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.trees import tensors_in


class Identity(NamedTuple):
    """Equal for the same views of the same unchanged memory."""

    storages: tuple[object, ...]
    views: tuple[object, ...]


def identity_of(tree: Any) -> Identity:
    parts = [_parts(tensor) for tensor in tensors_in(tree)]
    return Identity(tuple(storage for storage, _ in parts), tuple(view for _, view in parts))


def _parts(tensor: Tensor) -> tuple[object, object]:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference():
        return object(), None
    storage = weakref.ref(tensor.untyped_storage())
    hash(storage)  # a reference can be hashed after its storage is gone only if it was before
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return storage, (*place, torch_compat.version(tensor))
