"""How far an example's values have moved between two runs, and how far rounding may move them."""

from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_dp.precision.dtypes import wide

_AT_ONCE = 2**18  # elements that are compared in fp32
_LARGEST = 1e15  # beyond it lie NaN and the stand-ins for minus infinity, which are not compared


class Tolerances(NamedTuple):
    """Relative changes. Other examples may make a model choose other kernels, or tip a router."""

    same_kernels: float
    other_kernels: float


def rounding_allowed(half: bool) -> Tolerances:
    """Return the changes that are put down to rounding, in `half` precision or not."""
    if half:
        return Tolerances(2e-3, 5e-2)
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Tolerances(1e-5, 1e-2 if tf32 else 1e-3)


def relative_change(before: Tensor, after: Tensor) -> float:
    """Return how far one example's output has moved, or 0 if it held a NaN."""
    before, after, sums = before.flatten(), after.flatten(), []
    for old, new in zip(before.split(_AT_ONCE), after.split(_AT_ONCE), strict=True):
        old, new = old.to(wide(old.dtype)), new.to(wide(new.dtype))
        compared = old.abs() < _LARGEST
        moved, size = (t.where(compared, 0).norm() for t in (new - old, old))
        sums.append(torch.stack([moved, size, old.isnan().any().to(size)]))
    moved, size, nans = torch.stack(sums).double().norm(dim=0)
    return 0.0 if nans else float((moved / size.clamp(min=1e-20)).nan_to_num(torch.inf))


def relative_change_by_row(before: Tensor, after: Tensor, rows: int) -> Tensor:
    """Return how far each row has moved, over its size or the median size if that is larger."""
    if not before.numel():
        return torch.zeros(rows, device="cpu")
    before, after = before.reshape(rows, -1), after.reshape(rows, -1)
    if not before.is_floating_point():
        return (before != after).any(1).float().cpu()
    before, after = before.to(wide(before.dtype)), after.to(wide(after.dtype))
    compared = before.abs() < _LARGEST
    moved = (after - before).where(compared, 0).norm(dim=1).nan_to_num(torch.inf)
    size = before.where(compared, 0).norm(dim=1)
    return (moved / size.maximum(size.median()).clamp(min=1e-30)).cpu()
