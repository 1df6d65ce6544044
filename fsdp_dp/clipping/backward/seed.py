"""Where a sweep gives one of the model's outputs its gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge


class NotLoaded(Exception):
    """A backward has started at a seed that holds no gradient."""


class GradientSeed:
    """Start a backward at `edge`, with the empty `stub` as its gradient, after `load`.

    Autograd holds the gradients that it starts with until it ends, and that of the logits is often
    a step's largest tensor. So it is handed in as the first node runs.
    """

    def __init__(self, output: Tensor) -> None:
        self._waiting: list[Tensor] = []
        self._root = _HandIn.apply(output, self._waiting)
        self.edge, self.stub = get_gradient_edge(self._root), self._root.detach()
        self.retained = False  # whether the graph must outlast the last sweep

    def load(self, gradient: Tensor) -> None:
        self._waiting[:] = [gradient]


class _HandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, waiting: list[Tensor]) -> Any:
        ctx.waiting = waiting
        return torch.empty(0, device=output.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        if not ctx.waiting:
            raise NotLoaded
        return ctx.waiting.pop(), None
