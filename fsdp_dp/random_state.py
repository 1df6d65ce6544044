"""Captures and restores the generators behind dropout, shuffling and augmentation."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch


class RandomState:
    """The state of torch's, NumPy's and Python's default generators, and of any `others`.

    Capturing it launches nothing on `device`, and does not wait for it.

    Attributes:
        states: By generator: "cpu", "python", "numpy", the accelerator's type, and a list under
            "own" for the `others`. Checkpoints store this mapping.
    """

    def __init__(self, device: torch.device, others: Sequence[torch.Generator] = ()) -> None:
        self._device, self._others = device, others
        self.states: dict[str, Any] = {
            "cpu": torch.get_rng_state(),
            "own": [generator.get_state() for generator in others],
            "python": random.getstate(),
            "numpy": np.random.get_state(),
        }
        if _has_own_generator(device):
            self.states[device.type] = torch.get_device_module(device.type).get_rng_state(device)

    def restore(self) -> None:
        set_states(self.states, self._device, self._others)

    def equals(self, other: "RandomState") -> bool:
        return (
            all(map(torch.equal, self._torch_states(), other._torch_states()))
            and self.states["python"] == other.states["python"]
            and all(map(np.array_equal, self.states["numpy"], other.states["numpy"]))
        )

    def _torch_states(self) -> list[torch.Tensor]:
        defaults = [self.states[kind] for kind in ("cpu", self._device.type) if kind in self.states]
        return defaults + self.states["own"]


def set_states(
    states: Mapping[str, Any], device: torch.device, others: Sequence[torch.Generator] = ()
) -> None:
    """Apply a `RandomState.states`. A generator for which it has no entry stays as it is."""
    torch.set_rng_state(states["cpu"])
    if "python" in states:
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
    for generator, state in zip(others, states["own"], strict=False):
        generator.set_state(state)
    if _has_own_generator(device) and device.type in states:
        torch.get_device_module(device.type).set_rng_state(states[device.type], device)


def generator_of(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Callable[[], torch.Tensor], Callable[[torch.Tensor], Any]]:
    """Return what gets, and what sets, the state of the generator that an ATen operation uses."""
    values = (*args, *kwargs.values())
    for value in values:
        if isinstance(value, torch.Generator):
            return value.get_state, value.set_state
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    device = kwargs.get("device") or next(devices, torch.device("cpu"))
    if not _has_own_generator(device):
        return torch.get_rng_state, torch.set_rng_state
    module = torch.get_device_module(device.type)
    return lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)


def _has_own_generator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")
