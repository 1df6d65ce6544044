"""Finds out which example each row of the model's input was made from."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_dp.clipping.checks.schedule import CheckSchedule
from fsdp_dp.clipping.forward.axes import Axes
from fsdp_dp.clipping.loop import faults
from fsdp_dp.clipping.loop.replacing import ReplacingReplay
from fsdp_dp.documents import Documents
from fsdp_dp.following import operations as ops
from fsdp_dp.following.collate.findings import RecordLayout
from fsdp_dp.following.replay import Replay, Values, refs_in, resolved
from fsdp_dp.following.trace import MANY, TRACE, Kind, Node, Origin, Ref, upstream
from fsdp_dp.privacy.sampling.passes import NOBODY
from fsdp_dp.trees import tensors_in

_EVIDENCE = 8  # examples, before a layout is believed. Few can be in order by chance.
_DONORS = 6  # that are tried for an example, which may equal the one that replaces it
_TOLERANCE = 2e-6  # so that mixup is seen whatever its weight


class Owners(NamedTuple):
    """Row i belongs to example `examples[i]` of the `origins`, which are numbered in a row."""

    origins: tuple[Origin, ...] = ()
    examples: Sequence[int] | None = None  # None if the rows could not be followed
    layout: RecordLayout | None = None  # if they hold all examples, equally often and in order
    fault: str | None = None
    guessed: frozenset[int] = frozenset()  # the rows that are too alike to be told apart


@dataclass
class _Known:
    layout: RecordLayout | None  # None where the rows cannot be followed
    evidence: int = 0
    regular: bool = True  # whether every check has found that


class OwnerFinder:
    """Replays the loop up to the model, unless checks of the same operations have shown a rule."""

    def __init__(self, schedule: CheckSchedule, axes: Axes) -> None:
        self._schedule, self._axes = schedule, axes
        self._known: dict[Hashable, _Known] = {}

    def find(self, call: Node, rows: int, generation: int, documents: Documents | None) -> Owners:
        """Return the owners of a call's `rows`, or of the `documents` that count as those."""
        current = [origin for origin in call.origins if not origin.over] or call.origins
        origins = tuple(sorted(current, key=lambda origin: origin.number))
        examples = sum(origin.size for origin in origins)
        if not origins or MANY in origins:
            return Owners(origins)
        if not rows or not examples:
            return Owners(origins, None if rows else (), RecordLayout())
        if examples == 1 == len(call.origins):
            return Owners(origins, [0] * rows, RecordLayout(rows=rows))
        each, packed = rows // examples, documents is not None
        key = "rows", generation, call.inputs, len(origins), len(call.origins), each, packed
        known = self._known.get(key)
        trusted = known and known.regular and known.evidence >= _EVIDENCE and rows % examples == 0
        if known and trusted and not self._schedule.wanted(key):
            return _laid_out(origins, known.layout)
        owners = self._replay(call, origins, rows, documents)
        known = self._known.setdefault(key, _Known(owners.layout))
        alike = owners.examples is None and not owners.fault  # too much so to be told apart
        if alike and known.layout and known.regular and rows % examples == 0:
            return _laid_out(origins, known.layout)
        if owners.layout and not known.layout and known.regular:
            known.layout, known.evidence = owners.layout, 0
        irregular = owners.examples is not None and owners.layout is None
        known.regular &= not (irregular or owners.fault) and owners.layout == known.layout
        known.evidence += examples
        self._schedule.done(key)
        return owners

    def fault_before_copy(self, call: Node, rows: int, origin: Origin) -> str | None:
        """Return a fault if an argument that is not followed is a copy of rows that were mixed.

        `Variable`, `torch.tensor` and NumPy make such copies, which are known by their values.
        """
        recent = [n for n in list(TRACE.recent) if n.kind is Kind.OPERATION and origin in n.origins]
        for tensor in tensors_in(call.arguments):
            if tensor.shape[:1] == (rows,) and (ref := _original_of(tensor, recent)):
                twin = Node(Kind.ROW_WISE, None, ((((ref,), {}),), {}), [ref.node], 1)
                twin.line = call.line
                if fault := self._replay(twin, (origin,), rows).fault:
                    return fault
        return None

    def _replay(
        self, call: Node, origins: tuple[Origin, ...], rows: int, documents: Documents | None = None
    ) -> Owners:
        owners = self._replay_once(call, origins, rows, documents)
        if owners.fault:  # once more, in case another thread has drawn random numbers meanwhile
            owners = self._replay_once(call, origins, rows, documents)
        return owners

    def _replay_once(
        self, call: Node, origins: tuple[Origin, ...], rows: int, documents: Documents | None
    ) -> Owners:
        def look(values: Values) -> list[Tensor]:
            arguments = resolved(call.arguments, values)[0][0]
            found = tensors_in(self._axes.of_arguments(arguments).forth(arguments))
            found = list(map(documents.by_document, found)) if documents else found
            # An integer that has no rows is a length, such as the longest.
            return [t for t in found if t.shape[:1] == (rows,) or _is_shared_measurement(t, rows)]

        refs = refs_in(call.arguments)
        replay = ReplacingReplay(
            refs, call.operands, origins, sorts=sorts_before([call]), tolerance=_TOLERANCE
        )
        codes, owners = torch.zeros(rows, dtype=torch.long, device="cpu"), Owners(origins)
        for seed in range(_DONORS):
            replay.donors = seed
            try:
                found = replay.find_codes(look, rows, differentiable=False)
            except (LookupError, AttributeError):  # an argument could not be made again
                break
            if not replay.complete:
                break
            codes = functools.reduce(torch.bitwise_or, found, codes)
            owners = _conclude(replay, call, codes, origins)
            if owners.examples is None or owners.layout or codes.all():
                break
        return owners


