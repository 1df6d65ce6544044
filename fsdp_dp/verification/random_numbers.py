"""Gives some examples of a batch, run without the rest, the random numbers that they had in it.

A draw is known by its operation and the state that it starts from, so it is also recognised when
the engine or a checkpoint runs it again. In the smaller run it is made at the batch's size, which
leaves the generator where the batch left it, and the examples take their part of the result.
"""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsdp_dp import recompute_compat, torch_compat
from fsdp_dp.clipping import checks, gradients, loop
from fsdp_dp.following.collate.collation import Collation
from fsdp_dp.following.replay import Replay
from fsdp_dp.random_state import RandomState
from fsdp_dp.trees import map_tensors

_Key = tuple[Any, bytes]

# The engine's checks draw too, and leave the generators as they were.
_REPLAYING_MODULES = (Collation.__module__, Replay.__module__)
_CHECKING_MODULES = (checks.__name__, loop.__name__, gradients.__name__)
_DISPATCHING_MODULES = ("torch.", torch_compat.__name__, recompute_compat.__name__, __name__)


class BatchSlice(NamedTuple):
    """Examples `start` to `start + size` of `total`."""

    start: int
    size: int
    total: int
    stacked: bool = False  # whether several rows of each lie as 0 1 0 1, and not as 0 0 1 1


class _Draw(NamedTuple):
    args: Sequence[Any]
    kwargs: dict[str, Any]


class RandomNumbers:
    """The draws of one run on a whole batch.

    Attributes:
        several_rows: Whether a part has met a draw that `BatchSlice.stacked` matters for.
        unmatched: Whether a part has met a draw that the batch's run has nothing like.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._start = device, RandomState(device)
        self._draws: dict[_Key, _Draw] = {}
        self._own: list[tuple[torch.Generator, Tensor]] = []  # with its state before each draw
        self.several_rows = self.unmatched = False

    def rewind(self) -> None:
        """Put all generators where they were before the batch's run."""
        self._start.restore()
        for generator, state in reversed(self._own):
            generator.set_state(state)

    def moved(self) -> bool:
        """Tell whether a default generator was used since `rewind`."""
        return not RandomState(self._device).equals(self._start)

    def moved_outside_torch(self) -> bool:
        """Tell whether NumPy's or Python's was."""
        then, now = self._start.states, RandomState(self._device).states
        same = all(map(np.array_equal, then["numpy"], now["numpy"]))
        return not same or then["python"] != now["python"]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self.rewind()
        with torch_compat.RandomOperations(self._record):
            yield

    @contextlib.contextmanager
    def replaying(self, part: BatchSlice) -> Iterator[None]:
        def replay(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            return self._replay(part, func, args, kwargs)

        self.rewind()
        watching = torch_compat.RandomOperations(replay)
        with watching if self._draws else contextlib.nullcontext():
            yield

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _drawn_by_a_check():
            return func(*args, **kwargs)
        generator = _generator_in(args, kwargs)
        if generator is not None:
            self._own.append((generator, generator.get_state()))
        before, draw = self._state(generator), _Draw(*map_tensors(Tensor.clone, (args, kwargs)))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and self._state(generator) != before:
            self._draws.setdefault((func, before), draw)
        return result

    def _replay(
        self, part: BatchSlice, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if _drawn_by_a_check():
            return func(*args, **kwargs)
        generator = _generator_in(args, kwargs)
        before, state = self._state(generator), self._capture(generator)
        result = func(*args, **kwargs)
        if (draw := self._draws.get((func, before))) is None:
            self.unmatched |= self._state(generator) != before
            return result
        state.restore()
        widened = [self._widened(part, *pair) for pair in zip(draw.args, args, strict=False)]
        options = map_tensors(Tensor.clone, draw.kwargs)
        options |= {"generator": generator} if "generator" in kwargs else {}
        whole = func(*widened, *draw.args[len(args) :], **options)
        if result.shape != whole.shape and func.overloadpacket is torch.ops.aten.randperm:
            self.unmatched = True  # no part of an order is an order
        elif (own := self._view(part, whole, result.shape)) is not None:
            result.copy_(own.reshape(result.shape))
        return result

    def _widened(self, part: BatchSlice, recorded: Any, own: Any) -> Any:
        """Return an argument of the batch's size, with the part's own values, such as its means."""
        if isinstance(recorded, Tensor):
            widened = recorded.clone()
            if (view := self._view(part, widened, own.shape)) is not None:
                view.copy_(own.reshape(view.shape))
            return widened
        is_size = isinstance(recorded, list | tuple)
        return recorded if is_size else own

    def _view(self, part: BatchSlice, whole: Tensor, shape: torch.Size) -> Tensor | None:
        """Return the part's elements of `whole`. Further axes that are shorter lost padding."""
        if whole.dim() != len(shape) or any(map(int.__lt__, whole.shape, shape)):
            self.unmatched = True
            return None
        pairs = list(enumerate(zip(whole.shape, shape, strict=True)))
        fitting = [i for i, (a, b) in pairs if a != b and a * part.size == b * part.total]
        axis = next((i for i in fitting if whole.shape[i] % part.total == 0), None)
        view = whole[tuple(slice(None if i == axis else size) for i, size in enumerate(shape))]
        if axis is None:
            self.unmatched |= whole.shape != shape
            return view
        self.several_rows |= whole.shape[axis] > part.total
        if part.stacked:
            return view.unflatten(axis, (-1, part.total)).narrow(axis + 1, part.start, part.size)
        return view.unflatten(axis, (part.total, -1)).narrow(axis, part.start, part.size)

    def _capture(self, generator: torch.Generator | None) -> RandomState:
        return RandomState(self._device, [] if generator is None else [generator])

    def _state(self, generator: torch.Generator | None) -> bytes:
        states = self._capture(generator).states
        kinds = [kind for kind in ("cpu", self._device.type) if kind in states]
        used = states["own"] or [states[kind] for kind in kinds]
        return b"".join(state.numpy().tobytes() for state in used)


def _drawn_by_a_check() -> bool:
    """Tell whether the running draw is the engine's own, and so no example's."""
    modules = [
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_name != "__torch_function__"
    ]
    caller = next(name for name in modules if not name.startswith(_DISPATCHING_MODULES))
    return caller.startswith(_CHECKING_MODULES) or any(
        name in _REPLAYING_MODULES for name in modules
    )


def _generator_in(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Generator | None:
    return next((v for v in (*args, *kwargs.values()) if isinstance(v, torch.Generator)), None)


def cannot_judge(finding: str) -> str:
    return (
        f"verify cannot judge: {finding}, but the runs did not give each example the same random "
        "numbers or the same state. Look for a dependence on the rest of the batch, as in mixup. "
        "If there is none, draw from torch's generators, in tensors with a row for each example, "
        "and change nothing that a later run reads"
    )
