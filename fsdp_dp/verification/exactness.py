"""Compares the engine with a loop over single examples, on the user's own model and batch."""

import contextlib
import copy
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.precision.dtypes import cast_floats, widen
from fsdp_dp.trees import map_tensors, tensors_in
from fsdp_dp.verification import copies
from fsdp_dp.verification.copies import Gradient, copy_of, norm
from fsdp_dp.verification.random_numbers import BatchSlice, RandomNumbers, cannot_judge

_MOST_ROUNDING = 0.1  # no larger relative error is put down to rounding


def compare(model: nn.Module, batch: Any, loss: Any, tolerance: float | None) -> dict[str, float]:
    """Return each trainable parameter's relative error, or raise if one is too large."""
    comparison = _Comparison(model, batch, loss)
    errors, allowed = comparison.errors(tolerance, stacked=False)
    if not _within(errors, allowed) and comparison.numbers.several_rows:
        other = comparison.errors(tolerance, stacked=True)
        errors, allowed = other if _within(*other) else (errors, allowed)
    if not (wrong := [name for name, error in errors.items() if not error <= allowed]):
        return errors
    worst = max(wrong, key=errors.__getitem__)
    finding = (
        f"the engine and the one-example loop differ in {len(wrong)} of {len(errors)} "
        f"parameters, by {errors[worst]:.2g} in {worst}, where {allowed:g} is allowed"
    )
    if not comparison.same_numbers:
        raise UnsupportedModelError(cannot_judge(finding))
    raise UnsupportedModelError(
        f"{finding}. Look for a loss or a forward that depends on the rest of the batch, such as a "
        "mean over all its tokens, and at any rule of your own. To rule out rounding, verify "
        "model.double()"
    )


class _Comparison:
    def __init__(self, model: nn.Module, batch: Any, loss: Any) -> None:
        self._examples = next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 0)
        if self._examples < 2:
            raise ValueError(f"verify needs a batch of at least 2 examples, got {self._examples}")
        if isinstance(loss, nn.Module) and not (
            isinstance(batch, tuple | list) and len(batch) == 2
        ):
            raise ValueError(
                "with a torch.nn loss the batch must be (inputs, targets); for any other, pass a "
                "function loss(model, batch)"
            )
        self._model, self._batch, self._loss = model, batch, loss
        self._half = copies.computes_in_half(model)
        self.numbers = RandomNumbers(copies.device_of(model))
        self._repeatable = self._record_draws()
        self._outside_torch = self.numbers.moved_outside_torch()

    @property
    def same_numbers(self) -> bool:
        """Whether each example is known to have had the same random numbers in all runs."""
        return self._repeatable and not self._outside_torch and not self.numbers.unmatched

    def errors(self, tolerance: float | None, stacked: bool) -> tuple[dict[str, float], float]:
        """Return each parameter's relative error, and the error that is allowed."""
        bound, expected = self._reference(stacked)
        errors = _errors(self._engine(bound), expected)
        allowed = tolerance or (copies.HALF_TOLERANCE if self._half else 1e-4)
        if not (_within(errors, allowed) or tolerance or self._half) and self._repeatable:
            rounded = self._loop(copy_of(self._model), self._batch, self._loss, stacked)[1]
            rounding = 5 * max(_errors(rounded, expected).values())
            allowed = max(allowed, min(rounding, _MOST_ROUNDING))
        return errors, allowed

    def _record_draws(self) -> bool:
        """Record what the loss draws, if anything. Tell whether it then repeats its value."""

        def value() -> Tensor:
            batch = map_tensors(Tensor.clone, self._batch)
            return _value(copy_of(self._model), batch, self._loss).detach()

        if _same(value(), value()) and not self.numbers.moved():
            return True
        with self.numbers.recording():
            recorded = value()
        self.numbers.rewind()
        return _same(recorded, value())

    def _reference(self, stacked: bool) -> tuple[float, Gradient]:
        model, batch, loss = self._model, self._batch, self._loss
        if not self._half:
            wide = copy_of(model).double(), cast_floats(batch, torch.float64)
            wide_loss = copy.deepcopy(loss).double() if isinstance(loss, nn.Module) else loss
            # Some operation may have no float64 kernel. Any other error comes again below.
            with contextlib.suppress(RuntimeError):
                return self._loop(*wide, wide_loss, stacked)
        return self._loop(copy_of(model), batch, loss, stacked)

    def _loop(
        self, model: nn.Module, batch: Any, loss: Any, stacked: bool
    ) -> tuple[float, Gradient]:
        """Return the median norm, and the sum of the gradients clipped to it."""
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        examples, reset_buffers = self._examples, _keep_buffers(model)

        def gradient(example: int) -> Gradient:
            reset_buffers()
            with self.numbers.replaying(BatchSlice(example, 1, examples, stacked)):
                value = _value(model, _rows(batch, examples, [example]), loss)
                found = _gradients(value, list(trainable.values())) if value.requires_grad else ()
            zeros = {n: torch.zeros_like(p, dtype=torch.float64) for n, p in trainable.items()}
            pairs = zip(trainable, found, strict=False)
            return zeros | {name: g.to_dense().double() for name, g in pairs if g is not None}

        norms = [norm(gradient(example)) for example in range(examples)]
        finite = {example: size for example, size in enumerate(norms) if 0 < size < math.inf}
        if not finite:
            raise ValueError("no example has a finite, non-zero gradient; verify another batch")
        bound, total = statistics.median(finite.values()), Gradient()
        for example, size in finite.items():
            for name, values in gradient(example).items():
                total[name] = total.get(name, 0) + values * min(1, bound / size)
        return bound, total

    def _engine(self, bound: float) -> Gradient:
        examples, loss = self._examples, self._loss
        model, optimizer, criterion, loader = copies.private_copy(
            self._model,
            range(examples),
            lambda chosen: _rows(self._batch, examples, chosen),
            criterion=loss if isinstance(loss, nn.Module) else nn.MSELoss(),
            max_grad_norm=bound,
        )
        reset_buffers = _keep_buffers(model)
        for _ in range(3):  # the third step rests on what the first two found
            for batch in loader:
                reset_buffers()
                self.numbers.rewind()
                _value(model, batch, loss, criterion).backward()
                optimizer.step()
        return copies.clipped_sum(model, examples)


