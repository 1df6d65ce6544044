"""Compares a model's own loss, or a packed row's outputs, with those of single examples.

Replacing examples shows nothing of what depends on their number, as `loss.sum() / len(x)` does, or
on a document's place in the row. See Note [A model's own loss] and Note [Packed rows].
"""

import dataclasses

import torch
from torch import Tensor

from fsdp_dp.clipping.checks.borders import crosses_borders
from fsdp_dp.clipping.checks.tolerances import relative_change
from fsdp_dp.clipping.checks.without_noise import WithoutNoise
from fsdp_dp.clipping.forward.call import Call
from fsdp_dp.clipping.forward.own_loss import OwnLoss, divided_by_an_argument
from fsdp_dp.clipping.forward.recorder import ForwardRecorder, Replayed
from fsdp_dp.clipping.forward.replay import Recording
from fsdp_dp.errors import UnsupportedModelError


class SingleExampleCheck:
    """The check of one call. A relative difference of up to `allowed` is put down to rounding."""

    def __init__(self, recorder: ForwardRecorder, call: Call, allowed: float) -> None:
        self._recorder, self._call, self._allowed = recorder, call, allowed
        self._outputs = call.used
        if call.documents:  # logits show more than the loss that is made of them
            row = 1, call.documents.tokens
            others = (i for i, sample in call.samples.items() if sample.shape[:-1] == row)
            self._outputs = list(dict.fromkeys([*call.used, *others]))
        self._drew = False  # random numbers, which are others for an example alone

    def run(self, examples: int) -> None:
        """Run so many `examples` alone, and raise on all shards if any shard's losses differ."""
        call, ranks = self._call, self._recorder.layout.ranks
        used = [index for index in call.used if index in call.own_losses]
        if not ranks.most_among_shards(bool(used or call.documents))[0]:
            return
        whole = self._run(call.recording)
        picked = [n * call.examples // examples for n in range(examples)]
        if call.documents:
            # What sets in at some place in the row, such as a new chunk of attention, has done so.
            picked[0], picked[-1] = call.documents.exposed, call.examples - 1
        together, runs = whole.own_losses, {}
        errors: list[UnsupportedModelError | None] = []
        for n, own in enumerate(picked):
            run = self._run(call.recording.of_example(own, call.examples))
            runs[n] = run.own_losses
            errors.append(self._judge_document(whole, run, own))
        del whole, run
        if call.examples < 2:  # so the batch's loss is that of its example alone
            used = []
        call.has_gaps = bool(call.documents) and self._drew
        for index in used:
            alone = {picked[n]: run[index] for n, run in runs.items() if index in run}
            errors.append(self._judge(call.own_losses[index], together.get(index), alone))
            call.samples[index] = call.own_losses[index].losses()
        error = next(filter(None, errors), None)
        if ranks.most_among_shards(error is not None)[0]:
            raise error or UnsupportedModelError("the model was refused on another rank")

    def _run(self, recording: Recording) -> Replayed:
        call = dataclasses.replace(self._call, recording=recording, used=self._outputs)
        try:
            with WithoutNoise(uniform=self._call.documents is not None):
                run = self._recorder.replay(call)
        except Exception as error:
            error.add_note(
                "For a check, the model ran on one example of the batch alone. Give it "
                "arguments that hold the examples along their first dimension."
            )
            raise
        self._drew |= recording.drew
        return run if self._call.documents else run._replace(outputs=[])

    def _judge_document(
        self, whole: Replayed, alone: Replayed, number: int
    ) -> UnsupportedModelError | None:
        if (documents := self._call.documents) is None or self._drew:
            return None
        for index, output, own in zip(self._outputs, whole.outputs, alone.outputs, strict=True):
            if index in self._call.own_losses:
                continue
            packed = documents.split(output)[number]
            comparable = packed.numel() == own.numel() and not packed.isnan().any()
            if comparable and relative_change(own, packed) > self._allowed:
                return crosses_borders("the model", "a document's output is another when alone")
        # One label more moves a long document's mean by less than half precision rounds it.
        for index in whole.own_losses.keys() & alone.own_losses.keys():
            pairs = zip(
                whole.own_losses[index].counts, alone.own_losses[index].counts, strict=False
            )
            for counts, lone in pairs:
                if counts is not None and lone is not None and lone[0, 0] not in counts[:, number]:
                    return crosses_borders("the model's loss", "a document has fewer labels alone")
        return None

    def _judge(
        self, loss: OwnLoss, together: OwnLoss | None, alone: dict[int, OwnLoss]
    ) -> UnsupportedModelError | None:
        if loss.by_argument and any(own.by_argument for own in alone.values()):
            return divided_by_an_argument()
        if together is None or together.outline != loss.outline:
            return _depends_on_the_batch()
        alike = {example: own for example, own in alone.items() if own.outline == loss.outline}
        powers = [self._power(index, together, alike) for index in range(len(loss.inputs))]
        if None in powers or (self._drew and not alike):
            return _depends_on_the_batch()
        before = loss.powers
        loss.powers = tuple(power or 0 for power in powers)
        losses = together.losses()
        for example, own in alone.items():
            # The model's own value, which is NaN if it has no label, is what both must give.
            values = [own.losses()] if self._drew else [own.losses(), losses[example]]
            size = torch.cat([own.whole.flatten(), losses]).nan_to_num(0, 0, 0).abs().max()
            off = any((value - own.whole).abs() > self._allowed * size for value in values)
            if off and own.whole.isfinite():
                loss.powers = before
                return _depends_on_the_batch()
        if error := self._rescaled_outside(loss):
            return error
        loss.note_check()
        return None

    def _power(self, index: int, together: OwnLoss, alone: dict[int, OwnLoss]) -> int | None:
        """Return the power of B by which an input exceeds what it is for an example alone."""
        if self._drew and together.by_example[index]:
            return 0
        values = _rows(together, index)
        allowed = self._allowed if isinstance(together.inputs[index], Tensor) else 1e-6
        for power in (together.powers[index], 0, 1, -1):
            scaled = values / together.examples**power
            size = scaled.nan_to_num(0, 0, 0).abs().max()
            errors = (scaled[example] - _rows(own, index)[0] for example, own in alone.items())
            if not any((error.abs() > allowed * size).any() for error in errors):
                return power
        return None

    def _rescaled_outside(self, loss: OwnLoss) -> UnsupportedModelError | None:
        """The loop must not turn a sum into a mean, or the reverse, as the engine has done that."""
        if loss.gradient is None:
            return None
        losses, whole, factor = loss.losses(), float(loss.whole), float(loss.gradient)
        is_sum = abs(whole - float(losses.sum())) < abs(whole - float(losses.mean()))
        if is_sum != self._recorder.own_losses.mean:
            return None
        if abs(factor * loss.examples ** (1 if is_sum else -1) - 1) > 1e-5:
            return None
        kind = "sum" if is_sum else "mean"
        return UnsupportedModelError(
            f"the model returns a {kind}, which the loop scales by the batch's {loss.examples} "
            "examples. Each example already gets the loss that it has alone; call backward on the "
            "model's loss as it is"
        )


def _rows(loss: OwnLoss, index: int) -> Tensor:
    """Return an input on the host, with a row for each example."""
    value = torch.as_tensor(loss.chosen()[index], dtype=torch.float64, device="cpu")
    return value if loss.by_example[index] else value.expand(loss.examples, *value.shape)


def _depends_on_the_batch() -> UnsupportedModelError:
    return UnsupportedModelError(
        "the model's own loss gives an example another value in the batch than alone, so it cannot "
        "be split by example. Look for a term or a divisor that depends on the other examples or "
        "on their number, and compute it for each example alone"
    )
