"""A total that the model returns, as one loss per example. See Note [A model's own loss]."""

import functools
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.checks.schedule import CheckSchedule
from fsdp_dp.clipping.forward.reductions import OwnerFinder, quotient
from fsdp_dp.clipping.forward.totals import DIVISIONS, Total, Totals
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.precision.dtypes import widen
from fsdp_dp.trees import map_tensors, tensors_in


class _Result(NamedTuple):
    """Stands for an input, or for an earlier step's result."""

    position: int


class _Step(NamedTuple):
    func: Any
    arguments: Any  # (args, kwargs)
    detached: bool


class LossCache:
    """What the checks have found out about one model's losses."""

    def __init__(self, finder: OwnerFinder) -> None:
        self.finder = finder
        self.powers: dict[Hashable, tuple[int, ...]] = {}  # of B in each input, by outline
        self.checked: set[Hashable] = set()


class OwnLoss:
    """The steps from a total's inputs to its value. It keeps no graph alive."""

    def __init__(
        self, totals: Sequence[Total], value: Tensor, examples: int, cache: LossCache
    ) -> None:
        inputs = [total for total in totals if total.func is None]
        steps = [total for total in totals if total.func is not None]
        results = {total: _Result(index) for index, total in enumerate(inputs + steps)}
        self._steps = [
            _Step(step.func, _replaced(step.arguments, Total, results.get), step.detached)
            for step in steps
        ]
        self.examples, self._cache, self.whole = examples, cache, widen(value.detach())
        self.inputs = [map_tensors(Tensor.detach, total.value) for total in inputs]
        self.by_example = [total.by_example for total in inputs]
        self.by_argument = any(step.by_argument for step in steps)
        self.gradient: Tensor | None = None  # that the user's backward has given it
        # The same for the batch and for an example alone, unless the model branches on the data.
        self.outline = (
            tuple(isinstance(value, Tensor) or (value == 0,) for value in self.inputs),
            tuple((step.func, *map(results.get, step.operands)) for step in steps),
        )
        self.counts = [total.counts for total in inputs]
        self.readings = [total.readings for total in inputs]
        self.routed = any(kind.routed for own in self.readings if own for kind in own.kinds)

    @property
    def powers(self) -> tuple[int, ...]:
        return self._cache.powers.get(self.outline) or (0,) * len(self.inputs)

    @powers.setter
    def powers(self, powers: tuple[int, ...]) -> None:
        self._cache.powers[self.outline] = powers

    @property
    def is_checked(self) -> bool:
        """Whether a check has passed a loss like this one."""
        return self._key() in self._cache.checked

    def note_check(self) -> None:
        self._cache.checked.add(self._key())

    def chosen(self, inputs: Sequence[Any] | None = None) -> list[Any]:
        """Return `inputs`, or else its own, with each reduction in its likeliest reading."""
        triples = zip(inputs or self.inputs, self.readings, self._kinds(), strict=True)
        return [value[own.kinds.index(kind)] if own else value for value, own, kind in triples]

    def losses(self, inputs: Sequence[Any] | None = None) -> Tensor:
        """Return each example's, from `inputs` or else from its own."""
        values = [
            value * self.examples**-power if power else value
            for value, power in zip(self.chosen(inputs), self.powers, strict=True)
        ]
        if not self._steps:
            return values[0]
        axes = tuple(0 if own else None for own in self.by_example)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of operations for which torch itself loops
            return widen(torch.vmap(self._of_one_example, axes)(*values)).reshape(self.examples)

    def _of_one_example(self, *inputs: Any) -> Tensor:
        results = list(inputs)
        for func, arguments, detached in self._steps:
            args, kwargs = _replaced(arguments, _Result, lambda own: results[own.position])
            if func in DIVISIONS and len(args) == 2 and isinstance(args[1], Tensor) and not kwargs:
                func = quotient  # an example with no label has no loss
            result = func(*args, **kwargs)
            results.append(result.detach() if detached else result)
        return results[-1]

    def _kinds(self) -> tuple[Any, ...]:
        left = self._cache.finder.left
        return tuple(own and left(own.key, own.kinds)[0] for own in self.readings)

    def _key(self) -> Hashable:
        # A count of labels passes for a multiple of B only while all examples have as many.
        counts = (v for v, p in zip(self.inputs, self.powers, strict=True) if p and type(v) is int)
        uneven = any(count % self.examples for count in counts)
        return self.outline, self._kinds(), self.by_argument, uneven


