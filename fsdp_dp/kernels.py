"""Lets a GPU kernel run only once it has given the portable path's result on that device."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

Kernel = Callable[..., Any]


def serves(device: torch.device) -> bool:
    """Tell whether the Triton kernels are tried on `device`."""
    return device.type == "cuda"


def checked(what: str, path: str, check: Callable[[Kernel], None]) -> Kernel | None:
    """Return the function at the dotted `path`, unless its import or `check` raises. Then warn."""
    module, _, name = path.rpartition(".")
    try:
        kernel = getattr(importlib.import_module(module), name)
        check(kernel)
    except Exception as error:  # no Triton, no compiler, an unsupported GPU, wrong values
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(
            f"The kernel for {what} does not work ({reason}). torch's own operators give the "
            "same result more slowly; for the kernel, install triton and a C compiler.",
            stacklevel=2,
        )
        return None
    return kernel
