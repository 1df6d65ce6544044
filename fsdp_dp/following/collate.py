"""Finds out what a collate function does, by calling it with records replaced."""

import contextlib
import copy
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from fsdp_dp.following import generators
from fsdp_dp.following.lines import quoted
from fsdp_dp.following.replay import leaves_of
from fsdp_dp.following.tensor import paused
from fsdp_dp.trees import tensors_in

_OF_THE_BATCH, _OF_THE_REST = 48, 8  # records that are looked at
_RECORDS = 6  # in a trial
_SEEDS = 12  # for a function that draws random numbers, and may mix only now and then


class Layout(NamedTuple):
    """Each record has `rows` entries on `axis`: together (0 0 1 1) or `interleaved` (0 1 0 1)."""

    axis: int = 0
    rows: int = 1
    interleaved: bool = False

    def fits(self, tensor: Tensor, records: int) -> bool:
        return tensor.dim() > self.axis and tensor.shape[self.axis] == self.rows * records

    def by_record(self, tensor: Tensor) -> Tensor:
        """Return a view in which entry i is record i's."""
        if self.interleaved:
            return tensor.unflatten(self.axis, (self.rows, -1)).movedim(self.axis + 1, 0)
        return tensor.unflatten(self.axis, (-1, self.rows)).movedim(self.axis, 0)


class Padded(NamedTuple):
    """The tensors of a batch that holds a short record and a long one, and of the short alone."""

    beside_long: list[Tensor]
    alone: list[Tensor]


class Findings(NamedTuple):
    """What holds for the batch's tensors, each of which is known by its place."""

    layouts: dict[int, Layout] | None = None  # by default, one row each along the first axis
    statistics: frozenset[int] = frozenset()  # those that all records share, and all change
    padded: Padded | None = None
    has_numbers: bool = False  # whether it holds some outside of tensors
    fault: str | None = None
    unchecked: str | None = None  # why it could not be tried

    def layout_of(self, leaf: int) -> Layout | None:
        return Layout() if self.layouts is None else self.layouts.get(leaf)


