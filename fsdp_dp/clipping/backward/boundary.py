"""Cuts the graph at the model's outputs, so that the engine runs the model's backward itself.

The user's backward stops at the boundary, which only collects the outputs' gradients. Whatever lies
between outputs and loss (a criterion, a loss scaler, a framework) thus needs no support.

The boundaries of all private models hang on one end node, which autograd therefore runs after them
all. It runs the models' backwards one after the other, in the same order on every rank. With an end
node each, a device's thread could start one while another waits.

A backward trains a model if it reaches the end node, or names all the model's parameters, and the
model is not frozen. Any other only serves the arguments. See Note [Gradients of the inputs].
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.backward.inputs import ModelInputs, cut, refusing_a_backward
from fsdp_dp.clipping.backward.requests import Requests
from fsdp_dp.clipping.backward.scale import GradientScale
from fsdp_dp.clipping.backward.seed import GradientSeed
from fsdp_dp.clipping.compiled.whole_model import refuse_compiled_call
from fsdp_dp.clipping.forward.call import Call, OutputGradients, second_backward
from fsdp_dp.clipping.forward.recorder import ForwardRecorder
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.precision.dtypes import HALF, widen
from fsdp_dp.trees import map_tensors, tensors_in


class _Arrived(NamedTuple):
    boundary: "OutputBoundary"
    call: Call
    gradients: tuple[Tensor | None, ...]
    times: float | None = None  # the share by which `_Mean` has multiplied them


Gradients = Sequence[Tensor | None]

# By the id of a backward that is running: what has arrived, and if it is the engine's own, the
# share by which its gradients are multiplied.
_ARRIVED: dict[int, list[_Arrived]] = {}
_OUR_BACKWARDS: dict[int, float] = {}
_NUMBERS = itertools.count()


class OutputBoundary:
    """Calls `on_backward` once per backward that trains, with the calls and their gradients.

    Before that, it calls `for_inputs` for each call whose arguments' gradients are wanted.
    """

    def __init__(
        self,
        recorder: ForwardRecorder,
        scale: GradientScale,
        on_backward: Callable[[list[OutputGradients]], None],
        for_inputs: Callable[[Call, ModelInputs, Gradients, bool], Gradients],
    ) -> None:
        self._recorder, self._scale, self._number = recorder, scale, next(_NUMBERS)
        self._on_backward, self._for_inputs = on_backward, for_inputs
        # Of the call that is running: what was cut off, and whether an earlier call made that.
        self._inputs, self._nested = ModelInputs(), False
        self._requests = Requests(recorder.parameters)
        self._links: weakref.WeakKeyDictionary[Call, Tensor] = weakref.WeakKeyDictionary()

    def cut(self, arguments: Any) -> Any:
        """Return a call's `arguments` without the graph that made them."""
        arguments, inputs, calls = cut(arguments, self._recorder.parameters)
        if not self._recorder.replaying:
            self._inputs, self._nested = inputs, any(call in self._links for call in calls)
        return arguments

    def attach(self, output: Any, call: Call) -> Any:
        """Return the model's `output` with its differentiable tensors behind the boundary."""
        for backward, arrived in list(_ARRIVED.items()):
            if any(entry.boundary is self for entry in arrived):  # that backward has raised
                _ARRIVED.pop(backward, None)
        inputs, self._inputs = self._inputs, ModelInputs()
        inner = {id(t): (i, t) for i, t in enumerate(tensors_in(output)) if t.requires_grad}
        if not inner:
            if call.intercepted.uses:
                raise UnsupportedModelError(
                    f"the model's output, a {type(output).__name__}, shows no tensor that needs a "
                    "gradient; return tensors, or tuples, lists, dicts or dataclasses of them"
                )
            return output
        call.outputs = {index: GradientSeed(tensor) for index, tensor in inner.values()}
        values = [tensor.detach() for _, tensor in inner.values()]
        frozen = not self._recorder.parameters.trainable()
        # `_Mean` would hide the way from the loss to the arguments.
        no_mean = bool(inputs.tensors) and not frozen and self._scale.share(call) is not None
        if no_mean or self._scale.needs_wide_outputs(call):
            values = list(map(widen, values))
        if inputs.tensors or frozen:
            inputs.keep_graph_of(call)
        else:
            call.has_half_outputs = any(value.dtype in HALF for value in values)
        for value in values:
            by_example = value.dim() and value.numel() and len(value) % max(call.examples, 1) == 0
            if torch.float16 in call.dtypes and call.examples and by_example:
                call.non_finite.append(~value.reshape(call.examples, -1).amax(1).isfinite())
        link = self._requests.link(first_steps=self._recorder.schedule.covers("model"))
        self._links[call] = link
        note = _Note(self, call, inputs, frozen, self._nested)
        outer = _Boundary.apply(end_node(), link, note, values, *inputs.tensors)
        replaced = dict(zip(inner, outer, strict=True))
        return map_tensors(lambda t: replaced.get(id(t), t), output)

    def mean(self, losses: Tensor, call: Call) -> Tensor:
        """Return the mean of one loss per example. See Note [Rounding and the mean]."""
        if not call.has_half_outputs or (share := self._scale.share(call)) is None:
            return losses.mean()
        note = self, call, share, self._scale.batch_size, [losses]
        return _Mean.apply(end_node(), self._links.get(call, torch.empty(0)), note)

    def _is_asked_to_train(self, node: Any) -> bool:
        """Tell whether the running backward is to train. `node` hangs on the end and on a link."""
        if torch_compat.backward_reaches(end_node().grad_fn):
            return True
        if not self._requests.names_all(node.next_functions[1][0]):
            return False
        torch_compat.after_this_backward(
            functools.partial(_finish, torch_compat.running_backward())
        )
        return True

    def _pass_on(self, node: Any, note: "_Note", gradients: Gradients) -> Gradients:
        """Keep the outputs' `gradients` if they are to train, and return the arguments'."""
        _, call, inputs, frozen, nested = note
        backward, retained = torch_compat.running_backward(), torch_compat.backward_keeps_graph()
        frozen = frozen or not self._recorder.parameters.trainable()
        if trains := not frozen and self._is_asked_to_train(node):
            if nested:
                raise nested_calls()
            _ARRIVED.setdefault(backward, []).append(_Arrived(self, call, tuple(gradients)))
        else:
            call.loss_scale = None
        for seed in inputs.seeds:
            seed.retained = retained
        edges = [edge for edge, _ in node.next_functions[2:]]
        found: Gradients = [None] * len(edges)
        plain = backward not in _OUR_BACKWARDS and torch_compat.backward_reaches(end_node().grad_fn)
        if (last := note.frozen and plain) or any(map(torch_compat.backward_reaches, edges)):
            if (times := _OUR_BACKWARDS.get(backward, 1)) != 1:
                gradients = [None if g is None else widen(g) / times for g in gradients]
            found = self._for_inputs(call, inputs, gradients, last)
        if torch.is_grad_enabled():  # the backward creates a graph
            sources = end_node(), self._links[call], *inputs.tensors, *tensors_in(gradients)
            found = [refusing_a_backward(gradient, *sources) for gradient in found]
        if not retained:
            inputs.release()
            call.outputs = call.outputs if trains else None
        return found

    def _receive(self, arrived: list[_Arrived]) -> None:
        """Add up what has arrived for each call, which `arrived` then no longer holds."""
        found: dict[Call, tuple[Tensor | None, ...]] = {}
        while arrived:
            _, call, gradients, times = arrived.pop()
            if (share := self._scale.share(call)) != times:
                factor = (1 if share is None else share) / (times or 1)
                gradients = tuple(None if g is None else widen(g) * factor for g in gradients)
            pairs = zip(gradients, found.get(call, [None] * len(gradients)), strict=True)
            found[call] = tuple(a if b is None else b if a is None else a + b for a, b in pairs)
        output_grads = list(found.items())
        del found, gradients, pairs  # the logits' gradient is often a step's largest tensor
        self._on_backward(output_grads)


