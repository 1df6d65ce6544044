"""Tests that a record's gradient does not depend on how far the collate function pads it.

The loop, the model and the loss are run on two batches that hold only copies of a short record:
as it is padded beside a long one, and cut to the width that it has alone.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.clipping.checks.padding import compare
from fsdp_dp.clipping.checks.tolerances import rounding_allowed
from fsdp_dp.clipping.checks.without_noise import WithoutNoise
from fsdp_dp.clipping.forward.call import Call
from fsdp_dp.clipping.forward.recorder import ForwardRecorder
from fsdp_dp.clipping.forward.replay import WithoutDropout
from fsdp_dp.clipping.loop import faults
from fsdp_dp.clipping.loop.loss import Loss, OutputGradients
from fsdp_dp.clipping.loop.resizing import PaddedAndBare, ResizingReplay, holds_lengths, unpadded
from fsdp_dp.following.lines import quoted
from fsdp_dp.following.replay import refs_in
from fsdp_dp.following.trace import Node, upstream
from fsdp_dp.precision.dtypes import HALF, widen

Outputs = list[Tensor]  # the first row and the last, of each output that the loss uses


class PaddingCheck:
    """`run_model` comes before the model's backward, and `run_loss` after it."""

    def __init__(self, loss: Loss, variants: PaddedAndBare, arguments: Mapping[Node, Any]) -> None:
        self._loss, self._variants, self._arguments = loss, variants, arguments
        self._outputs: dict[Node, tuple[Outputs, list[torch.Size], list[torch.Size]]] = {}
        self._on_the_left = variants.on_the_left
        self.complete = False  # whether the model and the loss ran, and gave a gradient
        self.is_idle = False  # whether they gave none, as to a record with no label

    @classmethod
    def prepare(cls, loss: Loss, attempt: int) -> "PaddingCheck | None":
        """Return the check, if the batch is padded and the loop can be run at other widths."""
        if (variants := PaddedAndBare.of(loss, attempt)) is None:
            return None
        arguments: dict[Node, list[Any]] = {call: [] for call in loss.calls}
        for call in loss.calls:
            for bare in (False, True):
                replay = ResizingReplay(refs_in(call.arguments), call.operands, (), variants, bare)
                with WithoutDropout():
                    values = replay.run(differentiable=False)
                if replay.lost or replay.drew:
                    return None
                try:
                    arguments[call].append(replay.resized(call.arguments, values)[0][0])
                except LookupError:
                    return None
        return cls(loss, variants, arguments)

    def run_model(self, recorder: ForwardRecorder, call: Call, node: Node) -> str | None:
        """Call the model twice, and return a fault if its outputs for the record differ."""
        runs, shapes, random = [], [], []
        for arguments in self._arguments[node]:
            recording = copy.copy(call.recording)
            recording.arguments = recorder.axes.of_arguments(arguments).forth(arguments)
            variant = dataclasses.replace(call, recording=recording)
            try:
                with WithoutNoise(uniform=True):
                    outputs = recorder.replay(variant).outputs
            except Exception as error:  # such as a kernel that is longer than the record
                if recorder.layout.sharded or isinstance(error, torch.OutOfMemoryError):
                    error.add_note(faults.RAN_UNPADDED)
                    raise
                return None
            shapes.append([output.shape for output in outputs])
            runs.append([t.unflatten(0, (self._loss.rows, -1))[[0, -1]] for t in outputs])
            random.append(recording.ended_at)
            del outputs
        self._outputs[node] = runs[0], shapes[0], shapes[1]
        half = not {call.recording.autocast, *call.dtypes}.isdisjoint(HALF)
        for padded, bare in zip(*runs, strict=True):
            cut = unpadded(padded, bare.shape, self._on_the_left)
            if cut is None or not random[0].equals(random[1]) or not bare.isfinite().all():
                continue
            if compare(bare[None], cut[None], cut[None], half).sees_padding:
                return faults.MODEL_SEES_PADDING + quoted([node.line])
        return None

    def run_loss(self) -> str | None:
        """Return a fault if the same outputs get other gradients, or the padding gets any."""
        if self._outputs.keys() != self._loss.calls.keys():
            return None
        if holds_lengths(upstream([self._loss.value.node]), self._loss.owners.origins[0]):
            return None
        runs = []
        for bare in (False, True):
            replay = _GivenOutputs(self, self._loss, self._variants, bare)
            with WithoutDropout():
                gradients = replay.gradients.take(replay.run(differentiable=True))
            if replay.lost or replay.drew or not replay.gradients.all_reached:
                return None
            runs.append(
                [widen(g.unflatten(0, (self._loss.rows, -1))[:1].clone()) for g in gradients]
            )
            del gradients
        self.is_idle = not any(gradient.any() for run in runs for gradient in run)
        self.complete = not self.is_idle
        allowed = rounding_allowed(replay.half).other_kernels
        for padded, bare_gradient in zip(*runs, strict=True):
            if (cut := unpadded(padded, bare_gradient.shape, self._on_the_left)) is None:
                continue
            size = padded.norm()
            cut -= bare_gradient
            if padded.norm() > allowed * size:
                lines = [node.line for node in reversed(replay.inner)]
                return faults.LOSS_SEES_PADDING + quoted(lines, most=2)
        return None

    def outputs(self, node: Node, bare: bool) -> list[Tensor]:
        """Return outputs at one of the two widths, in which every row is the padded run's first."""
        rows, found = self._loss.rows, []
        for padded, *shapes in zip(*self._outputs[node], strict=True):
            shape = shapes[bare]
            row = unpadded(padded[:1], (1, shape[0] // rows, *shape[1:]), self._on_the_left)
            if row is None:
                raise LookupError("the output shrinks with the padding")
            found.append(row.expand(rows, *row.shape[1:]).reshape(shape))
        return found


class _GivenOutputs(ResizingReplay):
    def __init__(
        self, check: PaddingCheck, loss: Loss, variants: PaddedAndBare, bare: bool
    ) -> None:
        super().__init__([loss.value], (), list(loss.calls), variants, bare)
        self.gradients, self._check, self._loss = OutputGradients(loss), check, loss

    def row_wise(self, node: Node, arguments: Any) -> list[Any]:
        if node not in self.stops:
            return super().row_wise(node, arguments)
        given = dict(zip(self._loss.calls[node], self._check.outputs(node, self.bare), strict=True))
        return self.gradients.attach(node, list(map(given.get, range(len(node.results)))))


def run_in_lockstep(recorder: ForwardRecorder, call: Call) -> None:
    """Call the model as often as `run_model` does on another shard."""
    for _ in range(2):
        recorder.replay(call)
