"""A job's loss. The cross entropy is taken in chunks at a large vocabulary, if a trial allows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_dp import losses
from fsdp_dp.following.tensor import plain
from fsdp_dp.job.model.build import Model
from fsdp_dp.job.schema import Config
from fsdp_dp.job.tasks.task import IGNORED, REFERENCE, Batch, Task


def may_be_chunked(config: Config, model: Model) -> bool:
    predicts_tokens = config.task in ("causal_lm", "seq2seq", "dpo")
    wanted = predicts_tokens and config.train.chunked_loss
    return wanted and losses.has_large_vocabulary(model.module)


class JobLoss:
    """Call `examine` on the wrapped model first. All ranks call each method together."""

    def __init__(self, config: Config, model: Model, device: torch.device) -> None:
        self._model, self._device = model, device
        self._beta = config.train.dpo_beta if config.task == "dpo" else 0.0
        self._rows = config.rows_per_record
        self._untried = may_be_chunked(config, model)
        self._chunked: losses.ChunkedLoss | None = None
        self._remarks: list[str] = []

    def examine(self, task: Task) -> list[str]:
        """Try the model on the task's made-up record, and return what follows from that."""
        with self._model.evaluating():
            remark = task.examine(self._outputs)
        return [*self._remarks, *filter(None, [remark])]

    @property
    def criterion(self) -> Callable[..., Tensor]:
        """The one for `make_private`, whose result `mean` takes."""
        if self._chunked or self._beta:
            return lambda each: each
        return nn.CrossEntropyLoss(ignore_index=IGNORED)

    def mean(self, batch: Batch, criterion: Callable[..., Tensor]) -> Tensor:
        """Return the mean over the records of each one's mean over its targets."""
        if self._beta:
            return criterion(F.softplus(-self._margins(batch)))
        inputs, targets = batch[0], batch[1].to(self._device, non_blocking=True)
        if self._chunked:
            args, kwargs = self._model.arguments(inputs, self._device)
            return criterion(self._chunked(targets, *args, **kwargs))
        return criterion(self._model.logits(inputs, self._device).flatten(0, -2), targets.flatten())

    def counts(self, batch: Batch) -> tuple[int, int]:
        """Return the number of records, and of those that have a loss."""
        targets = plain(batch[1])
        if self._rows > 1:  # a pair or an image always has
            return len(targets) // self._rows, len(targets) // self._rows
        return len(targets), int((targets != IGNORED)[..., None].flatten(1).any(1).sum())

    def totals(self, batch: Batch) -> Tensor:
        """Return the sum of the losses, their number, and how many targets or pairs are right."""
        with self._model.evaluating():
            if self._beta:
                margins = self._margins(batch)
                terms = F.softplus(-margins), torch.ones_like(margins), margins > 0
            else:
                (each, likeliest), targets = self._by_target(batch), batch[1].to(self._device)
                terms = each, targets != IGNORED, likeliest == targets
        return torch.stack([term.sum(dtype=torch.float64) for term in terms])

    def by_row(self, batch: Batch) -> Tensor:
        """Return the sum of each row's losses, with no training."""
        with self._model.evaluating():
            return self._by_target(batch)[0].sum(1)

    def _margins(self, batch: Batch) -> Tensor:
        """Return how far each pair's chosen answer has gained on the other in training."""
        inputs = {name: tensor for name, tensor in batch[0].items() if name != REFERENCE}
        before = batch[0][REFERENCE].to(self._device, non_blocking=True)
        chosen, rejected = (before - self._by_target((inputs, batch[1]))[0].sum(1)).chunk(2)
        return self._beta * (chosen - rejected)

    def _by_target(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each target's loss, and the likeliest class in its place."""
        inputs, targets = batch[0], batch[1].to(self._device, non_blocking=True)
        if self._chunked:
            args, kwargs = self._model.arguments(inputs, self._device)
            return self._chunked.by_token(targets, *args, **kwargs)
        logits = self._model.logits(inputs, self._device).flatten(0, -2)
        each = F.cross_entropy(logits.float(), targets.flatten(), reduction="none")
        return each.view_as(targets), plain(logits).argmax(-1).view_as(plain(targets))

    def _outputs(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return the logits, or what decides them. The first call's record is short."""
        if not (self._untried or self._chunked):
            return self._model.logits(inputs, self._device)
        targets = inputs.get("decoder_input_ids", inputs["input_ids"]).to(self._device)
        args, kwargs = self._model.arguments(inputs, self._device)
        if self._chunked:
            return losses.head_input(self._chunked, targets, *args, **kwargs)
        self._try_chunks(self._model.logits(inputs, self._device), targets, args, kwargs)
        return self._outputs(inputs)

    def _try_chunks(self, logits: Tensor, targets: Tensor, args: Any, kwargs: Any) -> None:
        self._untried, chunked = False, losses.ChunkedLoss(self._model.module, shift=False)
        if logits.shape[:-1] != targets.shape:  # a model of the user's may return them flat
            obstacle: str | None = "its logits do not have the targets' shape"
        else:
            expected = losses.classification_loss(logits, targets)
            obstacle = losses.obstacle_to(chunked, expected, targets, *args, **kwargs)
        if obstacle:
            self._remarks.append(f"the model's whole logits are computed, as {obstacle}")
        else:
            self._chunked = chunked
