"""The sums of `matmuls_portable` in tiles. Each comes in variants, among which `tuning` chooses."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from fsdp_dp.clipping.gradients import rounding
from fsdp_dp.kernels import Kernel


class Tile(NamedTuple):
    """What one program computes, and how many products it loads at a time."""

    height: int
    width: int
    depth: int
    warps: int

    @property
    def options(self) -> dict[str, Any]:
        sizes = {"HEIGHT": self.height, "WIDTH": self.width, "DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": 3}


GRAM_TILES = Tile(32, 32, 64, 4), Tile(64, 64, 64, 4), Tile(128, 128, 64, 8)
SUM_TILES = Tile(64, 64, 64, 4), Tile(128, 64, 32, 4), Tile(128, 128, 64, 8)
TERMS_TILE = 64
# Splitting the inner dimension aims at two programs for each processor of a large GPU.
_ENOUGH_PROGRAMS = 256


def gram_variants(rows: Tensor) -> list[Kernel]:
    variants: list[Kernel] = []
    for tile in GRAM_TILES:
        variants.append(functools.partial(gram, tile=tile, split=False))
        if _gram_splits(rows, tile, True) != _gram_splits(rows, tile, False):
            variants.append(functools.partial(gram, tile=tile, split=True))
    return variants


def norm_terms_variants(*_: Any) -> list[Kernel]:
    return [norm_terms]


def add_weighted_variants(out: Tensor, left: Tensor, right: Tensor, _: Tensor) -> list[Kernel]:
    variants: list[Kernel] = []
    for tile in SUM_TILES:
        variants.append(functools.partial(add_weighted, tile=tile, split=False))
        if _sum_splits(left, right, tile) > 1:
            variants.append(functools.partial(add_weighted, tile=tile, split=True))
    return variants


def gram(rows: Tensor, *, tile: Tile, split: bool) -> Tensor:
    """Compute the tiles up to the diagonal, and mirror them."""
    splits, part = _gram_splits(rows, tile, split), rounding.part_length(rows)
    span = _ceil(_ceil(rows.shape[2], part), splits) * part
    rows = _aligned(rows)
    examples, count, width = rows.shape
    out = rows.new_empty(splits, examples, count, count, dtype=torch.float32)
    grid = examples * _ceil(count, tile.height) ** 2, splits
    with torch.cuda.device_of(rows):
        _gram_kernel[grid](
            out, rows, examples, count, width, span, *rows.stride(), PART=part, **tile.options
        )
    return out.sum(0) if splits > 1 else out[0]


def norm_terms(
    first: Tensor, second: Tensor, bound: rounding.ErrorBound, shared: Tensor | None = None
) -> Tensor:
    """Read both Gram matrices once. They are contiguous, and so is `shared`."""
    examples, count, _ = first.shape
    tiles = _ceil(count, TERMS_TILE) ** 2
    out = first.new_empty(2, examples, tiles)
    u, v = (out, out) if shared is None else shared
    options = {"SHARED": shared is not None, "TILE": TERMS_TILE}
    with torch.cuda.device_of(first):
        _terms_kernel[(examples * tiles,)](out, first, second, u, v, count, *bound, **options)
    return out


def add_weighted(
    out: Tensor, left: Tensor, right: Tensor, weights: Tensor, *, tile: Tile, split: bool
) -> None:
    """Weigh each example's product, not its factors, which then need no rounding."""
    (examples, rows, p), d = left.shape, right.shape[2]
    splits = _sum_splits(left, right, tile) if split else 1
    # Each split has a sum of its own: atomic additions would round differently in every run.
    sums = out if splits == 1 else out.new_empty(splits, p, d)
    left, right, weights = _aligned(left), _aligned(right), weights.float().contiguous()
    sizes = examples, rows, p, d, left.shape[2], right.shape[2], sums.shape[1]
    strides = sums.stride(0), *left.stride(), *right.stride()
    grid = _ceil(p, tile.height) * _ceil(d, tile.width), splits
    with torch.cuda.device_of(left):
        _sum_kernel[grid](
            sums, left, right, weights, *sizes, *strides, ADD=splits == 1, **tile.options
        )
    if splits > 1:
        out.add_(sums.sum(0).view(out.shape))


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _gram_splits(rows: Tensor, tile: Tile, split: bool) -> int:
    parts = _ceil(rows.shape[2], rounding.part_length(rows))
    across = _ceil(rows.shape[1], tile.height)
    wanted = _ENOUGH_PROGRAMS // (len(rows) * across * (across + 1) // 2) if split else 1
    return max(_ceil(parts, rounding.SPAN), min(wanted, parts, rounding.MOST_SPLITS))


def _sum_splits(left: Tensor, right: Tensor, tile: Tile) -> int:
    tiles = _ceil(left.shape[2], tile.height) * _ceil(right.shape[2], tile.width)
    steps = len(left) * _ceil(left.shape[1], tile.depth)
    return max(1, min(_ENOUGH_PROGRAMS // tiles, steps // 2, rounding.MOST_SPLITS))


def _aligned(factor: Tensor) -> Tensor:
    """Pad rows with zeros to a multiple of 16, without which every element is loaded alone."""
    if factor.stride(2) != 1 or factor.shape[2] % 16 == 0:
        return factor
    return F.pad(factor, (0, -factor.shape[2] % 16))


@triton.jit(do_not_specialize=["examples"])
def _gram_kernel(
    out: tl.tensor, rows: tl.tensor,
    examples: tl.tensor, count: tl.tensor, width: tl.tensor, span: tl.tensor,
    rows_0: tl.tensor, rows_1: tl.tensor, rows_2: tl.tensor,
    PART: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    number, split, across = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.cdiv(count, HEIGHT)
    example, down, along = number // (across * across), number // across % across, number % across
    if along <= down:
        i, j = down * HEIGHT + tl.arange(0, HEIGHT), along * WIDTH + tl.arange(0, WIDTH)
        a = rows + example * rows_0 + i[:, None] * rows_1
        b = rows + example * rows_0 + j[None, :] * rows_1
        total, part = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
        for step in range(tl.cdiv(tl.minimum(span, width - split * span), DEPTH)):
            k = (split * span + step * DEPTH + tl.arange(0, DEPTH)).to(tl.int64)
            first = tl.load(a + k[None, :] * rows_2, (i < count)[:, None] & (k < width)[None, :], 0)
            second = tl.load(
                b + k[:, None] * rows_2, (j < count)[None, :] & (k < width)[:, None], 0
            )
            part = tl.dot(first, second, part)
            if (step + 1) % (PART // DEPTH) == 0:  # see Note [Rounding]
                total += part
                part = tl.zeros((HEIGHT, WIDTH), tl.float32)
        total += part
        matrix = out + (split * examples + example) * count * count
        inside = (i < count)[:, None] & (j < count)[None, :]
        tl.store(matrix + i[:, None] * count + j[None, :], total, inside)
        if along < down:
            tl.store(matrix + i[:, None] + j[None, :] * count, total, inside)


@triton.jit
def _terms_kernel(
    out: tl.tensor, first: tl.tensor, second: tl.tensor, u: tl.tensor, v: tl.tensor,
    count: tl.tensor,
    left: tl.tensor, right: tl.tensor, floor: tl.tensor, terms: tl.tensor, lengths: tl.tensor,
    sums: tl.tensor, SHARED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The six numbers after `count` are those of `rounding.ErrorBound`."""
    number, across = tl.program_id(0).to(tl.int64), tl.cdiv(count, TILE)
    example, down, along = number // (across * across), number // across % across, number % across
    i, j = down * TILE + tl.arange(0, TILE), along * TILE + tl.arange(0, TILE)
    first, second = first + example * count * count, second + example * count * count
    at, inside = i[:, None] * count + j[None, :], (i < count)[:, None] & (j < count)[None, :]
    a, b = tl.load(first + at, inside, 0), tl.load(second + at, inside, 0)
    x, y = (
        _row_errors(first, i, j, count, left, floor),
        _row_errors(second, i, j, count, right, floor),
    )
    magnitudes = terms * tl.abs(a * b) + lengths * x * y
    if SHARED:
        a -= _outer(u + example * count, i, j, count)
        b -= _outer(v + example * count, i, j, count)
    magnitudes += x * tl.abs(b) + y * tl.abs(a) + sums * tl.abs(a * b)
    tl.store(out + number, tl.sum(a * b))
    tl.store(out + tl.num_programs(0) + number, tl.sum(magnitudes))


@triton.jit
def _outer(vector: tl.tensor, i: tl.tensor, j: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(vector + i, i < count, 0)[:, None] * tl.load(vector + j, j < count, 0)[None, :]


@triton.jit
def _row_errors(
    gram: tl.tensor, i: tl.tensor, j: tl.tensor, count: tl.tensor,
    error: tl.tensor, floor: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return x_i x_j, and zero outside the matrix."""
    down = tl.sqrt(tl.load(gram + i * (count + 1), i < count, 0) * error + floor)
    along = tl.sqrt(tl.load(gram + j * (count + 1), j < count, 0) * error + floor)
    return tl.where(i < count, down, 0.0)[:, None] * tl.where(j < count, along, 0.0)[None, :]


@triton.jit(do_not_specialize=["examples", "rows"])
def _sum_kernel(
    out: tl.tensor, left: tl.tensor, right: tl.tensor, weights: tl.tensor,
    examples: tl.tensor, rows: tl.tensor, p: tl.tensor, d: tl.tensor,
    padded_p: tl.tensor, padded_d: tl.tensor, shard: tl.tensor, out_0: tl.tensor,
    left_0: tl.tensor, left_1: tl.tensor, left_2: tl.tensor,
    right_0: tl.tensor, right_1: tl.tensor, right_2: tl.tensor,
    ADD: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # Programs go down strips of eight tiles, so that those which run together share their loads.
    number, strip = tl.program_id(0).to(tl.int64), 8 * tl.cdiv(d, WIDTH)
    top = number // strip * 8
    tall = tl.minimum(tl.cdiv(p, HEIGHT) - top, 8)
    i = (top + number % strip % tall) * HEIGHT + tl.arange(0, HEIGHT)
    j = number % strip // tall * WIDTH + tl.arange(0, WIDTH)
    # One loop runs over all examples' rows, so that its loads keep ahead from one to the next.
    split, steps = tl.program_id(1), tl.cdiv(rows, DEPTH)
    share = tl.cdiv(examples * steps, tl.num_programs(1))
    end = tl.minimum((split + 1) * share, examples * steps)
    total, own = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(split * share, end):
        example = tl.cast(step // steps, tl.int64)
        k = (step % steps * DEPTH + tl.arange(0, DEPTH)).to(tl.int64)
        a = left + example * left_0 + i[:, None] * left_2 + k[None, :] * left_1
        b = right + example * right_0 + j[None, :] * right_2 + k[:, None] * right_1
        first = tl.load(a, (i < padded_p)[:, None] & (k < rows)[None, :], 0)
        second = tl.load(b, (j < padded_d)[None, :] & (k < rows)[:, None], 0)
        own = tl.dot(first, second, own)
        if ((step + 1) % steps == 0) | (step + 1 == end):
            weight = tl.load(weights + example)
            total += tl.where(weight != 0, weight * own, 0.0)  # 0 · NaN is NaN
            own = tl.zeros((HEIGHT, WIDTH), tl.float32)
    at = out + ((split + i // shard) * out_0 + i % shard * d)[:, None] + j[None, :]
    inside = (i < p)[:, None] & (j < d)[None, :]
    if ADD:
        total += tl.load(at, inside)
    tl.store(at, total, inside)
