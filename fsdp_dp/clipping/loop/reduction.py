"""Tests that an example's weight in the loss does not depend on the batch's size or width.

Replacing examples changes neither, so this reads the operations. It takes each place where examples
meet, with the numbers that multiply it. Those may be constants, or have been computed from a size.
Which they are shows when the sizes change.
"""

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_dp.clipping.loop import faults
from fsdp_dp.clipping.loop.loss import Loss, LossReplay
from fsdp_dp.following.lines import quoted
from fsdp_dp.following.trace import Kind, Node, Ref
from fsdp_dp.operations import GET_DATA

_SUMS = {"sum", "nansum", "add", "iadd", "radd", "dot", "trace"}
_MEANS = {"mean", "nanmean"}
_PRODUCTS, _QUOTIENTS = {"mul", "imul", "rmul"}, {"div", "truediv", "itruediv", "true_divide"}
_LINEAR = {
    *_SUMS,
    *_MEANS,
    *("sub", "rsub", "neg", "view", "reshape", "flatten", "squeeze", "unsqueeze", "getitem"),
    *("to", "float", "double", "clone", "stack", "cat", "unbind", "detach", "contiguous"),
    *("get", "t", "transpose", "permute"),  # the first is `T` and `mT`
}


class Sizes(NamedTuple):
    rows: int  # of the model's call
    examples: int  # of the batch, if the call holds only a part of it
    width: int  # the size of the batch's first axis that may be padded

    def differ(self, other: "Sizes") -> set[str]:
        return {name for name, a, b in zip(self._fields, self, other, strict=True) if a != b}


class _Powers(NamedTuple):
    """A factor is the product of the sizes to these powers, and a constant."""

    rows: float
    examples: int
    width: int
    shift: int  # that is added to the width

    def of(self, sizes: Sizes) -> float:
        width = max(sizes.width + self.shift, 1)
        return float(sizes.rows**self.rows * sizes.examples**self.examples * width**self.width)


_ALL_POWERS = [
    _Powers(*powers)
    for powers in itertools.product(
        (0, -1, 1, -2, 2, -0.5, 0.5), (0, -1, 1), (0, -1), (0, -1, -2, 1)
    )
]
_COMPARISONS = 3  # that must agree, as a weight that is warmed up may fit one by chance


class _Term(NamedTuple):
    node: Node
    power: int  # of the number of rows, to which `factor` must be proportional
    factor: float  # NaN if it cannot be told
    numbers: list[Any]  # that it is made of


@dataclass
class _Seen:
    """The first check of a loss, and what the later ones have shown."""

    sizes: Sizes
    terms: list[_Term]
    powers: list[list[_Powers]]  # for each term, those that fit all checks
    comparisons: int = 0  # at other sizes
    suspect: bool = False  # whether only wrong powers fit a term
    varied: set[str] = field(default_factory=set)  # the sizes that later checks have changed


class ReductionCheck:
    """For a loss that should be a `reduction`, "mean" or "sum"."""

    def __init__(self, reduction: str) -> None:
        self._reduction = reduction
        self._seen: dict[Hashable, _Seen] = {}

    def awaits(self, key: Hashable, sizes: Sizes) -> bool:
        """Tell whether a size differs that was the same in all checks, or may settle a doubt."""
        if (seen := self._seen.get(key)) is None:
            return False
        return bool(sizes.differ(seen.sizes) - (set() if seen.suspect else seen.varied))

    def run(
        self, key: Hashable, sizes: Sizes, loss: Loss, replay: LossReplay, drawn: bool
    ) -> str | None:
        """Return a fault, if there is one. The number of rows matters only if they are `drawn`."""
        may_hold_sizes = loss.may_hold_sizes
        terms = _Terms(loss, replay).find(self._reduction)
        for term in terms:
            counted = _counts_rows(term.factor, loss.rows) or (
                may_hold_sizes and _may_count(term, _examples_in(loss))
            )
            if drawn and term.power and (abs(term.factor) == 1 or not counted):
                return self._wrong_reduction(term, loss)
        seen = self._seen.setdefault(key, _Seen(sizes, terms, [_ALL_POWERS] * len(terms)))
        seen.comparisons += sizes != seen.sizes
        seen.varied |= sizes.differ(seen.sizes)
        seen.suspect = False
        for place, (term, first) in enumerate(zip(terms, seen.terms, strict=False)):
            ratio = term.factor / first.factor
            fitting = seen.powers[place] = [
                powers
                for powers in seen.powers[place]
                if math.isclose(ratio, powers.of(sizes) / powers.of(seen.sizes), rel_tol=1e-6)
            ]
            blind = [powers for powers in fitting if not powers.width]
            sound = [p for p in blind if not drawn or (p.rows, p.examples) == (term.power, 0)]
            if sound or not fitting:
                continue
            seen.suspect = True
            plain = may_hold_sizes and _are_sizes(term, first, sizes, seen.sizes)
            if plain or seen.comparisons >= _COMPARISONS:
                padding = faults.LOSS_SEES_PADDING + quoted([term.node.line])
                return self._wrong_reduction(term, loss) if blind else padding
        return None

    def _wrong_reduction(self, term: _Term, loss: Loss) -> str:
        message = faults.WRONG_REDUCTION.format(reduction=self._reduction)
        return message + quoted([term.node.line, loss.value.node.line])


