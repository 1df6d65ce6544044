"""Runs compiled graphs in the interceptor's stead. See Note [Compiled blocks]."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.checks.schedule import CheckSchedule
from fsdp_dp.clipping.compiled.graph import CompiledGraph
from fsdp_dp.clipping.compiled.marker import apply_graph_tap
from fsdp_dp.clipping.compiled.rewrite import Unfit
from fsdp_dp.clipping.compiled.sites import Site
from fsdp_dp.clipping.forward.interceptor import Interceptor, Observed
from fsdp_dp.clipping.forward.param_use import Formula, ParamUse

_FOLLOWED = "picks rows by their values, or reduces over the batch, which the engine must follow"


class _Lesson(NamedTuple):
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
        self._provenance = interceptor.provenance
        self._lessons: dict[Hashable, _Lesson | None] = {}  # None if the graph is unfit
        self._ran_in: dict[Hashable, int] = {}  # a forward's latest step, by graph and parameters
        self.count = 0  # of the calls that ran compiled

    def run(self, graph: CompiledGraph, arguments: Sequence[Any]) -> Any:
        """Return the graph's outputs, and leave the interceptor as if it had seen the graph."""
        with torch_compat.unwatched():
            others = [arguments[index] for index in graph.others]
            origins = map(self._provenance.of, others)
            kinds = [origin and bool(origin.sources) for origin in origins]
            trained = [id(arguments[index]) for index in graph.trained]
            key = graph, self._interceptor.batch_shape.examples > 1, *trained, *kinds
        if self._interceptor.listener is None:
            self._ran_in[graph, *trained] = self._schedule.step
        elif self._ran_in.get((graph, *trained)) != self._schedule.step:
            self._forget_new_lessons(trained)
            return graph.stepwise(*arguments)
        if key not in self._lessons or self._lessons[key] is None:
            return self._learn(key, graph, arguments)
        lesson = self._lessons[key]
        assert lesson is not None
        if lesson.step == self._schedule.step:
            return graph.stepwise(*arguments)
        if self._interceptor.follows_any(others):  # too late to run it stepwise
            self._interceptor.routes.doubt([True])
            self._give_up(arguments, _FOLLOWED)
        return self._run_compiled(graph, lesson, arguments, others)

    def _forget_new_lessons(self, trained: list[int]) -> None:
        """Keep a block's new graphs stepwise, as a recomputation has taken another one.

        It does if a hook was there for the forward alone. Only stepwise do both save the same.
        """
        for key, lesson in list(self._lessons.items()):
            if lesson is None or lesson.step != self._schedule.step:
                continue
            if set(map(id, lesson.parameters)) == set(trained):
                del self._lessons[key]

    def _run_compiled(
        self, graph: CompiledGraph, lesson: _Lesson, arguments: Sequence[Any], others: list[Tensor]
    ) -> Any:
        interceptor, sites, formulas = self._interceptor, graph.sites, lesson.formulas
        with torch_compat.unwatched():
            blanks = graph.blanks(arguments)
        if any(site.prepared for site in sites):
            formulas = self._formulas_for_this_forward(graph, formulas, arguments, blanks)
        with torch_compat.unwatched():
            checkpointed = interceptor.note_checkpoint()
            uses = []
            for site, formula, axes in zip(sites, formulas, lesson.row_axes, strict=True):
                output, inside = blanks[site.gradient], checkpointed or site.checkpointed
                uses.append(interceptor.use_of(formula, output, axes, site.size(blanks), inside))
            if uses:
                note = uses, interceptor.add_uses(uses), sites, blanks
                blanks = apply_graph_tap(interceptor.token, note)
            outputs = graph.compiled(arguments, blanks)
            for index in lesson.constants:
                self._provenance.add(outputs[index])
            interceptor.pass_through(others, outputs, lesson.cuts_rows, lesson.shows_python)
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
                with self._interceptor.aside() as uses:
                    site.run_without_rows(weights, blanks)
                (use,) = uses
                found[index] = formulas[index]._replace(emit=use.emit)
        return found

    def _learn(self, key: Hashable, graph: CompiledGraph, arguments: Sequence[Any]) -> Any:
        outputs, seen = self._interceptor.observe(graph.stepwise, arguments)
        try:
            with torch_compat.unwatched():
                self._lessons[key] = self._lesson(graph, arguments, outputs, seen)
        except Unfit as reason:
            self._lessons[key] = None
            self._give_up(arguments, str(reason))
        return outputs

    def _lesson(
        self, graph: CompiledGraph, arguments: Sequence[Any], outputs: Any, seen: Observed
    ) -> _Lesson:
        """Return what `graph` needs to run compiled, or raise if that would miss anything."""
        if seen.followed:
            raise Unfit(_FOLLOWED)
        origins = list(map(self._provenance.of, outputs))
        results = zip(origins, outputs, strict=True)
        if any(origin and output.requires_grad for origin, output in results):
            raise Unfit("returns a function of trained parameters alone")
        blanks = graph.blanks(arguments)
        for site, use in itertools.zip_longest(graph.sites, seen.uses):
            if site is None or use is None or not self._agree(site, use, arguments, blanks):
                raise _differs(use)
        return _Lesson(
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


def _differs(use: ParamUse | None) -> Unfit:
    if use is None:
        return Unfit("uses a parameter in a way for which only eager code has a rule")
    return Unfit(
        f"has a {use.operation} on values that are the same for all examples, such as a position "
        "bias"
    )
