"""Fingerprints of weights that a checkpoint does not load, to tell that they are the same.

One is a sum of a hash of each element and its index, so it is taken on the device, shard by shard,
and is equal in any layout. It guards against mistakes, and is not cryptographic.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

Parts = dict[tuple[str, int], int]  # by the tensor's name and the part's first element

_AT_ONCE = 2**22  # elements
_BY_INDEX, _BY_VALUE, _MIXING = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85


def of_own_parts(tensors: Mapping[str, tuple[Tensor, int]]) -> Parts:
    """Return the sums for this rank's part of each tensor, which starts at the given element."""
    return {(name, start): _sum(tensor, start) for name, (tensor, start) in tensors.items()}


def joined(of_each_rank: Iterable[Parts]) -> dict[str, int]:
    """Return each tensor's fingerprint. A part that several ranks hold counts once."""
    totals: dict[str, int] = {}
    for (name, _), value in {key: v for parts in of_each_rank for key, v in parts.items()}.items():
        totals[name] = (totals.get(name, 0) + value) % 2**64
    return totals


def _sum(tensor: Tensor, start: int) -> int:
    tensor = tensor.detach()
    values = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).reshape(-1)
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for first in range(0, len(values), _AT_ONCE):
        own = values[first : first + _AT_ONCE]
        bits = own.float().view(torch.int32) if own.is_floating_point() else own
        places = torch.arange(start + first + 1, start + first + 1 + len(own), device=own.device)
        mixed = places.mul_(_BY_INDEX).add_(bits.long() * _BY_VALUE)
        total += mixed.bitwise_xor_(mixed >> 32).mul_(_MIXING).sum()
    return int(total)
