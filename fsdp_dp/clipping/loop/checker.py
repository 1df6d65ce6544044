"""Marks the model's calls in the loop's record, and decides which checks each backward gets."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_dp.clipping.forward.call import Call
from fsdp_dp.clipping.forward.recorder import ForwardRecorder
from fsdp_dp.clipping.loop import divisors, document_lengths, faults, loss, packing, padding
from fsdp_dp.clipping.loop.loss import Loss
from fsdp_dp.clipping.loop.owners import OwnerFinder, Owners
from fsdp_dp.clipping.loop.padding_coverage import PaddingCoverage
from fsdp_dp.clipping.loop.recheck import RecheckTrigger
from fsdp_dp.clipping.loop.reduction import ReductionCheck, Sizes
from fsdp_dp.following import tensor as following
from fsdp_dp.following.collate.findings import Findings
from fsdp_dp.following.lines import quoted
from fsdp_dp.following.sources import as_source
from fsdp_dp.following.trace import TRACE, Node, Origin, upstream
from fsdp_dp.privacy.accounting.ledger import Ledger
from fsdp_dp.privacy.sampling.passes import Pass
from fsdp_dp.trees import map_tensors, tensors_in


class _Marked(NamedTuple):
    """A call of the model, as the loop's record has it."""

    node: Node
    slots: dict[int, int]  # of the node's results, by the index of each output
    owners: Owners
    training: bool
    serves_inputs: bool  # whether an argument needs a gradient
    resized: bool  # whether its rows have other shapes than in an earlier call like it


class Examination(NamedTuple):
    """What is known of a backward as it reaches the model, and what is left to check."""

    record: Pass
    owners: Owners
    padding_check: padding.PaddingCheck | None = None


