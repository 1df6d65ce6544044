"""Keeps the ranks of a sharded model gathering the same blocks, when the data picks which run.

A rank that skips a block calls it all the same, with a forward that does nothing: a *stand-in*.
Every call is tied into a chain, which takes the backward past them all.

To know what to stand in for, the ranks agree before each block which is next. Most models need that
only once: if every rank calls every block once in the first forward, that order is kept. A rank
that later leaves it asks for a meeting. It meets the others there if they leave it too, or else at
their backward, where all raise.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fsdp_dp import torch_compat
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel.ranks import Ranks
from fsdp_dp.trees import map_tensors, tensors_in

_COUNTS = 8  # that a meeting can carry


@dataclass(eq=False)
class Chain:
    """The calls of blocks in one forward. A backward must start at `roots` too."""

    roots: list[GradientEdge] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    blocks: list[nn.Module] = field(default_factory=list)  # the outermost ones
    outline: tuple[tuple[int, bool], ...] = ()  # each call's block, and whether it has a backward
    stood_in: bool = False
    # Called when the backward has left all later calls, and turns to one of `blocks`.
    listeners: list[Callable[[nn.Module], None]] = field(default_factory=list)


@dataclass
class _Scope:
    """A running call of the model, or of a block, that has blocks inside."""

    owner: nn.Module
    due: deque[int] | None  # the rest of the order, or None while the ranks agree on each block
    order: list[int] = field(default_factory=list)
    unanimous: bool = True


class Lockstep:
    """Call `enter`, `finish` and `tie` around each block, between `begin` and `end`."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._inner: dict[nn.Module, list[nn.Module]] = {}
        if ranks.shards.size > 1:
            self._inner = {m: found for m in [model, *blocks] if (found := _outermost(m, blocks))}
        self._numbers = {block: number for number, block in enumerate(blocks)}
        self._order: list[int] | None = None
        self._learning = True
        self._unmet = False  # whether a forward kept to the order since the last meeting
        self._scopes: list[_Scope] = []
        self._chain = Chain()
        self._link: Tensor | None = None
        self._standing_in: nn.Module | None = None
        self._differentiable = False  # whether any tensor between blocks has needed a gradient
        self._apart = False  # whether the ranks skipped different blocks for this backward
        self._turned_to: nn.Module | None = None  # by the backward

    def begin(self) -> None:
        self._scopes, self._chain, self._link = [], Chain(), None
        self._differentiable = False
        if not self._inner:
            return
        if self._unmet:
            self._meet()
        due = None if self._order is None else deque(self._order)
        self._scopes, self._unmet = [_Scope(self._model, due)], due is not None
        if torch.is_grad_enabled():
            self._link = torch.zeros((), device=self._ranks.device, requires_grad=True)

    def end(self) -> Chain:
        chain, link = self._chain, self._link
        self._scopes, self._chain, self._link = [], Chain(), None
        if link is not None and chain.outline:
            chain.roots, chain.gradients = [get_gradient_edge(link)], [torch.zeros_like(link)]
        if self._unmet and link is None:  # no backward will follow
            self._meet()
        return chain

    def before_backward(self, chains: Sequence[Chain], *counts: int) -> list[int]:
        """Return the largest of each count among the shards, whose backwards must gather alike."""
        outline = hash(tuple(chain.outline for chain in chains)) % 2**30
        stood_in = any(chain.stood_in for chain in chains)
        most, least, apart, *found = self._meet(outline, -outline, stood_in, *counts)
        if most != -least:
            raise UnsupportedModelError(
                "the ranks' backward passes would gather different blocks; call the model equally "
                "often on each, and give FSDP2Wrapper blocks= that every rank calls"
            )
        self._apart, self._turned_to = bool(apart), None
        return found

    def enter(self, block: nn.Module, arguments: Sequence[Tensor]) -> None:
        """Call the blocks that are due before `block`."""
        if not self._scopes:  # a call from outside the model, or a checkpoint's recomputation
            if self._apart and torch_compat.in_a_backward():
                self._require_gathered(block)
            return
        self._differentiable |= any(tensor.requires_grad for tensor in arguments)
        scope = self._scopes[-1]
        if block is not self._standing_in and block in self._inner[scope.owner]:
            self._advance(scope, self._inner[scope.owner].index(block))
        if block in self._inner:
            self._scopes.append(_Scope(block, None))

    def finish(self, module: nn.Module, output: Any) -> Any:
        """Call the blocks that are still due inside `module`, and return its output."""
        if not self._scopes or self._scopes[-1].owner is not module:
            return output
        scope, count = self._scopes[-1], len(self._inner[module])
        self._advance(scope, count)
        if module is self._model and self._learning:
            regular = scope.unanimous and sorted(scope.order) == list(range(count + 1))
            self._order, self._learning = scope.order[:-1] if regular else None, False
        self._scopes.pop()
        # A new node, so that the backward enters `module` before any block inside it.
        return map_tensors(lambda t: _Renew.apply(t) if t.requires_grad else t, output)

    def tie(self, block: nn.Module, output: Any) -> None:
        if not self._scopes or self._link is None or not torch.is_grad_enabled():
            return
        outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        self._differentiable |= bool(outputs)
        self._chain.outline += ((self._numbers[block], bool(outputs)),)
        outermost = len(self._scopes) == 1
        self._chain.blocks += [block] * outermost
        turn = functools.partial(self._turn_to, block, self._chain.listeners if outermost else [])
        self._link = _Tie.apply(turn, self._link, *outputs)

    def _turn_to(self, block: nn.Module, listeners: list[Callable[[nn.Module], None]]) -> None:
        self._turned_to = block
        for listener in listeners:
            listener(block)

    def _require_gathered(self, block: nn.Module) -> None:
        if block is not self._turned_to:
            raise UnsupportedModelError(
                f"{self._name(block)} is recomputed by a checkpoint that holds more than this "
                "block, while the ranks call different blocks; checkpoint each block alone, or "
                "give FSDP2Wrapper blocks= that every rank calls"
            )

    def _meet(self, *counts: int, leaving: nn.Module | None = None) -> list[int]:
        """Exchange counts, in the one form of message that a rank `leaving` the order sends too."""
        self._unmet = False
        flags = (self._numbers[leaving] + 1 if leaving else 0, leaving is None)
        filler = [0] * (_COUNTS - len(counts))
        left_for, others_went_on, *found = self._ranks.most_among_shards(*flags, *counts, *filler)
        if left_for and others_went_on:
            raise UnsupportedModelError(
                f"only some ranks called {self._name(list(self._numbers)[left_for - 1])} twice, or "
                "in another order than in the first forward; give FSDP2Wrapper blocks= that every "
                "rank calls alike"
            )
        return found[: len(counts)]

    def _name(self, block: nn.Module) -> str:
        return next(name for name, module in self._model.named_modules() if module is block)

    def _advance(self, scope: _Scope, wanted: int) -> None:
        """Stand in for the blocks before number `wanted`, which is past the last at the end."""
        blocks = self._inner[scope.owner]
        if scope.due is not None:
            while scope.due:
                if (due := scope.due.popleft()) == wanted:
                    return
                self._stand_in(blocks[due])
            if wanted == len(blocks):
                return
            self._meet(leaving=blocks[wanted])
            scope.due = self._order = None
        while True:
            least, most = self._ranks.most_among_shards(-wanted, wanted)
            scope.order.append(-least)
            scope.unanimous &= most == -least
            if -least == wanted:
                return
            self._stand_in(blocks[-least])

    def _stand_in(self, block: nn.Module) -> None:
        self._chain.stood_in = True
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


class _Tie(torch.autograd.Function):
    """Makes the backward visit `outputs`, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, on_backward: Callable[[], None], link: Tensor, *outputs: Tensor) -> Any:
        ctx.on_backward, ctx.unused = on_backward, (None,) * len(outputs)
        return link.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.on_backward()
        return None, gradient, *ctx.unused


class _Renew(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient
