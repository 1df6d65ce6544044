"""Refuses a forward in which one example changes another's output.

The probe sees only mixing that carries a gradient to a tap. This check sees the rest: it replaces
some examples by copies of others, and compares the outputs of those that stayed.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.checks.borders import crosses_borders
from fsdp_dp.clipping.checks.culprit import calls_of, find_culprit
from fsdp_dp.clipping.checks.readings import unmixed_readings
from fsdp_dp.clipping.checks.rounds import kept_examples
from fsdp_dp.clipping.checks.single_examples import SingleExampleCheck
from fsdp_dp.clipping.checks.tolerances import relative_change, rounding_allowed
from fsdp_dp.clipping.forward.batch import can_be_exaggerated
from fsdp_dp.clipping.forward.call import Call
from fsdp_dp.clipping.forward.operations import METADATA
from fsdp_dp.clipping.forward.recorder import ForwardRecorder
from fsdp_dp.clipping.forward.replay import WithoutDropout
from fsdp_dp.documents import Documents
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.operations import named
from fsdp_dp.parallel.layout import Layout

# How these round depends on the other rows, or on chance.
_UNSTEADY = {torch_compat.GROUPED_MM, *named("index_add index_add_ scatter_add scatter_add_")}


class _Trial(NamedTuple):
    excess: float  # the largest change over what is allowed
    allowed: float
    kept: Tensor
    exaggerate: bool


class MixingCheck:
    """The check of one call of the model, in `half` precision or not."""

    def __init__(self, recorder: ForwardRecorder, call: Call, examples: int, half: bool) -> None:
        self._recorder, self._call, self._examples = recorder, call, examples
        self._recording, self._documents = call.recording, call.documents
        self._same_kernels, self._other_kernels = rounding_allowed(half)

    def run(self, rounds: int) -> None:
        """Raise on all shards if, on any, the output of an example that is kept moves."""
        with torch.no_grad(), _zeros_lifted(self._recorder.layout):
            self._read_reductions(rounds)
            self._replace_examples(rounds)
            SingleExampleCheck(self._recorder, self._call, self._other_kernels).run(rounds)

    def _read_reductions(self, rounds: int) -> None:
        """Where a reduction in the model's own loss has several readings, keep a sound one."""
        recorder, call = self._recorder, self._call
        losses = (call.own_losses[index] for index in call.used if index in call.own_losses)
        unsure = any(own and len(own.kinds) > 1 for loss in losses for own in loss.readings)
        if not recorder.layout.ranks.most_among_shards(unsure)[0]:
            return
        with WithoutDropout():
            before = recorder.replay(call).own_losses
            changes = [
                (kept, recorder.replay(call, _donors(kept)).own_losses)
                for kept in kept_examples(self._examples, rounds)
            ]
        for index, loss in before.items():
            after = [(kept, own[index]) for kept, own in changes if index in own]
            for key, kind in unmixed_readings(loss, after, self._other_kernels).items():
                recorder.own_losses.finder.narrow(key, [kind])

    def _replace_examples(self, rounds: int) -> None:
        model, layout = self._recorder.model, self._recorder.layout
        reference, worst = self._worst_trial(rounds)
        if not layout.ranks.most_among_shards(worst.excess > 1)[0]:
            return
        with _Kernels():
            with calls_of(model, self._examples, self._documents) as before:
                again = self._run(None, False)
                unsteady = _largest_change(reference, again, worst.kept, self._documents)
                del again
            with calls_of(model, self._examples, self._documents) as after:
                self._run(_donors(worst.kept), worst.exaggerate)
        found = worst.excess > max(1, 10 * unsteady / worst.allowed)
        if layout.ranks.most_among_shards(found)[0]:
            where = "the model, on another rank,"
            if found:
                where = find_culprit(before, after, worst.kept, worst.allowed)
            if self._documents:
                raise crosses_borders(where, "replacing some changed the outputs of the others")
            in_its_loss = ""
            if not self._call.own_losses.keys().isdisjoint(self._call.used):
                in_its_loss = (
                    ". The model's own loss must hold no load-balancing or contrastive term"
                )
            raise UnsupportedModelError(
                f"{where} mixes examples: replacing some changed the outputs of the others, so "
                "none has a gradient of its own. Look for statistics, a mean, a softmax, "
                "negatives, padding or an expert's capacity that span the batch, and compute them "
                "for each example alone. Give an argument that all examples share a first "
                f"dimension of 1{in_its_loss}"
            )

    def _run(self, donors: Tensor | None, exaggerate: bool) -> list[Tensor]:
        return self._recorder.replay(self._call, donors, exaggerate).outputs

    def _worst_trial(self, rounds: int) -> tuple[list[Tensor], _Trial]:
        with _Kernels() as usual:
            reference, random = self._run(None, False), self._recording.ended_at
        halves = kept_examples(self._examples, rounds)
        trials = [(kept, False) for kept in halves]
        # Examples that are alike hardly move a statistic, so one more round's are made unlike.
        arguments = self._recording.arguments
        measurements = not self._documents and can_be_exaggerated(arguments, self._examples)
        if self._recorder.layout.ranks.most_among_shards(measurements)[0]:
            trials.append((halves[0], True))
        worst = _Trial(0.0, 1.0, halves[0], False)
        for kept, exaggerate in trials:
            with _Kernels() as kernels:
                changed = self._run(_donors(kept), exaggerate)
            # Other draws would explain a change as well as mixing would.
            if kept.any() and self._recording.ended_at.equals(random):
                same = usual.steady and kernels.shapes == usual.shapes
                allowed = self._same_kernels if same else self._other_kernels
                excess = _largest_change(reference, changed, kept, self._documents) / allowed
                if excess > worst.excess:
                    worst = _Trial(excess, allowed, kept, exaggerate)
            del changed  # as large as the logits
        return reference, worst


