"""Parameters that are broadcast over the batch: position tables, scales, shifts, attention biases.

Autograd would sum their gradient over the examples. So the operand is expanded first, at no cost,
and tapped before that sum. This serves `weight * x` in any RMS norm as well as `x + positions`.
"""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.clipping.forward.param_use import Broadcast, Formula
from fsdp_dp.clipping.forward.provenance import Trace
from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.clipping.gradients.forms import Materialized, PerExampleGrads
from fsdp_dp.clipping.rules.registry import rule_for
from fsdp_dp.operations import named
from fsdp_dp.precision.dtypes import wide

_ELEMENTWISE = named(
    "add sub mul div pow maximum minimum lerp addcmul addcdiv where masked_fill __add__ __radd__ "
    "__sub__ __rsub__ __mul__ __rmul__ __truediv__ __pow__"
)


@rule_for(*_ELEMENTWISE)
def elementwise(context: RuleContext, op: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [operand for operand in (*args, *kwargs.values()) if isinstance(operand, Tensor)]
    shapes = [tensor.shape for tensor in tensors]
    # An operand of no dimensions has less say in the result's dtype before it expands.
    scalar = not all(shapes) and any(t.dim() == 0 and t.requires_grad for t in tensors)
    if len(tensors) < 2 or (scalar and (len(tensors) > 2 or len(args) > 2)):
        return NotImplemented
    shape = _common_shape(*shapes)
    if context.derivable:
        alone = sum(tensor.requires_grad for tensor in tensors) == 1
        if not (alone and _grows_to_the_batch(context, tensors, shape)):
            return NotImplemented
    operands = [_expand_and_tap(context, operand, shape) for operand in args]
    if kwargs:
        kwargs = {name: _expand_and_tap(context, value, shape) for name, value in kwargs.items()}
    result = op(*operands, **kwargs)
    return result.to(torch.result_type(*tensors)) if scalar else result


@rule_for(*named("add_ sub_ mul_ div_"))
def arithmetic_in_place(
    context: RuleContext, op: Any, target: Tensor, *args: Any, **kw: Any
) -> Any:
    if context.derivable or len(args) != 1:
        return NotImplemented
    return op(target, _expand_and_tap(context, args[0], target.shape), **kw)


@rule_for(*named("expand expand_as broadcast_to"))
def expand(context: RuleContext, op: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    shape = op(input.detach(), *args, **kwargs).shape
    return _expand_and_tap(context, input, shape).expand(shape)


@rule_for(Tensor.repeat)
def repeat(context: RuleContext, op: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    shape = op(tensor.to("meta"), *args, **kwargs).shape
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if any(before not in (1, after) for before, after in sizes):
        return NotImplemented
    expanded = _expand_and_tap(context, tensor, shape).expand(shape)
    return expanded.clone(memory_format=torch.contiguous_format)


@rule_for(F.scaled_dot_product_attention)
def attention(context: RuleContext, op: Any, *args: Any, **kwargs: Any) -> Any:
    mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
    if context.derivable or len(args) < 3 or mask is None:
        return NotImplemented
    scores = (*args[0].shape[:-1], args[1].shape[-2])
    mask = _expand_and_tap(context, mask, _common_shape(scores, mask.shape))
    if len(args) > 3:
        return op(*args[:3], mask, *args[4:], **kwargs)
    return op(*args, **kwargs | {"attn_mask": mask})


@rule_for(*named("prelu"))
def prelu(context: RuleContext, op: Any, input: Tensor, weight: Tensor) -> Any:
    if context.derivable or input.dim() < 2:
        return NotImplemented
    with context.intercepting():
        slopes = weight.to(input.dtype).reshape(-1, *[1] * (input.dim() - 2))
        return torch.where(input > 0, input, slopes * input)


def _grows_to_the_batch(context: RuleContext, tensors: list[Tensor], shape: torch.Size) -> bool:
    """Tell whether a constant with a row for each example, such as a mask, widens a parameter."""
    own = next(tensor.shape for tensor in tensors if tensor.requires_grad)
    examples = context.batch_shape.examples
    if examples == 1 or len(shape) < 2 or shape[0] % examples:
        return False
    return len(own) < len(shape) or own[0] == 1


@functools.lru_cache(256)
def _common_shape(*shapes: tuple[int, ...]) -> torch.Size:
    return torch.Size(np.broadcast_shapes(*shapes))


def _expand_and_tap(context: RuleContext, tensor: Any, shape: torch.Size) -> Any:
    """Return `tensor` expanded to `shape` and tapped if it is traced, else as it is."""
    trace = context.provenance.trace(tensor)
    if trace is None or (trace.is_lookup and tensor.shape == shape):
        return tensor
    key = "broadcast", len(shape)
    if (formula := trace.memo.get(key)) is None:
        formula = _formula(trace, len(shape))
        if trace.is_parameter:
            trace.memo[key] = formula
    # A parameter's last axis holds features, unless it is broadcast along that too.
    row_shape = shape[:-1] if trace.shape and trace.shape[-1] != 1 else shape
    output = (tensor if trace.is_lookup else tensor.detach()).expand(shape)
    return context.tap(output, formula, row_shape)


def _formula(trace: Trace, dimensions: int) -> Formula:
    padded = (1,) * (dimensions - len(trace.shape)) + trace.shape
    axes = frozenset(axis for axis, size in enumerate(padded) if size == 1)

    def emit(gradient: Tensor) -> PerExampleGrads:
        dtype = wide(gradient.dtype)
        summed = [axis + 1 for axis in axes if gradient.shape[axis + 1] > 1]
        values = gradient.sum(summed, dtype=dtype) if summed else gradient.to(dtype, copy=True)
        return trace.parts(Materialized(values))

    stacks_as = ("broadcast", trace.shape) if trace.is_parameter else None
    how = Broadcast(axes, trace.is_lookup, trace.is_view)
    return Formula("broadcast", trace.names, emit, stacks_as, how)