def _conclude(
    replay: ReplacingReplay, call: Node, codes: Tensor, origins: tuple[Origin, ...]
) -> Owners:
    """Return the owners of rows that moved in these rounds of the `replay`."""
    if not replay.fit_one_example(codes).all():
        return Owners(origins, fault=faults.INPUT_MIXES + replay.lines(replay.merges(), call))
    if not codes.any():
        return Owners(origins)
    foreign = replay.moved_by_other_records(len(codes))
    if codes[foreign].any():
        return Owners(origins, fault=faults.OTHER_RECORDS + replay.lines(replay.foreign(), call))
    return _owners(codes, replay.codes, origins, bool(foreign.any()))


def _original_of(tensor: Tensor, nodes: Sequence[Node]) -> Ref | None:
    """Return the latest of the nodes' results that equals `tensor`, unless all its rows agree."""
    if not (tensor != tensor[:1]).any():
        return None
    for node in reversed(nodes):
        for slot, result in enumerate(node.results):
            if result.shape == tensor.shape:
                ref = Ref(node, slot)
                value = Replay([ref], (), ()).run(differentiable=False)[node][slot]
                if value.to(tensor).equal(tensor):
                    return ref
    return None


def sorts_before(calls: Sequence[Node]) -> list[Node]:
    return [n for n in upstream(calls) if n.kind is Kind.OPERATION and n.func in ops.SORTS]


def _owners(rows: Tensor, examples: Tensor, origins: tuple[Origin, ...], foreign: bool) -> Owners:
    """Return the owners, given the rounds in which each row moved and each example was replaced."""
    each, rest = divmod(len(rows), len(examples))
    # Rows that never moved are generated ones, or copies. Those that left torch may be anyone's.
    unclear = each > 2 and not rows.all() and any(origin.left_torch for origin in origins)
    regular = not (rest or unclear or foreign)
    if regular:
        for layout in (RecordLayout(0, each), RecordLayout(0, each, each > 1)):
            owners = _examples_of_rows(layout, len(examples))
            if not (rows & ~examples[list(owners)]).any():
                return Owners(origins, owners, layout)
    numbers = {code: number for number, code in enumerate(examples.tolist())}
    found = [numbers.get(code, NOBODY) for code in rows.tolist()]
    missing = sorted(set(numbers.values()).difference(found))
    if regular and each == 1 and found.count(NOBODY) == len(missing):
        guessed = [row for row, owner in enumerate(found) if owner == NOBODY]
        found = [missing.pop() if owner == NOBODY else owner for owner in found]
        return Owners(origins, found, guessed=frozenset(guessed if len(guessed) > 1 else ()))
    return Owners(origins, found)


def _laid_out(origins: tuple[Origin, ...], layout: RecordLayout | None) -> Owners:
    return Owners(
        origins,
        layout and _examples_of_rows(layout, sum(origin.size for origin in origins)),
        layout,
    )


def _examples_of_rows(layout: RecordLayout, examples: int) -> Sequence[int]:
    if layout.rows == 1:
        return range(examples)
    rows = range(layout.rows * examples)
    return [row % examples if layout.interleaved else row // layout.rows for row in rows]


def _is_shared_measurement(tensor: Tensor, rows: int) -> bool:
    return tensor.is_floating_point() and all(size % rows for size in tensor.shape)
