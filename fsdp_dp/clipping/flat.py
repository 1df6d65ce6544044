"""Flat clipping: one bound on each example's gradient over all parameters together."""

import math
import warnings

import torch
from torch import Tensor

from fsdp_dp.clipping.gradients import ExampleGradients, Grams

# A squared norm whose terms are this many times its size keeps about four digits in fp32.
_MAX_CANCELLATION = 256
# A float64 product is off by about 1e-16 of its terms, and by a different amount each time.
# Counting this share of them into the norm keeps that error inside the bound.
_FLOAT64_SLACK = 1e-11


class ClippedSum:
    """The sum over examples of `scale` · gradient, each first shortened to at most `bound`.

    One example adds at most 1.001 · `bound`, whatever it holds. An example whose fp32 norm cannot
    be trusted, because its terms cancel or overflow, is taken out of the batched products and
    handled alone in float64. One whose gradient is not finite adds nothing.
    """

    def __init__(self, gradients: dict[str, ExampleGradients], bound: float, scale: float) -> None:
        self._gradients = gradients
        self._ordinary: Tensor | None = None  # the examples left in the batch, unless all are
        self._alone: dict[int, float] = {}
        if not gradients:
            return
        for gradient in gradients.values():
            gradient.settle()
        grams = Grams()
        measured = [gradient.squared_norms(grams) for gradient in gradients.values()]
        device = measured[0][0].device
        squares, magnitudes = (
            torch.stack([value.to(device) for value in column]).sum(0)
            for column in zip(*measured, strict=True)
        )
        self._weights = (bound / squares.sqrt()).clamp_(max=scale)
        trusted = (magnitudes / _MAX_CANCELLATION <= squares) & magnitudes.isfinite()
        doubtful = [i for i, ok in enumerate(trusted.tolist()) if not ok]  # waits for the device
        if doubtful:
            self._ordinary = trusted.nonzero().flatten().cpu()
            self._weights = self._weights[self._ordinary]
            self._weigh_alone(doubtful, bound, scale)

    def take(self, name: str) -> Tensor | None:
        """Return a parameter's part of the sum, or None if it is zero, and free its parts."""
        gradient = self._gradients.pop(name, None)
        if gradient is None:
            return None
        batched = gradient if self._ordinary is None else gradient.only(self._ordinary)
        total = batched.weighted_sum(self._weights)
        for example, weight in self._alone.items():
            total += gradient.form_one(example) * weight
        return total

    def _weigh_alone(self, examples: list[int], bound: float, scale: float) -> None:
        gradients = self._gradients.values()
        for example in examples:
            norm = math.hypot(*(float(g.form_one(example).norm()) for g in gradients))
            norm += _FLOAT64_SLACK * sum(g.size_of_terms(example) for g in gradients)
            if not math.isfinite(norm):
                warnings.warn(
                    "An example's gradient is not finite, so it adds nothing to the step. If this "
                    "holds for most examples, the model is learning nothing.",
                    stacklevel=2,
                )
            elif norm > 0:
                self._alone[example] = min(scale, bound / norm)