class _Terms:
    def __init__(self, loss: Loss, replay: LossReplay) -> None:
        self._replay, self._may_hold_sizes = replay, loss.may_hold_sizes
        self._live = set(loss.calls)  # the nodes that carry a gradient
        self._next: dict[Node, Node] = {}
        self._numbers: list[Any] = []  # of the term that is being read
        for node in replay.nodes:
            floats = any(result.dtype.is_floating_point for result in node.results)
            operands = [operand for operand in node.operands if operand in self._live]
            detaches = node.func in (Tensor.detach, GET_DATA)
            if operands and floats and node.differentiable and not detaches:
                self._live.add(node)
                self._next.update((operand, node) for operand in operands)

    def find(self, reduction: str) -> list[_Term]:
        terms = []
        for node in self._replay.merges():
            kind = node.arguments[1].get("reduction") if node.name not in _SUMS else "sum"
            kind = "mean" if node.name in _MEANS or kind == "batchmean" else kind
            if node in self._live and kind in ("mean", "sum"):
                power = (kind == "mean") - (reduction == "mean")
                self._numbers = []
                factor = self._before(node) * self._after(node)
                terms.append(_Term(node, power, factor or math.nan, self._numbers))
        return terms

    def _before(self, node: Node) -> float:
        """Return the number that the operations up to `node` have multiplied it by."""
        factor = 1.0
        while node.kind is Kind.OPERATION and node.operands:
            if node.name in _PRODUCTS | _QUOTIENTS | {"dot"} and len(node.arguments[0]) > 1:
                first, second = map(self._factor_in, node.arguments[0][:2])
                return factor * first * (1 / second if node.name in _QUOTIENTS else second)
            if node.name not in _LINEAR:
                break
            node = next((o for o in node.operands if o in self._live), node.operands[0])
        return factor

    def _after(self, node: Node) -> float:
        factor = 1.0
        while (following := self._next.get(node)) is not None:
            others = [a for a in following.arguments[0] if getattr(a, "node", None) is not node]
            # A loss scale, which an autograd function applies, is taken out again.
            if others and following.name in _PRODUCTS and not following.in_function:
                factor *= self._factor_in(others[0])
            elif others and following.name in _QUOTIENTS:
                factor /= self._factor_in(others[0])
            node = following
        return factor

    def _factor_in(self, operand: Any) -> float:
        if isinstance(operand, Ref):
            probe = self._replay.real_probes.get(operand.node)
            if operand.node in self._live or probe is None or probe.dim():
                return self._before(operand.node)
            operand = probe
        self._numbers.append(operand)
        values = torch.as_tensor(operand).detach().flatten()
        if not len(values) or not _is_uniform(values):  # weights, which may hold a factor
            return math.nan if self._may_hold_sizes else 1.0
        return float(operand if isinstance(operand, float) else values[0]) or math.nan


def _is_uniform(values: Tensor) -> bool:
    return bool((values == values[0]).all())


def _counts_rows(factor: float, rows: int) -> bool:
    """Tell whether `factor`, or its inverse, may be a multiple of `rows`."""
    times = max(abs(factor), 1 / abs(factor)) / rows
    return math.isnan(times) or math.isclose(times, round(times), rel_tol=1e-6)


def _examples_in(loss: Loss) -> list[int]:
    """Return the numbers that a loop may take for the batch's size."""
    sizes = [origin.size for origin in loss.owners.origins]
    if not sizes:  # any number of the rows may be one example's
        return [loss.rows // each for each in (1, 2, 3, 4) if loss.rows % each == 0]
    return [size for size in (loss.rows, sum(sizes), *sizes) if size]


def _may_count(term: _Term, sizes: list[int]) -> bool:
    """Tell whether one of a term's numbers may have been computed from one of these `sizes`.

    A float may, as in `0.3 / len(x)`, unless the sum is divided by the count of a selection.
    """
    integers = [number for number in term.numbers if type(number) is int]
    if any(number % size == 0 for number in integers for size in sizes):
        return True
    summed = term.node.arguments[0][0]
    shape = summed.node.results[summed.slot].shape if isinstance(summed, Ref) else torch.Size()
    return len(integers) < len(term.numbers) and {*shape[:1], shape.numel()}.isdisjoint(integers)


def _are_sizes(term: _Term, first: _Term, now: Sizes, before: Sizes) -> bool:
    """Tell whether all numbers that differ between two checks are multiples of the same size."""

    def lengths(sizes: Sizes) -> list[int]:
        return [sizes.rows, sizes.examples, *(sizes.width + shift for shift in (0, -1, -2, 1))]

    pairs = [(a, b) for a, b in zip(lengths(now), lengths(before), strict=True) if min(a, b) > 0]
    for new, old in zip(term.numbers, first.numbers, strict=False):
        if type(new) is int and type(old) is int:
            if new != old and not any(new % a == 0 and new * b == old * a for a, b in pairs):
                return False
        elif type(new) is not float or new != old:
            return False
    return True
