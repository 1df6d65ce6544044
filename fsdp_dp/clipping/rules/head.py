"""A language model's head with its cross entropy. See Note [The head]."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fsdp_dp import torch_compat
from fsdp_dp.clipping.forward.param_use import Formula
from fsdp_dp.clipping.forward.rule_context import RuleContext
from fsdp_dp.clipping.gradients.forms import Factors, InStrips, Materialized, PerExampleGrads
from fsdp_dp.clipping.head.chunks import Head, Settings, attached, head_losses
from fsdp_dp.clipping.rules.registry import Affine, rule_for
from fsdp_dp.precision.dtypes import full_precision_products, wide, widen


@rule_for(head_losses)
def chunked_head(
    context: RuleContext,
    op: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    settings: Settings,
) -> Any:
    layer = Affine(context, hidden, weight, bias)
    if not layer.names or any(
        t is not None and t.requires_grad for t in (layer.weight, layer.bias)
    ):
        return NotImplemented
    head, hidden = Head(weight, bias, settings), hidden.to(settings.dtype)
    found, version = head.forward(hidden, targets, trained=True), torch_compat.version(head.weight)
    of_weight, of_bias = layer.traces

    def emit(gradient: Tensor, hidden: Tensor, *saved: Tensor) -> PerExampleGrads:
        tokens, axes = (len(gradient), -1), gradient.dim()
        gradient, hidden, *others = (
            t.reshape(*tokens, *t.shape[axes:]) for t in (widen(gradient), hidden, *saved)
        )
        part: Factors | InStrips
        if len(others) == 1:
            part = Factors((others[0] * gradient[..., None]).to(settings.dtype), hidden)
        elif torch_compat.version(head.weight) != version:
            raise RuntimeError(
                f"{layer.names[0]} was changed between the forward and its backward; run the "
                "backward before the optimizer's step"
            )
        else:
            strips = _Strips(head, gradient, hidden, *others)
            part = InStrips(strips, hidden, len(head.weight), head.strip_height(gradient.numel()))
            if of_weight and settings.gathered and not part.cheaper_materialized:
                strips.keep_weights()
        if of_bias:
            sums = [
                strip.whole().left.sum(1, dtype=wide(settings.dtype)) for _, strip in part.strips()
            ]
            yield from of_bias.parts(Materialized(torch.cat(sums, 1)))
        if of_weight:
            yield from of_weight.parts(part)

    saved = (targets, found.softmax) if found.by_logits is None else (found.by_logits,)
    # The tap lies on zeros, as the engine reads a use's precision off its output.
    formula, zeros = Formula("chunked head", layer.names, emit), hidden.new_zeros(targets.shape)
    tapped = context.tap(zeros, formula, targets.shape, hidden, *saved)
    return attached(found, hidden) + tapped, found.predictions


class _Strips:
    """Makes the logits' gradient for some words and examples, with the same bits each time.

    The bound rests on the sum seeing the values that the norm saw. A device whose products are not
    repeatable fails a checksum, which ends the job without a wait.
    """

    def __init__(self, head: Head, *tensors: Tensor) -> None:
        self._head, self._tensors = head, tensors
        self._checksums: dict[Hashable, Tensor] = {}

    def keep_weights(self) -> None:
        """Go on with a copy of them, which outlasts the backward."""
        self._head = head = copy.copy(self._head)
        head.weight = head.weight.clone()
        head.bias = None if head.bias is None else head.bias.clone()

    def __call__(self, words: slice, examples: slice) -> Tensor:
        with full_precision_products():
            strip = self._head.strip(words, *(tensor[examples] for tensor in self._tensors))
        bits = strip.view(torch.int16 if strip.element_size() == 2 else torch.int32)
        checksums = bits.sum(2, dtype=bits.dtype)
        key = words.start, words.stop, examples.start, examples.stop
        if (first := self._checksums.setdefault(key, checksums)) is not checksums:
            torch_compat.assert_on_device(
                (first == checksums).all(),
                "the head's logits came out otherwise the second time, so the norms do not hold; "
                "call torch.use_deterministic_algorithms(True)",
            )
        return strip
