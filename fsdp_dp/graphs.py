"""Walks autograd graphs."""

from collections.abc import Iterable, Iterator
from typing import Any


def walk(nodes: Iterable[Any], known: Iterable[Any] = ()) -> Iterator[Any]:
    """Yield these autograd nodes and all that lie behind them, each once, up to the `known`."""
    seen = {None, *known}
    pending = [node for node in dict.fromkeys(nodes) if node not in seen]
    seen.update(pending)
    while pending:
        node = pending.pop()
        yield node
        if hasattr(node, "passes_no_gradient"):
            continue
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
