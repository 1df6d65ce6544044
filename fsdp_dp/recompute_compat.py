"""Patches torch's activation checkpoints, through its private API, to allow several backwards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_dp.random_state import generator_of


def _checkpoint_not_reentrant(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    return checkpoint.checkpoint(
        function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
    )


class _SameDraws(TorchDispatchMode):
    """Has the recomputation of a checkpoint draw the random numbers that its forward drew."""

    supports_higher_order_operators = True

    def __init__(self, states: list[Tensor], recomputes: bool) -> None:
        super().__init__()
        self._states = states  # of the generator, before each draw of the forward
        self._coming = iter(states) if recomputes else None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        get_state, set_state = generator_of(args, kwargs)
        now = get_state()
        if self._coming is None:
            self._states.append(now)
            return func(*args, **kwargs)
        if (then := next(self._coming, None)) is None:
            raise RuntimeError(
                f"a selective checkpoint's recomputation runs {func}, which may draw random "
                "numbers, where its forward did not; have it run the same operations each time"
            )
        if then.equal(now):  # the generator must advance, for kernels that draw from it unseen
            return func(*args, **kwargs)
        set_state(then)
        try:
            return func(*args, **kwargs)
        finally:
            set_state(now)


def _stand_ins(kind: Any, recomputes: bool) -> dict[str, Callable[..., Any]]:
    """Return methods with which a selective checkpoint's mode acts only for the compiler."""
    own_enter, own_exit = kind.__enter__, kind.__exit__

    def enter(mode: Any) -> Any:
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
            mode.stand_in = None
            return own_enter(mode)
        # The modes of the forward and of the recomputation share their storage.
        mode.stand_in = _SameDraws(mode.storage.setdefault(_SameDraws, []), recomputes)
        return mode.stand_in.__enter__()

    def leave(mode: Any, *error: Any) -> Any:
        return own_exit(mode, *error) if mode.stand_in is None else mode.stand_in.__exit__(*error)

    return {"__enter__": enter, "__exit__": leave}


# For `repeatable_checkpoints`: a class, an attribute, its stand-in, and what the class itself has.
_CHECKPOINT_PATCHES: list[tuple[Any, str, Any, Any]] = [
    (checkpoint.CheckpointFunction, "apply", staticmethod(_checkpoint_not_reentrant), None),
    *(
        (kind, name, stand_in, vars(kind).get(name))
        for kind, recomputes in [
            (checkpoint._CachingTorchDispatchMode, False),
            (checkpoint._CachedTorchDispatchMode, True),
        ]
        for name, stand_in in _stand_ins(kind, recomputes).items()
    ),
]


@contextmanager
def repeatable_checkpoints() -> Iterator[None]:
    """Make every activation checkpoint in eager code one that allows several backwards.

    A reentrant one builds no graph in the forward, so it runs with `use_reentrant=False`. A
    selective one uses up its saved results in the first backward, and finds them by counting
    operations, of which the engine adds some. So it saves none, and computes them all again.
    A saved result may have been random, so it draws the same numbers, from any generator.
    """
    if "apply" in vars(checkpoint.CheckpointFunction):
        yield
        return
    for kind, name, stand_in, _ in _CHECKPOINT_PATCHES:
        setattr(kind, name, stand_in)
    try:
        yield
    finally:
        for kind, name, _, own in _CHECKPOINT_PATCHES:
            if own is None:
                delattr(kind, name)
            else:
                setattr(kind, name, own)
