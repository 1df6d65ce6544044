"""Records the uses that the rules report, and taps their outputs. See Note [Vocabulary]."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.batch import BatchShape
from fsdp_dp.clipping.forward.param_use import Formula, ParamUse
from fsdp_dp.clipping.forward.provenance import Provenance
from fsdp_dp.clipping.forward.routing import Routes
from fsdp_dp.clipping.forward.tables import ByIdentity
from fsdp_dp.clipping.forward.tap import Listener, apply_product_tap, apply_tap
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.trees import tensors_in


class RuleContext:
    """What a rule gets from the interceptor. Under `intercepting()`, its own steps go to rules."""

    def __init__(
        self,
        provenance: Provenance,
        routes: Routes,
        intercepting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.provenance, self._routes, self.intercepting = provenance, routes, intercepting
        self.token = torch.empty(0, device="cpu", requires_grad=True)  # See `Tap`.
        # Uses on constants from outside the model, or from Python, which `provenance` cannot know.
        # Each is known by its formula's first two fields, the operation and the names.
        self._on_constants: set[tuple[str, tuple[str, ...]]] = set()

        # Of the forward that is running or being recomputed.
        self.batch_shape = BatchShape()
        self.uses: list[ParamUse] = []
        self.input_sizes: list[int] = []
        self.from_arguments: ByIdentity[bool] | None = None  # kept only in the first steps

        # Of the operation whose rule is running.
        self.batch_independent = False  # all its operands are
        self.derivable = False  # they are, and its result could be traced to them
        self.operands: Sequence[Tensor] = ()  # listed only where rows or arguments are followed
        self.checkpointed = False

        # Of the backward that is running.
        self.listener: Listener | None = None
        self.backward_is_intercepted = False

    def may_be_positions(self, ids: Tensor) -> bool:
        """Tell whether the shape of `ids`, whose origin is not known, leaves out the examples."""
        examples, lengths = self.batch_shape
        if examples == 1 or examples in ids.shape or self._routes.moved.get(ids):
            return False
        return all(size % examples or size in lengths for size in ids.shape)

    def tap(
        self, output: Tensor, formula: Formula, row_shape: tuple[int, ...], *saved: Tensor
    ) -> Tensor:
        """Record a use, and return `output` with a tap on it. `saved` share its `row_shape`."""
        size = output.numel()
        for tensor in saved:
            size += tensor.numel()
        use, listener = self._record(output, formula, row_shape, size)
        return apply_tap(output, self.token, (use, listener, saved))

    def tap_product(
        self, output: Tensor, formula: Formula, input: Tensor, weight: Tensor, transposed: bool
    ) -> Tensor:
        """Like `tap`, for a linear layer's `output` that has no graph yet. See `ProductTap`."""
        size = output.numel() + input.numel()
        use, listener = self._record(output, formula, output.shape[:-1], size)
        return apply_product_tap(input, self.token, (use, listener, output, weight, transposed))

    def add_uses(self, uses: Sequence[ParamUse]) -> Listener:
        """Record the uses of a compiled graph, and return the listener for its one tap."""
        self.uses += uses
        return self._on_gradient if self.listener is None else _refuse_recomputed

    @contextlib.contextmanager
    def separate_uses(self) -> Iterator[list[ParamUse]]:
        """Collect the uses that arise here, which are no part of the forward."""
        before = self.uses, self.from_arguments
        self.uses, self.from_arguments = [], None
        try:
            yield self.uses
        finally:
            self.uses, self.from_arguments = before

    def follow_arguments(self, operands: Sequence[Tensor], result: Any) -> None:
        """Note that `result` comes from the model's arguments, if any of the `operands` does."""
        if self.from_arguments is not None and self.from_arguments.holds_any(operands):
            for tensor in tensors_in(result):
                self.from_arguments.put(tensor, True)

    def _record(
        self, output: Tensor, formula: Formula, row_shape: tuple[int, ...], size: int
    ) -> tuple[ParamUse, Listener]:
        route = None
        if self.operands:
            arguments = self.from_arguments
            if arguments is not None and not arguments.holds_any(self.operands):
                self._on_constants.add(formula[:2])
            route = self._routes.of_use(output, self.operands) if row_shape else None
        if self.batch_independent or (self._on_constants and formula[:2] in self._on_constants):
            formula = formula._replace(may_be_crowded=True)
        use = ParamUse(
            *formula,
            row_shape,
            self.batch_independent,
            route,
            size,
            output.dtype,
            output.device,
            self.checkpointed,
            self.input_sizes,
        )
        self.uses.append(use)
        return use, self._on_gradient if self.listener is None else _refuse_recomputed

    def _on_gradient(self, use: ParamUse, gradient: Tensor, saved: tuple[Tensor, ...]) -> bool:
        if self.listener is None:
            raise UnsupportedModelError(
                f"the loss reaches the {use} other than through the model's output; "
                "return every tensor that the loss needs from the model's forward"
            )
        if not self.backward_is_intercepted:
            return self.listener(use, gradient, saved)
        with torch_compat.unwatched():
            return self.listener(use, gradient, saved)


def _refuse_recomputed(use: ParamUse, *_: Any) -> bool:
    raise UnsupportedModelError(
        f"the {use} runs only during the backward, in a checkpoint with a backward of its own; "
        "use torch.utils.checkpoint"
    )
