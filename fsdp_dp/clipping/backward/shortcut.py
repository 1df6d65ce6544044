"""Lets a second sweep leave out the head. See Note [Two passes]."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from fsdp_dp import torch_compat
from fsdp_dp.clipping.backward.graph import Graph
from fsdp_dp.clipping.forward.param_use import ParamUse
from fsdp_dp.graphs import walk


class Shortcut:
    """The gradients that enter the part of `graph` in which the `wanted` uses lie.

    The nodes above that part still run in the next sweep, so that FSDP2 gathers as ever. But they
    get no gradient, and so compute nothing.
    """

    def __init__(self, graph: Graph, wanted: Collection[ParamUse]) -> None:
        self._graph = graph
        self._entering: list[tuple[GradientEdge, Tensor, int]] = []  # with their versions
        nodes = graph.walk()
        tops, taps = graph.tops(), {nodes.reached[use] for use in wanted if use in nodes.reached}
        # A compiled graph's tap lies beside it, and is fed by nodes that must run again.
        if beside := {tap for tap in taps if hasattr(tap, "uses")}:
            taps.update(n for n in walk(tops) if any(e in beside for e, _ in n.next_functions))
        self._below = set(walk(taps))
        self._above = set(walk(tops, self._below))
        # A custom backward is given zeros for no gradient, and may return anything for them.
        self._possible = self._below.isdisjoint(tops) and self._above.isdisjoint(nodes.custom)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Return a context for the first sweep."""
        with contextlib.ExitStack() as hooks:
            for node in self._above if self._possible else ():
                edges = node.next_functions
                if any(onward in self._below for onward, _ in edges):
                    hooks.enter_context(node.register_hook(functools.partial(self._keep, edges)))
            yield

    def take(self) -> None:
        """Have the graph's next sweep start from what was recorded, unless that has changed."""
        entering, self._entering = self._entering, []
        if self._possible and all(torch_compat.version(g) == old for _, g, old in entering):
            self._graph.start_within([(edge, gradient) for edge, gradient, _ in entering])

    def _keep(self, edges: Any, gradients: tuple[Tensor | None, ...], _: Any) -> None:
        for (onward, number), gradient in zip(edges, gradients, strict=True):
            if gradient is not None and onward in self._below:
                version = torch_compat.version(gradient)
                self._entering.append((GradientEdge(onward, number), gradient, version))
