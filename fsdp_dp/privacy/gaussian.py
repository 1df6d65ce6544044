"""Turns a keystream into standard normal values, on the CPU.

Note [Noise format]
Values come in tiles of 2 · PAIRS. Tile t takes the 3 · PAIRS little-endian 32-bit words that start
at block t · TILE_BLOCKS of the keystream, as three rows: high, low and angle. For column j,

    u = (high mod 2³¹ + (low mod 2³¹ + ½) / 2³¹) / 2³¹      r = √(−2 ln u)
    θ = angle · π / 2³¹, with angle read as a signed number

and Box–Muller gives value j as r cos θ and value PAIRS + j as r sin θ. The second word in u carries
the tails out to 9.3 standard deviations. One word would cut them at 6.7, and a shift past that edge
reveals an example with a probability near the usual δ. Seeded runs depend on this format.
"""

import math

import torch
from torch import Tensor

from fsdp_dp.privacy.keys import BLOCK_BYTES, Key

PAIRS = 512
TILE = 2 * PAIRS
TILE_BLOCKS = 3 * PAIRS * 4 // BLOCK_BYTES

_TILES_AT_ONCE = 64  # the working set stays in a core's cache
_ZEROS = memoryview(bytes(_TILES_AT_ONCE * TILE_BLOCKS * BLOCK_BYTES))


def add_gaussian_(values: Tensor, std: float, key: Key, counter: int, start: int) -> None:
    """Add `std` times elements `start` onwards of stream `counter` to the flat `values`."""
    end = start + len(values)
    first, last = start // TILE, math.ceil(end / TILE)
    stream = key.stream(counter, first * TILE_BLOCKS)
    buffer = torch.empty(
        min(_TILES_AT_ONCE, last - first), 3, PAIRS, dtype=torch.int32, device="cpu"
    )
    for tile in range(first, last, _TILES_AT_ONCE):
        words = buffer[: last - tile]
        raw = words.numpy().data.cast("B")
        stream.update_into(_ZEROS[: len(raw)], raw)
        normal = box_muller(words).view(-1)
        base = tile * TILE
        low, high = max(start, base), min(end, base + len(normal))
        part = normal[low - base : high - base].to(values.device)
        values[low - start : high - start].add_(part, alpha=std)


def box_muller(words: Tensor) -> Tensor:
    """Map words (tiles, 3, PAIRS), which it overwrites, to values (tiles, 2, PAIRS)."""
    words[:, :2].bitwise_and_(2**31 - 1)
    high, low, angle = words.float().unbind(1)
    uniform = high.add_(low.add_(0.5), alpha=2.0**-31).mul_(2.0**-31)
    radius = uniform.log().mul_(-2).sqrt_()
    theta = angle * (math.pi / 2**31)
    return torch.stack([theta.cos().mul_(radius), theta.sin_().mul_(radius)], dim=1)
