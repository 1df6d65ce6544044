"""Measures how far an example's output has moved between two runs."""

import torch
from torch import Tensor

from fsdp_dp.precision.dtypes import wide

_AT_ONCE = 2**18  # elements that are compared in fp32


def relative_change(before: Tensor, after: Tensor) -> float:
    """Return how far one example's output has moved, or 0 if it held a NaN."""
    before, after, sums = before.flatten(), after.flatten(), []
    for old, new in zip(before.split(_AT_ONCE), after.split(_AT_ONCE), strict=True):
        old, new = old.to(wide(old.dtype)), new.to(wide(new.dtype))
        sound = old.abs() < 1e15  # neither NaN nor a stand-in for minus infinity
        moved, size = (t.where(sound, 0).norm() for t in (new - old, old))
        sums.append(torch.stack([moved, size, old.isnan().any().to(size)]))
    moved, size, nans = torch.stack(sums).double().norm(dim=0)
    return 0.0 if nans else float((moved / size.clamp(min=1e-20)).nan_to_num(torch.inf))
