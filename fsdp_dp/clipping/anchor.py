"""Cuts the graph at the model's outputs, so that the engine runs the model's backward itself.

The user's backward stops at the anchor, which only collects the outputs' gradients. Every anchor
hangs on one shared end node, which autograd therefore runs after them all. Whatever lies between
outputs and loss (a criterion, a loss scaler, a framework) thus needs no support.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fsdp_dp import torch_compat
from fsdp_dp.clipping.inputs import Sketch
from fsdp_dp.clipping.replay import Recording
from fsdp_dp.clipping.use import Use
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel.lockstep import Chain
from fsdp_dp.precision.dtypes import widen
from fsdp_dp.trees import map_tensors, tensors_in

_PAIRWISE = ("MmBackward0", "CdistBackward0", "EuclideanDistBackward0")


@dataclass(eq=False)
class Call:
    """One forward of the model."""

    number: int
    examples: int
    sketch: Sketch
    uses: list[Use]
    doubts: list[Tensor | bool]  # See Note [Routing].
    recording: Recording
    chain: Chain
    dtypes: set[torch.dtype]  # in which its uses computed
    # Turns a mean over its examples into one over the public batch size, so that whether one of
    # them overflows does not depend on the number of the others.
    share: float
    loss_scale: float | None = None  # set by a scaler, which has multiplied by `share` too
    # By their place among the output's tensors. None once its backward has begun.
    outputs: dict[int, GradientEdge] | None = None
    used: list[int] = field(default_factory=list)  # the places of those that the loss used

    def release(self) -> None:
        """Let go of all that a loss which is kept would otherwise keep alive."""
        self.uses, self.doubts, self.chain = [], [], Chain()
        self.recording.arguments = None


Arrival = tuple[Call, tuple[Tensor | None, ...]]


class Anchors:
    """Calls `on_backward` once per backward, with the calls it reached and their gradients."""

    def __init__(self, on_backward: Callable[[list[Arrival]], None]) -> None:
        self._on_backward = on_backward
        self._arrivals: list[Arrival] = []
        with torch.enable_grad():
            leaf = torch.empty(0, device="cpu", requires_grad=True)
            self._end = _End.apply(leaf, weakref.ref(self))

    def attach(self, output: Any, call: Call, widened: bool) -> Any:
        """Return the model's `output` with its differentiable tensors behind an anchor.

        If they are `widened` to fp32, their gradients arrive before they can underflow.
        """
        self._arrivals = []  # left by a backward that raised
        inner = {id(t): (i, t) for i, t in enumerate(tensors_in(output)) if t.requires_grad}
        if not inner:
            if call.uses:
                raise UnsupportedModelError(
                    f"the model's output, a {type(output).__name__}, shows no tensor that needs a "
                    "gradient; return tensors, or tuples, lists, dicts or dataclasses of them"
                )
            return output
        call.outputs = {place: get_gradient_edge(tensor) for place, tensor in inner.values()}
        values = [widen(t.detach()) if widened else t.detach() for _, t in inner.values()]
        outer = _Anchor.apply(self._end, self, call, values)
        replaced = dict(zip(inner, outer, strict=True))
        return map_tensors(lambda t: replaced.get(id(t), t), output)

    def trial(self, losses: Tensor, weights: Tensor) -> list[Arrival]:
        """Return what a backward from `losses` would bring to the anchors, and do no more."""
        self._arrivals = []
        torch.autograd.grad(losses, self._end, weights, retain_graph=True, allow_unused=True)
        return self._take()

    def _take(self) -> list[Arrival]:
        arrivals, self._arrivals = self._arrivals, []
        return arrivals


def trace_to_model(tensor: Tensor) -> tuple[Call | None, tuple[str, ...]]:
    """Return a private model's call that `tensor` comes from, if any, and the operations since."""
    nodes = list(walk([tensor.grad_fn]))
    return next(filter(None, map(call_of, nodes)), None), tuple(node.name() for node in nodes)


def loss_pairs_rows() -> bool:
    """Tell whether the loss of the running backward meets each row of an output with all others."""
    losses = [loss.grad_fn for loss in torch_compat.losses_of_this_backward()]
    products = (node for node in walk(losses) if node.name() in _PAIRWISE)
    return any(
        all(any(map(call_of, walk([operand]))) for operand, _ in node.next_functions)
        for node in products
    )


def call_of(node: Any) -> Call | None:
    """Return the call of a private model whose anchor `node` is, if it is one."""
    call = getattr(node, "call", None)
    return call if isinstance(call, Call) else None


def walk(nodes: Iterable[Any], known: Iterable[Any] = ()) -> Iterator[Any]:
    """Yield these autograd nodes and all that lie behind them, each once, up to the `known`."""
    seen = {None, *known}
    pending = [node for node in dict.fromkeys(nodes) if node not in seen]
    seen.update(pending)
    while pending:
        node = pending.pop()
        yield node
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, end: Tensor, anchors: Anchors, call: Call, values: list[Tensor]) -> Any:
        ctx.anchors, ctx.call = anchors, call
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if any(gradient is not None for gradient in gradients):
            ctx.anchors._arrivals.append((ctx.call, gradients))
        return None, None, None, None


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, anchors: weakref.ref[Anchors]) -> Any:
        ctx.anchors = anchors  # weakly: the collector cannot break a cycle through autograd
        return leaf.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        anchors = ctx.anchors()
        if arrivals := anchors._take():
            anchors._on_backward(arrivals)
        return None, None
