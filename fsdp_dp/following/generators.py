"""Seeds and restores random generators, those of a collate function and a data set among them."""

import contextlib
import functools
import itertools
import pickle
import random
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

_MOST_OBJECTS, _MOST_ENTRIES = 1000, 64  # a longer container holds data, and no state


def used_by(*things: Any) -> list[Any]:
    """Return the default generators, and those that these objects or functions can reach."""
    kinds = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
    own = [
        found
        for found in reachable(things)
        if issubclass(type(found), kinds) and not isinstance(found, random.SystemRandom)
    ]
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    # The two modules have the methods of their generators.
    return [torch.default_generator, random, np.random, *on_gpus, *own]


def reachable(things: Sequence[Any]) -> list[Any]:
    """Return `things` and what they hold or name, nearest first."""
    found, seen = list(things), set(map(id, things))
    for thing in itertools.islice(found, _MOST_OBJECTS):
        for held in _held_by(thing):
            if id(held) not in seen and type(held) not in (bool, int, float, str):
                seen.add(id(held))
                found.append(held)
    return found


def is_data(thing: Any) -> bool:
    if type(thing) in (list, tuple, dict):
        return len(thing) > _MOST_ENTRIES
    return issubclass(type(thing), torch.Tensor | np.ndarray)


def _held_by(thing: Any) -> list[Any]:
    kind = type(thing)  # isinstance would wake a lazy proxy
    if is_data(thing) or issubclass(kind, types.ModuleType | type):
        return []
    if kind in (list, tuple, dict):
        return list(thing.values() if kind is dict else thing)
    if kind is types.MethodType:
        return [thing.__self__, thing.__func__]
    if kind is functools.partial:
        return [thing.func, thing.args, thing.keywords]
    held = []
    with contextlib.suppress(AttributeError, ValueError):  # no attributes, or an empty cell
        held += object.__getattribute__(thing, "__dict__").values()
        if kind is types.FunctionType:
            held += map(thing.__globals__.get, thing.__code__.co_names)
            held += [thing.__defaults__, *(cell.cell_contents for cell in thing.__closure__ or ())]
    return held


def seed(generators: Sequence[Any], first: int) -> None:
    for number, generator in enumerate(generators, first * len(generators)):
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
