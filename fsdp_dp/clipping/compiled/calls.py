"""Runs compiled graphs in the interceptor's stead. See Note [Compiled blocks]."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.checks.schedule import CheckSchedule
from fsdp_dp.clipping.compiled.graph import CompiledGraph
from fsdp_dp.clipping.compiled.marker import apply_graph_tap
from fsdp_dp.clipping.compiled.observe import Observed, follows_any, observe
from fsdp_dp.clipping.compiled.rewrite import CannotCompile
from fsdp_dp.clipping.compiled.sites import Site
from fsdp_dp.clipping.forward.interceptor import Interceptor
from fsdp_dp.clipping.forward.param_use import Formula, ParamUse

_FOLLOWED = "picks rows by their values, or reduces over the batch, which the engine must follow"


class _GraphPlan(NamedTuple):
    """What the interceptor saw of a graph, on one block's parameters."""

    step: int  # in which it did
    formulas: list[Formula]  # one for each site
    row_axes: list[int]
    constants: list[int]  # the outputs that are batch-independent
    cuts_rows: bool  # See Note [Routing].
    shows_python: bool
    parameters: list[Tensor]  # kept so that their ids stay theirs


class CompiledCalls:
    """`give_up` takes the arguments of a graph whose region must run eagerly, and the reason."""

    def __init__(
        self,
        interceptor: Interceptor,
        schedule: CheckSchedule,
        give_up: Callable[[Sequence[Any], str], None],
    ) -> None:
        self._interceptor, self._schedule, self._give_up = interceptor, schedule, give_up
        self._provenance, self._context = interceptor.provenance, interceptor.context
        self._plans: dict[Hashable, _GraphPlan] = {}
        self._ran_in: dict[Hashable, int] = {}  # a forward's latest step, by graph and parameters
        self.count = 0  # of the calls that ran compiled

    def run(self, graph: CompiledGraph, arguments: Sequence[Any]) -> Any:
        """Return the graph's outputs, and leave the interceptor as if it had seen the graph."""
        with torch_compat.unwatched():
            others = [arguments[index] for index in graph.others]
            origins = map(self._provenance.of, others)
            kinds = [origin and bool(origin.sources) for origin in origins]
            trained = [id(arguments[index]) for index in graph.trained]
            key = graph, self._context.batch_shape.examples > 1, *trained, *kinds
        if self._context.listener is None:
            self._ran_in[graph, *trained] = self._schedule.step
        elif self._ran_in.get((graph, *trained)) != self._schedule.step:
            self._forget_new_plans(trained)
            return graph.stepwise(*arguments)
        if (plan := self._plans.get(key)) is None:
            return self._observe_and_plan(key, graph, arguments)
        if plan.step == self._schedule.step:
            return graph.stepwise(*arguments)
        if follows_any(self._interceptor, others):  # too late to run it stepwise
            self._interceptor.routes.doubt([True])
            self._give_up(arguments, _FOLLOWED)
        return self._run_compiled(graph, plan, arguments, others)

    def _forget_new_plans(self, trained: list[int]) -> None:
        """Keep a block's new graphs stepwise, as a recomputation has taken another one.

        It does if a hook was there for the forward alone. Only stepwise do both save the same.
        """
        for key, plan in list(self._plans.items()):
            if plan.step == self._schedule.step and set(map(id, plan.parameters)) == set(trained):
                del self._plans[key]

    def _run_compiled(
        self, graph: CompiledGraph, plan: _GraphPlan, arguments: Sequence[Any], others: list[Tensor]
    ) -> Any:
        interceptor, context = self._interceptor, self._context
        sites, formulas = graph.sites, plan.formulas
        with torch_compat.unwatched():
            blanks = graph.blanks(arguments)
        if any(site.prepared for site in sites):
            formulas = self._formulas_for_this_forward(graph, formulas, arguments, blanks)
        with torch_compat.unwatched():
            checkpointed = interceptor.note_checkpoint()
            uses = [
                _use_at(site, formula, row_axes, blanks, checkpointed, context.input_sizes)
                for site, formula, row_axes in zip(sites, formulas, plan.row_axes, strict=True)
            ]
            if uses:
                note = uses, context.add_uses(uses), sites, blanks
                blanks = apply_graph_tap(context.token, note)
            outputs = graph.compiled(arguments, blanks)
            for index in plan.constants:
                self._provenance.add(outputs[index])
            interceptor.routes.note_unseen(others, plan.cuts_rows, plan.shows_python)
            context.follow_arguments(others, outputs)
        self.count += 1
        return outputs

    def _formulas_for_this_forward(
        self,
        graph: CompiledGraph,
        formulas: list[Formula],
        arguments: Sequence[Any],
        blanks: list[Tensor],
    ) -> list[Formula]:
        """Ask the rules again where a parameter is prepared, as each forward traces that anew."""
        weights, found = graph.prepare(*arguments), list(formulas)
        for index, site in enumerate(graph.sites):
            if site.prepared:
                with self._context.separate_uses() as uses:
                    site.run_without_rows(weights, blanks)
                (use,) = uses
                found[index] = formulas[index]._replace(emit=use.emit)
        return found

    def _observe_and_plan(
        self, key: Hashable, graph: CompiledGraph, arguments: Sequence[Any]
    ) -> Any:
        outputs, seen = observe(self._interceptor, graph.stepwise, arguments)
        try:
            with torch_compat.unwatched():
                self._plans[key] = self._plan_from(graph, arguments, outputs, seen)
        except CannotCompile as reason:
            self._give_up(arguments, str(reason))
        return outputs

    def _plan_from(
        self, graph: CompiledGraph, arguments: Sequence[Any], outputs: Any, seen: Observed
    ) -> _GraphPlan:
        """Return what `graph` needs to run compiled, or raise if that would miss anything."""
        if seen.followed:
            raise CannotCompile(_FOLLOWED)
        origins = list(map(self._provenance.of, outputs))
        results = zip(origins, outputs, strict=True)
        if any(origin and output.requires_grad for origin, output in results):
            raise CannotCompile("returns a function of trained parameters alone")
        blanks = graph.blanks(arguments)
        for site, use in itertools.zip_longest(graph.sites, seen.uses):
            if site is None or use is None or not self._agree(site, use, arguments, blanks):
                raise _differs(use)
        return _GraphPlan(
            self._schedule.step,
            [use.formula for use in seen.uses],
            [len(use.row_shape) for use in seen.uses],
            [index for index, origin in enumerate(origins) if origin],
            seen.cuts_rows,
            seen.shows_python,
            [arguments[index] for index in graph.trained],
        )

    def _agree(
        self, site: Site, use: ParamUse, arguments: Sequence[Any], blanks: Sequence[Tensor]
    ) -> bool:
        """Tell whether `use` is an ordinary one, whose tap sees what `site`'s blanks will."""
        if use.batch_independent or use.route or use.defers:
            return False
        if use.broadcast and not use.broadcast.direct and not site.prepared:
            return False  # the site is earlier, as in `x + weight * buffer`, even if the shapes fit
        traces = [self._provenance.trace(arguments[index]) for index in site.parameters]
        output = blanks[site.gradient]
        return (
            set(use.names) == {trace.names[0] for trace in traces if trace}
            and (use.broadcast is None) != (site.operation is None)
            and use.row_shape == output.shape[: len(use.row_shape)]
            and (use.size, use.dtype) == (site.size(blanks), output.dtype)
        )


def _use_at(
    site: Site,
    formula: Formula,
    row_axes: int,
    blanks: Sequence[Tensor],
    checkpointed: bool,
    input_sizes: list[int],
) -> ParamUse:
    """Return the use that the interceptor would have recorded at `site`."""
    output = blanks[site.gradient]
    row_shape, size = output.shape[:row_axes], site.size(blanks)
    dtype, device, checkpointed = output.dtype, output.device, checkpointed or site.checkpointed
    return ParamUse(
        *formula, row_shape, False, None, size, dtype, device, checkpointed, input_sizes
    )


def _differs(use: ParamUse | None) -> CannotCompile:
    if use is None:
        return CannotCompile("uses a parameter in a way for which only eager code has a rule")
    return CannotCompile(
        f"has a {use.operation} on values that are the same for all examples, such as a position "
        "bias"
    )
