"""Finds out what a collate function does, by calling it with records replaced."""

import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from fsdp_dp.documents import find_documents
from fsdp_dp.following.collate.batch_maker import (
    Batch,
    BatchMaker,
    batch_fetcher,
    fetches_batches,
    listed,
)
from fsdp_dp.following.collate.comparisons import (
    RECORDS,
    Comparison,
    Fields,
    best_layouts,
    compare,
    digest,
)
from fsdp_dp.following.collate.findings import Findings, Padded, RecordLayout, Shapes, may_index
from fsdp_dp.following.lines import quoted
from fsdp_dp.trees import leaves_of

_OF_THE_BATCH, _OF_THE_REST = 48, 8  # records that are looked at
_SEEDS = 12  # for a function that draws random numbers, and may mix only now and then
_SEEDS_TO_REFUSE, _REPEATS_TO_REFUSE = 3 * _SEEDS, 8
_NEARLY_ALL = 0.9


class _Trial(NamedTuple):
    """Two `batches` of indices that differ at one `place`, and were made under one `seed`."""

    seed: int
    batches: tuple[list[int], list[int]]
    place: int
    in_step: bool  # whether the generators ended in the same state
    change: Comparison


class _UnknownFields(Exception):
    """A batch's tensors cannot be told apart, as their number depends on what the records hold."""


def study(maker: BatchMaker, indices: Sequence[int], shapes: Shapes, number: int) -> Findings:
    """Try records of the batch with these `indices` and `shapes`, under seeds of this `number`."""
    try:
        seed = number * _SEEDS_TO_REFUSE
        first = indices[0] if len(indices) else 0
        packs = find_documents(maker.make([first, first], seed).leaves, 2)
        return (_PackStudy if packs else _Study)(maker, indices, seed).findings(shapes)
    except _UnknownFields:
        return Findings({}, has_gaps=True)


