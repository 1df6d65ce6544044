"""The reference model of preference training: a frozen model, or the trained one as it began."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.following import tensor as following
from fsdp_dp.integrations import dpo_losses
from fsdp_dp.integrations.trainer_chunks import TrainerChunks

_NOT_FOR_THE_MODEL = ("completion_mask", "ref_chosen_logps", "ref_rejected_logps")
_ADAPTER = "ref"  # TRL's name for its copy of an adapter that was trained before


def labels_and_inputs(batch: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """Split a batch of pairs into the answers' tokens and the model's arguments."""
    labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100)
    return labels, {name: value for name, value in batch.items() if name not in _NOT_FOR_THE_MODEL}


class Reference:
    """With `under_adapters`, `model` is the trained one, and its adapters are set aside."""

    def __init__(
        self, model: Any, chunks: TrainerChunks, under_adapters: bool, tail_weight: float | None
    ) -> None:
        self.model, self._chunks = model, chunks
        self._under_adapters, self._tail_weight = under_adapters, tail_weight

    def log_probabilities(self, batch: Mapping[str, Any], stand_in: Callable[[], Any]) -> Tensor:
        """Return that of each row's answer. All shards call this together.

        A model may take no empty batch, so it then runs on the batch from `stand_in`.
        """
        rows = len(following.plain(batch["input_ids"]))
        labels, inputs = labels_and_inputs(following.stripped(batch) if rows else stand_in())
        with torch.no_grad(), self._initial_model():
            tokens = self._chunks.by_token(labels, inputs)
        found = -dpo_losses.answer_losses(tokens.losses, tokens.counted, self._tail_weight)[:rows]
        if following.holds_records(batch):  # so that the loop's checks move it with its pair
            with torch.no_grad():
                following.mark_result(node := following.row_wise(dict(batch)), found)
            node.any_width = True  # as `require_pairs_apart` or the model's own checks show
        return found

    def require_pairs_apart(self, alone: Any, among_others: Any, tolerance: float) -> None:
        """Raise unless the first pair of both batches, which is the same, gets the same result."""
        first, second = (
            self.log_probabilities(batch, dict).view(2, -1)[:, 0] for batch in (alone, among_others)
        )
        if not torch.allclose(first, second, tolerance, tolerance, equal_nan=True):
            raise UnsupportedModelError(
                "ref_model gives a pair other probabilities when it is padded beside another, so "
                "one pair would change the gradients of all; use a reference model that keeps "
                "rows apart, or per_device_train_batch_size=1"
            )

    @contextlib.contextmanager
    def _initial_model(self) -> Iterator[None]:
        if not self._under_adapters:
            yield
            return
        model, flags = self.model, [(p, p.requires_grad) for p in self.model.parameters()]
        with contextlib.ExitStack() as undo:
            for parameter, trained in flags:  # peft unfreezes all of an adapter that it turns on
                undo.callback(parameter.requires_grad_, trained)
            if _ADAPTER in model.peft_config:
                undo.callback(model.set_adapter, model.active_adapter)
                model.set_adapter(_ADAPTER, inference_mode=True)
            else:
                undo.enter_context(model.disable_adapter())
            yield
