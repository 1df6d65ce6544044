"""Gives each backward its plan: from the cache in a planned step, and else by checking the model.

A planned step only tests that the forward had the same uses as a checked one, in shapes that fit,
and that no parameter has leaked. Any mismatch makes it a checked step.
"""

import itertools
import operator
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from fsdp_dp import platforms
from fsdp_dp.clipping.backward import budget
from fsdp_dp.clipping.backward.collector import stale
from fsdp_dp.clipping.backward.graph import Graph
from fsdp_dp.clipping.checks.layout_cache import (
    KEPT,
    Assignments,
    Program,
    RowAssignment,
    RowLayoutCache,
)
from fsdp_dp.clipping.checks.mixing import MixingCheck
from fsdp_dp.clipping.checks.rounds import rounds_for
from fsdp_dp.clipping.checks.row_probe import RowProbe
from fsdp_dp.clipping.forward.call import Call
from fsdp_dp.clipping.forward.param_use import ParamUse
from fsdp_dp.clipping.forward.recorder import ForwardRecorder
from fsdp_dp.clipping.forward.routing import strayed
from fsdp_dp.clipping.styles import ClippingStyle
from fsdp_dp.parallel.blocks import block_prefixes
from fsdp_dp.precision.dtypes import HALF

_PROBED_TOO_OFTEN = 3  # steps in a row, beyond the first two
_CHECKPOINTED = operator.attrgetter("checkpointed")


class StepPlan(NamedTuple):
    assignments: Mapping[ParamUse, RowAssignment | None]  # None where the loss has no use for it
    general: list[str]  # the parameters that take the general path
    sweeps: int  # for that path, as many on all shards
    recomputed: frozenset[str]  # the parameters that take a second pass, the same on all shards
    may_stack: bool  # not if a hook may write into a gradient while that waits for its like
    has_waited: bool  # for the device, to check or to follow routes
    checks_padding: bool  # whether any shard is to test its padding


