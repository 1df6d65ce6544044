"""The sums of `matmuls` on torch's own operators. See Note [Rounding] for what they must keep."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from fsdp_dp.clipping.gradients import rounding
from fsdp_dp.precision.dtypes import widen

# A strip of fewer rows than this leaves the blocks of a product mostly empty.
_FEW_ROWS = 32
# The most elements in a temporary that could be cut smaller.
_SCRATCH = 2**25
# So many columns of a factor are in float64 at a time.
_FLOAT64_COLUMNS = 2048


def wide_bmm(first: Tensor, second: Tensor) -> Tensor:
    """Multiply batches of matrices with no rounding to half precision."""
    if rounding.truncates(first, second):
        return torch.bmm(first, second, out_dtype=torch.float32)
    return torch.bmm(widen(first), widen(second))


def gram(rows: Tensor) -> Tensor:
    """Return the Gram matrices in fp32, from inner products that are cut into parts and spans."""
    part = rounding.part_length(rows)
    if rounding.on_host(rows):
        return _gram_by_strips(widen(rows), part, torch.float32)
    if rows.shape[2] <= part:
        return wide_bmm(rows, rows.mT)
    at_once = part * max(1, _SCRATCH // max(1, len(rows) * rows.shape[1] ** 2))
    return _total(
        _total(_gram_of_parts(some, part) for some in span.split(at_once, 2))
        for span in rows.split(part * rounding.SPAN, 2)
    )


def float64_gram(rows: Tensor) -> Tensor:
    if rows.shape[2] > _FLOAT64_COLUMNS or rows.shape[1] >= 3 * _FEW_ROWS:
        return _gram_by_strips(rows, _FLOAT64_COLUMNS, torch.float64)
    rows = rows.double()
    return torch.bmm(rows, rows.mT)


def norm_terms(
    first: Tensor,
    second: Tensor,
    bound: rounding.ErrorBound,
    shared: Tensor | None = None,
    frobenius: tuple[float, float] | None = None,
) -> Tensor:
    """Return `matmuls.norm_terms`, given the Gram matrices of the left and the right factor.

    With `shared`, which holds u and v, (2, B, 1, T), return only the terms of L' and R'.
    With each factor's `rounding.frobenius_error`, take the lesser of the two bounds for each.
    """
    diagonals = first.diagonal(0, 1, 2)[..., None], second.diagonal(0, 1, 2)[..., None]
    x = (diagonals[0] * bound.left).add_(bound.floor).sqrt_()
    y = (diagonals[1] * bound.right).add_(bound.floor).sqrt_()
    terms = first * second
    if shared is None:
        squares = terms.sum((1, 2), keepdim=True)
        magnitudes = terms.abs_().sum((1, 2), keepdim=True).mul_(bound.terms + bound.sums)
    else:
        magnitudes = terms.abs_().sum((1, 2), keepdim=True).mul_(bound.terms)
        u, v = shared
        first, second = first.addcmul(u.mT, u, value=-1), second.addcmul(v.mT, v, value=-1)
        squares = torch.mul(first, second, out=terms).sum((1, 2), keepdim=True)
        magnitudes.add_(terms.abs_().sum((1, 2), keepdim=True), alpha=bound.sums)
    of_left = x.mT.bmm(torch.abs(second, out=terms)).bmm(x)
    of_right = y.mT.bmm(torch.abs(first, out=terms)).bmm(y)
    if frobenius is not None:
        up, down = (y / x).sqrt_(), (x / y).sqrt_()  # give both factors' rows equal lengths
        size = _frobenius_norm(torch.mul(first, up, out=terms).mul_(up.mT))
        size *= _frobenius_norm(torch.mul(second, down, out=terms).mul_(down.mT))
        underflow = torch.add(*diagonals).sum(1, keepdim=True) * (bound.floor * first.shape[1])
        of_left = of_left.fmin(underflow.add(size, alpha=frobenius[0]))
        of_right = of_right.fmin(underflow.add(size, alpha=frobenius[1]))
    lengths = x.mT.bmm(y)
    magnitudes.add_(of_left).add_(of_right).addcmul_(lengths, lengths, value=bound.lengths)
    return torch.stack([squares, magnitudes])[..., 0]


def rough_norm_terms(first: Tensor, second: Tensor, bound: tuple[float, float]) -> Tensor:
    """Return `norm_terms` with a looser bound, in a quarter of the passes over the matrices."""
    sizes = _frobenius_norm(first).add_(bound[1]) * _frobenius_norm(second).add_(bound[1])
    return torch.stack([(first * second).sum((1, 2), keepdim=True), sizes.mul_(bound[0])])[..., 0]


def shared_directions(
    left: Tensor, right: Tensor, first: Tensor, second: Tensor
) -> tuple[Tensor, Tensor]:
    """Return u and v, (2, B, 1, T), and then Σ |u_t| |r_t| and Σ |v_t| |l_t|, (2, B, 1).

    A factor's shared direction is the sum of its rows, each times the length of the other factor's
    row, so that padding has no say. The norm is right for any u and v.
    """
    diagonals = torch.stack([second.diagonal(0, 1, 2), first.diagonal(0, 1, 2)])
    weights = rounding.row_lengths(left, right, diagonals)[:, :, None]
    along = torch.stack([weights[0].bmm(first), weights[1].bmm(second)])
    along *= (along * weights).sum(3, keepdim=True).rsqrt_()
    shared = along.to(left.dtype).nan_to_num_(0, 0, 0)
    return shared, torch.linalg.vector_norm(shared * weights, 1, 3)


def shared_terms(left: Tensor, right: Tensor, shared: Tensor, sizes: Tensor) -> Tensor:
    """Return (2, B, 3): |Σ u_t r_t|², |Σ v_t l_t|² and -(u · v)², and their magnitudes."""
    count, part = left.shape[1], rounding.part_length(left)
    # Each part of the rows has an accumulator of its own.
    numbers = torch.arange(count, device=left.device).floor_divide_(part)
    u, v = shared * (numbers == numbers[::part, None])
    combinations = wide_bmm(u, right).sum(1), wide_bmm(v, left).sum(1)
    squares = torch.stack([vector.square_().sum(1, keepdim=True) for vector in combinations])
    of_squares, of_sizes = rounding.combination_error_bound(left)
    magnitudes = (squares * of_squares).addcmul_(sizes, sizes, value=of_sizes)
    both = shared.double().prod(0).sum(2).square_().float()
    columns = [*squares, -both, *magnitudes, both * rounding.ROUNDED_MAGNITUDE]
    return torch.cat(columns, 1).unflatten(1, (2, 3)).transpose(0, 1)


def float64_norm_terms(first: Tensor, second: Tensor, bound: tuple[float, float]) -> Tensor:
    """Return `matmuls.norm_terms` in float64, given Gram matrices in float64."""
    terms, traces = first * second, first.diagonal(0, 1, 2) + second.diagonal(0, 1, 2)
    magnitudes = traces.mul_(bound[1]).add_(torch.linalg.vector_norm(terms, 1, 2), alpha=bound[0])
    return torch.stack([terms.sum(2), magnitudes])


def add_weighted(out: Tensor, left: Tensor, right: Tensor, weights: Tensor) -> None:
    each = weights.view(-1, 1, 1)
    left, right = _without_unweighted(left, right, each)
    weigh_right = right.shape[2] < left.shape[2]
    if out.dtype != torch.float32 or not _takes_two_products(left, right, weights):
        left, right = (left, right * each) if weigh_right else (left * each, right)
        _add_product(out, widen(left).flatten(0, 1), widen(right).flatten(0, 1))
    elif weigh_right:
        high, excess = _in_two_halves(right, each)
        _add_difference(out, (left, high), (left, excess))
    else:
        high, excess = _in_two_halves(left, each)
        _add_difference(out, (high, right), (excess, right))


def weighted_sums(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    def by_layer(factor: Tensor) -> Tensor:
        return factor.reshape(len(weights), -1, factor.shape[2])

    each = weights.reshape(-1, 1, 1)
    if _takes_two_products(left, right, weights):
        high, excess = _in_two_halves(left, each)
        right = by_layer(right)
        return wide_bmm(by_layer(high).mT, right).sub_(wide_bmm(by_layer(excess).mT, right))
    first, second = by_layer(widen(left * each)), by_layer(widen(right))
    if first.dtype != second.dtype:
        first, second = first.double(), second.double()
    return torch.bmm(first.mT, second)


def _total(parts: Iterable[Tensor]) -> Tensor:
    return functools.reduce(Tensor.add_, parts)


def _frobenius_norm(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=2).norm(dim=1).view(-1, 1, 1)


def _gram_of_parts(rows: Tensor, part: int) -> Tensor:
    """Return the Gram matrices, with one batched product for all parts."""
    if rows.shape[2] <= part:
        return wide_bmm(rows, rows.mT)
    if rows.shape[2] % part:
        rows = F.pad(rows, (0, -rows.shape[2] % part))
    parts = rows.unflatten(2, (-1, part)).transpose(1, 2)
    batch = parts.flatten(0, 1)
    return wide_bmm(batch, batch.mT).unflatten(0, parts.shape[:2]).sum(1)


def _gram_by_strips(rows: Tensor, part: int, dtype: torch.dtype) -> Tensor:
    """Return the Gram matrices. They are symmetric, so four strips do 5/8 of the arithmetic."""

    def strip_of(columns: Tensor, top: int, end: int) -> Tensor:
        columns = columns[:, :end].to(dtype)
        return torch.bmm(columns[:, top:], columns.mT)

    def strip(top: int, end: int) -> Tensor:
        return _total(
            _total(strip_of(columns, top, end) for columns in span.split(part, 2))
            for span in rows.split(part * rounding.SPAN, 2)
        )

    count = rows.shape[1]
    if count < 3 * _FEW_ROWS:
        return strip(0, count)
    whole, height = rows.new_empty(len(rows), count, count, dtype=dtype), -(-count // 4)
    for top in range(0, count, height):
        end = top + height
        whole[:, top:end, :end] = found = strip(top, end)
        whole[:, :top, top:end] = found[:, :, :top].mT
    return whole


def _without_unweighted(left: Tensor, right: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factors with zeros for the examples of weight 0, as 0 · NaN is NaN."""
    if rounding.worth_a_look(left, right) and weights.all():
        return left, right
    unweighted = weights == 0
    return left.masked_fill(unweighted, 0), right.masked_fill(unweighted, 0)