class LoopChecker:
    """For each call: `strip`, then `mark`. For each backward: `examine`, then `check_padding`.

    No check changes a weight, a buffer or a generator. One can only refuse the step, or find rows
    that belong together.
    """

    def __init__(self, recorder: ForwardRecorder, ledger: Ledger, mean: bool) -> None:
        self._recorder, self._ledger, self._schedule = recorder, ledger, recorder.schedule
        self._finder = OwnerFinder(recorder.schedule, recorder.axes)
        self._reduction, self._recheck = ReductionCheck("mean" if mean else "sum"), RecheckTrigger()
        self._generation = 0  # of the checks, which all start over when the batches show more
        self._arguments: Any = None  # of the call that is running
        self._calls: weakref.WeakKeyDictionary[Call, _Marked] = weakref.WeakKeyDictionary()
        self._adopted: list[weakref.ref[Tensor]] = []
        self._coverage = PaddingCoverage(recorder.axes.batch_first)
        self.checks = 0  # how many losses were checked

    def strip(self, arguments: Any) -> Any:
        """Return a call's `arguments` as plain tensors."""
        self._arguments, plain = arguments, following.stripped(arguments)
        if self._recorder.axes.batch_first:
            self._recorder.documents = packing.documents_in(arguments, self._ledger.matcher.waiting)
        return plain

    def mark(self, output: Any, call: Call | None) -> Any:
        """Return the call's `output` as followed tensors, unless nothing could need that."""
        arguments, self._arguments = self._arguments, None
        if not self._ledger.follows or arguments is None:
            return output
        if call is None and not following.holds_records(arguments):
            return output
        node = following.row_wise(arguments)
        TRACE.note_use(node.origins)
        views: dict[int, Tensor] = {}
        slots: dict[int, int] = {}
        for index, tensor in enumerate(tensors_in(output)):
            if id(tensor) not in views and following.can_follow(tensor):
                behind_boundary = call is not None and tensor.requires_grad
                views[id(tensor)] = tensor if behind_boundary else tensor.as_subclass(Tensor)
                sample = call.samples.get(index) if call else None
                following.mark_result(node, views[id(tensor)], sample)
            if id(tensor) in views:
                slots[index] = views[id(tensor)].ref.slot  # type: ignore[attr-defined]
        if call is not None:
            tensors = tensors_in(arguments)
            owners = self._find_owners(node, call, arguments)
            if owners.examples is None:
                self._adopt(tensors, 1 if call.documents else call.examples)
            serves_inputs = any(tensor.requires_grad for tensor in tensors)
            training = self._recorder.model.training
            resized = call.examples > 1 and self._coverage.is_resized(node, tensors, call.examples)
            self._calls[call] = _Marked(node, slots, owners, training, serves_inputs, resized)
        return map_tensors(lambda tensor: views.get(id(tensor), tensor), output)

    def examples_in(self, call: Call) -> int:
        """Return the number of examples that the rows of `call` belong to."""
        layout = self._calls[call].owners.layout if call in self._calls else None
        return call.examples // layout.rows if layout else call.examples

    def examine(self, calls: Sequence[Call], refuse: Callable[[str], None]) -> Examination:
        """Have the loss checked when the user's backward is over, and then `refuse` called."""
        rows, identities = calls[0].examples, [call.identity for call in calls]
        in_fp16 = any(call.documents and torch.float16 in call.dtypes for call in calls)
        fault = faults.PACKED_IN_FP16 if in_fp16 else None
        if not all(call in self._calls for call in calls):
            record = Pass(rows, identities, self._recorder.model.training, fault=fault)
            return Examination(record, Owners())
        marked = [self._calls[call] for call in calls]
        owners = _joint(marked)
        record = Pass(rows, identities, any(each.training for each in marked))
        record.origins, record.examples = owners.origins, owners.examples
        record.serves_inputs = any(each.serves_inputs for each in marked)
        latest = self._ledger.matcher.latest
        collation = latest.collation.findings if latest else Findings()
        record.fault = fault or collation.fault or owners.fault
        record.unchecked, record.has_gaps = collation.unchecked, collation.has_gaps
        if (backward := TRACE.backward) is None:
            record.unchecked = faults.NOT_FOLLOWED + quoted([marked[0].node.line])
            return Examination(record, owners)
        slots = {
            each.node: [each.slots[index] for index in call.used if index in each.slots]
            for call, each in zip(calls, marked, strict=True)
        }
        found, padding_check = Loss(backward.loss, slots, rows, owners, calls[0].documents), None
        key, sizes = self._key(found), _sizes(found)
        if rows and not record.fault:
            due = self._schedule.wanted(key) or self._reduction.awaits(key, sizes)
            due = due or (owners.examples is None and divisors.look_unequal(found))
            if due and rows > 1 and (owners.layout is None or rows > owners.layout.rows):
                attempt = self._coverage.idle_records[found.value.node.signature]
                padding_check = padding.PaddingCheck.prepare(found, attempt)
                check = functools.partial(
                    self._check_loss, record, found, key, sizes, padding_check
                )
                backward.afterwards.append(check)
        record.has_gaps |= not _is_padded(owners) and any(each.resized for each in marked)
        if record.training and not record.serves_inputs:  # so it is for nothing but the step
            backward.afterwards.append(lambda: refuse(record.fault) if record.fault else None)
        return Examination(record, owners, padding_check)

    def check_padding(self, calls: Sequence[Call], found: Examination) -> None:
        """Run the model on a record with and without padding. All shards call this together."""
        for call in calls:
            if found.padding_check is None:
                padding.run_in_lockstep(self._recorder, call)
            elif fault := found.padding_check.run_model(
                self._recorder, call, self._calls[call].node
            ):
                found.record.fault = fault

    def release_arguments(self) -> None:
        """Make the adopted arguments plain again, as a checkpoint's first run had them."""
        for reference in self._adopted:
            if (tensor := reference()) is not None:
                following.unmark(tensor)
        self._adopted = []

    def end_step(self) -> None:
        """Let go of what the loop's record holds of the batches that are over."""
        self.release_arguments()
        TRACE.sweep(stepped=True)

    def _find_owners(self, node: Node, call: Call, arguments: Any) -> Owners:
        rows, studied = call.examples, False
        if (latest := self._ledger.matcher.latest) is not None:
            fresh = [origin for origin in node.origins if not origin.over]
            origin = max(fresh, key=lambda origin: origin.number, default=latest)
            self._generation += self._recheck.is_set_off_by(origin)
            key, step = ("collate", self._generation), self._schedule.step
            if self._schedule.wanted(key) or origin.collation.is_stale(origin, step):
                origin.collation.study(origin, step)
                studied = True
                if not origin.collation.findings.fault:
                    self._schedule.done(key)
        with torch.no_grad():
            owners = self._finder.find(node, rows, self._generation, call.documents)
            people, batch_first = bool(self._ledger.epochs.users), self._recorder.axes.batch_first
            if batch_first and (fault := packing.check(call, arguments, owners, people, studied)):
                self._generation += 1  # so that the next batch is looked at too
                return owners._replace(fault=fault + quoted([node.line]))
            if owners.examples is None and latest is not None and rows > 1 and not owners.fault:
                fault = self._check_copies(node, rows, latest)
                return owners._replace(fault=fault)
        return owners

    def _check_copies(self, node: Node, rows: int, origin: Origin) -> str | None:
        operations = frozenset(n.signature for n in list(TRACE.recent) if origin in n.origins)
        if not self._schedule.wanted(key := ("copies", operations)):
            return None
        if not (fault := self._finder.fault_before_copy(node, rows, origin)):
            self._schedule.done(key)
        return fault

    def _adopt(self, tensors: list[Tensor], rows: int) -> None:
        """Follow arguments that were not, as the loss may use them too, like a mask."""
        for leaf, tensor in enumerate(tensors):
            is_new = type(tensor) is Tensor and following.can_follow(tensor)
            if is_new and tensor.shape[:1] == (rows,) and not tensor.requires_grad:
                as_source(tensor, ~leaf)
                self._adopted.append(weakref.ref(tensor))

    def _key(self, found: Loss) -> Hashable:
        node, owners = found.value.node, found.owners
        followed = owners.examples is not None, owners.layout, len(node.origins)
        packed = found.documents and found.documents.kind
        inputs = tuple(call.inputs for call in found.calls) if _is_padded(owners) else None
        return "loss", self._generation, node.signature, followed, inputs, packed

    def _check_loss(
        self,
        record: Pass,
        found: Loss,
        key: Hashable,
        sizes: Sizes,
        padding_check: padding.PaddingCheck | None,
    ) -> None:
        self.checks += 1
        fault, replay = loss.check(found)
        if fault:  # once more, in case another thread has drawn random numbers meanwhile
            fault, replay = loss.check(found)
        ledger = self._ledger
        drawn = ledger.epochs.sample_rate is not None and bool(ledger.matcher.waiting)
        complete = False
        if found.documents and not fault:
            fault, complete = document_lengths.check(found)
        record.fault = (
            fault
            or divisors.check(found)
            or self._reduction.run(key, sizes, found, replay, drawn)
            or record.fault
            or (padding_check.run_loss() if padding_check else None)
        )
        again = False
        if _is_padded(found.owners) or found.documents:
            complete |= padding_check is not None and padding_check.complete
            signature = found.value.node.signature
            self._coverage.idle_records[signature] += bool(padding_check and padding_check.is_idle)
            again, gave_up = self._coverage.note(signature, complete)
            record.has_gaps |= gave_up
        if not replay.gradients.all_reached or loss.has_unfollowed_terms(replay):
            record.unchecked = faults.NOT_FOLLOWED + quoted([found.value.node.line])
        self._recheck.watch(upstream([found.value.node]), found.owners.origins)
        if record.fault or again:
            self._schedule.start_over(key)
        else:
            self._schedule.done(key)


