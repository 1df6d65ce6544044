"""Counts the collectives of a step."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in ("c10d", "_c10d_functional") and "wait" not in func.__name__:
            sizes = [leaf.nbytes for leaf in tree_leaves(args) if hasattr(leaf, "nbytes")]
            self.calls.append((func.__name__, max(sizes, default=0)))
        return func(*args, **(kwargs or {}))


def collectives(step: Callable[[], object]) -> list[tuple[str, int]]:
    """Run `step`, and return each collective's name and the bytes of its largest buffer."""
    with _Counter() as counter:
        step()
    return counter.calls