def _takes_two_products(left: Tensor, right: Tensor, weights: Tensor) -> bool:
    """Tell whether to stay in bf16. A weighted factor would underflow in fp16."""
    in_bf16 = left.dtype == right.dtype == torch.bfloat16 and weights.dtype == torch.float32
    return in_bf16 and rounding.on_gpu(left)


def _in_two_halves(factor: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return factor · weights as the difference of two bf16 tensors.

    One alone would undo any cancellation between an example's rows that its norm counted on.
    """
    high = torch.mul(factor, weights, out=torch.empty_like(factor))
    return high, torch.addcmul(high, factor, weights, value=-1, out=torch.empty_like(factor))


def _add_difference(out: Tensor, plus: tuple[Tensor, Tensor], minus: tuple[Tensor, Tensor]) -> None:
    """Add the product of one pair of bf16 factors to `out`, and subtract that of another."""
    count, height, d = out.shape
    pairs = [(left.flatten(0, 1).T, right.flatten(0, 1)) for left, right in (plus, minus)]
    at_once = max(1, _SCRATCH // max(1, height * d))
    for first in range(0, count, at_once):
        shards = out[first : first + at_once]
        rows = slice(first * height, (first + len(shards)) * height)
        in_place = len(shards) == 1
        total = shards[0] if in_place else out.new_zeros(len(shards) * height, d)
        for sign, (left, right) in zip((1, -1), pairs, strict=True):
            torch.addmm(total, left[rows], right, out_dtype=torch.float32, alpha=sign, out=total)
        if not in_place:
            shards.add_(total.view(shards.shape))


def _add_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype != right.dtype:
        left, right = left.double(), right.double()
    count, height, _ = out.shape
    if out.dtype != left.dtype or (count > 1 and height < 2 * _FEW_ROWS):
        out.add_((left.T @ right).view(out.shape))
    elif count == 1:
        out[0].addmm_(left.T, right)
    else:
        out.baddbmm_(left.T.unflatten(0, (count, height)), right.expand(count, -1, -1))
