"""The part of DPTrainer that evaluates: a mean over the examples with labels, and generation."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Seq2SeqTrainer, Trainer

from fsdp_dp.integrations import model_losses
from fsdp_dp.integrations.trainer_logs import Metrics, RunningMeans, metric_rows

_NEW_TOKENS = 20  # that `generate` adds where nothing sets a length


class EvaluatingTrainer(Trainer):
    """Follows the options of `Seq2SeqTrainingArguments`, if it is given those.

    Mixed with a `Seq2SeqTrainer`, it leaves generating to that.
    """

    _batch_metrics: Metrics  # that the latest `compute_loss` has measured besides the losses
    _generation: Mapping[str, Any]  # for `generate`, in the evaluation under way
    _evaluated: RunningMeans | None
    _batch_losses: list[Tensor]  # that `prediction_step` has returned in that evaluation

    def _set_up_evaluation(self) -> None:
        self._batch_metrics, self._generation, self._evaluated = {}, {}, None
        self._batch_losses = []
        if (given := getattr(self.args, "generation_config", None)) is not None:
            self.model.generation_config = Seq2SeqTrainer.load_generation_config(given)

    def evaluate(self, *args: Any, **options: Any) -> dict[str, float]:
        """Further keyword arguments are for `generate`, under `predict_with_generate`."""
        with self._generating(options, super().evaluate) as own:
            return super().evaluate(*args, **own)

    def predict(self, *args: Any, **options: Any) -> Any:
        """Further keyword arguments are for `generate`, under `predict_with_generate`."""
        with self._generating(options, super().predict) as own:
            return super().predict(*args, **own)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        running = RunningMeans()
        self._evaluated, self._batch_losses = running, []
        try:
            with self._recording_losses("prediction_step") as seen:
                output = super().evaluation_loop(
                    dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
                )
        finally:
            self._evaluated = None
        means = running.means()
        if list(map(id, seen)) != list(map(id, self._batch_losses)):  # an override has its own
            means.pop("loss", None)
        output.metrics.update({f"{metric_key_prefix}_{k}": v for k, v in means.items()})
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        generates = generates and not isinstance(self, Seq2SeqTrainer)
        labels, self._batch_metrics = self._labels(inputs), {}
        loss_only = prediction_loss_only or generates
        losses = logits = targets = None
        if loss_only and model is self.model:
            losses = self._losses_without_logits(inputs)
        if losses is None and (labels or not generates):
            with self._recording_losses("compute_loss") as seen:
                found = super().prediction_step(model, inputs, loss_only, *args, **kwargs)
            losses, logits, targets = found
            if len(seen) == 1 and losses is not None and _is_mean(losses, seen[0]):
                losses = seen[0]
        if generates:
            inputs = self._prepare_inputs(inputs)
            logits, targets = self._generate(inputs), inputs.get("labels")
        if losses is None:
            return None, logits, targets
        metrics = {"loss": self._counted(losses, labels), **self._batch_metrics}
        mean = torch.div(*metrics["loss"].sum(0))
        if self._evaluated is not None:
            self._evaluated.add({name: self._gathered(rows) for name, rows in metrics.items()})
            self._batch_losses.append(mean)
        return mean, logits, targets

    def _labels(self, inputs: Any) -> dict[str, Tensor]:
        return {name: inputs[name] for name in self.label_names or ["labels"] if name in inputs}

    def _losses_without_logits(self, inputs: Any) -> Tensor | None:
        """Return the examples' losses, if there is a way to them that saves memory."""
        return None

    @contextlib.contextmanager
    def _recording_losses(self, method: str) -> Iterator[list[Tensor]]:
        """Keep the losses that `method` returns, of which the Trainer passes on only the mean."""
        seen, own, patched = [], getattr(self, method), method in vars(self)

        def recording(*args: Any, **kwargs: Any) -> Any:
            result = own(*args, **kwargs)
            if (losses := result[0] if isinstance(result, tuple) else result) is not None:
                seen.append(losses)
            return result

        self.__dict__[method] = recording
        try:
            yield seen
        finally:
            if patched:
                self.__dict__[method] = own
            else:
                del self.__dict__[method]

    def _counted(self, losses: Tensor, labels: Mapping[str, Tensor]) -> Tensor:
        losses = losses.detach().flatten()
        counts = model_losses.have_labels(labels, len(losses), losses.device)
        if self.args.logging_nan_inf_filter:
            counts = counts & losses.isfinite()
        return metric_rows(losses.where(counts, 0), counts)

    def _gathered(self, rows: Tensor) -> Tensor:
        """Return all ranks' rows, without those of the examples that fill up the last batch."""
        size, alone = self.args.eval_batch_size, self.accelerator.num_processes == 1
        if len(rows) != size and not (alone and 1 < len(rows) < size):  # not one for each example
            rows = rows.mean(0).repeat(size, 1)
        return self.accelerator.gather_for_metrics(rows)

    @contextlib.contextmanager
    def _generating(
        self, options: dict[str, Any], method: Callable[..., Any]
    ) -> Iterator[dict[str, Any]]:
        """Give the `options` that `method` takes, and keep the others for `generate`."""
        named = inspect.signature(method).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
        own = {k: v for k, v in options.items() if takes_all or k in named}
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
        decoder_ids, labels = inputs.get("decoder_input_ids"), inputs.get("labels")
        if decoder_ids is not None and labels is not None and decoder_ids.shape == labels.shape:
            answers |= {"decoder_input_ids", "decoder_attention_mask"}  # made from the labels
        prompts = {name: value for name, value in inputs.items() if name not in answers}
        with torch.no_grad():
            tokens = self.model.generate(**prompts, **options)
        config = options.get("generation_config") or self.model.generation_config
        new, most = (options.get(k, getattr(config, k)) for k in ("max_new_tokens", "max_length"))
        width = most if most and not new else (new or _NEW_TOKENS) + 1
        fillers = (getattr(own, "pad_token_id", None) for own in (self.processing_class, config))
        filler = next((token for token in fillers if token is not None), -100)
        return F.pad(tokens, (0, max(width - tokens.shape[1], 0)), value=filler)


def _is_mean(value: Tensor, losses: Tensor) -> bool:
    return torch.allclose(value.float(), losses.detach().mean().float(), equal_nan=True)
