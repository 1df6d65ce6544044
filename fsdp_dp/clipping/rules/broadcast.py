"""Parameters that are broadcast over the batch: position tables, scales and shifts.

Autograd would sum their gradient over the examples. So the operand is expanded first, at no cost,
and tapped before that sum. This serves `weight * x` in any RMS norm as well as `x + positions`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsdp_dp.clipping.rules.registry import Recorder, rule_for
from fsdp_dp.clipping.use import Parts, Use
from fsdp_dp.precision.dtypes import wide

_NAMES = ("add", "sub", "mul", "div")
_OPERATORS = ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__", "__truediv__")


@rule_for(*(getattr(torch, n) for n in _NAMES), *(getattr(Tensor, n) for n in _NAMES + _OPERATORS))
def arithmetic(capture: Recorder, op: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or not all(isinstance(operand, Tensor) for operand in args):
        return NotImplemented
    first, second = (capture.origins.of(operand) for operand in args)
    if first and second and first.source is second.source:
        return NotImplemented  # the result is still a function of that source alone
    if any(operand.dim() == 0 and not operand.requires_grad for operand in args):
        return NotImplemented  # likewise
    shape = torch.Size(np.broadcast_shapes(args[0].shape, args[1].shape))  # torch's is slow
    dtype = torch.result_type(*args)  # an operand of no dimensions has less say before it expands
    result = op(*(_spread(capture, operand, shape) for operand in args), **kwargs)
    return result.to(dtype) if any(operand.dim() == 0 for operand in args) else result


@rule_for(*(getattr(Tensor, f"{name}_") for name in _NAMES))
def arithmetic_in_place(capture: Recorder, op: Any, target: Tensor, *args: Any, **kw: Any) -> Any:
    if len(args) != 1:
        return NotImplemented
    return op(target, _spread(capture, args[0], target.shape), **kw)


@rule_for(Tensor.expand, Tensor.expand_as, Tensor.broadcast_to, torch.broadcast_to)
def expand(capture: Recorder, op: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if capture.origins.of(tensor) is None:
        return NotImplemented
    shape = op(tensor.detach(), *args, **kwargs).shape
    return _spread(capture, tensor, shape).expand(shape)


@rule_for(Tensor.repeat)
def repeat(capture: Recorder, op: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    shape = op(tensor.to("meta"), *args, **kwargs).shape
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if any(before not in (1, after) for before, after in sizes):
        return NotImplemented
    return _spread(capture, tensor, shape).expand(shape).clone()


def _spread(capture: Recorder, tensor: Any, shape: torch.Size) -> Any:
    """Return `tensor` expanded to `shape` and tapped if it has an origin, else as it is."""
    origins = capture.origins
    origin = origins.of(tensor)
    if origin is None or (origin.source.is_lookup and tensor.shape == shape):
        return tensor
    source, own_shape = origin.source, tensor.shape
    padded = (1,) * (len(shape) - len(own_shape)) + own_shape
    axes = frozenset(axis for axis, size in enumerate(padded) if size == 1)

    def emit(gradient: Tensor) -> Parts:
        if summed := [axis + 1 for axis in axes if gradient.shape[axis + 1] > 1]:
            gradient = gradient.sum(summed, dtype=wide(gradient.dtype))
        gradient = gradient.reshape(len(gradient), *own_shape)
        yield source.name, source.to_part(origins.pull_back(tensor, origin, gradient))

    # A parameter's last axis holds features, unless it is broadcast along that too.
    row_shape = shape if len(shape) - 1 in axes else shape[:-1]
    use = Use("broadcast", (source.name,), row_shape, emit, axes, defers=source.is_lookup)
    return capture.tap((tensor if source.is_lookup else tensor.detach()).expand(shape), use)