class _Kernels(WithoutDropout):
    """Notes the operations that give floats, with their operands' shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[tuple[Any, ...]] = []
        self.steady = True

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.binary_cross_entropy:  # which asserts a range that exaggerating leaves
            args = [tensor.nan_to_num().clamp(0, 1) for tensor in args[:2]] + [*args[2:]]
        result = super().__torch_function__(func, types, args, kwargs)
        self.steady &= func not in _UNSTEADY
        if func not in METADATA and isinstance(result, Tensor) and result.is_floating_point():
            operands = (*args, *(kwargs or {}).values())
            self.shapes.append((func, *(t.shape for t in operands if isinstance(t, Tensor))))
        return result


@contextlib.contextmanager
def _zeros_lifted(layout: Layout) -> Iterator[None]:
    """Fill the trainable parameters that are all zero, as they hide paths until they have moved."""
    layout.reshard()
    stored = (piece.parameter for piece in layout.slices if piece.parameter.requires_grad)
    local = ((p.to_local() if isinstance(p, DTensor) else p).data for p in stored)
    zeros = [values for values in local if values.numel() and not values.any()]
    try:
        for values in zeros:
            reach = (values[0].numel() if values.dim() > 1 else 16) ** -0.5
            values.uniform_(-reach, reach, generator=torch.Generator(values.device).manual_seed(0))
        yield
    finally:
        layout.reshard()
        for values in zeros:
            values.zero_()
        torch.clear_autocast_cache()


def _donors(kept: Tensor) -> Tensor | None:
    """Give each example the nearest that is kept, so that a sorted batch stays sorted."""
    positions = kept.nonzero()[:, 0]
    if not len(positions):
        return None
    midpoints = positions[:-1] + positions[1:]  # doubled
    return positions[torch.searchsorted(midpoints, 2 * torch.arange(len(kept), device="cpu"))]


def _largest_change(
    reference: list[Tensor], changed: list[Tensor], kept: Tensor, documents: Documents | None
) -> float:
    largest = 0.0
    for before, after in zip(reference, changed, strict=True):
        if before.dim() != after.dim() or len(before) != len(after) or not kept.any():
            continue
        common = tuple(map(slice, map(min, before.shape, after.shape)))  # padding may shrink
        old, new = (
            documents.split(t[common]) if documents else t[common].reshape(len(kept), -1).unbind()
            for t in (before, after)
        )
        examples = [e for e in kept.nonzero()[:, 0].tolist() if not old[e].equal(new[e])]
        largest = max([largest, *(relative_change(old[e], new[e]) for e in examples)])
    return largest
