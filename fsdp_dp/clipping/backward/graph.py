"""The autograd graph behind the model's outputs, which the engine runs as often as it needs."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.distributed.tensor import DTensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.backward import overwrites
from fsdp_dp.clipping.backward.boundary import end_node, nested_calls
from fsdp_dp.clipping.backward.seed import GradientSeed, NotLoaded
from fsdp_dp.clipping.forward.call import Call, call_of, second_backward
from fsdp_dp.clipping.forward.param_use import ParamUse
from fsdp_dp.clipping.forward.parameters import still_sharded
from fsdp_dp.clipping.forward.recorder import ForwardRecorder, Replayed
from fsdp_dp.clipping.forward.tap import Listener
from fsdp_dp.documents import Documents
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.graphs import walk
from fsdp_dp.parallel.lockstep import Chain


class Branch(NamedTuple):
    """The part of the graph that one call of the model built."""

    seeds: list[GradientSeed]  # at the outputs that the loss used
    gradients: list[Tensor]
    chain: Chain
    documents: Documents | None = None


class Nodes(NamedTuple):
    """What a walk over every node finds."""

    reached: dict[ParamUse, Any]  # from the outputs, each with the node that reports it
    leaks: dict[str, GradientEdge]  # See Note [Vocabulary].
    other_leaves: list[GradientEdge]  # tokens, and outside tensors that are not arguments
    custom: list[Any]  # whose backward is the user's Python


class Graph:
    """Every sweep runs every node, so that the ranks of a sharded model gather alike.

    `branches` come latest first, which is the order in which autograd takes them.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        examples: int,
        recorder: ForwardRecorder,
    ) -> None:
        self.examples, self._recorder = examples, recorder
        self.documents = branches[0].documents  # the examples, if they are packed
        self.gradients = [gradient for branch in branches for gradient in branch.gradients]
        self.chains = [branch.chain for branch in branches]
        self._seeds = [branch.seeds for branch in branches]
        self.device = self._seeds[0][0].stub.device
        self._nodes: Nodes | None = None
        self._within: list[tuple[GradientEdge, Tensor]] = []

    def tops(self) -> list[Any]:
        """Return the nodes at which the outputs' gradients enter."""
        return [seed.edge.node for seeds in self._seeds for seed in seeds]

    def start_within(self, gradients: list[tuple[GradientEdge, Tensor]]) -> None:
        """Give the next sweep these `gradients`, and none for the outputs."""
        nothing: list[Any] = [None] * len(self.gradients)
        self.gradients, self._within = nothing, gradients

    def walk(self) -> Nodes:
        """Visit every node, once. That is too slow for a planned step."""
        if self._nodes is not None:
            return self._nodes
        nodes = list(walk(self.tops()))
        uses = ((use, n) for n in nodes for use in getattr(n, "uses", [getattr(n, "use", None)]))
        found = Nodes({use: node for use, node in uses if isinstance(use, ParamUse)}, {}, [], [])
        ties = (root.node for chain in self.chains for root in chain.roots)
        for node in [*nodes, *walk(ties, set(nodes))]:
            if (leaf := torch_compat.leaf_of(node)) is not None:
                if (name := self._recorder.parameters.name_of(leaf)) is None:
                    found.other_leaves.append(GradientEdge(node, 0))
                elif isinstance(leaf, DTensor):
                    raise still_sharded(name)
                else:
                    found.leaks[name] = GradientEdge(node, 0)
            elif call_of(node):
                raise nested_calls()
            elif overwrites.is_custom(node):
                found.custom.append(node)
        self._nodes = found
        return found

    def needs_a_walk(self) -> bool:
        """Tell whether a parameter, or another call, lies behind the outputs. No node is run.

        Asked for their gradients, autograd starts at a seed only if it finds a way to them.
        """
        edges = [seed.edge for seeds in self._seeds for seed in seeds]
        stubs = [seed.stub for seeds in self._seeds for seed in seeds]
        ends = [end_node(), *self._recorder.parameters.leaves()]
        try:
            torch_compat.start_backward_towards(edges, stubs, ends)
        except NotLoaded:
            return True
        return False

    def silenced(self, kept: Tensor) -> list[Tensor]:
        """Return the outputs' gradients for the `kept` examples alone."""
        if not self.examples:
            return list(self.gradients)

        def silence(gradient: Tensor) -> Tensor:
            own = kept.to(gradient.device)
            tokens = self.documents.spread(own, gradient.shape) if self.documents else None
            if tokens is not None:
                return gradient.where(tokens, 0)
            return gradient.reshape(self.examples, -1).where(own[:, None], 0).view(gradient.shape)

        return list(map(silence, self.gradients))

    def sweep(
        self,
        listener: Listener,
        gradients: list[Tensor] | None = None,
        *,
        last: bool = False,
        intercepted: bool = True,
        feeds_leaves: bool | None = None,
    ) -> dict[str, Tensor]:
        """Run the backward, and return the gradients that leaked. Other `gradients` are used up.

        Only the `last` sweep frees the graph. By default it is the one that `feeds_leaves`, other
        than parameters, their gradients. A graph that was not `intercepted` is not recomputed under
        the interceptor either.
        """
        feeds_leaves = last if feeds_leaves is None else feeds_leaves
        plain = last and feeds_leaves
        nodes = self._nodes if plain else self.walk()
        retain = not last or any(seeds[0].retained for seeds in self._seeds)
        roots, stubs = self._load(list(self.gradients) if gradients is None else gradients)
        interceptor = self._recorder.interceptor
        with contextlib.ExitStack() as stack:
            if nodes is not None:
                stack.enter_context(overwrites.guarded(nodes.custom))
            if last:
                self.gradients, self._seeds, self._nodes = [], [], None
            else:
                stack.enter_context(self._recorder.layout.keeping_prefetch_order())
            if nodes is None or (plain and not nodes.leaks):  # a parameter's gradient is refused
                with interceptor.listening(listener, intercepted and interceptor.recomputes):
                    torch.autograd.backward(roots, stubs, retain)
                return {}
            leaves: Any = [*nodes.leaks.values(), *nodes.other_leaves]
            with interceptor.listening(listener, intercepted), interceptor.provenance.expecting():
                found = torch.autograd.grad(roots, leaves, stubs, retain, allow_unused=True)
        for leaf, gradient in zip(nodes.other_leaves, found[len(nodes.leaks) :], strict=True):
            if feeds_leaves and gradient is not None:
                torch.autograd.backward([leaf], [gradient])  # type: ignore[list-item]
        return {name: g for name, g in zip(nodes.leaks, found, strict=False) if g is not None}

    def _load(self, gradients: list[Tensor]) -> tuple[Any, list[Tensor]]:
        """Move `gradients` into the seeds. Return a sweep's roots, and what to start them with."""
        # Edges, not tensors: given any tensor, autograd would switch the interceptor off.
        roots: list[GradientEdge] = []
        stubs: list[Tensor] = []
        for seeds, chain in zip(self._seeds, self.chains, strict=True):
            for seed in seeds:
                seed.load(gradients.pop(0))
            roots += [*(seed.edge for seed in seeds), *chain.roots]
            stubs += [*(seed.stub for seed in seeds), *chain.gradients]
        within, self._within = self._within, []
        return roots + [edge for edge, _ in within], stubs + [gradient for _, gradient in within]


