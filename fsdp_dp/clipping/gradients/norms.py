"""Per-example norms over groups of parameters, and the weighted sums that they allow."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fsdp_dp.clipping.gradients import rounding
from fsdp_dp.clipping.gradients.forms import in_order
from fsdp_dp.clipping.gradients.matmuls import Grams
from fsdp_dp.clipping.gradients.per_parameter import ExampleGradients, Squares
from fsdp_dp.clipping.gradients.stacks import Collected, Stack
from fsdp_dp.parallel.buckets import BucketWriter
from fsdp_dp.parallel.grad_slot import GradSlot
from fsdp_dp.precision.dtypes import full_precision_products
from fsdp_dp.transfers import to_device

# A float64 product is off by about 1e-16 of its terms, and by a different amount each time.
# Counting this share of them into the norm keeps that error inside the bound.
_FLOAT64_SLACK = 1e-11


class ExampleNorms:
    """Gradients with their `norms`, (groups, B) in float64. Call `set_clip_factors`, then `add_to`.

    To each group an example adds at most 1.001 · factor · norm, whatever it holds, if its norms are
    `trusted` or were refined. They are not trusted where their terms cancel, overflow or underflow
    in fp32, unless they are surely `negligible`. Only `refine` waits for the device.

    `half` says whether the model computes in half precision. See `rounding.allowance`.
    """

    def __init__(
        self,
        collected: Collected,
        groups: Sequence[Sequence[str]],
        examples: int,
        device: torch.device,
        negligible: float,
        half: bool,
    ) -> None:
        self._gradients, self._stacks = collected
        self._groups, self._device, self._dtype = len(groups), device, torch.float32
        self._group_of = {name: number for number, names in enumerate(groups) for name in names}
        with full_precision_products():
            self.sums = self._measure(examples)  # as `rounding` takes them
        self._allowance = rounding.allowance(half, self.sums)
        self.norms, trusted = rounding.judged(self.sums, negligible, self._allowance)
        self.trusted = trusted.all(0)
        self._factors = self.norms
        self._alone: dict[int, list[float]] = {}  # their norms, and later their clip factors
        self._summed: dict[str, Tensor] = {}  # flat, from stacks

    def methods(self) -> dict[str, str]:
        found = {name: gradient.method for name, gradient in self._gradients.items()}
        for stack in self._stacks:
            found.update(dict.fromkeys(stack.names, stack.method))
        return found

    def refine(self) -> dict[int, bool]:
        """Take each example that is not trusted out of the batched products, into float64.

        Return for each whether it is finite. If not, its norm is infinite and it adds nothing.
        """
        doubtful = [example for example, ok in enumerate(self.trusted.tolist()) if not ok]
        if not doubtful:
            return {}
        while self._stacks:
            self._gradients.update(self._stacks.pop().unstacked())
        pieces = self._pieces_by_group()
        for example in doubtful:
            norms = [_norm_alone(pieces.get(group, []), example) for group in range(self._groups)]
            norms = [norm * self._allowance for norm in norms]
            self._alone[example], self.norms[:, example] = norms, self.norms.new_tensor(norms)
        return {example: math.inf not in norms for example, norms in self._alone.items()}

    def set_clip_factors(self, factors: Tensor, writer: BucketWriter) -> None:
        """Take each example's factor in each group, (groups, B). At 0 it is skipped."""
        for example, norms in self._alone.items():
            pairs = zip(factors[:, example].tolist(), norms, strict=True)
            self._alone[example] = [factor if norm < math.inf else 0.0 for factor, norm in pairs]
        factors = factors.where(self.trusted, 0) if self._alone else factors
        self._factors = factors.to(self._dtype)
        with full_precision_products():
            while self._stacks:
                stack = self._stacks.pop()
                if stack.sums_at_once(writer.travels):
                    sums = stack.weighted(self._factors_of(stack))
                    self._summed.update(zip(stack.names, sums, strict=True))
                else:
                    self._gradients.update(stack.unstacked())

    def add_to(self, names: Iterable[str], writer: BucketWriter) -> None:
        """Add these parameters' weighted sums to their slots, and free their gradients."""
        summed = {}
        with full_precision_products():
            for name in names:
                if name in self._summed:
                    summed[name] = self._summed.pop(name)
                elif name in self._gradients:
                    self._add_parameter(name, writer.slot(name))
        writer.add_all(summed)

    def _measure(self, examples: int) -> Tensor:
        """Return (2, groups, B): the squared norms, and the magnitudes of their terms."""
        for gradient in self._gradients.values():
            gradient.settle()
        grams, found, groups = Grams(), [], []
        for group, pieces in self._pieces_by_group().items():
            squares = Squares(self._device)
            for piece in pieces:
                piece.measure(squares, grams)
            found.append(squares.total()[:, None])
            groups.append(group)
        for stack in self._stacks:
            found.append(stack.measure(grams, self._device))
            groups += map(self._group_of.__getitem__, stack.names)
        if not found:
            return torch.zeros(2, self._groups, examples, dtype=torch.float64, device=self._device)
        sums = torch.cat(found, 1)
        self._dtype, sums = sums.dtype, sums.double()  # Note [Rounding] allows for two sums in fp32
        if self._groups == 1:
            return sums.sum(1, keepdim=True)
        index = to_device(groups, torch.int64, self._device)
        return sums.new_zeros(2, self._groups, examples).index_add_(1, index, sums)

    def _pieces_by_group(self) -> dict[int, list[ExampleGradients]]:
        pieces: dict[int, list[ExampleGradients]] = {}
        for name, gradient in self._gradients.items():
            pieces.setdefault(self._group_of[name], []).extend(gradient.pieces.values())
        return pieces

    def _factors_of(self, stack: Stack) -> Tensor:
        if self._groups == 1:
            return self._factors.expand(len(stack.names), -1)
        groups = [self._group_of[name] for name in stack.names]
        return self._factors.index_select(0, to_device(groups, torch.int64, self._device))

    def _add_parameter(self, name: str, slot: GradSlot) -> None:
        group = self._group_of[name]
        for target, piece in self._gradients.pop(name).pieces.items():
            if target.interleaved == 1:
                self._add_piece(piece, group, slot, target.start)
                continue
            total = slot.blank(target.shape)
            self._add_piece(piece, group, GradSlot(total.view(1, -1)), 0)
            slot.add(target.start, in_order(total, target.interleaved))

    def _add_piece(self, piece: ExampleGradients, group: int, slot: GradSlot, start: int) -> None:
        piece.add_weighted(self._factors[group], slot, start)
        for example, factors in self._alone.items():
            if factors[group]:
                for offset, strip, _ in piece.in_float64(example):
                    slot.add(start + offset, strip.mul_(factors[group]))


def _norm_alone(pieces: list[ExampleGradients], example: int) -> float:
    norm = terms = 0.0
    for piece in reversed(pieces):  # an overflow reaches the end of the backward
        sizes = []
        for _, strip, size_of_terms in piece.in_float64(example):
            norm = math.hypot(norm, float(strip.norm()))
            sizes.append(size_of_terms)
            if not math.isfinite(norm):
                return math.inf
        terms += math.hypot(*sizes)
    return norm + _FLOAT64_SLACK * terms
