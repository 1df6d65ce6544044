"""Follows what a forward computes from sums and means over the whole batch.

Note [A model's own loss]
A *total* is a reduction of the whole batch, or the result of an operation on totals and constants.
Each reduction is also taken for each example alone, and the operations are recorded. If the model
returns a total, they are applied to each example's own values. The output boundary and the checks
then see an ordinary output with one loss per example, which is reduced again outside the boundary.

A Python number such as `len(x)` differs for an example alone, but looks like any constant. So a
checked step runs a few examples alone, and finds for each *input* of the total (a reduction or a
constant) whether it is proportional to B, to 1/B or to neither.
"""

import contextlib
import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward import reductions
from fsdp_dp.clipping.forward.batch import Batch
from fsdp_dp.clipping.forward.operations import TO_PYTHON, operands_of
from fsdp_dp.clipping.forward.provenance import Provenance
from fsdp_dp.clipping.forward.reductions import OwnerFinder, Owners, Readings, Terms
from fsdp_dp.clipping.forward.routing import Routes
from fsdp_dp.clipping.forward.tables import ByIdentity
from fsdp_dp.documents import Documents
from fsdp_dp.operations import GET_DATA, named

DIVISIONS = named("div divide true_divide __truediv__")
_JOINS = named("stack cat concat")
_OUT_OF_PLACE = {
    getattr(Tensor, f"__i{name}__"): getattr(Tensor, f"__{name}__")
    for name in ("add", "sub", "mul", "truediv", "pow")
}
_OUT_OF_PLACE[Tensor.__idiv__] = Tensor.__truediv__
_OUT_OF_PLACE |= {
    getattr(Tensor, name): getattr(Tensor, name[:-1])
    for name in dir(Tensor)
    if name.endswith("_") and not name.startswith("_") and hasattr(Tensor, name[:-1])
}
# The nodes that sharding puts around a block's inputs and outputs, which change no value.
_SHARDING = ("fsdp_dp.parallel.", "torch.distributed.")
_SERIALS = itertools.count()


@dataclass(eq=False)
class Total:
    """An operation on other totals, or else an input. One with no `value` cannot be split."""

    func: Any = None
    arguments: Any = ()  # (args, kwargs), with totals for the tensors and numbers
    value: Any = None
    by_example: bool = False  # whether `value` has a row for each, or is a constant
    readings: Readings | None = None  # of a reduction, whose `value` is stacked by them
    counts: Tensor | None = None  # of each example's labels, stacked alike. Only a replay has them
    summed: bool = False  # whether it holds a sum over the batch that no other sum divides
    by_argument: bool = False  # whether it divides such a sum by one of the model's arguments
    detached: bool = False
    operands: list["Total"] = field(default_factory=list)
    serial: int = field(default_factory=_SERIALS.__next__)


class _Entry(NamedTuple):
    total: Total
    version: int
    node: Any


class _FirstStage(NamedTuple):
    """A reduction over the examples that leaves other axes, as in `kl.mean(0).sum()`."""

    func: Any
    source: Tensor
    axes: list[int]  # the others that it has reduced
    versions: list[int]  # of the source and of the result


