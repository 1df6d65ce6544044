"""Convolutions in one to three dimensions, transposed ones too: linear layers over patches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.clipping.forward.param_use import Formula
from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.clipping.gradients.forms import (
    Deferred,
    Factors,
    Materialized,
    PerExampleGrad,
    PerExampleGrads,
)
from fsdp_dp.clipping.rules.registry import Affine, as_autocast_would, rule_for
from fsdp_dp.precision.dtypes import wide

_PLAIN = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)

# Patches repeat the image once per kernel element, so only so many values are unfolded at once.
_UNFOLDED_ON_CPU, _UNFOLDED_ON_GPU = 2**19, 2**27
_MANY_CHANNELS = 4


@dataclass(frozen=True)
class _Window:
    """How the kernel moves over the image."""

    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    padding: Sequence[tuple[int, int]]

    def patches(self, images: Tensor, positions: Sequence[int], channels_last: bool) -> Tensor:
        """Turn (B, n, channels, *size) into (B, n · positions, channels · kernel).

        With `channels_last` the columns are kernel · channels, which is far quicker to copy.
        """
        count, sides = len(positions), [side for pair in reversed(self.padding) for side in pair]
        rows, width = (
            images.shape[1] * math.prod(positions),
            images.shape[2] * math.prod(self.kernel),
        )
        if channels_last:
            images = F.pad(images.movedim(2, -1), [0, 0, *sides]).contiguous().movedim(-1, 2)
        else:
            images = F.pad(images, sides)
        for axis, length in enumerate(positions):
            span = self.dilation[axis] * (self.kernel[axis] - 1) + 1
            images = images.unfold(3 + axis, span, self.stride[axis]).narrow(3 + axis, 0, length)
            images = images[..., :: self.dilation[axis]]
        if channels_last:
            return images.movedim(2, -1).reshape(len(images), rows, width)
        spatial = range(3, 3 + count)
        images = images.permute(0, 2, *(axis + count for axis in spatial), 1, *spatial)
        return images.reshape(len(images), width, rows).mT


@rule_for(*_PLAIN, *_TRANSPOSED)
def convolution(
    context: RuleContext,
    op: Any,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    *rest: Any,
    **kw: Any,
) -> Any:
    layer = Affine(context, input, weight, bias)
    if not layer.names:
        return NotImplemented
    if input.dim() < weight.dim():  # one image with no batch axis
        return convolution(context, op, input[None], weight, bias, *rest, **kw)[0]
    input = as_autocast_would(input)
    output = op(input, layer.weight, layer.bias, *rest, **kw)

    transposed = op in _TRANSPOSED
    last = ("output_padding", "groups", "dilation") if transposed else ("dilation", "groups")
    options = dict(zip(("stride", "padding", *last), rest, strict=False)) | kw
    window, groups = _window(weight.shape[2:], options), options.get("groups", 1)
    kernel, shift = layer.traces

    def emit(gradient: Tensor, input: Tensor | None = None) -> PerExampleGrads:
        if kernel and input is not None:
            # A transposed convolution is the plain one with its input and output exchanged.
            points, images = (input, gradient) if transposed else (gradient, input)
            channels_last = groups == 1 and images.shape[2] >= _MANY_CHANNELS
            part = _weight_part(points, images, window, groups, channels_last)
            yield from kernel.parts(part, math.prod(window.kernel) if channels_last else 1)
        if shift:
            axes = [1, *range(3, gradient.dim())]
            yield from shift.parts(Materialized(gradient.sum(axes, dtype=wide(gradient.dtype))))

    saved = (input,) if kernel else ()
    return context.tap(output, Formula("convolution", layer.names, emit), output.shape[:1], *saved)


def _window(kernel: Sequence[int], options: dict[str, Any]) -> _Window:
    def per_axis(value: Any) -> list[int]:
        values = list(value) if isinstance(value, Sequence) else [value]
        return values * len(kernel) if len(values) == 1 else values

    dilation, padding = per_axis(options.get("dilation", 1)), options.get("padding", 0)
    if padding == "same":
        totals = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
        sides = [(total // 2, total - total // 2) for total in totals]
    else:
        sides = [(side, side) for side in per_axis(0 if padding == "valid" else padding)]
    if extra := max(per_axis(options.get("output_padding", 0))):
        sides = [(before, after + extra) for before, after in sides]
    return _Window(kernel, per_axis(options.get("stride", 1)), dilation, sides)


def _weight_part(
    points: Tensor, images: Tensor, window: _Window, groups: int, channels_last: bool
) -> PerExampleGrad:
    """Return Σ over positions of point ⊗ patch, for points (B, n, p, *positions)."""
    positions = points.shape[3:]
    left = points.transpose(1, 2).flatten(2)
    examples, p, rows = left.shape
    width = images.shape[2] * math.prod(window.kernel)
    at_once = (_UNFOLDED_ON_GPU if left.is_cuda else _UNFOLDED_ON_CPU) // (rows * width)

    def make(some: slice | Tensor) -> Factors:
        return Factors(left[some].mT, window.patches(images[some], positions, channels_last))

    product = Deferred(make, (examples, rows, p, width), left.dtype, at_once)
    if groups == 1:
        return product
    d = width // groups
    materialized = left.new_empty(examples, p, d, dtype=wide(left.dtype))
    for some, factors in product.runs():
        first, second = (f.unflatten(2, (groups, -1)) for f in (factors.left, factors.right))
        each = Factors(first.transpose(1, 2).flatten(0, 1), second.transpose(1, 2).flatten(0, 1))
        materialized[some or slice(None)] = each.form().view(-1, p, d)
    return Materialized(materialized)