class Planner:
    """A sharded model's sweeps gather weights, so its ranks agree on how many of each to run."""

    def __init__(self, recorder: ForwardRecorder) -> None:
        self._recorder = recorder
        self._blocks = block_prefixes(recorder.model)
        self._layouts = RowLayoutCache()
        self._plain: set[Hashable] = set()  # programs in whose graph a walk found nothing to do
        self._probed_in: set[int] = set()  # the steps since the last one that was planned
        self._warned = False
        self.checks = 0  # how many backwards were checked
        self.always_probed: str | None = None  # why, while that is so

    def plan(
        self, calls: list[Call], graph: Graph, style: ClippingStyle, padding: bool
    ) -> StepPlan:
        """Return the plan for `graph`, or raise if its examples mix. See Note [Probing]."""
        examples, schedule = graph.examples, self._recorder.schedule
        due = examples > 1 and schedule.due("model")
        again = examples > 1 and schedule.wanted("model")  # for mixing that begins later
        if due:
            platforms.require_supported_device(self._recorder.model)
            self._layouts.forget()
        uses = [use for call in reversed(calls) for use in call.intercepted.uses]
        program, leaks = self._program(calls, uses, graph, due)
        doubts = [doubt for call in calls for doubt in call.intercepted.doubts]
        astray = examples > 1 and strayed(doubts)
        known = None if astray else self._layouts.recall(program)
        new = known is None and self._layouts.meet(program)
        general = _general_names(leaks, known or {}, examples)
        dropped = self._over_budget(graph, program.uses, style)

        lockstep = self._recorder.blocks.lockstep
        checks, rounds, sweeps, two_passes, any_padding = lockstep.before_backward(
            graph.chains,
            rounds_for(examples) if again or new else 0,
            rounds_for(examples) if known is None else 0,
            examples if general else 0,
            bool(dropped),
            padding,
        )
        if checks:
            for call in calls:
                self._refuse_mixing(call, graph, checks)
        found, ranks = known or {}, self._recorder.layout.ranks
        if rounds:
            probe = RowProbe(graph, program.uses if known is None else [], rounds)
            layouts = probe.conclude(ranks)
            if known is None:
                found = probe.assignments
                if not astray:
                    self._layouts.remember(program, found, layouts)
                if not due:
                    self._note_probe(astray, probe.doubted)
            general = _general_names(leaks, found, examples)
            (sweeps,) = ranks.most_among_shards(examples if general else 0)
        if known is not None and examples > 1:
            self._probed_in, self.always_probed = set(), None
        if again:
            schedule.done("model")
        self.checks += bool(checks or rounds)
        assignments = found if len(found) == len(uses) else dict.fromkeys(uses) | found
        waited = bool(checks or rounds or sweeps or doubts)
        may_stack = not any(call.intercepted.hooked for call in calls)
        recomputed = self._on_any_shard(dropped) if two_passes else frozenset()
        return StepPlan(
            assignments, general, sweeps, recomputed, may_stack, waited, bool(any_padding)
        )

    def _program(
        self, calls: list[Call], uses: list[ParamUse], graph: Graph, due: bool
    ) -> tuple[Program, list[str]]:
        """Return the program of the uses that the loss reaches, and the parameters that leak."""
        outputs = tuple(tuple(call.used) for call in calls)
        program = Program(outputs, uses, graph.examples, graph.documents)
        key = program.key, tuple(call.intercepted.custom_operations for call in calls)
        if not due and key in self._plain and not graph.needs_a_walk():
            return program, []
        nodes = graph.walk()
        if earlier := nodes.reached.keys() - uses:
            raise stale(earlier.pop())
        self._plain.discard(key)
        if len(nodes.reached) < len(uses):
            reached = [use for use in uses if use in nodes.reached]
            program = Program(outputs, reached, graph.examples, graph.documents)
        elif not nodes.leaks and not nodes.custom:
            if len(self._plain) >= KEPT:
                self._plain.clear()
            self._plain.add(key)
        return program, list(nodes.leaks)

    def _over_budget(
        self, graph: Graph, uses: Sequence[ParamUse], style: ClippingStyle
    ) -> set[str]:
        """Return the parameters whose records this rank cannot keep. See Note [Two passes]."""
        if style.by_group or not any(map(_CHECKPOINTED, uses)):
            return set()
        if (memory := style.memory) is None:
            memory = budget.default_budget(self._recorder.layout, graph.gradients)
        shapes = self._recorder.parameters.shapes
        return budget.over_budget(uses, shapes, graph.examples, self._blocks, memory)

    def _on_any_shard(self, names: set[str]) -> frozenset[str]:
        trainable, ranks = self._recorder.parameters.trainable(), self._recorder.layout.ranks
        flags = ranks.most_among_shards(*(name in names for name in trainable))
        return frozenset(itertools.compress(trainable, flags))

    def _refuse_mixing(self, call: Call, graph: Graph, rounds: int) -> None:
        dtypes = {call.recording.autocast, *call.dtypes, *(g.dtype for g in graph.gradients)}
        half = not dtypes.isdisjoint(HALF)
        MixingCheck(self._recorder, call, graph.examples, half).run(rounds)

    def _note_probe(self, astray: bool, doubted: str | None) -> None:
        self._probed_in.add(self._recorder.schedule.step)
        if len(self._probed_in) < _PROBED_TOO_OFTEN:
            return
        self._probed_in = set(sorted(self._probed_in)[-_PROBED_TOO_OFTEN:])
        if astray:
            self.always_probed = "the data moves rows in a way that the engine cannot follow"
        else:
            self.always_probed = doubted or "each forward uses other parameters, or other shapes"
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"The model is probed in every step, as {self.always_probed}. The gradients are "
                "exact, but a step takes several times as long. docs/models.md, under 'Checked "
                "steps', tells how to avoid that.",
                stacklevel=2,
            )


def _general_names(leaks: Sequence[str], found: Assignments, examples: int) -> list[str]:
    names = {name for use, assignment in found.items() if assignment.general for name in use.names}
    return sorted(names.union(leaks)) if examples else []
