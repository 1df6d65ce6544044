"""Records each forward of the model for the backward, and runs it again on request."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsdp_dp.clipping.checks.schedule import CheckSchedule
from fsdp_dp.clipping.compiled.regions import Regions
from fsdp_dp.clipping.forward.axes import Axes, Turn
from fsdp_dp.clipping.forward.batch import Batch
from fsdp_dp.clipping.forward.blocks import Blocks
from fsdp_dp.clipping.forward.call import Call, sample_of
from fsdp_dp.clipping.forward.interceptor import Intercepted, Interceptor
from fsdp_dp.clipping.forward.own_loss import OwnLoss, OwnLosses, swapped
from fsdp_dp.clipping.forward.parameters import Parameters
from fsdp_dp.clipping.forward.placeholder import Placeholder, with_one_token, without_placeholder
from fsdp_dp.clipping.forward.provenance import Provenance
from fsdp_dp.clipping.forward.replay import Recording
from fsdp_dp.clipping.forward.state_guard import StateGuard
from fsdp_dp.documents import Documents
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.parallel.lockstep import Chain
from fsdp_dp.trees import tensors_in


class Forward(NamedTuple):
    """A call of the model that has ended."""

    output: Any  # with the examples first
    call: Call | None  # unless no backward can follow
    turn: Turn
    empty: bool
    packed: bool
    own_losses: OwnLosses

    def as_returned(self, output: Any) -> Any:
        """Return a stand-in for `self.output` as the user's code expects it."""
        if self.empty:
            output = without_placeholder(output, self.packed)
        if self.call is not None and self.call.own_losses:
            strayed = any(doubt is True for doubt in self.call.intercepted.doubts)
            output = self.own_losses.reduce(output, self.call.own_losses, strayed)
        return self.turn.back(output)


class Replayed(NamedTuple):
    outputs: list[Tensor]  # those that the call's loss used
    chain: Chain
    intercepted: Intercepted  # empty unless that was asked for
    own_losses: dict[int, OwnLoss]
    documents: Documents | None


class _Replay:
    """A replay that is running."""

    def __init__(self, call: Call, intercepted: bool) -> None:
        self.call, self.intercepted = call, intercepted
        self.losses = {i: call.own_losses[i] for i in call.used if i in call.own_losses}
        self.result: Replayed | None = None


