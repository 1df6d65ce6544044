"""Losses that return one value per example, from that example's own labels alone."""

import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.precision.dtypes import widen


def classification_loss(
    logits: Tensor, labels: Tensor, *, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    """Return each example's mean cross entropy over its labels, or zero if it has none.

    `logits` is (examples, ..., classes) and `labels` is (examples, ...). That covers a label per
    example, and a label per token, as in tagging, masked and sequence-to-sequence models.
    """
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
    shape = len(labels), labels.shape[1:].numel()
    return terms.view(shape).sum(1) / (labels != ignore_index).reshape(shape).sum(1).clamp(min=1)


def language_model_loss(
    logits: Tensor, labels: Tensor, *, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    """Return each example's mean cross entropy of the next token.

    `labels` is (examples, length) and not shifted, as Hugging Face's causal models take it. Pad on
    the right or to a fixed length, or else the longest example changes the others' losses.
    """
    following = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return classification_loss(
        logits, following, ignore_index=ignore_index, label_smoothing=label_smoothing
    )