class Collation:
    """A loader's data set and collate function."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate
        self.findings = Findings()

    def study(self, indices: Sequence[int]) -> None:
        """Renew the `findings`, on records of the batch with these `indices` and some others."""
        if self._collate is default_collate:
            return
        with self._undone():
            try:
                self.findings = self._study(indices)
            except Exception as error:  # it may take only whole batches, or run only in a worker
                why = (
                    "The engine could not check that the loader's collate_fn keeps the records "
                    f"apart, and the privacy record says so. A trial raised {error!r}. Let it take "
                    "any number of records, in the main process too."
                )
                self.findings = self.findings._replace(padded=None, unchecked=why)

    def _study(self, indices: Sequence[int]) -> Findings:
        size = len(self._dataset)
        others = (number * size // _OF_THE_REST for number in range(_OF_THE_REST))
        chosen = list(dict.fromkeys([*indices[:_OF_THE_BATCH], *others]))
        records = [self._dataset[index] for index in chosen]
        twice = [[tensor.shape for tensor in self._tensors([record] * 2)] for record in records]
        sizes = [sum(shape.numel() for shape in shapes) for shapes in twice]
        short, long = sizes.index(min(sizes)), sizes.index(max(sizes))
        has_numbers = any(map(_is_number, leaves_of(self._call([records[short]] * 2, 0)[0])))
        layouts, ragged = _layouts(twice, self._tensors([records[0]] * 4))
        if ragged:  # the integers may then be offsets, which depend on the records before
            tensors = self._tensors([records[0]] * 2)
            layouts = {i: v for i, v in layouts.items() if tensors[i].is_floating_point()}
        trial = _Trial(layouts)
        for seed in range(_SEEDS):
            if not self._try(trial, records, long, seed) or trial.mixes:
                break
        fault = self._fault() if trial.mixes else None
        if ragged:
            return Findings({}, fault=fault)
        padded = None
        if sizes[short] < sizes[long]:
            own = sizes[: min(len(indices), _OF_THE_BATCH)]  # whose width the loop has run on
            long = own.index(max(own)) if own and max(own) > sizes[short] else long
            # Where labels are drawn at random, the short record should get some.
            pairs = (self._run([records[short], records[long]], s)[0] for s in range(seed + 1))
            pair = max(pairs, key=_variety)
            if sum(tensor.numel() for tensor in pair) < sizes[long]:
                fault = self._fault()  # it cuts all records to the shortest
            padded = Padded(pair, self._tensors([records[short]] * 2))
        return Findings(layouts, frozenset(trial.statistics), padded, has_numbers, fault)

    def _try(self, trial: "_Trial", records: list[Any], long: int, seed: int) -> bool:
        """Replace one record after another. Tell whether random numbers were drawn."""
        # The longest is there twice, so that the width stays.
        numbers = [long, *((seed + place) % len(records) for place in range(_RECORDS - 2)), long]
        batch = [records[number] for number in numbers]
        before, drawn = self._run(batch, seed)
        swapped = self._run([batch[0], batch[2], batch[1], *batch[3:]], seed)[0]
        sorts = _same(before, swapped)  # which moves the random numbers to other records
        if not _same(before, self._run(batch, seed)[0]) or (drawn and sorts):
            return False
        for place in range(_RECORDS - 1):
            other = records[(numbers[place] + _RECORDS // 2) % len(records)]
            after, drawn_now = self._run([*batch[:place], other, *batch[place + 1 :]], seed)
            if drawn_now == drawn:
                trial.compare(before, after)
        return bool(drawn)

    def _call(self, records: list[Any], seed: int) -> tuple[Any, bytes]:
        """Return the batch, and the generators' state if they have moved."""
        own = [*generators.DEFAULTS, *generators.held_by(self._collate)]
        generators.seed(own, seed)
        start = generators.digest(own)
        batch = self._collate(list(map(_own_copy, records)))
        return batch, b"" if (end := generators.digest(own)) == start else end

    def _run(self, records: list[Any], seed: int) -> tuple[list[Tensor], bytes]:
        batch, drawn = self._call(records, seed)
        arrays = [
            a for a in leaves_of(batch) if isinstance(a, np.ndarray) and a.dtype.kind in "fiub"
        ]
        tensors = [*tensors_in(batch), *map(torch.tensor, arrays)]
        return [tensor.detach().cpu() for tensor in tensors], drawn

    def _tensors(self, records: list[Any]) -> list[Tensor]:
        return self._run(records, 0)[0]

    def _fault(self) -> str:
        function = inspect.unwrap(getattr(self._collate, "func", self._collate))
        code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
        return (
            "the loader's collate_fn mixes examples: replacing one record changed the rows of "
            "others, as mixup, cutmix, negatives and statistics of the batch do. Make each row "
            "from its own record alone, with constants that are public."
            + quoted([code and (code, code.co_firstlineno)])
        )

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        own = [*generators.held_by(self._collate), *generators.held_by(self._dataset)]
        with paused(), generators.kept([*generators.DEFAULTS, *own]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield


class _Trial:
    """Compares batches that differ in one record, and corrects the `layouts` by them."""

    def __init__(self, layouts: dict[int, Layout]) -> None:
        self._layouts = layouts
        self.statistics: set[int] = set()
        self.mixes = False

    def compare(self, before: list[Tensor], after: list[Tensor]) -> None:
        columns = []
        for leaf, (old, new) in enumerate(zip(before, after, strict=True)):
            if old.shape != new.shape or _same([old], [new]):
                continue
            if (layout := self._layouts.get(leaf)) is None:
                self.statistics.update([leaf] if _RECORDS not in old.shape else [])
            elif _is_an_order(old) and _is_an_order(new):
                del self._layouts[leaf]
            else:
                ways = layout, layout._replace(interleaved=not layout.interleaved)
                pairs = [[_prints(way.by_record(t)) for t in (old, new)] for way in ways]
                best = int(_missing(pairs[1:]) < _missing(pairs[:1]))
                self._layouts[leaf] = ways[best]
                columns.append(pairs[best])
        self.mixes |= bool(columns) and _missing(columns) > 1


def _layouts(twice: list[list[torch.Size]], four: list[Tensor]) -> tuple[dict[int, Layout], bool]:
    """Return the layouts, and whether a record's number of rows depends on what it holds."""
    if any(len(shapes) != len(four) for shapes in twice):  # a tensor for each record
        return {}, True
    layouts, ragged = {}, False
    for leaf, (two, tensor) in enumerate(zip(twice[0], four, strict=True)):
        grown = [axis for axis, size in enumerate(two) if tensor.shape[axis] != size]
        if len(grown) == 1 and tensor.shape[axis := grown[0]] == 2 * two[axis]:
            if all(shapes[leaf][axis] == two[axis] for shapes in twice):
                layouts[leaf] = Layout(axis, two[axis] // 2)
            else:
                ragged = True
    return layouts, ragged


def _missing(columns: Sequence[Sequence[list[bytes]]]) -> int:
    """Return how many records of the first batch the second lacks, in whichever order."""
    before, after = (Counter(zip(*side, strict=True)) for side in zip(*columns, strict=True))
    return (before - after).total()


def _prints(by_record: Tensor) -> list[bytes]:
    rows = (row.clone(memory_format=torch.contiguous_format) for row in by_record)
    return [row.flatten().view(torch.uint8).numpy().tobytes() for row in rows]


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return [(t.shape, _prints(t[None])) for t in first] == [
        (t.shape, _prints(t[None])) for t in second
    ]


def _variety(pair: list[Tensor]) -> int:
    """Return the number of distinct values in the poorer row, summed over the tensors."""
    return sum(min(len(row.unique()) for row in t) for t in pair if t.shape[:1] == (2,))


def _is_an_order(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and sorted(tensor.tolist()) == list(range(_RECORDS))


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float | np.ndarray | np.number)


def _own_copy(record: Any) -> Any:
    """Return a copy that a collate function may pop from or write to."""
    try:
        return copy.deepcopy(record, {id(t): t.clone() for t in tensors_in(record)})
    except TypeError:  # it holds a file or the like
        return copy.copy(record)
