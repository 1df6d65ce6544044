"""Seeds and restores the host's random generators, a collate function's own among them."""

import contextlib
import inspect
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

# The two modules have the methods of their generators.
DEFAULTS = (torch.default_generator, random, np.random)


def held_by(thing: Any, depth: int = 2) -> list[Any]:
    """Return the generators in an object's attributes, or among those that a function names."""
    if isinstance(thing, torch.Generator | np.random.Generator | np.random.RandomState):
        return [thing]
    if isinstance(thing, random.Random):
        return [] if isinstance(thing, random.SystemRandom) else [thing]
    if not depth or inspect.ismodule(thing) or isinstance(thing, type):
        return []
    if inspect.ismethod(thing):
        return held_by(thing.__self__, depth)
    held = list(getattr(thing, "__dict__", {}).values())
    if inspect.isfunction(thing):
        names = inspect.getclosurevars(thing)
        held += [*names.nonlocals.values(), *names.globals.values()]
    return [found for value in held for found in held_by(value, depth - 1)]


def seed(generators: Sequence[Any], number: int) -> None:
    for generator in generators:
        if isinstance(generator, torch.Generator):
            generator.manual_seed(number)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number).state
        else:
            generator.seed(number)


def digest(generators: Sequence[Any]) -> bytes:
    """Return what is equal for generators in equal states."""
    states = map(_state, generators)
    return pickle.dumps([s.numpy() if isinstance(s, torch.Tensor) else s for s in states])


@contextlib.contextmanager
def kept(generators: Sequence[Any]) -> Iterator[None]:
    states = list(map(_state, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif hasattr(generator, "setstate"):
                generator.setstate(state)
            else:
                generator.set_state(state)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
