"""Makes a noisy model's runs at different shapes comparable."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.clipping.forward.replay import WithoutDropout
from fsdp_dp.operations import named
from fsdp_dp.random_state import RandomState

_GAUSSIAN = named("randn randn_like normal_")
_UNIFORM = named("rand rand_like uniform_")


class WithoutNoise(WithoutDropout):
    """Puts a constant in place of Gaussian noise, such as a VAE's, and perhaps of `uniform` noise.

    A check of the model's own loss leaves uniform numbers, as they often pick what that predicts.
    """

    def __init__(self, uniform: bool) -> None:
        super().__init__()
        self._noises = _GAUSSIAN | _UNIFORM if uniform else _GAUSSIAN

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in self._noises:
            return super().__torch_function__(func, types, args, kwargs)
        like = args[0].device if args and isinstance(args[0], Tensor) else None
        device = (kwargs or {}).get("device") or like or torch.get_default_device()
        state = RandomState(torch.device(device))
        result = func(*args, **kwargs or {}).fill_(_typical(func, args, kwargs or {}))
        state.restore()
        return result


def _typical(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> float:
    """Return a value that `func` may draw. It grows with the bounds of `uniform_`."""
    if func not in _UNIFORM:
        return 0.5
    given = dict(zip(("from", "to"), args[1:], strict=False)) | kwargs
    bounds = given if func is Tensor.uniform_ else {}
    return 0.25 * bounds.get("from", 0) + 0.75 * bounds.get("to", 1)
