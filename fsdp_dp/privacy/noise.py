"""Gaussian noise as one logical tensor per parameter and step, the same on every rank."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from fsdp_dp.privacy import gaussian
from fsdp_dp.privacy.keys import Key

_AddGaussian = Callable[[Tensor, float, Key, int, int], None]


class Noise:
    """One step's noise: a pure function of (key, step, parameter name, element index).

    No two steps share a value, and any rank can generate any slice alone.
    """

    def __init__(self, key: Key, step: int, std: float) -> None:
        self._key, self._step, self._std = key, step, std

    def add_(self, values: Tensor, name: str, start: int) -> None:
        """Add the noise to the flat `values`, which are a parameter's from element `start` on."""
        if self._std == 0:
            return
        on_gpu = values.is_cuda and values.dtype == torch.float32
        add = _gpu_generator(values.device) if on_gpu else gaussian.add_gaussian_
        add(values, self._std, self._key.derive(name), self._step, start)

    def noised_count(self, name: str, count: float, std: float) -> float:
        """Return `count` with noise of its own, which every rank computes alike."""
        value = torch.tensor([count], dtype=torch.float64, device="cpu")
        key = self._key.derive(f".{name}")  # no parameter's name starts with a dot
        gaussian.add_gaussian_(value, std, key, self._step, 0)
        return float(value)


@functools.cache
def _gpu_generator(device: torch.device) -> _AddGaussian:
    """Return the Triton kernel if it gives the CPU's values on `device`, else the CPU's code."""
    case = (1.0, Key.from_seed(0), 2**40 + 3, 2**33 + 5)
    expected = torch.ones(5000, dtype=torch.float32, device="cpu")
    actual = expected.to(device)
    gaussian.add_gaussian_(expected, *case)
    try:
        from fsdp_dp.privacy.gaussian_triton import add_gaussian_

        add_gaussian_(actual, *case)
        torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=0)
    except Exception as error:  # no Triton, no compiler, an unsupported GPU, wrong values
        warnings.warn(
            f"The noise kernel does not work on {device} ({error!r}). The same noise is generated "
            "on the CPU, which is much slower; install triton and a C compiler.",
            stacklevel=2,
        )
        return gaussian.add_gaussian_
    return add_gaussian_