class _Study:
    def __init__(self, maker: BatchMaker, indices: Sequence[int], first_seed: int) -> None:
        self._maker, self._indices, self._first_seed = maker, indices, first_seed
        size = len(maker.dataset)
        others = (number * size // _OF_THE_REST for number in range(_OF_THE_REST))
        self._chosen = list(dict.fromkeys([*indices[:_OF_THE_BATCH], *others]))
        two, four = (self._make(self._chosen[:1] * copies) for copies in (2, 4))
        self._has_numbers = any(map(_is_number, leaves_of(two.tree)))
        self._of_tensors = listed(two.tree, four.tree, arrays=False)
        self._listed = self._of_tensors + listed(two.tree, four.tree, arrays=True)
        self._four = self._fields(four, 4)
        self._twice: dict[int, list[list[torch.Size]]] = {}  # the shapes in each field, by record
        self._sizes: dict[int, int] = {}
        self._digests: dict[int, bytes] = {}
        for index in self._chosen:
            self._measure(index)
        self._trials: list[_Trial] = []
        self._seeds = 0  # that were tried
        self._unsteady: set[int] = set()  # the fields that do not repeat under a seed
        self._draws = False  # whether it draws random numbers
        self._sorts = False  # whether it does, and gives the same batch in any order

    def findings(self, shapes: Shapes) -> Findings:
        explained = self._explains(shapes)
        layouts, ragged = self._layouts()
        self._try(layouts, _SEEDS)
        chosen, mixed = self._judge(layouts)
        if self._verdict(mixed)[0]:
            self._try(layouts, _SEEDS_TO_REFUSE)
            chosen, mixed = self._judge(layouts)
        while self._verdict(mixed)[0] and not self._repeats(mixed[0], layouts):
            chosen, mixed = self._judge(layouts)
        mixes, is_open = self._verdict(mixed)
        padded: tuple[Padded, ...] = ()
        if not ragged and self._may_pad():
            padded, cuts = self._padded()
            mixes |= cuts
        in_step = [trial.change for trial in self._trials if trial.in_step]
        shared = {field for change in in_step for field in change.shared} - self._unsteady
        if ragged or (self._draws and self._sorts):
            shared = set()
        never_compared = set(chosen).intersection(*(t.change.resized for t in self._trials))
        return Findings(
            chosen,
            frozenset(field for field in shared if not any(self._listed[:field])),
            padded,
            self._has_numbers,
            self._fault() if mixes else None,
            has_gaps=bool(ragged or is_open or not explained or self._unsteady or never_compared),
            ragged=ragged,
            listed=tuple(self._of_tensors) if any(self._of_tensors) else (),
            shared_rows=self._shared_rows(chosen),
        )

    def _may_pad(self) -> bool:
        return not any(self._listed) and len(set(self._sizes.values())) > 1

    def _shared_rows(self, layouts: dict[int, RecordLayout]) -> frozenset[int]:
        """Return the fields whose rows are not counted by record, and of which two change one."""
        records, spare = self._chosen[:-1], self._chosen[-1]
        fields = [
            field
            for field, four in enumerate(self._four)
            if not any(self._listed[: field + 1]) and isinstance(four, Tensor) and four.dim() > 1
            if not (layouts.get(field) and layouts[field].rows)
        ]
        if not fields or len(records) < 2 or (self._draws and self._sorts):
            return frozenset()
        few = records[:RECORDS]
        thrice = [self._make([index] * 3).leaves for index in few]
        together, whole = self._make(few).leaves, self._make(records).leaves
        changed = [
            self._make([*records[:place], spare, *records[place + 1 :]]).leaves
            for place in range(len(few))
        ]
        found = set()
        for field in fields:
            if 3 * len(together[field]) != sum(len(leaves[field]) for leaves in thrice):
                lost = [_rows(whole[field]) - _rows(leaves[field]) for leaves in changed]
                if any(first & second for first, second in itertools.combinations(lost, 2)):
                    found.add(field)
        return frozenset(found)

    def _layouts(self) -> tuple[dict[int, RecordLayout], bool]:
        """Return the layouts, and whether the size of a record's part depends on what it holds."""
        layouts, ragged, counts = {}, False, []
        for field, four in enumerate(self._four):
            shapes = [twice[field] for twice in self._twice.values()]
            if isinstance(four, list):
                layouts[field] = RecordLayout()
                ragged |= any(own != shapes[0] for own in shapes)
                continue
            (two,) = shapes[0]
            grown = [axis for axis, size in enumerate(two) if four.shape[axis] != size]
            if len(grown) == 1 and four.shape[axis := grown[0]] == 2 * two[axis]:
                if any(own[axis] != two[axis] for (own,) in shapes):
                    ragged = True
                else:
                    layouts[field] = RecordLayout(axis, two[axis] // 2)
            if may_index(four):
                counts.append(field)
        return {f: way for f, way in layouts.items() if not (ragged and f in counts)}, ragged

    def _explains(self, shapes: Shapes) -> bool:
        """Tell whether the records account for the real batch's widths, with more if need be."""
        known = Findings(self._layouts()[0], listed=tuple(self._listed))
        own = {field: found[0] for field, found in enumerate(self._twice[self._chosen[0]])}
        is_usual = known.widths(shapes, len(self._indices)) <= known.widths(own, 2)
        if is_usual or len(set(self._sizes.values())) > 1:
            return True
        for index in self._indices[_OF_THE_BATCH:]:
            self._measure(index)
            if self._sizes[index] != self._sizes[self._chosen[0]]:
                self._chosen.append(index)
                return True
            self._maker.forget(index)
        return False

    def _try(self, layouts: dict[int, RecordLayout], seeds: int) -> None:
        """Replace one record after another, under so many `seeds` if numbers are drawn."""
        chosen, long = self._chosen, max(self._chosen, key=self._sizes.__getitem__)
        while self._seeds < seeds and (self._draws or not self._seeds):
            seed, self._seeds = self._seeds, self._seeds + 1
            # The longest is there twice, so that the width stays.
            batch = [long, *(chosen[(seed + n) % len(chosen)] for n in range(RECORDS - 2)), long]
            before = self._make(batch, seed)
            self._draws |= bool(before.drawn)
            self._note_unsteady(before, self._make(batch, seed))
            if before.drawn and self._digests[batch[1]] != self._digests[batch[2]]:
                swapped = self._make([batch[0], batch[2], batch[1], *batch[3:]], seed)
                self._sorts |= digest(before.leaves) == digest(swapped.leaves)
            for place in range(RECORDS):
                changed = [*batch[:place], self._unlike(batch[place]), *batch[place + 1 :]]
                after = self._make(changed, seed)
                change = compare(self._fields(before), self._fields(after), layouts)
                in_step = before.drawn == after.drawn
                self._trials.append(_Trial(seed, (batch, changed), place, in_step, change))

    def _unlike(self, index: int) -> int:
        """Return a record to put in this one's place. A copy of it would show nothing."""
        start = (self._chosen.index(index) + RECORDS // 2) % len(self._chosen)
        others = self._chosen[start:] + self._chosen[:start]
        return next((n for n in others if self._digests[n] != self._digests[index]), others[0])

    def _judge(
        self, layouts: dict[int, RecordLayout]
    ) -> tuple[dict[int, RecordLayout], list[_Trial]]:
        """Return the best layouts, and the trials in which other records changed."""
        orders = {field for trial in self._trials for field in trial.change.orders}
        layouts = {field: layout for field, layout in layouts.items() if field not in orders}
        in_step = [trial.change for trial in self._trials if trial.in_step]
        chosen = best_layouts(in_step, layouts, self._unsteady)
        steady = {field: way for field, way in chosen.items() if field not in self._unsteady}
        return chosen, [trial for trial in self._trials if trial.change.mixes(steady)]

    def _repeats(self, trial: _Trial, layouts: dict[int, RecordLayout]) -> bool:
        """Tell whether a trial always comes out the same, but for the known unsteady fields."""
        known, first = len(self._unsteady), trial.change.columns
        for _ in range(_REPEATS_TO_REFUSE):
            before, after = (self._fields(self._make(batch, trial.seed)) for batch in trial.batches)
            again = compare(before, after, layouts).columns
            self._unsteady |= {way[0] for way in first | again if first.get(way) != again.get(way)}
        return len(self._unsteady) == known

    def _verdict(self, mixed: list[_Trial]) -> tuple[bool, bool]:
        """Tell whether the function mixes records, and whether that is left open.

        A record's rows also change if it gets other random numbers. That happens where the records
        are sorted, and where a record decides how many are drawn, as `random.randint` lets it. The
        generators may end in step even then, by chance. But the last record comes too late for it.
        """
        if not mixed or (self._draws and self._sorts):
            return False, bool(mixed)
        in_step = sum(trial.in_step for trial in self._trials)
        if in_step == len(self._trials):
            return True, False
        if sum(trial.in_step for trial in mixed) >= max(_NEARLY_ALL * in_step, _SEEDS):
            return True, False
        return False, any(trial.place == RECORDS - 1 for trial in mixed)

    def _padded(self) -> tuple[tuple[Padded, ...], bool]:
        """Return short records beside a long one, and whether the long one is cut for them."""
        size = self._sizes.__getitem__
        ordered = sorted(self._chosen, key=size)
        long = max(self._chosen, key=size)
        own = [index for index in self._indices if index in self._sizes]
        if own and size(longest := max(own, key=size)) > size(ordered[0]):
            long = longest  # whose width the loop has run on
        seeds = range(min(self._seeds, _SEEDS))

        @functools.cache
        def pairs(short: int) -> list[list[Tensor]]:
            return [self._make([short, long], seed).leaves for seed in seeds]

        most = max(map(_size, pairs(ordered[0])))
        cuts = not self._unsteady and all(
            most < _size(self._make([long] * 2, seed).leaves) for seed in seeds
        )
        shorter = [index for index in ordered if size(index) < size(long)]
        shorter = [index for index in shorter if not self._has_one_token(index, long)] or shorter
        # Where labels are drawn at random, the short record should get some.
        return tuple(
            Padded(max(pairs(short), key=_variety), self._make([short] * 2).leaves)
            for short in dict.fromkeys(shorter[place] for place in (0, len(shorter) // 2, -1))
        ), cuts

    def _has_one_token(self, index: int, long: int) -> bool:
        """Tell whether a record is too short for a next token, as an empty text is."""
        shapes = zip(self._twice[index], self._twice[long], strict=True)
        sizes = (pair for (own,), (wide,) in shapes for pair in zip(own, wide, strict=False))
        return all(size < 2 for size, wide in sizes if size != wide)

    def _measure(self, index: int) -> None:
        batch = self._make([index] * 2)
        self._twice[index] = [[t.shape for t in _all(field)] for field in self._fields(batch, 2)]
        self._sizes[index], self._digests[index] = _size(batch.leaves), digest(batch.leaves)

    def _note_unsteady(self, first: Batch, second: Batch) -> None:
        pairs = enumerate(zip(self._fields(first), self._fields(second), strict=True))
        self._unsteady |= {field for field, (a, b) in pairs if digest(_all(a)) != digest(_all(b))}

    def _make(self, indices: Sequence[int], seed: int = 0) -> Batch:
        return self._maker.make(indices, self._first_seed + seed)

    def _fields(self, batch: Batch, records: int = RECORDS) -> Fields:
        if len(batch.leaves) != sum(each * records or 1 for each in self._listed):
            raise _UnknownFields
        leaves = iter(batch.leaves)
        return [
            [next(leaves) for _ in range(each * records)] if each else next(leaves)
            for each in self._listed
        ]

    def _fault(self) -> str:
        who, function = "the loader's collate_fn", self._maker.collate
        if function is default_collate:
            who, function = "the data set's __getitems__", batch_fetcher(self._maker.dataset)
        elif fetches_batches(self._maker.dataset):
            who = f"the data set's __getitems__ or {who}"
        function = inspect.unwrap(getattr(function, "func", function))
        code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
        return (
            f"{who} mixes examples: replacing one record changed the rows of others, as mixup, "
            "cutmix, negatives, statistics of the batch and packing into several rows do. Make "
            "each row from its own record alone, with constants that are public."
            + quoted([code and (code, code.co_firstlineno)])
        )


class _PackStudy(_Study):
    """Takes a packed row for a list of documents. See Note [Packed rows]."""

    def findings(self, shapes: Shapes) -> Findings:
        found = super().findings(shapes)
        layouts = {
            field: layout
            for field, layout in (found.layouts or {}).items()
            if isinstance(self._four[field], Tensor)
        }
        return found._replace(layouts=layouts, packed=True, reorders=self._reorders())

    def _may_pad(self) -> bool:
        return False

    def _explains(self, shapes: Shapes) -> bool:
        return True

    def _shared_rows(self, layouts: dict[int, RecordLayout]) -> frozenset[int]:
        return frozenset()

    def _layouts(self) -> tuple[dict[int, RecordLayout], bool]:
        layouts = {}
        for field, four in enumerate(self._four):
            if isinstance(four, list) or four.shape[:1] == (4,):
                layouts[field] = RecordLayout()
        return layouts, False

    def _reorders(self) -> bool:
        """Tell whether a record that was replaced, or the rest, turned up in another place."""
        for trial in self._trials:
            for before, after in trial.change.columns.values():
                moved = [place for place in range(RECORDS) if before[place] != after[place]]
                if trial.in_step and not self._unsteady and moved not in ([], [trial.place]):
                    return True
        return False

    def _fields(self, batch: Batch, records: int = RECORDS) -> Fields:
        documents = find_documents(batch.leaves, records)
        if documents is None or any(self._listed):
            raise _UnknownFields
        fields: Fields = []
        for leaf in batch.leaves:
            if documents.marks_borders(leaf) and leaf is not batch.leaves[0]:
                fields.append([torch.tensor(n, device="cpu") for n in documents.lengths])
            else:
                fields.append(documents.split(leaf) if documents.axes_of(leaf.shape) else leaf)
        return fields


def _rows(tensor: Tensor) -> Counter[bytes]:
    return Counter(digest([row]) for row in tensor)


def _all(field: Tensor | list[Tensor]) -> list[Tensor]:
    return field if isinstance(field, list) else [field]


def _size(tensors: list[Tensor]) -> int:
    return sum(map(Tensor.numel, tensors))


def _variety(pair: list[Tensor]) -> int:
    """Return the number of distinct values in the poorer row, summed over the tensors."""
    return sum(min(len(row.unique()) for row in t) for t in pair if t.shape[:1] == (2,))


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float | np.ndarray | np.number)
