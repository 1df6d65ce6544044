"""The part of DPTrainer that computes each example's loss, and checks it before training."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fsdp_dp.integrations import common, model_losses
from fsdp_dp.integrations.padding import PaddingCheck
from fsdp_dp.integrations.trainer_chunks import TrainerChunks
from fsdp_dp.integrations.trainer_data import DataTrainer
from fsdp_dp.integrations.trainer_evaluation import EvaluatingTrainer
from fsdp_dp.parallel.fsdp import fsdp_modules
from fsdp_dp.random_state import RandomState


class LossTrainer(EvaluatingTrainer, DataTrainer):
    """Takes the same loss in training and in evaluation."""

    _chunks: TrainerChunks
    _padding: PaddingCheck | None

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, **_: Any
    ) -> Any:
        """Return one loss per example, or for a task that is not known, the model's own loss."""
        labels, smoothing = self._labels(inputs), self.args.label_smoothing_factor
        needs_logits = return_outputs or self.compute_loss_func or model is not self.model
        chunked = None if needs_logits else self._chunks.losses(inputs, labels, smoothing)
        if chunked is not None:
            return chunked
        takes_loss_itself = self.compute_loss_func is not None or model_losses.are_known(labels)
        if takes_loss_itself and not model_losses.needs_labels(model):
            inputs = {key: value for key, value in inputs.items() if key not in labels}
        outputs = model(**inputs)
        if self.compute_loss_func is not None:
            named = inspect.signature(self.compute_loss_func).parameters
            unused = dict.fromkeys(named.keys() & {"num_items_in_batch"})
            losses = self.compute_loss_func(outputs, labels.get("labels", labels), **unused)
        else:
            mask = inputs.get("attention_mask")
            losses = model_losses.example_losses(model, outputs, labels, smoothing, mask)
        if not return_outputs:
            return losses
        if isinstance(outputs, dict):
            return losses, outputs
        # The Trainer takes a tuple's first entry for the loss.
        return losses, (losses, *outputs) if isinstance(outputs, tuple) else (losses, outputs)

    def _losses_without_logits(self, inputs: Any) -> Tensor | None:
        if not (self._has_the_usual_loss() and self._chunks.enabled):
            return None
        # The Trainer prepares the inputs too, and an override may change them in place.
        own = self._prepare_inputs(copy.deepcopy(inputs))
        with torch.no_grad():
            return self._chunks.losses(own, self._labels(own), self.args.label_smoothing_factor)

    def _check_loss(self, loader: DataLoader[Any]) -> bool:
        """Raise if the loss is not the model's own, or depends on the padding.

        Return whether it is one scalar for several examples.
        """
        model, collate, random = self.model, loader.collate_fn, RandomState(self.args.device)

        def losses(batch: Any) -> Tensor:
            random.restore()
            return self.compute_loss(model, self._prepare_inputs(batch))

        with self._evaluating():
            inputs = self._prepare_inputs(collate([copy.copy(loader.dataset[0])]))
            if self._has_the_usual_loss():
                few = self._chunks.shortened(inputs, self._labels(inputs))
                model_losses.require_the_models_loss(model, model(**few), self._labels(few))
            if self._chunks.enabled:
                losses(copy.copy(inputs))  # the first call compares the chunked loss
            self._padding = None
            if self._max_physical_batch_size() == 1:  # no two records meet
                return False
            if self.privacy.check_loop:
                self._padding = PaddingCheck(loader.dataset, collate)
                source = self.compute_loss_func or self.compute_loss
                self._padding.refuse_if_seen(model, losses, common.computes_in_half(model), source)
            return losses(inputs).dim() == 0

    def _has_the_usual_loss(self) -> bool:
        own = getattr(self.compute_loss, "__func__", None)
        return not self.compute_loss_func and own is LossTrainer.compute_loss

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Switch to eval mode with no gradients, and restore the modes and the generators."""
        random, modes = RandomState(self.args.device), [m.training for m in self.model.modules()]
        try:
            with torch.no_grad():
                self.model.eval()
                yield
        finally:
            random.restore()
            for sharded in fsdp_modules(self.model):  # the optimizer needs the sharded parameters
                sharded.reshard()
            for module, training in zip(self.model.modules(), modes, strict=True):
                module.training = training
