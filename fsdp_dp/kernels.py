"""Lets a GPU kernel run only once it has given the portable path's result on that device."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

F = TypeVar("F")


def serves(device: torch.device) -> bool:
    """Tell whether the Triton kernels are tried on `device`."""
    return device.type == "cuda"


def checked(what: str, load: Callable[[], F], check: Callable[[F], None], portable: F) -> F:
    """Return the kernel from `load`, unless loading or `check` raises. Then warn."""
    try:
        kernel = load()
        check(kernel)
    except Exception as error:  # no Triton, no compiler, an unsupported GPU, wrong values
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(
            f"The kernel for {what} does not work ({reason}). torch's own operators give the "
            "same result more slowly; for the kernel, install triton and a C compiler.",
            stacklevel=2,
        )
        return portable
    return kernel
