"""Each token's cross entropy and its gradients, a chunk at a time. See Note [The head].

V is the size of the vocabulary, and d the width of the head's input.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from fsdp_dp.precision.dtypes import wide, widen

# Logits in a chunk of tokens. A CPU's products are fast from a few hundred rows on.
_CHUNK_ON_CPU, _CHUNK_ON_DEVICE = 2**25, 2**27
# A strip takes this share of a chunk: on a CPU what its cache holds, else what spares launches.
_STRIP_ON_CPU, _STRIP_ON_DEVICE = 1 / 8, 1 / 2
_ALIGNED = 64
# Most probabilities of a large vocabulary would be subnormal in fp16.
_FP16_SCALE = 256.0

Step = Callable[[Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Settings:
    dtype: torch.dtype  # of the head's product
    steps: tuple[Step, ...]  # that follow it, such as a soft cap. Each works on each logit alone.
    smoothing: float
    chunk_size: int | None
    predicts: bool
    gathered: bool  # whether the weight's memory is freed when the backward ends


class Tokens(NamedTuple):
    """What the forward finds. Each tensor starts with the targets' axes."""

    losses: Tensor
    predictions: Tensor | None
    by_hidden: Tensor | None  # (..., d): each loss's gradient
    softmax: Tensor  # (..., 3): the largest logit, 1 / Σ exp(logit - that), the target's gradient
    by_logits: Tensor | None  # (..., V), if that fits in one chunk


class Head:
    """A linear layer's detached weight and bias, in the dtype of its product."""

    def __init__(self, weight: Tensor, bias: Tensor | None, settings: Settings) -> None:
        self.weight, self.settings = weight.detach().to(settings.dtype), settings
        self.bias = None if bias is None else bias.detach().to(settings.dtype)
        self._chunk = settings.chunk_size or default_chunk(weight.device)

    def strip_height(self, tokens: int) -> int:
        """Return how many words of the vocabulary make a strip."""
        share = _STRIP_ON_CPU if self.weight.is_cpu else _STRIP_ON_DEVICE
        height = max(int(self._chunk * share) // max(tokens, 1), 1)
        return height - height % _ALIGNED if height > _ALIGNED else height

    def forward(self, hidden: Tensor, targets: Tensor, trained: bool) -> Tokens:
        """Take the losses. Only a head that is `trained` has a use for the logits' gradient."""
        onward = torch.is_grad_enabled() and hidden.requires_grad
        rows, at_once = hidden.detach().flatten(0, -2), max(self._chunk // len(self.weight), 1)
        keep = trained and len(rows) <= at_once
        pairs = zip(rows.split(at_once), targets.reshape(-1, 1).split(at_once), strict=True)
        # A CPU takes as long to map new memory as to fill it, so the chunks share theirs.
        space = rows.new_empty(min(at_once, len(rows)), len(self.weight))
        with torch.autocast(hidden.device.type, enabled=False):
            chunks = [self._chunk_of(*pair, space, onward, keep) for pair in pairs]
        joined: list[Any] = [_joined(own, targets.shape) for own in zip(*chunks, strict=True)]
        return Tokens(*joined)

    def strip(
        self, words: slice, gradient: Tensor, hidden: Tensor, targets: Tensor, softmax: Tensor
    ) -> Tensor:
        """Return the gradient by the logits of these `words`, given that by each token's loss."""
        with torch.autocast(hidden.device.type, enabled=False):
            bias = None if self.bias is None else self.bias[words]
            values, slopes = self._after_steps(F.linear(hidden, self.weight[words], bias), True)
        gradient, (largest, inverse, at_target) = gradient[..., None], softmax.split(1, -1)
        largest = largest.masked_fill(inverse == 0, torch.inf)  # zeros that fill up an example
        values.sub_(largest).exp_().mul_(inverse * gradient)
        if self.settings.smoothing:
            values.sub_(gradient, alpha=self.settings.smoothing / len(self.weight))
        # The target's entry is a small difference, which logits that round otherwise would spoil.
        wanted = targets[..., None] - words.start
        index = wanted.clamp(0, values.shape[-1] - 1)
        entries = torch.where(index == wanted, at_target * gradient, values.gather(-1, index))
        values.scatter_(-1, index, entries)
        return (values if slopes is None else values.mul_(slopes)).to(self.settings.dtype)

    def _chunk_of(
        self, hidden: Tensor, targets: Tensor, space: Tensor, onward: bool, keep: bool
    ) -> Tokens:
        smoothing, words, product = self.settings.smoothing, len(self.weight), space[: len(hidden)]
        if self.bias is None:
            torch.mm(hidden, self.weight.T, out=product)
        else:
            torch.addmm(self.bias, hidden, self.weight.T, out=product)
        values, slopes = self._after_steps(product.detach(), onward or keep)
        predictions = values.argmax(1) if self.settings.predicts else None
        largest = values.amax(1, keepdim=True)
        wanted = values.sub_(largest).gather(1, targets)
        if smoothing:
            wanted = wanted.lerp(values.mean(1, keepdim=True), smoothing)
        total = values.exp_().sum(1, keepdim=True)
        inverse = total.reciprocal()
        at_target = values.gather(1, targets) / total - (1 - smoothing + smoothing / words)
        by_hidden = None
        if onward or keep:
            values.mul_(inverse)
            values = values.sub_(smoothing / words) if smoothing else values
            values.scatter_(1, targets, at_target)
            values = values if slopes is None else values.mul_(slopes)
        if onward and self.settings.dtype == torch.float16:
            by_hidden = widen((values * _FP16_SCALE).half() @ self.weight) / _FP16_SCALE
        elif onward:
            by_hidden = widen(values.to(self.settings.dtype) @ self.weight)
        losses, softmax = (total.log() - wanted)[:, 0], torch.cat([largest, inverse, at_target], 1)
        return Tokens(losses, predictions, by_hidden, softmax, values if keep else None)

    def _after_steps(self, product: Tensor, slopes: bool) -> tuple[Tensor, Tensor | None]:
        """Return the logits in the wide dtype, and the `slopes` of the steps that made them."""
        values, slopes = product, slopes and bool(self.settings.steps)
        with torch.set_grad_enabled(slopes):
            product.requires_grad_(slopes)
            for step in self.settings.steps:
                values = step(values)
        if not slopes:
            return widen(values), None
        (found,) = torch.autograd.grad(values, product, values.new_ones(()).expand_as(values))
        return widen(values.detach()), found


def default_chunk(device: torch.device) -> int:
    return _CHUNK_ON_CPU if device.type == "cpu" else _CHUNK_ON_DEVICE


def head_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, settings: Settings
) -> tuple[Tensor, Tensor | None]:
    """Return each token's loss, and its likeliest word if the `settings` ask for that.

    A mode sees this as one operation. Every target is a word of the vocabulary.
    """
    if has_torch_function(tensors := (hidden, weight, targets)):
        return handle_torch_function(head_losses, tensors, hidden, weight, bias, targets, settings)
    head, hidden = Head(weight, bias, settings), hidden.to(settings.dtype)
    found = head.forward(hidden, targets, trained=False)
    losses = attached(found, hidden)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (weight, bias)):
        note = head, hidden.detach(), targets, found.softmax
        losses = _PlainGradients.apply(losses, weight, bias, note)
    return losses, found.predictions


def attached(found: Tokens, hidden: Tensor) -> Tensor:
    """Return the losses, with a graph that leads to `hidden`."""
    if found.by_hidden is None:
        return found.losses
    return found.losses + ((hidden - hidden.detach()) * found.by_hidden).sum(-1)


class _PlainGradients(torch.autograd.Function):
    """Gives the head its gradients where no rule does, as in a step that is not private."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, weight: Tensor, bias: Any, note: tuple[Any, ...]) -> Any:
        ctx.head, *saved = note
        ctx.save_for_backward(ctx.head.weight, *saved)
        return losses.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weight, hidden, *others = ctx.saved_tensors
        height = ctx.head.strip_height(gradient.numel())
        _, of_weight, of_bias, _ = ctx.needs_input_grad
        by_weight = torch.empty_like(weight) if of_weight else None
        by_bias = weight.new_empty(len(weight), dtype=wide(weight.dtype)) if of_bias else None
        for top in range(0, len(weight), height):
            words = slice(top, top + height)
            strip = ctx.head.strip(words, gradient, hidden, *others).flatten(0, -2)
            if by_weight is not None:
                by_weight[words] = strip.T @ hidden.flatten(0, -2)
            if by_bias is not None:
                by_bias[words] = strip.sum(0, dtype=by_bias.dtype)
        return gradient, by_weight, by_bias, None


def _joined(chunks: tuple[Any, ...], shape: torch.Size) -> Tensor | None:
    if chunks[0] is None:
        return None
    return (torch.cat(chunks) if len(chunks) > 1 else chunks[0]).unflatten(0, shape)
