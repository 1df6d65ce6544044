"""The loss of a Hugging Face model, for each example alone."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.following.tensor import plain
from fsdp_dp.losses import classification_loss, language_model_loss
from fsdp_dp.precision.dtypes import HALF, widen

_SPAN = {"start_positions", "end_positions"}
_OWN_LOSS = "give DPTrainer a compute_loss_func(outputs, labels) that returns one loss per example"


def base_of(model: Any) -> Any:
    """Return the model under peft's wrapper, if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_encoder_decoder(model: Any) -> bool:
    return getattr(getattr(base_of(model), "config", None), "is_encoder_decoder", False)


def learns_a_prompt(model: Any) -> bool:
    return getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)


def needs_labels(model: Any) -> bool:
    """Tell whether the forward may use them for more than a loss, as a decoder does."""
    return is_encoder_decoder(model) or not hasattr(base_of(model), "can_generate")


def predicts_next_tokens(model: Any) -> bool:
    base = base_of(model)
    return hasattr(base, "can_generate") and base.can_generate() and not is_encoder_decoder(model)


def are_known(labels: Mapping[str, Tensor]) -> bool:
    return len(labels) == 1 or labels.keys() == _SPAN


def have_labels(labels: Mapping[str, Any], rows: int, device: torch.device) -> Tensor:
    """Tell for each of so many rows whether it has a label that counts. In doubt, it has."""
    target = next(iter(labels.values())) if len(labels) == 1 else None
    if not isinstance(target, Tensor) or target.shape[:1] != (rows,):
        return torch.ones(rows, dtype=torch.bool, device=device)
    return (plain(target) != -100)[..., None].flatten(1).any(1).to(device)


def example_losses(
    model: Any,
    outputs: Any,
    labels: Mapping[str, Tensor],
    smoothing: float,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Return one loss per example, or for a task that is not known here, the model's own loss."""
    if labels.keys() == _SPAN:
        if attention_mask is not None:  # a learnt prompt comes first, and image patches last
            more = outputs["start_logits"].shape[1] - attention_mask.shape[1]
            sides = (more, 0) if learns_a_prompt(model) else (0, more)
            attention_mask = F.pad(attention_mask, sides, value=1)
        ends = (
            _span_loss(outputs[f"{end}_logits"], labels[f"{end}_positions"], attention_mask)
            for end in ("start", "end")
        )
        return torch.stack(list(ends)).mean(0)
    if len(labels) != 1 or not isinstance(outputs, Mapping) or "logits" not in outputs:
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None and not smoothing:
            return outputs["loss"]
        raise UnsupportedModelError(
            "DPTrainer needs logits and one kind of labels, or else a loss among the model's "
            f"named outputs and no label smoothing, and has {sorted(labels)}; {_OWN_LOSS}"
        )
    (target,), logits, base = labels.values(), widen(outputs["logits"]), base_of(model)
    if logits.dim() == 2 and (target.is_floating_point() or logits.shape[1] == 1):
        problem = getattr(getattr(base, "config", None), "problem_type", None)
        regression = problem == "regression" or (problem is None and logits.shape[1] == 1)
        loss: Any = F.mse_loss if regression else F.binary_cross_entropy_with_logits
        return loss(logits, target.to(logits).view_as(logits), reduction="none").mean(1)
    if predicts_next_tokens(model):
        learnt_prompt = max(logits.shape[1] - target.shape[1], 0)
        target = F.pad(target, (learnt_prompt, 0), value=-100)
        return language_model_loss(logits, target, label_smoothing=smoothing)
    target = target.flatten() if logits.dim() == 2 else target
    return classification_loss(logits, target, label_smoothing=smoothing)


def require_the_models_loss(model: Any, outputs: Any, labels: Mapping[str, Tensor]) -> None:
    """Raise unless, on this one example, the model's own loss is the one that will be trained."""
    ours = example_losses(model, outputs, labels, 0.0).mean()
    own = outputs.get("loss") if isinstance(outputs, Mapping) else None
    if own is None or not own.isfinite():
        return
    rounding = 0.02 if own.dtype in HALF else 1e-5
    if not torch.isclose(ours, own.to(ours), rounding, rounding):
        raise UnsupportedModelError(
            f"{type(base_of(model)).__name__} computes another loss than is usual for its labels; "
            f"override compute_loss to return model(**inputs)['loss'], or {_OWN_LOSS}"
        )


def _span_loss(logits: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
    """Unlike the models' own, it gives the padding no share of the probability."""
    real = torch.ones_like(logits, dtype=torch.bool) if mask is None else mask.bool()
    positions = positions.flatten().clamp(0, logits.shape[1])
    inside = F.pad(real, (0, 1)).gather(1, positions[:, None])[:, 0]
    logits = widen(logits).masked_fill(~real, torch.finfo(torch.float32).min)
    return classification_loss(logits, positions.where(inside, -100))
