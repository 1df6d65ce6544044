"""Hooks a model, and turns each forward and backward into a sum of clipped gradients."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fsdp_dp import torch_compat
from fsdp_dp.clipping.anchor import Anchors, Arrival, Call
from fsdp_dp.clipping.capture import Capture
from fsdp_dp.clipping.collector import Collector
from fsdp_dp.clipping.flat import ClippedSum
from fsdp_dp.clipping.inputs import Inputs, with_placeholder, without_placeholder
from fsdp_dp.clipping.origins import Origins
from fsdp_dp.clipping.parameters import Parameters
from fsdp_dp.clipping.probe import Findings, Probe, Schedule, rounds_for
from fsdp_dp.clipping.state_guard import StateGuard
from fsdp_dp.clipping.use import Use
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.precision.dtypes import full_precision_products
from fsdp_dp.privacy.plan import Plan
from fsdp_dp.trees import tensors_in

_Listener = Callable[[Use, Tensor, tuple[Tensor, ...]], bool]


class Tape:
    """Gives `on_sum` the clipped sum and the number of examples of each backward pass."""

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        plan: Plan,
        on_sum: Callable[[ClippedSum, int], None],
    ) -> None:
        self.steps = 0  # the optimizer counts them
        self.latest_shape = torch.Size()  # of the latest forward's first output
        self.anchors = Anchors(self._backward)
        self._ranks, self._plan, self._on_sum = layout.ranks, plan, on_sum
        self._guard = StateGuard(model)
        origins = Origins()
        self._parameters = Parameters(model, origins)
        self._capture = Capture(origins, self._guard, self._on_gradient)
        self._findings, self._schedule = Findings(), Schedule()
        self._listener: _Listener | None = None
        self._inputs: Inputs | None = None  # of the forward that is running
        self._finished: Inputs | None = None
        self._forward = contextlib.ExitStack()
        self._hooks = [
            model.register_forward_pre_hook(_Hook(self._before_forward), with_kwargs=True),
            model.register_forward_hook(_Hook(self._stop_capture), always_call=True),
            model.register_forward_hook(_Hook(self._after_forward)),
            *(
                module.register_forward_pre_hook(_Hook(self._after_gather))
                for module in layout.gathering_modules
                if module is not model
            ),
        ]

    def detach(self) -> None:
        """Leave the model as it was."""
        self._parameters.release()
        for hook in self._hooks:
            hook.remove()

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._inputs is not None or self._listener is not None:
            raise UnsupportedModelError(
                "the model was called from inside its own forward or backward; "
                "recurse into, or checkpoint, its submodules instead"
            )
        self._guard.before_forward()
        self._after_gather(model)
        self._inputs = Inputs((args, kwargs))
        arguments = with_placeholder((args, kwargs)) if self._inputs.empty else None
        self._capture.restart()
        self._capture.batch_indices.add_inputs((args, kwargs))
        if torch.is_grad_enabled() or model.training:
            self._forward.enter_context(self._capture)
        return arguments

    def _after_gather(self, module: nn.Module, *_: Any) -> None:
        self._guard.watch(self._parameters.follow(module))

    def _stop_capture(self, *_: Any) -> None:
        self._forward.close()
        self._finished, self._inputs = self._inputs, None

    def _after_forward(self, model: nn.Module, args: Any, output: Any) -> Any:
        inputs, uses = self._finished, self._capture.restart()
        assert inputs is not None
        self._guard.after_forward()
        self.latest_shape = next((t.shape for t in tensors_in(output)), torch.Size())
        if torch.is_grad_enabled():
            output = self.anchors.attach(output, *inputs.count(output), uses)
        return without_placeholder(output) if inputs.empty else output

    def _on_gradient(self, use: Use, gradient: Tensor, saved: tuple[Tensor, ...]) -> bool:
        if self._listener is None:
            raise UnsupportedModelError(
                f"the loss reaches the {use} other than through the model's output; "
                "return every tensor that the loss needs from the model's forward"
            )
        with torch_compat.unwatched():
            return self._listener(use, gradient, saved)

    def _backward(self, arrivals: list[Arrival]) -> None:
        call, outputs, gradients = self._checked(arrivals)
        with torch.autocast(gradients[0].device.type, enabled=False):
            self._assign_rows(call, outputs, gradients, [g is None for g in arrivals[0][1]])
            collector = Collector(call.uses, self._parameters, call.examples)
            with self._listening(collector):
                torch.autograd.backward(outputs, gradients)
            del outputs, gradients
            call.uses.clear()
            arrivals.clear()
            # A loss that is the batch's mean gives each example 1/B of its own gradient.
            scale = call.examples if self._plan.loss_reduction == "mean" else 1
            with full_precision_products():
                clipped = ClippedSum(collector.gradients, self._plan.max_grad_norm, scale)
                self._on_sum(clipped, call.examples)

    def _checked(self, arrivals: list[Arrival]) -> tuple[Call, list[Any], list[Tensor]]:
        """Return the call, and the outputs that the loss used with their gradients."""
        if len(arrivals) > 1 or self._listener is not None:
            raise UnsupportedModelError(
                "one loss depends on several calls of the model, which may or may not hold the "
                "same examples; call backward once per call, or give the model all inputs at once"
            )
        call, gradients = arrivals[0]
        if call.outputs is None:
            raise RuntimeError(
                "a second backward through one forward would count its examples twice; "
                "add the losses and call backward once"
            )
        used = [(o, g) for o, g in zip(call.outputs, gradients, strict=True) if g is not None]
        call.outputs = None
        for _, gradient in used:
            if gradient.dim() == 0 or len(gradient) % max(call.examples, 1):
                raise UnsupportedModelError(
                    f"the loss uses a model output of shape {tuple(gradient.shape)}, which does "
                    f"not hold the {call.examples} examples along its first dimension. A loss that "
                    "the model reduces itself, as Hugging Face models do when given labels, cannot "
                    "be split by example; pass the logits to the criterion instead. If the model "
                    "ends in squeeze(), name the dimension"
                )
        return call, [output for output, _ in used], [gradient for _, gradient in used]

    def _assign_rows(
        self, call: Call, outputs: list[Any], gradients: list[Tensor], unused: list[bool]
    ) -> None:
        """Give each use its layout, from memory or by probing. See Note [Probing]."""
        program = (*unused, *((u.operation, u.names, len(u.row_shape)) for u in call.uses))
        batch = (call.uses, call.examples, call.input_size)
        due = call.examples > 1 and self._schedule.due(self.steps)
        if due:
            self._findings.forget(program)
        known = self._findings.recall(program, *batch)
        # A sharded model's backward gathers weights, so all its ranks run the same rounds.
        rounds = self._ranks.most_among_shards(0 if known else rounds_for(call.examples))
        if not rounds:
            return
        probe = Probe([] if known else call.uses, call.examples, rounds)
        # Edges, not tensors: given any tensor, `backward` would switch the capture off.
        token = [get_gradient_edge(self._capture.token)]
        with self._listening(probe.observe):
            for silenced in probe.output_gradients(gradients):
                torch.autograd.backward(outputs, silenced, retain_graph=True, inputs=token)
        if not known:
            self._schedule.done(self.steps)
            if probe.conclude():
                self._findings.remember(program, *batch)

    @contextlib.contextmanager
    def _listening(self, listener: _Listener) -> Iterator[None]:
        self._listener = listener
        try:
            with self._capture:  # a checkpoint must recompute the graph that its forward built
                yield
        finally:
            self._listener = None
            self._capture.restart()


class _Hook:
    """A module hook that does nothing in a copy of the model, such as a moving average."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = method

    def __call__(self, *args: Any) -> Any:
        return self._method(*args) if self._method else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()
