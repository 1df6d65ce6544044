"""Finds torch's operations by name, as `__torch_function__` gets them."""

from typing import Any

import torch
from torch import Tensor

GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


def named(names: str) -> frozenset[Any]:
    """Return the functions of `torch` and the methods of `Tensor` that have these names."""
    owners = (torch, Tensor)
    return frozenset(getattr(o, name) for o in owners for name in names.split() if hasattr(o, name))


def getters(names: str) -> frozenset[Any]:
    return frozenset(getattr(Tensor, name).__get__ for name in names.split())