class _Note(NamedTuple):
    """What a boundary's node knows of its call."""

    boundary: OutputBoundary
    call: Call
    inputs: ModelInputs
    frozen: bool  # no parameter was trainable
    nested: bool  # an argument comes from another call of the model


def nested_calls() -> UnsupportedModelError:
    return UnsupportedModelError(
        "one call of the model takes another's output as its input; detach it, or wrap both calls "
        "in one module and make that private"
    )


@functools.cache
def end_node() -> Tensor:
    """Return the tensor that every boundary takes as its input."""
    with torch.inference_mode(False), torch.enable_grad():
        return _End.apply(torch.empty(0, device="cpu", requires_grad=True))


def _apart(losses: Tensor, run_backward: Callable[[], object], times: float = 1) -> list[_Arrived]:
    """Run a backward from `losses`, and return what it brings to the boundaries."""
    own: list[int] = []

    def note(_: Tensor) -> None:
        own.append(torch_compat.running_backward())
        _OUR_BACKWARDS[own[-1]] = times

    try:
        with losses.register_hook(note):
            run_backward()
    finally:
        for backward in own:
            _OUR_BACKWARDS.pop(backward, None)
        arrived = _ARRIVED.pop(own[0], []) if own else []
    return arrived


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, end: Tensor, link: Tensor, note: _Note, values: list[Tensor], *inputs: Tensor
    ) -> Any:
        ctx.note, ctx.call = note, note.call  # the second for `call_of`
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            refuse_compiled_call()
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        return None, None, None, None, *ctx.note.boundary._pass_on(ctx, ctx.note, gradients)


class _Mean(torch.autograd.Function):
    """Runs the backward of the losses by itself, so that their gradients arrive apart."""

    @staticmethod
    def forward(ctx: Any, end: Tensor, link: Tensor, note: tuple[Any, ...]) -> Any:
        ctx.boundary, ctx.call, ctx.share, ctx.batch_size, ctx.losses = note
        return ctx.losses[0].mean()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if not ctx.losses:
            raise second_backward()
        ctx.boundary._is_asked_to_train(ctx)
        losses = ctx.losses.pop()
        weights = (gradient / ctx.batch_size).expand(len(losses))
        backward = functools.partial(torch.autograd.backward, losses, weights, retain_graph=True)
        found = _apart(losses, backward, ctx.share)
        arrived = _ARRIVED.setdefault(torch_compat.running_backward(), [])
        arrived += [entry._replace(times=entry.times or ctx.share) for entry in found]
        return None, None, None


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Any:
        return leaf.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        if (backward := torch_compat.running_backward()) not in _OUR_BACKWARDS:
            _finish(backward)


def _finish(backward: int) -> None:
    """Train each model on what has arrived for it."""
    by_model = _by_model(_ARRIVED.pop(backward, []))
    for boundary in sorted(by_model, key=lambda boundary: boundary._number):
        boundary._receive(by_model.pop(boundary))


def _by_model(arrived: list[_Arrived]) -> dict[OutputBoundary, list[_Arrived]]:
    found: dict[OutputBoundary, list[_Arrived]] = {}
    for entry in arrived:
        found.setdefault(entry.boundary, []).append(entry)
    return found
