"""Takes a Hugging Face model's loss in chunks, where a trial shows that it is the same loss."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.following.tensor import plain
from fsdp_dp.integrations import model_losses
from fsdp_dp.losses import ChunkedLoss, has_large_vocabulary, next_labels, obstacle_to, token_losses

_TRIAL_TOKENS = 32
_BY_TOKEN = {"input_ids", "labels", "attention_mask", "position_ids", "token_type_ids"}


class Tokens(NamedTuple):
    """What a causal model makes of each position, (rows, length)."""

    losses: Tensor  # 0 where the target does not count
    predictions: Tensor
    targets: Tensor
    outputs: Any = None  # the model's, if it has computed its whole logits

    @property
    def counted(self) -> Tensor:
        return self.targets != -100


class TrainerChunks:
    """Gives what `model_losses.example_losses` would, without the whole logits."""

    def __init__(self, model: Any, wanted: bool, warns: bool) -> None:
        self._model, self._warns = model, warns
        self.enabled = wanted and has_large_vocabulary(model)
        self._tried: dict[float, ChunkedLoss | None] = {}  # by the label smoothing

    def losses(
        self, inputs: Mapping[str, Any], labels: Mapping[str, Tensor], smoothing: float
    ) -> Tensor | None:
        """Return one loss per example, unless that needs the whole logits."""
        if (loss := self._loss_for(inputs, labels, smoothing)) is None:
            return None
        return loss(labels["labels"], **without_labels(inputs))

    def by_token(
        self, labels: Tensor, inputs: Mapping[str, Any], smoothing: float = 0.0, whole: bool = False
    ) -> Tokens:
        """Call a causal model on `inputs`, in chunks unless the `whole` logits are needed."""
        named = {"labels": labels}
        if not whole and (loss := self._loss_for({**inputs, **named}, named, smoothing)):
            losses, predictions = loss.by_token(labels, **inputs, use_cache=False)
            return Tokens(losses, predictions, next_labels(labels, -100))
        outputs = self._model(**inputs, use_cache=False)
        logits = outputs["logits"]
        if learnt_prompt := logits.shape[1] - labels.shape[1]:
            labels = F.pad(labels, (learnt_prompt, 0), value=-100)
        targets = next_labels(labels, -100)
        losses = token_losses(logits, targets, -100, smoothing)
        return Tokens(losses, plain(logits).argmax(-1), targets, outputs)

    def shortened(self, inputs: Mapping[str, Any], labels: Mapping[str, Tensor]) -> Any:
        """Return a few tokens that all have labels, if `inputs` can be cut and are worth it."""
        shapes = {getattr(value, "shape", None) for value in inputs.values()}
        if not self._fits(inputs, labels) or not _BY_TOKEN.issuperset(inputs) or len(shapes) > 1:
            return inputs
        cut = {name: tensor[:1, :_TRIAL_TOKENS] for name, tensor in inputs.items()}
        if "attention_mask" in cut:
            cut["attention_mask"] = torch.ones_like(cut["attention_mask"])
        cut["labels"] = cut["labels"].clamp(min=0)
        try:
            self._model(**cut)
        except Exception:  # it may take only records of one length. Any other error comes again.
            return inputs
        return cut

    def _loss_for(
        self, inputs: Mapping[str, Any], labels: Mapping[str, Tensor], smoothing: float
    ) -> ChunkedLoss | None:
        """The trial takes place in the first call that evaluates, where it leaves no trace."""
        if not self._fits(inputs, labels):
            return None
        if smoothing not in self._tried and not (torch.is_grad_enabled() or self._model.training):
            self._tried[smoothing] = self._try(self.shortened(inputs, labels), smoothing)
        return self._tried.get(smoothing)

    def _fits(self, inputs: Mapping[str, Any], labels: Mapping[str, Tensor]) -> bool:
        if not self.enabled or labels.keys() != {"labels"}:
            return False
        target, model = labels["labels"], self._model
        if not isinstance(target, Tensor) or target.dim() != 2 or target.is_floating_point():
            return False
        if model_losses.is_encoder_decoder(model):  # which else makes them of the labels
            return "decoder_input_ids" in inputs
        return not model_losses.needs_labels(model)

    def _try(self, inputs: Mapping[str, Any], smoothing: float) -> ChunkedLoss | None:
        model, labels, others = self._model, inputs["labels"], without_labels(inputs)
        outputs = model(**inputs if model_losses.needs_labels(model) else others)
        expected = model_losses.example_losses(model, outputs, {"labels": labels}, smoothing)
        del outputs
        shift = model_losses.predicts_next_tokens(model)
        loss = ChunkedLoss(model, shift=shift, label_smoothing=smoothing)
        if (obstacle := obstacle_to(loss, expected, labels, **others)) is None:
            return loss
        if self._warns:
            message = f"The model's whole logits are computed, as {obstacle}."
            logging.getLogger("fsdp_dp").warning(message)
        return None


def without_labels(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != "labels"}