def branch_of(call: Call, gradients: tuple[Tensor | None, ...]) -> Branch:
    """Return the outputs that the loss used, with their gradients, and mark them in `call`."""
    if call.outputs is None:
        raise second_backward()
    used = [(*o, g) for o, g in zip(call.outputs.items(), gradients, strict=True) if g is not None]
    call.outputs, call.used = None, [index for index, _, _ in used]
    for _, _, gradient in used:
        if call.documents:
            _require_documents(gradient.shape, call.documents)
        elif gradient.dim() == 0 or len(gradient) % max(call.examples, 1):
            raise UnsupportedModelError(
                f"the loss uses a model output of shape {tuple(gradient.shape)}, which does "
                f"not hold the {call.examples} examples along its first dimension. A loss that "
                "the model reduces itself, such as a Hugging Face model's `loss` or a "
                "load-balancing `aux_loss`, cannot be split by example; pass the logits to the "
                "criterion, or to fsdp_dp.language_model_loss or classification_loss. If the "
                "model ends in squeeze(), name the dimension. To return a parameter, give each "
                "example a row of it, as in p.expand(len(x), *p.shape)"
            )
    return Branch([s for _, s, _ in used], [g for _, _, g in used], call.chain, call.documents)


def _require_documents(shape: torch.Size, documents: Documents) -> None:
    if not documents.axes_of(shape) and shape[:1] != (documents.count,):
        raise UnsupportedModelError(
            f"the loss uses a model output of shape {tuple(shape)}, which holds neither the "
            f"{documents.tokens} tokens of the packed row nor its {documents.count} documents. A "
            "head that pools over the row mixes them, and so does a load-balancing loss. Take the "
            "loss of each token's logits, or use padded batches"
        )


def replayed_graph(runs: Sequence[Replayed], examples: int, recorder: ForwardRecorder) -> Graph:
    """Return the graph of calls that were run again, the latest first, with no gradients yet."""
    with torch.enable_grad():
        branches = [
            Branch(list(map(GradientSeed, run.outputs)), [], run.chain, run.documents)
            for run in runs
        ]
    return Graph(branches, examples, recorder)
