"""The two ways of clipping that free per-example gradients before the backward ends."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from fsdp_dp import torch_compat
from fsdp_dp.clipping.backward.clipped_sum import ClippedSum
from fsdp_dp.clipping.backward.graph import Graph
from fsdp_dp.clipping.backward.shortcut import Shortcut
from fsdp_dp.clipping.backward.streaming import StreamingCollector
from fsdp_dp.clipping.forward.param_use import ParamUse
from fsdp_dp.clipping.gradients.norms import ExampleNorms
from fsdp_dp.clipping.gradients.stacks import Collected
from fsdp_dp.clipping.styles import Group
from fsdp_dp.parallel.buckets import BucketWriter
from fsdp_dp.parallel.layout import Layout


def clip_group_by_group(graph: Graph, total: ClippedSum, writer: BucketWriter) -> None:
    """Clip each group as soon as the backward has passed it."""

    def clip(groups: list[Group], collected: Collected) -> None:
        norms, usable = total.measure([group.names for group in groups], collected)
        key, bounds = tuple(group.names[0] for group in groups), [group.bound for group in groups]
        factors = total.clip_factors(key, norms.norms, usable, bounds)
        _add(norms, factors, groups, writer)

    stream = StreamingCollector(total.collector(), total.plan.assignments, total.groups, clip)
    with _Blocks(graph, total, stream, writer, total.groups):
        graph.sweep(stream, last=True)
    stream.finish()
    writer.close()


class TwoPasses:
    """One sweep for all norms, and one for the sums of the plan's `recomputed` parameters.

    See Note [Two passes].
    """

    def __init__(self, graph: Graph, total: ClippedSum, layout: Layout) -> None:
        self._graph, self._total, self._layout = graph, total, layout
        self._names = [name for name in total.trainable if name in total.plan.recomputed]
        self._norms: dict[Group, Tensor] = {}  # from the first sweep
        self._needed: set[ParamUse] = set()  # the uses that the second must still reach
        self._turns = 0  # to a sharded block, which the second must still make

    def measure(self) -> tuple[ExampleNorms, Tensor, Tensor]:
        """Return the gradients that were kept, the norms over all, and which are usable."""
        graph, total, usable = self._graph, self._total, []

        def note(groups: list[Group], collected: Collected) -> None:
            together = Group([name for group in groups for name in group.names], total.style.bound)
            norms, own = total.measure([together.names], collected)
            self._norms[together] = norms.norms
            usable.append(own)

        def listen(use: ParamUse, gradient: Tensor, saved: tuple[Tensor, ...]) -> bool:
            if use in wanted:
                self._needed.add(use)
                self._turns = blocks.turns
            return stream(use, gradient, saved)

        plan, collector = total.plan, total.collector()
        wanted = {use for use in plan.assignments if not plan.recomputed.isdisjoint(use.names)}
        groups = [Group((name,), total.style.bound) for name in self._names]
        stream = StreamingCollector(collector, plan.assignments, groups, note)
        # A hook of the user's may not expect to be called without a gradient.
        shortcut = Shortcut(graph, wanted) if plan.may_stack else None
        with (
            _Blocks(graph, total, stream) as blocks,
            shortcut.recording() if shortcut else contextlib.nullcontext(),
        ):
            graph.sweep(listen, feeds_leaves=True)
        stream.finish()
        if shortcut:
            shortcut.take()
        kept, own = total.measure([total.trainable], collector.hand_over())
        overall = torch.cat([kept.norms, *self._norms.values()]).square().sum(0, keepdim=True)
        return kept, overall.sqrt(), torch.stack([own, *usable]).all(0)

    def add(self, factors: Tensor, writer: BucketWriter) -> None:
        """Run the second sweep, as far as it is needed, and close `writer`."""
        graph, total, ranks = self._graph, self._total, self._layout.ranks

        def clip(groups: list[Group], collected: Collected) -> None:
            # The bound must not rest on the recomputation giving the same values twice. Even a norm
            # that is not trusted is an upper bound.
            norms, _ = total.measure([group.names for group in groups], collected)
            before, now = torch.cat([self._norms[group] for group in groups]), norms.norms
            shrunk = factors * torch.where(now <= before, 1, before / now)
            _add(norms, shrunk.nan_to_num_(0), groups, writer)

        def listen(use: ParamUse, gradient: Tensor, saved: tuple[Tensor, ...]) -> bool:
            flows = stream(use, gradient, saved)
            self._needed.discard(use)
            if not self._needed and ranks.shards.size == 1:
                raise _FarEnough
            return flows

        # Shards gather together, so they stop together, between two blocks.
        (turns,) = ranks.most_among_shards(self._turns)
        collector = total.collector(self._names)
        stream = StreamingCollector(collector, total.plan.assignments, list(self._norms), clip)
        try:
            with _Blocks(graph, total, stream, writer, most_turns=turns):
                graph.sweep(listen, last=True, feeds_leaves=False)
        except _FarEnough:
            assert not self._needed, "the second sweep took another order than the first"
            self._layout.end_pass()
        stream.finish()
        writer.close()


def _add(norms: ExampleNorms, factors: Tensor, groups: list[Group], writer: BucketWriter) -> None:
    norms.set_clip_factors(factors, writer)
    norms.add_to([name for group in groups for name in group.names], writer)


class _FarEnough(Exception):
    """Ends a sweep. Without a gradient its nodes would still set off the recomputations."""


class _Blocks:
    """A context in which a sweep finishes each sharded block's parameters as it turns to the next.

    So the shards send their sums between the same two blocks, whatever each of them used. A sum
    waits for the last block that holds its group, if there are `groups`.
    """

    def __init__(
        self,
        graph: Graph,
        total: ClippedSum,
        stream: StreamingCollector,
        writer: BucketWriter | None = None,
        groups: Sequence[Group] = (),
        most_turns: int | None = None,
    ) -> None:
        self._chains, self._total, self._stream, self._writer = graph.chains, total, stream, writer
        self._groups, self._most_turns = groups, most_turns
        self._calls_left = Counter(block for chain in graph.chains for block in chain.blocks)
        self._passed: set[str] = set()
        self._current: nn.Module | None = None
        self.turns = 0

    def __enter__(self) -> Self:
        for chain in self._chains:
            chain.listeners.append(self._turn_to)
        return self

    def __exit__(self, *_: object) -> None:
        for chain in self._chains:
            chain.listeners.clear()

    def _turn_to(self, block: nn.Module) -> None:
        if self.turns == self._most_turns:
            raise _FarEnough
        before, self._current, passed = self._current, block, self._passed
        if before is not None and not self._calls_left[before]:
            passed.update(self._total.parameters.names_in(before))
            final = passed
            if self._groups:
                final = {n for g in self._groups if passed.issuperset(g.names) for n in g.names}
            with torch_compat.unwatched():
                self._stream.finish([name for name in self._total.trainable if name in final])
                if self._writer is not None:
                    self._writer.send(final)
        self._calls_left[block] -= 1
        self.turns += 1
