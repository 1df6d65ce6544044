"""Records where the host waits for the pretend device."""

import contextlib
import sys
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

_ROOT = Path(__file__).parents[3]
_OURS = (str(_ROOT / "fsdp_dp"), str(_ROOT / "tests"))
_PASSING_ON = ("__torch_function__", "_follow")
_records = []


class Wait(NamedTuple):
    kind: str  # such as "item", "copy to host", "copy to device", "boolean index" or "event"
    place: str  # the innermost line of the package or of the tests, as "fsdp_dp/engine.py:12"
    in_backward: bool
    through: str  # the library's line between `place` and the wait, such as torch's, or else ""


@contextlib.contextmanager
def recorded():
    """Yield a list that gets each `Wait`, on whichever thread, until the context ends."""
    _records.append(found := [])
    try:
        yield found
    finally:
        _records.pop()


def of_a_step(forward, step, warm_up=4):
    """Return the waits of one micro-batch under "forward", "backward" and "step".

    `forward()` returns the loss, and `step()` is the optimizer's. The `warm_up` rounds before the
    recorded one leave the checked steps behind. Move the batch to the device beforehand.
    """
    for _ in range(warm_up):
        forward().backward()
        step()
    with recorded() as in_forward:
        loss = forward()
    with recorded() as in_backward:
        loss.backward()
    with recorded() as in_step:
        step()
    return {"forward": in_forward, "backward": in_backward, "step": in_step}


def note(kind):
    """Called by the device, on the thread that waits."""
    if not _records:
        return
    lines = list(traceback.walk_stack(sys._getframe()))
    if threading.current_thread() is not threading.main_thread():  # which waits in its backward
        lines += traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
    in_backward = any(frame.f_code is torch.autograd.backward.__code__ for frame, _ in lines)
    # A function mode only passes the model's operations on, so their waits are the model's.
    lines = [(frame, line) for frame, line in lines if frame.f_code.co_name not in _PASSING_ON]
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in lines]
    places = [place for place in places if not place.startswith(str(Path(__file__).parent))]
    place = next((place for place in places if place.startswith(_OURS)), places[0])
    through = "" if place == places[0] else places[0].rpartition("site-packages/")[2]
    for found in _records:
        found.append(Wait(kind, place.removeprefix(f"{_ROOT}/"), in_backward, through))