def _rows(batch: Any, examples: int, chosen: list[int]) -> Any:
    """Return a copy of `batch` that holds only the `chosen` of its examples."""
    return map_tensors(lambda t: t[chosen] if t.shape[:1] == (examples,) else t.clone(), batch)


def _keep_buffers(model: nn.Module) -> Callable[[], None]:
    """Return a function that undoes what forwards do to the buffers, as spectral norm's do."""
    kept = [(buffer, buffer.clone()) for buffer in model.buffers() if not buffer.is_sparse]

    @torch.no_grad()
    def reset() -> None:
        for buffer, values in kept:
            if buffer.shape == values.shape and not torch.equal(buffer, values):
                buffer.copy_(values)

    return reset


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)


def _within(errors: dict[str, float], allowed: float) -> bool:
    return all(error <= allowed for error in errors.values())


def _errors(actual: Gradient, expected: Gradient) -> dict[str, float]:
    # A gradient that all but vanishes, such as a bias's before a norm, is only rounding.
    floor = max(norm(expected) / 20, 1e-300)
    return {
        name: float((actual[name] - wanted).norm()) / max(float(wanted.norm()), floor)
        for name, wanted in expected.items()
    }


def _value(model: nn.Module, batch: Any, loss: Any, criterion: Any = None) -> Tensor:
    if not isinstance(loss, nn.Module):
        return loss(model, batch).mean()
    inputs, targets = batch
    output = model(inputs)
    output = widen(getattr(output, "logits", output))
    return (loss if criterion is None else criterion)(output, targets).mean()


def _gradients(value: Tensor, parameters: list[nn.Parameter]) -> tuple[Tensor | None, ...]:
    edges: Any = [get_gradient_edge(tensor) for tensor in (value, *parameters)]
    return torch.autograd.grad(edges[:1], edges[1:], [torch.ones_like(value)], allow_unused=True)