class ForwardRecorder:
    """For each call: `note_arguments`, `begin`, `stop`, and `finish` or `finish_replay`."""

    def __init__(self, model: nn.Module, layout: Layout, axes: Axes) -> None:
        self.model, self.layout, self.axes = model, layout, axes
        self.schedule = CheckSchedule()
        self.latest_shape = torch.Size()  # of the latest forward's first output
        self._provenance, self._guard = Provenance(), StateGuard(model, self.schedule)
        self.parameters = Parameters(model, self._provenance, self._guard, layout.sharded)
        self.interceptor = Interceptor(self._provenance, self._guard, axes.batch_first)
        self.regions = Regions(model, self.interceptor, self.schedule)
        self.own_losses = OwnLosses(self.interceptor.totals, self.schedule)
        self.blocks = Blocks(model, layout, self.interceptor, self.parameters)
        self._attributes = list(map(vars, model.modules()))
        attributes = (value for table in self._attributes for value in table.values())
        self._generators = [value for value in attributes if isinstance(value, torch.Generator)]
        self._calls, self._placeholder = 0, Placeholder()
        self._scalar_outputs: set[int] = set()  # by their index
        # Of the call that is running.
        self.documents: Documents | None = None  # set before it, if its row is packed
        self._recording: Recording | None = None
        self._batch: Batch | None = None
        self._replay: _Replay | None = None
        self._intercepting = contextlib.ExitStack()

    @property
    def replaying(self) -> bool:
        return self._replay is not None

    def detach(self) -> None:
        self.parameters.release()
        self.blocks.detach()

    def note_arguments(self, args: Any, kwargs: Any) -> None:
        """Keep what a replay needs, before any wrapper has changed it."""
        turn = self.axes.of_arguments((args, kwargs))
        device = self.parameters.device or self.layout.ranks.device
        self._recording = Recording(
            (args, kwargs), turn, device, self._generators, self._attributes, self.documents
        )

    def begin(self, args: Any, kwargs: Any) -> Any:
        """Start to intercept the operations, and return the arguments for the forward."""
        if self._replay is None:
            for buffer in self._guard.before_forward():
                if self._provenance.table.get(buffer) is None:
                    self._provenance.add(buffer, lasting=True)
        self.parameters.follow(self.model)
        turn = self.axes.of_arguments((args, kwargs))
        arguments = turn.forth((args, kwargs))
        documents = self._replay.call.recording.documents if self._replay else self.documents
        self._batch = batch = Batch(arguments, documents)
        self.interceptor.routes.tokens = documents.tokens if documents else 0
        self.blocks.begin(replaying=self.replaying)
        if batch.empty and batch.packed:
            arguments = with_one_token(arguments)
        elif batch.empty:
            arguments = self._placeholder.put_into(arguments)
        replay, interceptor = self._replay, self.interceptor
        if replay:
            taps, splits_losses = replay.intercepted, replay.intercepted or bool(replay.losses)
        else:
            splits_losses = torch.is_grad_enabled()
            taps = splits_losses or self.model.training
        if taps:
            self._intercepting.enter_context(self.regions.in_force())
            interceptor.begin(batch, first_steps=self.schedule.covers("model"))
            self._intercepting.enter_context(interceptor.active())
        elif replay and replay.losses:
            routed = any(loss.routed for loss in replay.losses.values())
            self._intercepting.enter_context(self.regions.in_force())
            interceptor.begin(batch, first_steps=False)
            self._intercepting.enter_context(interceptor.watching(routed))
        if splits_losses:
            interceptor.totals.begin(batch)
        return turn.back(arguments)

    def stop(self) -> None:
        """Stop intercepting, whether the forward has returned or raised."""
        self._intercepting.close()
        self.interceptor.totals.open = False
        if self._batch is not None and self._batch.empty and (error := sys.exception()):
            error.add_note(
                "This rank's batch was empty, so the model ran on a placeholder: an earlier "
                "example fitted to this batch's shape, or else zeros. Make the model accept that, "
                "or raise the batch size until no rank's share is empty."
            )

    def finish(self, output: Any) -> Forward:
        """Return the record of a forward that has returned `output`."""
        batch, turn, chain = self._end(output)
        recording, self._recording = self._recording, None
        own, losses = self._split_losses(batch, output)
        seen = self.interceptor.finish(output)
        output = turn.forth(output)
        self._guard.after_forward()
        self.latest_shape = next((t.shape for t in tensors_in(output)), torch.Size())
        if recording is None or not torch.is_grad_enabled():
            return Forward(output, None, turn, batch.empty, batch.packed, self.own_losses)
        examples, input_sizes = batch.count((output, losses))
        seen.input_sizes[:] = input_sizes  # the uses share this list
        if max(examples, 1) != batch.examples:
            own, losses = {}, {}
        output = swapped(output, losses)
        if examples and not batch.packed:
            self._placeholder.remember(batch.tensors, examples)
        dtypes = {*[use.dtype for use in seen.uses], *self.parameters.computed_in.values()}
        samples = {i: sample_of(t) for i, t in enumerate(tensors_in(output)) if t.requires_grad}
        dtypes.update(sample.dtype for sample in samples.values())
        self._calls += 1
        shape, identity = batch.shape, batch.identity
        call = Call(self._calls, examples, shape, identity, seen, recording, chain, dtypes, samples)
        call.own_losses = own
        return Forward(output, call, turn, batch.empty, batch.packed, self.own_losses)

    def replay(
        self,
        call: Call,
        donors: Tensor | None = None,
        exaggerate: bool = False,
        intercepted: bool = False,
    ) -> Replayed:
        """Run `call` again, as `Recording.replay` does."""
        self._replay = replay = _Replay(call, intercepted)
        batch_shape = self.interceptor.batch_shape
        try:
            call.recording.replay(self.model, donors, exaggerate)
        finally:
            self._replay = None
            if not intercepted:
                self.interceptor.batch_shape = batch_shape
        assert replay.result is not None
        return replay.result

    def replay_all(
        self, calls: Sequence[Call], donors: Tensor | None = None, intercepted: bool = False
    ) -> list[Replayed]:
        """Run `calls`, of which the latest comes first, again in their order, with their graphs."""
        with torch.enable_grad():
            return [self.replay(call, donors, False, intercepted) for call in calls[::-1]][::-1]

    def finish_replay(self, output: Any) -> None:
        assert self._replay is not None
        batch, turn, chain = self._end(output)
        outputs, examples = tensors_in(output), batch.examples
        wanted = {index: outputs[index] for index in self._replay.losses}
        own, losses = self.own_losses.split(wanted, examples)
        # Other examples may have led the model to return a constant.
        losses = {i: t.reshape(1).expand(examples) for i, t in wanted.items()} | losses
        seen = self.interceptor.finish(output)
        output = turn.forth(output)
        if self._replay.intercepted:
            seen.input_sizes[:] = batch.count((output, losses))[1]
        outputs = tensors_in(swapped(output, losses))
        used = [outputs[index] for index in self._replay.call.used]
        self._replay.result = Replayed(used, chain, seen, own, batch.documents)

    def _split_losses(
        self, batch: Batch, output: Any
    ) -> tuple[dict[int, OwnLoss], dict[int, Tensor]]:
        if not any(self.interceptor.totals.tables):
            return {}, {}
        examples, tensors = batch.examples, enumerate(tensors_in(output))
        scalars = {index: t for index, t in tensors if t.requires_grad and t.numel() == 1}
        if examples > 1:
            self._scalar_outputs = set(scalars)
        # A lone example's output of shape (1,) is a total only if it is one for several.
        scalars = {i: t for i, t in scalars.items() if not t.dim() or i in self._scalar_outputs}
        return self.own_losses.split(scalars, examples)

    def _end(self, output: Any) -> tuple[Batch, Turn, Chain]:
        batch, self._batch = self._batch, None
        assert batch is not None
        return batch, self.axes.of("outputs", output, batch.shape.examples), self.blocks.end()
