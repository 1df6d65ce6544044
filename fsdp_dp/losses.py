"""Losses that return one value per example, from that example's own labels alone."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_dp import check
from fsdp_dp.clipping.forward.call import documents_behind
from fsdp_dp.clipping.head.call import Request, Result, call_for_losses, find_heads
from fsdp_dp.documents import document_sums
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.precision.dtypes import widen

_LARGE_VOCABULARY = 8192


def classification_loss(
    logits: Tensor, labels: Tensor, *, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    """Return each example's mean cross entropy over its labels, or zero if it has none.

    `logits` is (examples, ..., classes) and `labels` is (examples, ...). That covers a label per
    example, and a label per token, as in tagging, masked and sequence-to-sequence models.
    """
    terms = token_losses(logits, labels, ignore_index, label_smoothing)
    return example_means(terms, labels, ignore_index)


def language_model_loss(
    logits: Tensor, labels: Tensor, *, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    """Return each example's mean cross entropy of the next token.

    `labels` is (examples, length) and not shifted, as Hugging Face's causal models take it. Pad on
    the right or to a fixed length, or else the longest example changes the others' losses.
    """
    following = next_labels(labels, ignore_index)
    return classification_loss(
        logits, following, ignore_index=ignore_index, label_smoothing=label_smoothing
    )


class ChunkedLoss:
    """Calls a language model and takes its loss, with only a chunk of the logits at a time.

    `ChunkedLoss(model)(labels, *args, **kwargs)` equals
    `language_model_loss(model(*args, **kwargs).logits, labels)`. The head must be an `nn.Linear`,
    whose output the model may scale, cap and cast. Any other model gets the same loss from its
    whole logits, with a warning. The model's other calls stay as they are.

    Args:
        model: The model, once it is wrapped.
        shift: False if the labels are already those of each position's own logits.
        ignore_index: The label that does not count.
        label_smoothing: As in `F.cross_entropy`.
        chunk_size: The most logits in a chunk. By default 2²⁷, or 2²⁵ on a CPU.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        shift: bool = True,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        chunk_size: int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got a {type(model).__name__}")
        self._model, self._heads = model, find_heads(model)
        self._shift, self._ignore_index = check.flag("shift", shift), ignore_index
        self._smoothing = check.non_negative("label_smoothing", label_smoothing)
        if self._smoothing > 1:
            raise ValueError(f"label_smoothing must be at most 1, got {label_smoothing}")
        self._chunk_size = None if chunk_size is None else check.count("chunk_size", chunk_size)
        self._has_warned = False

    def __call__(self, labels: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """Return one loss per example. The model gets the other arguments, and no labels."""
        targets = self._targets(labels)
        terms, _ = self._by_token(targets, args, kwargs, predicts=False)
        return example_means(terms, targets, self._ignore_index)

    def by_token(self, labels: Tensor, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Return each position's loss, which is 0 where it is ignored, and its likeliest token."""
        terms, predictions = self._by_token(self._targets(labels), args, kwargs, predicts=True)
        assert predictions is not None
        return terms, predictions

    def _targets(self, labels: Tensor) -> Tensor:
        if not isinstance(labels, Tensor) or not labels.dim() or labels.is_floating_point():
            got = (labels.dtype, labels.shape) if isinstance(labels, Tensor) else type(labels)
            raise TypeError(f"the labels come first, as ids of shape (examples, length); got {got}")
        return next_labels(labels, self._ignore_index) if self._shift else labels

    def _by_token(
        self, targets: Tensor, args: Any, kwargs: Any, predicts: bool
    ) -> tuple[Tensor, Tensor | None]:
        found, obstacle = self._run(targets, args, kwargs, predicts)
        if isinstance(found, Result):  # the loop's checks want no gradient for the padding
            return found.losses.masked_fill(targets == self._ignore_index, 0), found.predictions
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"The model's whole logits are computed, as {obstacle}.", stacklevel=3)
        terms = token_losses(found, targets, self._ignore_index, self._smoothing)
        return terms, found.argmax(-1) if predicts else None

    def _run(
        self, targets: Tensor, args: Any, kwargs: Any, predicts: bool
    ) -> tuple[Result | Tensor, str | None]:
        ignored, smoothing = self._ignore_index, self._smoothing
        request = Request(self._heads, ignored, smoothing, self._chunk_size, predicts)
        return call_for_losses(self._model, request, targets, args, kwargs), request.obstacle


def has_large_vocabulary(model: nn.Module) -> bool:
    """Tell whether `model` may have a head whose logits outweigh the rest of a step."""
    return any(head.out_features >= _LARGE_VOCABULARY for head in find_heads(model))


def obstacle_to(
    loss: ChunkedLoss, expected: Tensor, labels: Tensor, /, *args: Any, **kwargs: Any
) -> str | None:
    """Return why `loss` needs the whole logits, or does not give the `expected` losses, if so."""
    targets = loss._targets(labels)
    try:
        found, obstacle = loss._run(targets, args, kwargs, predicts=False)
    except UnsupportedModelError as error:
        return str(error).partition(";")[0]
    except (AttributeError, LookupError, TypeError) as error:  # of a hook that reads the output
        return f"a call that returns no logits raised {error!r}"
    if not isinstance(found, Result):
        return obstacle
    losses = example_means(found.losses, targets, loss._ignore_index)
    # The same products, up to their order of summation. Half precision may round that either way.
    close = torch.allclose(losses, expected.to(losses), rtol=2e-3, atol=2e-3)
    return None if close else "the loss that is taken in chunks differs from its own"


def head_input(loss: ChunkedLoss, labels: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Return what decides the logits at each position: the head's input, or else the logits."""
    found, _ = loss._run(loss._targets(labels), args, kwargs, predicts=False)
    return found.hidden if isinstance(found, Result) else found


def example_means(terms: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """Return the mean of each example's `terms` over its labels that count, or zero.

    In the private loader's packed rows, each document is an example.
    """
    shape, counted = (len(labels), labels.shape[1:].numel()), labels != ignore_index
    if shape[0] == 1 and (documents := documents_behind(terms)) is not None:
        sums, counts = (document_sums(t.reshape(shape), documents) for t in (terms, counted))
        return sums / counts.clamp(min=1)
    return terms.reshape(shape).sum(1) / counted.reshape(shape).sum(1).clamp(min=1)


def token_losses(
    logits: Tensor, labels: Tensor, ignore_index: int, label_smoothing: float
) -> Tensor:
    if logits.dim() < 2 or logits.shape[:-1] != labels.shape:
        raise ValueError(
            "logits must have the labels' shape and then an axis of classes, with the examples "
            f"first; got {tuple(logits.shape)} and {tuple(labels.shape)}"
        )
    terms = F.cross_entropy(
        widen(logits).flatten(0, -2),
        labels.flatten(),
        reduction="none",
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return terms.view(labels.shape)


def next_labels(labels: Tensor, ignore_index: int) -> Tensor:
    """Return each position's next label. A packed row of no documents has no position."""
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:].contiguous()
