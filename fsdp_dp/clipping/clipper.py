"""A private model's backward, from top to bottom: check, collect, norms, clip factors, sums."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.clipping.backward import passes
from fsdp_dp.clipping.backward.clipped_sum import ClippedSum
from fsdp_dp.clipping.backward.fallback import GeneralPath
from fsdp_dp.clipping.backward.graph import Branch, Graph, branch_of, replayed_graph
from fsdp_dp.clipping.backward.inputs import ModelInputs
from fsdp_dp.clipping.backward.micro_batch import MicroBatch
from fsdp_dp.clipping.backward.recovery import Recovery
from fsdp_dp.clipping.backward.scale import GradientScale
from fsdp_dp.clipping.backward.set_aside import SetAside
from fsdp_dp.clipping.checks.planner import Planner, StepPlan
from fsdp_dp.clipping.checks.repeatability import Repeatability, gives_the_same, unrepeatable
from fsdp_dp.clipping.forward.call import Call, OutputGradients, common_examples
from fsdp_dp.clipping.forward.recorder import ForwardRecorder
from fsdp_dp.clipping.gradients import rounding
from fsdp_dp.clipping.gradients.people import People
from fsdp_dp.clipping.loop import faults, groups
from fsdp_dp.clipping.loop.checker import Examination, LoopChecker
from fsdp_dp.clipping.styles import ClippingStyle
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.following.tensor import Followed
from fsdp_dp.parallel.accumulator import Accumulator
from fsdp_dp.privacy.accounting.ledger import Ledger
from fsdp_dp.privacy.dropped import Dropped
from fsdp_dp.privacy.sampling.passes import Pass
from fsdp_dp.trees import tensors_in

# Examples that need float64 tend to come again. So many later micro-batches wait to see.
_WARY_FOR = 32
# Waiting for a CPU costs nothing, and spares keeping an output's gradient of so many elements.
_WORTH_FREEING = 2**15


class Clipper:
    """Adds the clipped sum of each loss to `accumulator`, and shows `ledger` that it has.

    Call `settle` before the sum is used. See Note [Setting aside].
    """

    def __init__(
        self,
        recorder: ForwardRecorder,
        style: ClippingStyle,
        scale: GradientScale,
        accumulator: Accumulator,
        ledger: Ledger,
    ) -> None:
        self._recorder, self._style, self.scale = recorder, style, scale
        self._accumulator, self._ledger, self._ranks = accumulator, ledger, recorder.layout.ranks
        self.planner, self.loop = Planner(recorder), LoopChecker(recorder, ledger, scale.mean)
        self._general_path = GeneralPath(recorder)
        self._repeatability = Repeatability(recorder)
        self.recovery = Recovery(recorder.layout, accumulator, ledger)
        self._unsettled: MicroBatch | None = None
        self._wary = 0  # micro-batches
        self.dropped, self.votes = Dropped(), 0.0  # this rank's, in this step
        self.methods: dict[str, str] = {}  # by parameter, as of the latest backward that used it
        self.passes = 0  # of the latest backward

    def run(self, output_grads: list[OutputGradients]) -> None:
        """Run the model's backward from these gradients, which the list then no longer holds.

        If the user's backward raises, it has added nothing. See Note [Failed backwards].
        """
        self.recovery.reach_model()
        self.settle()
        with self.recovery.watching():
            self._run(output_grads)

    def _run(self, output_grads: list[OutputGradients]) -> None:
        output_grads.sort(key=lambda entry: -entry[0].number)
        calls = [call for call, _ in output_grads]
        examples = common_examples(calls)
        branches = [branch_of(*entry) for entry in output_grads]
        found = self.loop.examine(calls, self._refuse)
        self.drop_passes_before(found.record)
        self.drop_abandoned_draw()
        if self._ledger.matcher.is_aside(found.record):
            return
        self._ledger.matcher.refuse_repeat(found.record)
        graph = Graph(branches, examples, self._recorder)
        del branches, output_grads[:]
        people = self._people(calls, found, graph.device)
        scale = self.scale.apply_(calls, graph.gradients)
        batch = MicroBatch(calls, people, scale)
        self._clip(batch, graph, found)
        self._repeatability.note_backward()
        self.recovery.commit_at_the_end(functools.partial(self._count, batch, found.record))

    def _count(self, batch: MicroBatch, record: Pass) -> None:
        record.has_gaps |= any(call.has_gaps for call in batch.calls)
        self._ledger.matcher.note_pass(record)
        self.dropped.note(len(batch.people or range(record.rows)), *batch.count_dropped())
        self._unsettled = batch
        if batch.has_spread_nan():
            record.fault = faults.SPREAD_NAN
            self._refuse(record.fault)

    def run_for_inputs(
        self, call: Call, inputs: ModelInputs, gradients: Sequence[Tensor | None], last: bool
    ) -> Sequence[Tensor | None]:
        """Return the plain model's gradients of `inputs`, given those of `call`'s outputs.

        Nothing reaches the sum, the ledger or a parameter. All shards call this together. `last`
        is that of `Graph.sweep`. See Note [Gradients of the inputs].
        """
        self.recovery.reach_model()
        if not inputs.seeds:
            raise RuntimeError(
                "an earlier backward has freed this forward's graph; give that one "
                "retain_graph=True, or call the model again"
            )
        used = [(s, g) for s, g in zip(inputs.seeds, gradients, strict=True) if g is not None]
        branch = Branch([seed for seed, _ in used], [g for _, g in used], inputs.chain)
        graph = Graph([branch], call.examples, self._recorder)
        self._recorder.interceptor.batch_shape = call.batch_shape
        inputs.arrived[:] = [[None] * len(inputs.tensors)]
        # A thread that waited for another would meanwhile go on with the user's backward.
        with (
            torch.autocast(graph.device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
            self.recovery.watching(),
        ):
            graph.walk()
            self._recorder.blocks.lockstep.before_backward(graph.chains)
            graph.sweep(lambda *_: True, last=last)
        return inputs.arrived.pop()

    def _clip(self, batch: MicroBatch, graph: Graph, found: Examination | None) -> None:
        """Add the clipped sum. What was `found` of the loop comes with the first run only."""
        calls, parameters, first_run = batch.calls, self._recorder.parameters, found is not None
        self._recorder.interceptor.batch_shape = calls[0].batch_shape
        with torch.autocast(graph.device.type, enabled=False):
            # Check the model, or find that a check of an earlier step still applies.
            plan = self._plan(calls, graph, bool(found and found.padding_check))
            if found and plan.checks_padding:
                self.loop.check_padding(calls, found)
            if first_run:
                self._choose_how_to_wait(batch, graph, plan)
            general = self._general_path.gradients(calls, graph, plan, batch.people)
            for call in calls:
                call.release()
            total = ClippedSum(
                plan,
                general,
                parameters,
                self._style,
                graph.examples,
                batch.people,
                batch.scale,
                batch.set_aside,
                graph.device,
            )
            if self._style.by_group:
                writer = self._accumulator.open_writer(self._style.bound)
                passes.clip_group_by_group(graph, total, writer)
                batch.send_flags(total.votes)
            else:
                self._clip_as_a_whole(batch, graph, total)
        self.methods.update(total.methods)
        self.passes = 2 if plan.recomputed else 1
        if batch.set_aside.refined:
            self._wary = _WARY_FOR

    def _clip_as_a_whole(self, batch: MicroBatch, graph: Graph, total: ClippedSum) -> None:
        # Collect each layer's input and output gradient: the clip factors need all norms.
        if recomputed := total.plan.recomputed:
            two_passes = passes.TwoPasses(graph, total, self._recorder.layout)
            kept, norms, usable = two_passes.measure()
        else:
            collector = total.collector()
            graph.sweep(collector, last=True)
            kept, usable = total.measure([total.trainable], collector.hand_over())
            norms = kept.norms
        factors = total.clip_factors("all", norms, usable)
        batch.send_flags(total.votes)
        # Sum, one bucket at a time, while the bucket before travels.
        writer = self._accumulator.open_writer(self._style.bound)
        kept.set_clip_factors(factors, writer)
        for names in writer.in_turn(still_to_come=recomputed):
            kept.add_to(names, writer)
        if recomputed:
            two_passes.add(factors, writer)

    def note_call(self, arguments: Any) -> None:
        """Drop a micro-batch that has failed, if this call of the model is for a later one."""
        self.recovery.notice_failure()
        if not torch.is_grad_enabled():
            return
        followed = (tensor for tensor in tensors_in(arguments) if type(tensor) is Followed)
        origins = {origin for tensor in followed for origin in tensor.ref.node.origins}
        if self._ledger.matcher.has_left_failed_batch(origins):
            self.drop_abandoned_draw()
            self._ledger.matcher.drop_failed_batch()
        self._ledger.matcher.note_forward(origins)

    def before_forward(self) -> None:
        """Free what the last backward and the last update left, before the activations grow."""
        self.settle()
        if self._recorder.model.training:
            self._accumulator.free_gradients()

    def is_incomplete(self) -> bool:
        """Tell whether this rank's latest micro-batch set examples aside. This is its one wait."""
        if self._unsettled is None:
            return False
        with self._discarding_on_error():
            self.votes += self._unsettled.read_flags()
        return self._unsettled.incomplete

    def settle(self, incomplete: bool | None = None) -> None:
        """Complete the latest micro-batch, if any shard's is `incomplete`. By default, ask them."""
        if (batch := self._unsettled) is None:
            return
        own = self.is_incomplete()
        if incomplete is None:
            incomplete = bool(self._ranks.most_among_shards(own)[0])
        self._unsettled, unchanged = None, self._repeatability.model_is_unchanged()
        if not (own or batch.on_trial or (incomplete and self._ranks.shards.size > 1)):
            return
        with (
            self._discarding_on_error(is_complete=batch.on_trial),
            self.recovery.watching(),
            torch.inference_mode(False),
            torch.no_grad(),
            self._recorder.regions.in_force(),
        ):
            if batch.on_trial:
                self._repeatability.run_trial(batch.calls)
            elif not (unchanged and self._run_again(batch)):
                raise unrepeatable()

    def drop_abandoned_draw(self) -> None:
        if self._ledger.matcher.drop_abandoned_draw():
            self.discard()

    def note_zero_grad(self) -> None:
        self._ledger.matcher.note_zero_grad()

    def drop_passes_before(self, coming: Pass | None) -> None:
        """Discard backwards that were not meant for the update, such as a generator's."""
        if self._ledger.matcher.drop_passes_before(coming):
            self.discard()

    def discard(self) -> None:
        """Forget all micro-batches since the last update."""
        self._unsettled, self.votes = None, 0.0
        self._accumulator.discard()
        self.recovery.forget_pending()
        self.dropped.discard_step()

    def _plan(self, calls: list[Call], graph: Graph, padding: bool) -> StepPlan:
        try:
            return self.planner.plan(calls, graph, self._style, padding)
        except BaseException:
            self._recorder.schedule.start_over("model")  # a check that was cut short is not passed
            raise

    def _choose_how_to_wait(self, batch: MicroBatch, graph: Graph, plan: StepPlan) -> None:
        """Have `batch` set examples aside where that pays, and keep what a second run needs."""
        self._wary = max(self._wary - 1, 0)
        if not all(call.recording.intact for call in batch.calls):
            self._repeatability.holds = False
        batch.on_trial = self._repeatability.trial_is_due
        waits = plan.has_waited or self._wary > 0 or not self._repeatability.holds
        if self._style.by_group or plan.recomputed:  # which free the records as they go
            large = (g for g in graph.gradients if g.numel() > _WORTH_FREEING)
            waits |= any(map(rounding.on_host, large))
        batch.begin(waits)
        if not waits or batch.on_trial or self._ranks.shards.size > 1:
            batch.keep_for_second_run(graph.gradients)

    def _people(self, calls: list[Call], found: Examination, device: torch.device) -> People | None:
        """Return the groups of rows that are clipped as one, unless each is clipped alone."""
        if self._ledger.epochs.users is None or found.record.fault:
            return groups.of_examples(found.owners, self.scale.mean, device)
        arguments = [call.recording.arguments for call in calls]
        sizes = self._ledger.matcher.people_in(found.record, arguments)
        return groups.of_people(sizes, found.owners, self.scale.mean, device)

    def _refuse(self, fault: str) -> None:
        """Raise now, unless other ranks must learn of it first. They do at the step."""
        if self._ranks.size == 1:
            self.discard()
            self._ledger.matcher.forget_step()
            raise UnsupportedModelError(fault)

    @contextlib.contextmanager
    def _discarding_on_error(self, is_complete: bool = False) -> Iterator[None]:
        """Leave no sum behind that lacks examples, or that a refused loss has added to."""
        try:
            yield
        except BaseException as error:
            if not is_complete or isinstance(error, UnsupportedModelError):
                self.discard()
                self._ledger.matcher.note_lost_sum()
            raise

    def _run_again(self, batch: MicroBatch) -> bool:
        """Repeat a micro-batch, to add the examples that were set aside. Tell whether it has."""
        earlier, calls = batch.set_aside, batch.calls
        runs = self._recorder.replay_all(calls, intercepted=True)
        for call, run in zip(calls, runs, strict=True):
            if batch.incomplete and not gives_the_same(call, run.outputs):
                return False
            call.intercepted = run.intercepted
        graph = replayed_graph(runs, calls[0].examples, self._recorder)
        graph.gradients, batch.set_aside = batch.gradients, SetAside(waits=True, earlier=earlier)
        del runs, run
        self._clip(batch, graph, None)
        if batch.has_spread_nan():
            raise UnsupportedModelError(faults.SPREAD_NAN)
        self._accumulator.commit()
        self.dropped.note(0, *batch.count_dropped())
        self.votes += batch.read_flags()
        return (missing := earlier.left_out()) is None or not missing.any()
