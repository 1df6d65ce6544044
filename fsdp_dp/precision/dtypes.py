"""Casts between the compute dtype and the wide dtype in which sums are kept."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.trees import map_tensors

HALF = (torch.bfloat16, torch.float16)
_MATMUL_BACKENDS: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of norms, sums and noise for values of `dtype`: fp32, or wider."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    """Return a half-precision tensor in fp32, and any other as it is."""
    return tensor.float() if tensor.dtype in HALF else tensor


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `values` in `dtype`, rounded towards zero, so that none grows or overflows."""
    rounded = values.to(dtype)
    if dtype in HALF and values.dtype not in HALF:
        rounded.view(torch.int16).sub_((rounded.abs() > values.abs()).to(torch.int16))
    return rounded


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    """Return `tree` with its floating-point tensors in `dtype`."""
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, tree)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype to which autocast now lowers matrix products on `device`, if it is on."""
    enabled = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def full_precision_products() -> AbstractContextManager[None]:
    """Make fp32 matrix products true fp32, whatever TF32 or bf16 shortcut the user has allowed."""
    settings = [(backend, backend.fp32_precision) for backend in _MATMUL_BACKENDS]
    lowered = [pair for pair in settings if pair[1] not in ("none", "ieee")]
    return _ieee_products(lowered) if lowered else nullcontext()


@contextmanager
def _ieee_products(lowered: list[tuple[Any, str]]) -> Iterator[None]:
    for backend, _ in lowered:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, setting in lowered:
            backend.fp32_precision = setting
