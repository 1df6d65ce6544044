"""Collects the parts that the uses emit during the model's backward."""

from collections.abc import Sequence

from torch import Tensor

from fsdp_dp.clipping.gradients import ExampleGradients
from fsdp_dp.clipping.parameters import Parameters, no_rule_for
from fsdp_dp.clipping.probe import live_rows
from fsdp_dp.clipping.use import Use
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.precision.dtypes import full_precision_products


class Collector:
    """Listens to the taps in the real backward."""

    def __init__(self, uses: Sequence[Use], parameters: Parameters, examples: int) -> None:
        self.gradients: dict[str, ExampleGradients] = {}
        self._uses = set(uses)
        self._parameters = parameters
        self._examples = examples

    def __call__(self, use: Use, gradient: Tensor, saved: tuple[Tensor, ...]) -> bool:
        if use not in self._uses:
            raise UnsupportedModelError(
                f"the {use} gets a gradient but did not run in this forward; keep no tensor from "
                "one forward for the next, and checkpoint with use_reentrant=False"
            )
        if self._examples == 0 or not gradient.numel():
            return True
        rows = use.rows
        if use.broadcast_axes is not None and (
            rows is None or rows.axis not in (None, *use.broadcast_axes)
        ):
            if use.defers:
                return True
            if rows is not None:
                raise no_rule_for(use.names[0])
        if rows is None or use.unchecked:
            if live_rows(gradient, len(use.row_shape)).any():
                raise _mixed(use, self._examples)
            if rows is None:
                return True
        saved = tuple(map(self._parameters.keepable, saved))
        tensors = [rows.by_example(tensor, self._examples) for tensor in (gradient, *saved)]
        with full_precision_products():
            for name, part in use.emit(*tensors):
                if name not in self.gradients:
                    self.gradients[name] = ExampleGradients(self._parameters.shapes[name])
                self.gradients[name].add(part)
        return use.broadcast_axes is None


def _mixed(use: Use, examples: int) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"the rows {tuple(use.row_shape)} of the {use} cannot be divided among the {examples} "
        "examples. Something after it mixes examples (a mean, a softmax or attention across the "
        "batch) or reorders them; or these rows are shared by all examples and reach them through "
        "an operation that has no rule; or the model's inputs and outputs do not hold the examples "
        "along their first dimension. Compute each example's output from that example alone, or "
        "freeze the parameters up to here"
        + (
            ". Shared position ids need the shape (1, length)"
            if use.operation == "embedding"
            else ""
        )
    )