class Totals:
    """The totals of one forward. While it is `open`, `run` takes the operations that it `wants`."""

    def __init__(
        self, mode: TorchFunctionMode, provenance: Provenance, routes: Routes, batch_first: bool
    ) -> None:
        self._mode, self._provenance, self._routes = mode, provenance, routes
        self.finder = OwnerFinder(batch_first)
        self._table, self._first_stages = ByIdentity[_Entry](), ByIdentity[_FirstStage]()
        self._by_node: dict[Any, Total] = {}
        self.tables = self._table.entries, self._by_node
        self.open = False
        self._examples, self._reductions = 1, 0
        self._documents: Documents | None = None
        self._numbers: list[Any] = []  # among the arguments
        self._has_scalar_argument = False
        self._counts: list[tuple[Any, Total]] = []  # that Python has taken out
        # A route that ends in a total has not strayed, provided that the total is split.
        self.doubts: dict[Total, list[Tensor | bool]] = {}

    def begin(self, batch: Batch) -> None:
        self.open, self._examples, self._reductions = True, batch.examples, 0
        self._numbers, self._documents = batch.numbers, batch.documents
        self._has_scalar_argument = any(
            t.numel() == 1 and (not t.dim() or self._examples > 1) for t in batch.tensors
        )

    def clear(self) -> None:
        self.open, self._counts, self.doubts = False, [], {}
        for table in (*self.tables, self._first_stages.entries):
            table.clear()

    def of(self, tensor: Tensor) -> Total | None:
        if entry := self._table.get(tensor):
            same = entry.version == torch_compat.version(tensor) and entry.node is tensor.grad_fn
            return entry.total if same else None
        if not self._by_node or tensor.numel() != 1:
            return None
        node, place = tensor.grad_fn, tensor.output_nr
        while (function := torch_compat.function_of(node)) and node is not None:
            if not function.__module__.startswith(_SHARDING):
                return None
            node, place = node.next_functions[place]
            if total := self._by_node.get(node):
                return total
        return None

    def started(self) -> int:
        """Return a number that grows with each reduction over the batch."""
        return self._reductions + len(self._first_stages.entries)

    def wants(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if any(self.tables) and any(map(self.of, operands_of(args, kwargs))):
            return True
        if func not in reductions.REDUCTIONS or not args or kwargs.get("out") is not None:
            return False
        if func in reductions.ALONG_AXES:
            axes = reductions.reduced_axes(args, kwargs)
            if 0 not in axes or (len(axes) < args[0].dim() and len(args[0]) != self._examples):
                return False
        elif func in reductions.NORMS and not reductions.is_euclidean(func, args, kwargs):
            return False
        operands = operands_of(args, kwargs)
        plain = all(
            t.layout == torch.strided and not t.is_nested and not t.is_complex() for t in operands
        )
        return plain and not all(map(self._provenance.of, operands))

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation as the interceptor would, and record it."""
        self.open = False
        try:
            if any(map(self.of, operands_of(args, kwargs))):
                return self._apply(func, args, kwargs)
            if func in reductions.LOSSES:
                return self._loss(func, args, kwargs)
            return self._reduce(func, args, kwargs)
        finally:
            self.open = True

    def _loss(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Compute the terms once, for the examples' losses and for the batch's."""
        call = reductions.LossCall(func, args, kwargs)
        if call.reduction not in ("mean", "sum", "batchmean"):
            with self._mode:
                return func(*args, **kwargs)
        # A checkpoint's recomputation runs `func` itself, and must save the same tensors.
        twice = torch_compat.saved_tensors_hooks() is not None and not call.saves_alike
        with torch_compat.saved_tensors_kept() if twice else contextlib.nullcontext(), self._mode:
            terms = call.terms()
        with self._routes.separate_doubts() as doubts, self._mode:
            if twice:
                result = func(*args, **kwargs)
            else:
                with torch_compat.saved_tensors_kept():
                    result = reductions.reduced(terms)
        readings = [(owners, terms) for owners in self._owners(terms.values)]
        self._split(func, result, terms.values, readings, doubts)
        return result

    def _reduce(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        with self._routes.separate_doubts() as doubts, self._mode:
            result = func(*args, **kwargs)
        if result.dim():
            self._routes.doubt(doubts)
            axes = sorted(reductions.reduced_axes(args, kwargs) - {0})
            versions = torch_compat.versions([args[0], result])
            self._first_stages.put(result, _FirstStage(func, args[0], axes, versions))
            return result
        with torch_compat.saved_tensors_kept():
            terms = reductions.terms_of(func, *args)
            readings = [(owners, terms) for owners in self._owners(args[0])]
            if stage := self._first_stage(func, args[0]):
                values = stage.func(stage.source, stage.axes) if stage.axes else stage.source
                owners = Owners(self._examples, staged=True)
                readings.insert(0, (owners, reductions.terms_of(func, values)))
        self._split(func, result, args[0], readings, doubts)
        return result

    def _first_stage(self, func: Any, tensor: Tensor) -> _FirstStage | None:
        stage = self._first_stages.get(tensor)
        if stage is None or not reductions.LINEAR.issuperset([func, stage.func]):
            return None
        if torch_compat.versions([stage.source, tensor]) != stage.versions:
            return None
        return stage

    def _owners(self, rows: Tensor) -> list[Owners]:
        if self._documents:
            return self.finder.fitting_a_row(rows.shape, self._documents, self._routes.of(rows))
        return self.finder.fitting(rows.shape, self._examples, self._routes.of(rows))

    def _split(
        self,
        func: Any,
        result: Tensor,
        rows: Tensor,
        readings: list[tuple[Owners, Terms]],
        doubts: list[Tensor | bool],
    ) -> None:
        """Enter `result`, a reduction of `rows`, as an input if any of the `readings` is left."""
        key = self._reductions, func, rows.dim()
        self._reductions += 1
        kinds = [owners.kind for owners, _ in readings]
        kinds = self.finder.narrow(key, kinds) if self._examples > 1 else kinds[:1]
        routed = any(kind.routed for kind in kinds)
        if not routed:
            self._routes.doubt(doubts)
        picked = self._routes.moved.get(rows) and rows.shape[:1] != (self._examples,)
        if picked and self._examples > 1 and torch.is_grad_enabled():
            self._enter(result, Total())
        elif kinds:
            with torch_compat.saved_tensors_kept():
                values = [own.reduced(terms) for own, terms in readings if own.kind in kinds]
                value = torch.stack(values) if len(values) > 1 else values[0][None]
                value = reductions.root(value) if func in reductions.NORMS else value
            total = Total(value=value, by_example=True, readings=Readings(key, rows.shape, kinds))
            weights = readings[0][1].weights
            total.summed = weights is None
            is_mask = isinstance(weights, Tensor) and weights.dtype == torch.bool
            if is_mask and func in reductions.LOSSES and not torch.is_grad_enabled():
                assert isinstance(weights, Tensor)
                total.counts = torch.stack([own.sums(weights) for own, _ in readings])
            if routed:
                self.doubts[total] = doubts
            self._enter(result, total)

    def _apply(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation of which an operand is a total."""
        operands = operands_of(args, kwargs)
        totals = [self.of(operand) for operand in operands]
        size = max(t.numel() for t, total in zip(operands, totals, strict=True) if total)
        others = [t for t, total in zip(operands, totals, strict=True) if not total]
        pure = Tensor.detach if func == GET_DATA else _OUT_OF_PLACE.get(func, func)
        total = None
        if all(t.numel() <= size and self._is_constant(t) for t in others):
            total = self._record(pure, args, kwargs)
        versions = torch_compat.versions(operands)
        with self._mode:
            result = func(*args, **kwargs)
        if func in TO_PYTHON and totals[0] and not operands[0].requires_grad:
            self._counts.append((result, totals[0]))
        elif func is Tensor.register_hook and not torch_compat.is_fsdps(args[-1]):
            self._enter(args[0], Total())  # the examples' gradients would pass the hook by
        elif isinstance(result, Tensor) and total is not None:
            if result is operands[0] and versions == torch_compat.versions(operands):
                return result
            joined = func in _JOINS and not self._has_one_for_each(result)
            if joined or (result.numel() <= size and func not in _JOINS):
                total.detached = not result.requires_grad
                self._enter(result, total)
        return result

    def _has_one_for_each(self, stack: Tensor) -> bool:
        """Tell whether a stack is that of a loop over the examples, whose entries are no totals."""
        has_looped = self._routes.pieces_cut >= self._examples
        return self.finder.batch_first and has_looped and len(stack) == self._examples

    def _is_constant(self, tensor: Tensor) -> bool:
        """Take any tensor with no gradient for one. The checks refuse it if it is not."""
        return not tensor.requires_grad or self._provenance.of(tensor) is not None

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Total:
        total = Total(func)

        def enter(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(enter, value))
            if not isinstance(value, Tensor | numbers.Real) or isinstance(value, bool):
                return value
            total.operands.append(self._input(value))
            return total.operands[-1]

        inner = [*map(enter, args)]
        total.summed = any(operand.summed for operand in total.operands)
        if func in DIVISIONS and len(args) == 2 and inner[0].summed:
            counts = (count for number, count in self._counts[::-1] if number is args[1])
            inner[1] = total.operands[1] = divisor = next(counts, inner[1])
            total.summed = not divisor.summed
            total.by_argument = self._may_be_an_argument(divisor)
        total.arguments = inner, {name: enter(value) for name, value in kwargs.items()}
        total.serial = next(_SERIALS)
        return total

    def _may_be_an_argument(self, total: Total) -> bool:
        if total.func is not None or total.by_example:
            return False
        if isinstance(total.value, Tensor):
            return self._has_scalar_argument
        return total.value != 1 and total.value in self._numbers

    def _input(self, value: Any) -> Total:
        if not isinstance(value, Tensor):
            return Total(value=value)
        if total := self.of(value):
            return total
        if not (value.requires_grad and torch.is_grad_enabled()):
            return Total(value=value.detach().clone())
        # Each example gets a parameter's term whole, through the rule for broadcasts.
        zeros = value.new_zeros(self._examples, *value.shape)
        with self._mode:
            return Total(value=zeros + value, by_example=True)

    def _enter(self, tensor: Tensor, total: Total) -> None:
        self._table.put(tensor, _Entry(total, torch_compat.version(tensor), tensor.grad_fn))
        if tensor.grad_fn is not None:
            self._by_node[tensor.grad_fn] = total