class OwnLosses:
    """Splits the losses that a model returns, and reduces them again as `mean` says."""

    def __init__(self, totals: Totals, schedule: CheckSchedule) -> None:
        self._totals, self._schedule, self._cache = totals, schedule, LossCache(totals.finder)
        self.finder = totals.finder
        self.mean = True

    def split(
        self, outputs: Mapping[int, Tensor], examples: int
    ) -> tuple[dict[int, OwnLoss], dict[int, Tensor]]:
        """Return the `outputs` that can be split, and for each the examples' losses."""
        found, losses, done = dict[int, OwnLoss](), dict[int, Tensor](), dict[int, int]()
        for index, output in outputs.items():
            if (first := done.get(id(output))) is not None:
                found[index], losses[index] = found[first], losses[first]
                continue
            total = self._totals.of(output)
            if total and (split := self._split(total, output, examples)):
                found[index], losses[index] = split
                done[id(output)] = index
        return found, losses

    def reduce(self, output: Any, own: Mapping[int, OwnLoss], strayed: bool) -> Any:
        """Return `output` with the losses that were split as the model has returned them."""
        tensors = tensors_in(output)
        by_loss = {loss: tensors[index] for index, loss in own.items()}
        reduced = {loss: self._reduce(loss, losses, strayed) for loss, losses in by_loss.items()}
        return swapped(output, {index: reduced[loss] for index, loss in own.items()})

    def _reduce(self, loss: OwnLoss, losses: Tensor, strayed: bool) -> Tensor:
        """Return a tensor with the model's own value, and the gradient of `losses`, reduced."""
        if not len(losses):
            return losses.sum().reshape(loss.whole.shape)
        reduce = Tensor.mean if self.mean else Tensor.sum
        with torch_compat.unwatched():
            offset = (loss.whole - reduce(losses.detach())).nan_to_num_(0, 0, 0)
        result = reduce(losses) + offset
        with torch_compat.unwatched():
            result.register_hook(functools.partial(self._on_gradient, loss, strayed))
        return result

    def _split(self, total: Total, output: Tensor, examples: int) -> tuple[OwnLoss, Tensor] | None:
        totals = _all_behind(total)
        inputs = [total.value for total in totals if total.func is None]
        if any(value is None for value in inputs):
            return None
        loss = OwnLoss(totals, output, examples, self._cache)
        try:
            losses = _ByExample.apply(loss, output, *inputs)
        except (RuntimeError, TypeError, ValueError):  # an operation that vmap cannot run
            return None
        for total in totals:
            self._totals.doubts.pop(total, None)
        return loss, losses

    def _on_gradient(self, loss: OwnLoss, strayed: bool, gradient: Tensor) -> None:
        """Have a loss checked that is new, or whose rows the data may have moved unseen."""
        loss.gradient = gradient
        if loss.examples == 1:
            if loss.by_argument:
                raise divided_by_an_argument()
        elif (strayed or not loss.is_checked) and not self._schedule.due("model"):
            self._schedule.start_over("model")


class _ByExample(torch.autograd.Function):
    """Gives the examples' losses. Its backward uses the powers that a check has found by then.

    The batch's `value` gets no gradient, but the backward visits it, as FSDP2 gathers there.
    """

    @staticmethod
    def forward(ctx: Any, loss: OwnLoss, value: Tensor, *inputs: Any) -> Tensor:
        ctx.loss = loss
        ctx.set_materialize_grads(False)
        return loss.losses().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        wanted = ctx.needs_input_grad[2:]
        found: Iterator[Tensor | None] = iter(())
        if gradient is not None and any(wanted):
            with torch_compat.unwatched():
                found = iter(_pulled_back(ctx.loss, wanted, gradient))
        return None, None, *(next(found, None) if own else None for own in wanted)


def divided_by_an_argument() -> UnsupportedModelError:
    return UnsupportedModelError(
        "the model divides its loss by one of its arguments, such as num_items_in_batch, so one "
        "example may scale the others' gradients. Drop that argument, and let the model take the "
        "mean. If the divisor is fixed, make it an attribute of the model"
    )


def swapped(output: Any, tensors: Mapping[int, Tensor]) -> Any:
    """Return `output` with `tensors` in place of its own at their indices."""
    if not tensors:
        return output
    new = iter([tensors.get(index, old) for index, old in enumerate(tensors_in(output))])
    return map_tensors(lambda _: next(new), output)


def _pulled_back(
    loss: OwnLoss, wanted: Sequence[bool], gradient: Tensor
) -> Sequence[Tensor | None]:
    pairs = list(zip(loss.inputs, wanted, strict=True))
    inputs = [value.detach().requires_grad_() if own else value for value, own in pairs]
    leaves = [value for value, own in zip(inputs, wanted, strict=True) if own]
    with torch.enable_grad():
        losses = loss.losses(inputs)
    # A loss that is not finite may have a finite gradient, which must not count either.
    gradient = gradient.where(losses.isfinite(), torch.nan)
    return torch.autograd.grad(losses, leaves, gradient, allow_unused=True)


def _all_behind(total: Total) -> list[Total]:
    """Return `total` and those that it is computed from, in the order in which they were."""
    found, pending = {total}, [total]
    while pending:
        new = set(pending.pop().operands) - found
        found |= new
        pending += new
    return sorted(found, key=lambda total: total.serial)


def _replaced(tree: Any, kind: type, replace: Any) -> Any:
    if isinstance(tree, kind):
        return replace(tree)
    if type(tree) is dict:
        return {name: _replaced(value, kind, replace) for name, value in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(_replaced(value, kind, replace) for value in tree)
    return tree
