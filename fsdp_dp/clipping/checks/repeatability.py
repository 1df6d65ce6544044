"""Finds out whether a micro-batch can be run again when it is over. See Note [Setting aside].

The answer must not depend on the data. So the first step tries it, whatever its examples are, and
every later micro-batch looks for changes to the parameters and buffers.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fsdp_dp import torch_compat
from fsdp_dp.clipping.checks.tolerances import rounding_allowed
from fsdp_dp.clipping.forward.call import Call, sample_of
from fsdp_dp.clipping.forward.recorder import ForwardRecorder
from fsdp_dp.precision.dtypes import HALF

_TRAINABLE = operator.attrgetter("requires_grad")


class Repeatability:
    """Whether it `holds` is None until the trial. Once False, it stays so."""

    def __init__(self, recorder: ForwardRecorder) -> None:
        self._recorder = recorder
        self._tensors = [*(s.parameter for s in recorder.layout.slices), *recorder.model.buffers()]
        self._state: Any = None
        self._trial_from: int | None = 0  # the step
        self.holds: bool | None = None

    @property
    def trial_is_due(self) -> bool:
        """The same on all shards."""
        return self._trial_from is not None and self._recorder.schedule.step >= self._trial_from

    def note_backward(self) -> None:
        self._state = self._current_state()

    def model_is_unchanged(self) -> bool:
        """Tell whether the parameters and buffers are those of the latest backward."""
        if self._state == self._current_state():
            return True
        self.holds = False
        return False

    def run_trial(self, calls: Sequence[Call]) -> None:
        """Run the forward of `calls` again, and compare. All shards call this together."""
        recorder, self._trial_from = self._recorder, None
        if recorder.layout.ranks.most_among_shards(self.holds is False)[0]:
            self.holds = False
            return
        before = _contents(recorder.model)
        with recorder.layout.keeping_prefetch_order():
            runs = recorder.replay_all(calls, intercepted=True)
        recorder.layout.reshard()
        same = all(gives_the_same(c, run.outputs) for c, run in zip(calls, runs, strict=True))
        same &= _contents(recorder.model) == before
        chains = [run.chain for run in runs]
        zero = not all(call.samples[index].any() for call in calls for index in call.used)
        differs, zero_anywhere = recorder.blocks.lockstep.before_backward(chains, not same, zero)
        if zero_anywhere and not differs and recorder.schedule.step == 0:
            self._trial_from = 1  # weights that start at zero may have hidden what differs
        else:
            self.holds = not differs

    def _current_state(self) -> Any:
        return torch_compat.versions(self._tensors), list(map(_TRAINABLE, self._tensors))


def gives_the_same(call: Call, outputs: Sequence[Tensor]) -> bool:
    """Tell whether these are, up to rounding, the outputs of `call` that its loss used."""
    allowed = rounding_allowed(half=not call.dtypes.isdisjoint(HALF)).same_kernels
    for index, output in zip(call.used, outputs, strict=True):
        before, now = call.samples[index].double(), sample_of(output).double()
        if before.shape != now.shape or not before.isfinite().equal(now.isfinite()):
            return False
        if not before.numel():
            continue
        moved, size = (t.nan_to_num(0, 0, 0).reshape(len(t), -1) for t in (now - before, before))
        size = size.norm(dim=1)
        if (moved.norm(dim=1) > allowed * size.maximum(size.median())).any():
            return False
    return True


def unrepeatable() -> RuntimeError:
    return RuntimeError(
        "an example's gradient is not finite or needs float64, so its micro-batch was to be run "
        "again, but the model has changed since loss.backward(); call optimizer.step() before you "
        "change it. If the loop makes that change from its first step on, the engine adapts"
    )


def _contents(model: nn.Module) -> list[list[int]]:
    """Return what the modules' own lists, dicts and sets hold, which a replay does not restore."""
    torchs = vars(nn.Module()).keys()
    found = (v for m in model.modules() for k, v in vars(m).items() if k not in torchs)
    return [
        list(map(id, value.values() if isinstance(value, dict) else value))
        for value in found
        if isinstance(value, list | dict | set)
    ]
