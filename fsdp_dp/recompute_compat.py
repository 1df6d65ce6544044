"""Patches torch's activation checkpoints, through its private API, to allow several backwards."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fsdp_dp.random_state import generator_of

# The engine and FSDP2 run operations from these namespaces, and not equally often in each pass.
_UNCOUNTED = {"aten", "prim", "profiler", "c10d", "fsdp_dp"}
_SAVES = (True, checkpoint.CheckpointPolicy.MUST_SAVE, checkpoint.CheckpointPolicy.PREFER_SAVE)


def _checkpoint_not_reentrant(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    return checkpoint.checkpoint(
        function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
    )


@dataclass
class _Forward:
    """What the forward of a selective checkpoint leaves for its recomputations."""

    policy: Callable[..., Any]
    states: list[Tensor] = field(default_factory=list)  # of the generator, before each draw
    results: dict[tuple[Any, int], Any] = field(default_factory=dict)  # by operation and count


class _SameResults(TorchDispatchMode):
    """Has each recomputation of a selective checkpoint give the results that its forward gave."""

    supports_higher_order_operators = True

    def __init__(self, forward: _Forward, recomputes: bool) -> None:
        super().__init__()
        self._forward, self._recomputes = forward, recomputes
        self._coming, self._counts = iter(forward.states), Counter[Any]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return self._run(func, args, kwargs)
        get_state, set_state = generator_of(args, kwargs)
        now = get_state()
        if not self._recomputes:
            self._forward.states.append(now)
            return self._run(func, args, kwargs)
        if (then := next(self._coming, None)) is None:
            raise RuntimeError(
                f"a selective checkpoint's recomputation runs {func}, which may draw random "
                "numbers, where its forward did not; have it run the same operations each time"
            )
        if then.equal(now):  # the generator must advance, for kernels that draw from it unseen
            return self._run(func, args, kwargs)
        set_state(then)
        try:
            return self._run(func, args, kwargs)
        finally:
            set_state(now)

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation. A custom one may draw unseen, so it is saved if the policy says so."""
        custom = isinstance(func, torch._ops.OpOverload) and func.namespace not in _UNCOUNTED
        if not custom or func._schema.is_mutable:
            return func(*args, **kwargs)
        self._counts[func] += 1
        call, saved = (func, self._counts[func]), self._forward.results
        if self._recomputes:
            return _cloned(saved[call]) if call in saved else func(*args, **kwargs)
        result = func(*args, **kwargs)
        context = checkpoint.SelectiveCheckpointContext(is_recompute=False)
        context.op_output = result
        if self._forward.policy(context, func, *args, **kwargs) in _SAVES:
            saved[call] = _cloned(result)
        return result


def _cloned(result: Any) -> Any:
    """Return a copy, as the model may go on to change the result in place."""
    return tree_map_only(Tensor, Tensor.clone, result)


def _stand_ins(kind: Any, recomputes: bool) -> dict[str, Callable[..., Any]]:
    """Return methods that enter and leave `_SameResults` in place of torch's own mode."""
    own_enter, own_exit = kind.__enter__, kind.__exit__

    def enter(mode: Any) -> Any:
        compiling = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        # The two modes share their storage. A forward that torch's own mode saw has filled it.
        if compiling or (recomputes and _Forward not in mode.storage):
            mode.stand_in = None
            return own_enter(mode)
        if not recomputes:
            mode.storage[_Forward] = _Forward(mode.policy_fn)
        mode.stand_in = _SameResults(mode.storage[_Forward], recomputes)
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
    operations, of which the engine adds some. So it computes torch's own operations again,
    with the same random numbers from any generator, and saves only the results of custom ones.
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
