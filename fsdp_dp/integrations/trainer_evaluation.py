"""The part of DPTrainer that evaluates: a mean over the examples with labels, and generation."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Seq2SeqTrainer, Trainer

from fsdp_dp.integrations import model_losses
from fsdp_dp.integrations.trainer_logs import Figures, Tally, figure

_NEW_TOKENS = 20  # that `generate` adds where nothing sets a length


class EvaluatingTrainer(Trainer):
    """Follows the options of `Seq2SeqTrainingArguments`, if it is given those."""

    _figures: Figures  # that the latest `compute_loss` has measured besides the losses
    _generation: Mapping[str, Any]  # for `generate`, in the evaluation under way
    _evaluated: Tally | None

    def _set_up_evaluation(self) -> None:
        self._figures, self._generation, self._evaluated = {}, {}, None
        if (given := getattr(self.args, "generation_config", None)) is not None:
            self.model.generation_config = Seq2SeqTrainer.load_generation_config(given)

    def evaluate(self, *args: Any, **options: Any) -> dict[str, float]:
        """Further keyword arguments are for `generate`, under `predict_with_generate`."""
        with self._generating(options, "eval_dataset") as own:
            return super().evaluate(*args, **own)

    def predict(self, *args: Any, **options: Any) -> Any:
        """Further keyword arguments are for `generate`, under `predict_with_generate`."""
        with self._generating(options, "test_dataset") as own:
            return super().predict(*args, **own)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        self._evaluated = tally = Tally()
        try:
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **options)
        finally:
            self._evaluated = None
        output.metrics.update({f"{metric_key_prefix}_{k}": v for k, v in tally.means().items()})
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        labels, self._figures = self._labels(inputs), {}
        loss_only = prediction_loss_only or generates
        losses = logits = targets = None
        if loss_only and model is self.model:
            losses = self._losses_without_logits(inputs)
        if losses is None and (labels or not generates):
            with self._noting_losses() as seen:
                found = super().prediction_step(model, inputs, loss_only, *args, **kwargs)
            mean, logits, targets = found
            losses = seen[0] if len(seen) == 1 else mean
        if generates:
            inputs = self._prepare_inputs(inputs)
            logits, targets = self._generate(inputs), inputs.get("labels")
        if losses is None:
            return None, logits, targets
        figures = {"loss": self._counted(losses, labels), **self._figures}
        if self._evaluated is not None:
            self._evaluated.add({name: self._gathered(rows) for name, rows in figures.items()})
        total, count = figures["loss"].sum(0)
        return total / count, logits, targets

    def _labels(self, inputs: Any) -> dict[str, Tensor]:
        return {name: inputs[name] for name in self.label_names or ["labels"] if name in inputs}

    def _losses_without_logits(self, inputs: Any) -> Tensor | None:
        """Return the examples' losses, if there is a way to them that saves memory."""
        return None

    @contextlib.contextmanager
    def _noting_losses(self) -> Iterator[list[Tensor]]:
        """Keep what `compute_loss` returns, of which the Trainer passes on only the mean."""
        seen, own, patched = [], self.compute_loss, "compute_loss" in vars(self)

        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            result = own(*args, **kwargs)
            seen.append(result[0] if isinstance(result, tuple) else result)
            return result

        self.__dict__["compute_loss"] = compute_loss
        try:
            yield seen
        finally:
            del self.__dict__["compute_loss"]
            self.__dict__.update({"compute_loss": own} if patched else {})

    def _counted(self, losses: Tensor, labels: Mapping[str, Tensor]) -> Tensor:
        losses = losses.detach().flatten()
        counts = model_losses.have_labels(labels, len(losses), losses.device)
        if self.args.logging_nan_inf_filter:
            counts = counts & losses.isfinite()
        return figure(losses.where(counts, 0), counts)

    def _gathered(self, rows: Tensor) -> Tensor:
        """Return all ranks' rows, without those of the examples that fill up the last batch."""
        size, alone = self.args.eval_batch_size, self.accelerator.num_processes == 1
        if len(rows) != size and not (alone and 1 < len(rows) < size):  # not one for each example
            rows = rows.mean(0).repeat(size, 1)
        return self.accelerator.gather_for_metrics(rows)

    @contextlib.contextmanager
    def _generating(self, options: dict[str, Any], data: str) -> Iterator[dict[str, Any]]:
        """Keep the `options` that are for `generate`, and give the others."""
        own = {k: v for k, v in options.items() if k in (data, "ignore_keys", "metric_key_prefix")}
        more = {k: v for k, v in options.items() if k not in own and v is not None}
        if more and not hasattr(self.args, "predict_with_generate"):
            raise TypeError(
                f"{min(more)} is unknown here; to generate, use Seq2SeqTrainingArguments with "
                "predict_with_generate=True"
            )
        before = self._generation
        self._generation = {**before, **more}  # one evaluation calls another for each data set
        try:
            yield own
        finally:
            self._generation = before

    def _generate(self, inputs: Any) -> Tensor:
        """Return tokens that are padded to the most allowed, so that all batches decode alike."""
        args, options = self.args, dict(self._generation)
        if args.generation_num_beams is not None:
            options.setdefault("num_beams", args.generation_num_beams)
        if args.generation_max_length is not None and "max_new_tokens" not in options:
            options.setdefault("max_length", args.generation_max_length)
        answers = set(self._labels(inputs))
        if getattr(inputs.get("decoder_input_ids"), "shape", 0) == getattr(
            inputs.get("labels"), "shape", 1
        ):
            answers |= {"decoder_input_ids", "decoder_attention_mask"}
        prompts = {name: value for name, value in inputs.items() if name not in answers}
        with torch.no_grad():
            tokens = self.model.generate(**prompts, **options)
        config = options.get("generation_config") or self.model.generation_config
        new, most = (options.get(k, getattr(config, k)) for k in ("max_new_tokens", "max_length"))
        width = most if most and not new else (new or _NEW_TOKENS) + 1
        fillers = (getattr(own, "pad_token_id", None) for own in (self.processing_class, config))
        filler = next((token for token in fillers if token is not None), -100)
        return F.pad(tokens, (0, max(width - tokens.shape[1], 0)), value=filler)
