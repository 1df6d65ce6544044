"""Walks over the nested containers that models take and return.

torch's pytree treats unregistered dataclasses and mappings as leaves, and users' batches and
outputs are often just that.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Size, Tensor

_LEAVES = frozenset([type(None), bool, int, float, str])


def children(tree: Any) -> dict[Any, Any] | None:
    """Return a container's entries by key, index or field name, and None for a leaf."""
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def rebuild(tree: Any, entries: dict[Any, Any]) -> Any:
    """Return a container of `tree`'s type that holds `entries`."""
    if isinstance(tree, list | tuple):
        kind: Any = type(tree)
        return kind(*entries.values()) if hasattr(tree, "_fields") else kind(entries.values())
    rebuilt = copy.copy(tree)
    for key, value in entries.items():
        if isinstance(tree, Mapping):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)  # frozen dataclasses too
    return rebuilt


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors in `tree`, in the order in which `map_tensors` visits them."""
    if isinstance(tree, Tensor):
        return [tree]
    if type(tree) in (tuple, list):
        entries = tree
    else:
        entries = (tree if type(tree) is dict else children(tree) or {}).values()
    found = []
    for entry in entries:
        if isinstance(entry, Tensor):
            found.append(entry)
        elif type(entry) not in _LEAVES:
            found += tensors_in(entry)
    return found


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Return `tree` with `change` applied to each tensor. Unchanged containers are not copied."""
    if isinstance(tree, Tensor):
        return change(tree)
    entries = children(tree)
    if not entries:
        return tree
    mapped = {key: map_tensors(change, entry) for key, entry in entries.items()}
    if all(mapped[key] is entry for key, entry in entries.items()):
        return tree
    return rebuild(tree, mapped)


def leaves_of(tree: Any) -> list[Any]:
    """Like `tensors_in`, for all that is not a container."""
    entries = children(tree)
    return [tree] if entries is None else [x for e in entries.values() for x in leaves_of(e)]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Like `map_tensors`, for all that is not a container. A shape counts as one leaf."""
    if isinstance(tree, Size) or not (entries := children(tree)):
        return change(tree)
    mapped = {key: map_leaves(change, entry) for key, entry in entries.items()}
    if all(mapped[key] is entry for key, entry in entries.items()):
        return tree
    return rebuild(tree, mapped)