def _joint(calls: Sequence[_Marked]) -> Owners:
    """Return the owners that the calls of one loss agree on. Unfollowed rows go by their place."""
    each = [call.owners for call in calls]
    origins = tuple(dict.fromkeys(origin for owners in each for origin in owners.origins))
    if fault := next((owners.fault for owners in each if owners.fault), None):
        return Owners(origins, fault=fault)
    if not (followed := [owners for owners in each if owners.examples is not None]):
        return Owners(origins)
    first = followed[0]
    for other in followed[1:]:
        pairs = enumerate(zip(first.examples or (), other.examples or (), strict=True))
        differing = {row for row, (a, b) in pairs if a != b}
        if other.origins != first.origins or differing - first.guessed - other.guessed:
            lines = quoted(call.node.line for call in reversed(calls))
            return Owners(origins, fault=faults.CALLS_DIFFER + lines)
    return first


def _is_padded(owners: Owners) -> bool:
    return any(origin.collation and origin.collation.findings.padded for origin in owners.origins)


def _sizes(found: Loss) -> Sizes:
    origins: Sequence[Origin] = found.owners.origins
    is_part = found.owners.examples is not None and found.owners.layout is None
    examples = sum(origin.size for origin in origins) if is_part else 1
    return Sizes(found.rows, examples, origins[0].width if origins else 1)
