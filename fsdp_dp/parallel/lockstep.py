"""Keeps the ranks of a sharded model gathering the same blocks, when the data picks which run.

In the first forward the ranks agree before each block which is next, and so learn an order that
holds every block. From then on a rank that skips a block calls it all the same, with a forward that
does nothing. Every call is tied into a chain, which takes the backward past them all.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fsdp_dp.parallel.ranks import Ranks
from fsdp_dp.trees import map_tensors, tensors_in


@dataclass(eq=False)
class Chain:
    """The calls of blocks in one forward. A backward must start at `roots` too."""

    roots: list[GradientEdge] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    blocks: list[nn.Module] = field(default_factory=list)  # the outermost ones
    outline: tuple[bool, ...] = ()  # for each call, whether its backward gathers weights
    # Called when the backward has left all later calls, and turns to one of `blocks`.
    listeners: list[Callable[[nn.Module], None]] = field(default_factory=list)


@dataclass
class _Scope:
    """A running call of the model, or of a block, that has blocks inside."""

    owner: nn.Module
    due: deque[int] | None  # the rest of the order, or None while that is being learnt
    order: list[int] = field(default_factory=list)


class Lockstep:
    """Call `enter`, `finish` and `tie` around each block, between `begin` and `end`."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._inner: dict[nn.Module, list[nn.Module]] = {}
        if ranks.shards.size > 1:
            self._inner = {m: found for m in [model, *blocks] if (found := _outermost(m, blocks))}
        self._orders: dict[nn.Module, list[int]] = {}
        self._scopes: list[_Scope] = []
        self._chain = Chain()
        self._link: Tensor | None = None
        self._standing_in: nn.Module | None = None
        self._differentiable = False  # whether any tensor between blocks has needed a gradient

    def begin(self) -> None:
        self._scopes, self._chain, self._link = [], Chain(), None
        self._differentiable = False
        if self._inner:
            self._open(self._model)
            if torch.is_grad_enabled():
                self._link = torch.zeros((), device=self._ranks.device, requires_grad=True)

    def end(self) -> Chain:
        chain, link = self._chain, self._link
        self._scopes, self._chain, self._link = [], Chain(), None
        if link is not None and chain.outline:
            chain.roots, chain.gradients = [get_gradient_edge(link)], [torch.zeros_like(link)]
        return chain

    def enter(self, block: nn.Module, arguments: Sequence[Tensor]) -> None:
        """Call the blocks that are due before `block`."""
        if not self._scopes:  # a checkpoint's recomputation, or a call from outside the model
            return
        self._differentiable |= any(tensor.requires_grad for tensor in arguments)
        scope = self._scopes[-1]
        if block is not self._standing_in and block in self._inner[scope.owner]:
            self._advance(scope, self._inner[scope.owner].index(block))
        self._open(block)

    def finish(self, module: nn.Module, output: Any) -> Any:
        """Call the blocks that are still due inside `module`, and return its output."""
        if not self._scopes or self._scopes[-1].owner is not module:
            return output
        scope, count = self._scopes[-1], len(self._inner[module])
        self._advance(scope, count)
        if scope.due is None:
            self._orders[module] = _with_all(scope.order[:-1], count)
        self._scopes.pop()
        # A new node, so that the backward enters `module` before any block inside it.
        return map_tensors(lambda t: _Renew.apply(t) if t.requires_grad else t, output)

    def tie(self, block: nn.Module, output: Any) -> None:
        if not self._scopes or self._link is None or not torch.is_grad_enabled():
            return
        outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        self._differentiable |= bool(outputs)
        self._chain.outline += (bool(outputs),)
        outermost = len(self._scopes) == 1
        self._chain.blocks += [block] * outermost
        listeners = self._chain.listeners if outermost else []
        self._link = _Tie.apply(listeners, block, self._link, *outputs)

    def _open(self, module: nn.Module) -> None:
        if module in self._inner:
            order = self._orders.get(module)
            self._scopes.append(_Scope(module, None if order is None else deque(order)))

    def _advance(self, scope: _Scope, wanted: int) -> None:
        """Stand in for the blocks before number `wanted`, which is past the last at the end."""
        blocks = self._inner[scope.owner]
        if scope.due is None:
            while (due := -self._ranks.most_among_shards(-wanted)[0]) != wanted:
                scope.order.append(due)
                self._stand_in(blocks[due])
            scope.order.append(wanted)
        elif wanted == len(blocks) or wanted in scope.due:
            while scope.due and (due := scope.due.popleft()) != wanted:
                self._stand_in(blocks[due])

    def _stand_in(self, block: nn.Module) -> None:
        needs_gradient = self._differentiable or any(p.requires_grad for p in block.parameters())
        token = torch.zeros(1, device=self._ranks.device, requires_grad=needs_gradient)
        own, outer = vars(block).get("forward"), self._standing_in
        vars(block)["forward"], self._standing_in = Tensor.clone, block
        try:
            nn.Module.__call__(block, token)  # a subclass's own may expect its real arguments
        finally:
            self._standing_in = outer
            del vars(block)["forward"]
            if own is not None:
                vars(block)["forward"] = own


def _outermost(module: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    found: list[nn.Module] = []
    for child in module.children():
        found += [child] if child in blocks else _outermost(child, blocks)
    return list(dict.fromkeys(found))


def _with_all(order: list[int], count: int) -> list[int]:
    """Put each block that no rank called right after the one that is defined before it."""
    for number in range(count):
        if number not in order:
            order.insert(order.index(number - 1) + 1 if number else 0, number)
    return order


class _Tie(torch.autograd.Function):
    """Makes the backward visit `outputs`, and gives them no gradient."""

    @staticmethod
    def forward(
        ctx: Any, listeners: list[Any], block: nn.Module, link: Tensor, *outputs: Any
    ) -> Any:
        ctx.listeners, ctx.block, ctx.unused = listeners, block, (None,) * len(outputs)
        return link.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        for listener in ctx.listeners:
            listener(ctx.block)
        return None, None, gradient, *ctx.unused


class _Renew(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient
