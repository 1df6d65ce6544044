"""Remembers the row layouts that probes established, for later forwards. See Note [Probing]."""

import itertools
from collections.abc import Hashable, Sequence
from fractions import Fraction
from operator import attrgetter
from typing import NamedTuple

from fsdp_dp.clipping.forward.param_use import ParamUse
from fsdp_dp.clipping.gradients.rows import WHOLE, Listed, Packed, Rows
from fsdp_dp.documents import Documents

KEPT = 64  # programs, and solutions for each

_SHAPES = attrgetter("row_shape", "broadcast")
_ROUTE, _INPUT_SIZES = attrgetter("route"), attrgetter("input_sizes")


class RowAssignment(NamedTuple):
    """Which rows of a use are whose."""

    rows: Rows | Listed | None = None  # None: no gradient is expected, or no layout fits
    general: bool = False  # no layout fits, though the examples do not mix
    unchecked: bool = False  # the probe found zero gradients, and so could not check `rows`
    irregular: bool = False  # `rows` lists what the probe saw, and follows no layout

    def flows(self, use: ParamUse) -> bool:
        """Tell whether the real backward goes on past the use's tap."""
        return use.broadcast is None or (use.broadcast.defers and self.rows is None)


Assignments = dict[ParamUse, RowAssignment]
RowLayout = Rows | Packed
# For a routed use, the layout is that of the axis at which its route starts.
RowLayouts = dict[ParamUse, RowLayout | None]


class Program:
    """The kinds of use in a forward, in order, and the `outputs` that the loss took."""

    def __init__(
        self,
        outputs: Hashable,
        uses: Sequence[ParamUse],
        examples: int,
        documents: Documents | None = None,
    ) -> None:
        self.uses, self.examples, self.documents = uses, examples, documents
        self.kinds: dict[Hashable, list[ParamUse]] = {}
        for use in uses:
            self.kinds.setdefault(signature(use, examples), []).append(use)
        self.key = (outputs, documents and documents.kind, *self.kinds)


class _Verdict(NamedTuple):
    rows: RowLayout | None
    general: bool
    # The length of the examples' axis over the size of each input. A flattened axis that grows
    # with none of them may hold, say, only the unpadded tokens.
    densities: frozenset[tuple[int, Fraction] | None]


# For each kind of use: one verdict for all its uses, however many there are, or else one for each.
_Solution = list[list[_Verdict]]


def signature(use: ParamUse, examples: int) -> Hashable:
    """Return what identifies a use from step to step. Experts differ only in their names."""
    if use.route is None:
        return use.operation, use.names, len(use.row_shape), use.batch_independent
    length, size = use.route.length, use.input_sizes[0]
    density = None if length == examples else Fraction(length, max(size, 1))
    return use.operation, density, use.may_hold_examples_along(0)


def rows_of(
    use: ParamUse, layout: RowLayout | None, examples: int, documents: Documents | None
) -> Rows | Listed | None:
    if isinstance(layout, Packed):
        assert documents is not None
        if use.route is None:
            return layout.listed(use.row_shape[layout.axis], documents)
        return Listed(0, layout.owners(*use.route, documents))
    if use.route is None or layout is None:
        return layout
    return Listed(0, layout.owners(*use.route, examples))


class RowLayoutCache:
    def __init__(self) -> None:
        self._solutions: dict[Hashable, list[_Solution]] = {}
        self._irregular: set[Hashable] = set()  # signatures that once had no regular layout

    def recall(self, program: Program) -> Assignments | None:
        """Return each use's rows, if they are known for these shapes."""
        if program.examples < 2:
            return dict.fromkeys(program.uses, RowAssignment(WHOLE))
        for solution in self._solutions.get(program.key, ()):
            if (found := _applied(solution, program)) is not None:
                return found
        return None

    def meet(self, program: Program) -> bool:
        """Take note of a program, and tell whether it is new."""
        if program.key in self._solutions:
            return False
        self._solutions[program.key] = []
        if len(self._solutions) > KEPT:
            del self._solutions[next(iter(self._solutions))]
        return True

    def forget(self) -> None:
        for solutions in self._solutions.values():
            solutions.clear()

    def remember(self, program: Program, found: Assignments, layouts: RowLayouts | None) -> None:
        """Keep what a probe found, if it is beyond doubt and cannot have fitted by chance."""
        unrouted = [
            ((kind, program.documents is None), found[use])
            for kind, uses in program.kinds.items()
            for use in uses
            if use.route is None
        ]
        self._irregular.update(k for k, a in unrouted if a.general or a.irregular)
        if layouts is None or any(a.rows and k in self._irregular for k, a in unrouted):
            return
        solution: _Solution = []
        distinct: dict[_Verdict, _Verdict] = {}  # so that `_applied` can tell them by identity
        for uses in program.kinds.values():
            verdicts = []
            for use in uses:
                densities = _densities(use, layouts[use], program.examples)
                verdict = _Verdict(layouts[use], found[use].general, densities)
                verdicts.append(distinct.setdefault(verdict, verdict))
            solution.append(verdicts[:1] if len(set(verdicts)) == 1 else verdicts)
        solutions = self._solutions.setdefault(program.key, [])
        solutions[:] = [solution, *solutions[: KEPT - 1]]


def _applied(solution: _Solution, program: Program) -> Assignments | None:
    """Return the rows that `solution` gives these uses, if it holds for them all."""
    uses = list(itertools.chain.from_iterable(program.kinds.values()))
    verdicts: list[_Verdict] = []
    for count, own in zip(map(len, program.kinds.values()), solution, strict=True):
        verdicts += own if len(own) > 1 else own * count
        if 1 < len(own) != count:
            return None
    # Most layers are alike, so few need a test.
    routes, calls = map(id, map(_ROUTE, uses)), map(id, map(_INPUT_SIZES, uses))
    cases = list(zip(map(id, verdicts), map(_SHAPES, uses), routes, calls, strict=True))
    distinct = dict(zip(cases, zip(uses, verdicts, strict=True), strict=True))
    found = {}
    for case, (use, verdict) in distinct.items():
        if not _holds(use, verdict, program.examples):
            return None
        rows = rows_of(use, verdict.rows, program.examples, program.documents)
        found[case] = RowAssignment(rows, verdict.general)
    return dict(zip(uses, map(found.__getitem__, cases), strict=True))


def _holds(use: ParamUse, verdict: _Verdict, examples: int) -> bool:
    if verdict.rows is not None and not use.may_hold_examples_along(verdict.rows.axis):
        return False
    return not verdict.densities.isdisjoint(_densities(use, verdict.rows, examples))


def _densities(
    use: ParamUse, rows: RowLayout | None, examples: int
) -> frozenset[tuple[int, Fraction] | None]:
    if use.route or rows is None or rows.axis is None:
        return frozenset([None])
    if (length := use.row_shape[rows.axis]) == examples and not isinstance(rows, Packed):
        return frozenset([None])
    return frozenset((i, Fraction(length, max(size, 1))) for i, size in enumerate(use.input_sizes))
