"""DPSFTTrainer and DPDPOTrainer: TRL's trainers, with DP-SGD.

TRL loads the model, adds the adapters and tokenizes. DPTrainer runs the steps. The losses are taken
here, as TRL's own divide by the batch's tokens and gather over the ranks.
"""

import copy
import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fsdp_dp.following.tensor import plain
from fsdp_dp.integrations import common, dpo_losses, model_losses, trainer_lengths, trl_arguments
from fsdp_dp.integrations.dpo_reference import Reference, labels_and_inputs
from fsdp_dp.integrations.trainer_chunks import Tokens, TrainerChunks, without_labels
from fsdp_dp.losses import example_means
from fsdp_dp.parallel.fsdp import fsdp_modules
from fsdp_dp.privacy.sampling.epochs import refuse_stream

with common.needs_extra("trl"):
    from transformers import DataCollatorWithFlattening
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from fsdp_dp.integrations.trainer_logs import metric_rows
from fsdp_dp.integrations.transformers import DPTrainer, PrivacyArguments

__all__ = ["DPDPOTrainer", "DPSFTTrainer", "PrivacyArguments"]

_COMPARED = 32  # pairs that are searched for a short and a long one, if no lengths are known


class _TRLTrainer(DPTrainer):
    _knows_trl = True

    def _construct(self, model: Any, args: Any, *others: Any, **options: Any) -> None:
        trl_arguments.check_common(args)
        refuse_stream(self._training_data_in(others, options))
        super()._construct(model, *self._up_to_the_arguments(args, options), *others, **options)
        if getattr(self, "aux_loss_enabled", False):
            raise ValueError(
                "the router's load-balancing loss depends on the whole batch; set "
                "router_aux_loss_coef=0.0"
            )

    def _up_to_the_arguments(self, args: Any, options: dict[str, Any]) -> tuple[Any, ...]:
        """Return what TRL's trainer takes between the model and the collator."""
        return (args,)


class DPSFTTrainer(_TRLTrainer, SFTTrainer):
    """Takes the arguments of TRL's `SFTTrainer`, and `privacy` and the others of `DPTrainer`.

    The example is one record of the data set. With `packing` or `padding_free`, each draw is packed
    once it is drawn, so the batch size still counts records.
    """

    def __init__(self, model: Any, args: Any = None, *others: Any, **options: Any) -> None:
        super().__init__(model, args or SFTConfig(_folder_for(model, "SFT")), *others, **options)
        if not (option := trl_arguments.packing_option(self.args)):
            return
        if self._is_vision_dataset:
            raise ValueError("records with images cannot be packed; drop packing and padding_free")
        if model_losses.learns_a_prompt(self.model):
            raise ValueError(
                f"a learnt prompt would precede only a row's first record; drop {option}"
            )
        if self.args.packing:
            self._pack_up_to(self.args.max_length)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, **_: Any
    ) -> Any:
        """Return each record's mean loss over its own labels."""
        if self.compute_loss_func is not None:
            return super().compute_loss(model, {**inputs, "use_cache": False}, return_outputs)
        others, smoothing = without_labels(inputs), self.args.label_smoothing_factor
        tokens = self._chunks.by_token(inputs["labels"], others, smoothing, whole=return_outputs)
        terms = tokens.losses
        if self.args.loss_type == "dft":  # each token weighs as much as its probability
            terms = terms * terms.detach().neg().exp()
        self._batch_metrics = {"mean_token_accuracy": _accuracy(tokens)}
        losses = example_means(terms, tokens.targets, -100)
        return (losses, tokens.outputs) if return_outputs else losses

    def _construct(self, model: Any, args: Any, *others: Any, **options: Any) -> None:
        trl_arguments.check_sft(args, others[0] if others else options.get("data_collator"))
        asked = {name: getattr(args, name, False) for name in ("packing", "padding_free")}
        args.packing = args.padding_free = args.eval_packing = False  # or TRL packs before the draw
        super()._construct(model, args, *others, **options)
        self.args.__dict__.update(asked)
        if "seq_lengths" in self.train_dataset.column_names:
            raise ValueError(
                "the data set has seq_lengths, so it is packed, and ε would not be a record's; "
                "pass the records as they are, with packing=True"
            )

    def _pack_up_to(self, max_length: int | None) -> None:
        """Give a device as many tokens at once as TRL's packs would hold."""
        if max_length is None:
            raise ValueError("packing needs max_length; set it, or use padding_free=True")
        if (strategy := self.args.packing_strategy) != "bfd":
            lengths = trainer_lengths.stored(self.train_dataset, "input_ids")
            if lengths.max() >= max_length:
                raise ValueError(
                    f"packing_strategy={strategy!r} would spread the records that reach max_length "
                    "over several rows, and ε would not be a record's; raise max_length, or use "
                    "'bfd', which cuts them off"
                )
        if self.privacy.sort_by_length and self.privacy.max_physical_tokens is None:
            tokens = self.args.per_device_train_batch_size * max_length
            self.privacy = dataclasses.replace(self.privacy, max_physical_tokens=tokens)

    def _training_collator(self) -> Any:
        if not trl_arguments.packing_option(self.args):
            return self.data_collator
        return DataCollatorWithFlattening()


class DPDPOTrainer(_TRLTrainer, DPOTrainer):
    """Takes the arguments of TRL's `DPOTrainer`, and `privacy` and the others of `DPTrainer`.

    The example is the pair: a prompt with its chosen and its rejected answer, clipped as one. The
    reference model is sharded and cast as the trained one is.
    """

    train_dataset: Any
    eval_dataset: Any
    _reference: Reference | None = None

    def __init__(
        self, model: Any, ref_model: Any = None, args: Any = None, *others: Any, **options: Any
    ) -> None:
        args = args or DPOConfig(_folder_for(model, "DPO"))
        trl_arguments.check_dpo(args)
        super().__init__(model, args, *others, ref_model=ref_model, **options)
        model, chunks = self.model, self._chunks
        if self.ref_model is not None:
            model = self.ref_model.requires_grad_(False).eval()
            common.distribute(model, args.device, any(fsdp_modules(self.model)), self._precision)
            chunks = TrainerChunks(model, self.privacy.chunked_loss, warns=False)
        under_adapters = self.ref_model is None and hasattr(model, "disable_adapter")
        self._reference = Reference(model, chunks, under_adapters, args.ld_alpha)
        if args.precompute_ref_log_probs:
            self._precompute()

    @property
    def ref_model(self) -> Any:
        return self._ref_model

    @ref_model.setter
    def ref_model(self, model: Any) -> None:
        self._ref_model = model
        if model is not None:  # or Accelerate would put it on the device whole
            vars(model)["_is_accelerate_prepared"] = True

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, **_: Any
    ) -> Any:
        """Return one loss per pair. The rows hold all chosen answers, and then the rejected."""
        args, reference = self.args, self._reference_log_probabilities(inputs)
        whole = return_outputs or args.use_weighting
        tokens = self._chunks.by_token(*labels_and_inputs(inputs), whole=whole)
        own = -dpo_losses.answer_losses(tokens.losses, tokens.counted, args.ld_alpha)
        ratios, counts = own - reference, tokens.counted.sum(1).clamp(min=1)
        sizes, means = inputs["completion_mask"].sum(1).clamp(min=1), tokens.losses.sum(1) / counts
        columns = (t.chunk(2) for t in (ratios, dpo_losses.scores(ratios, args), sizes, means))
        chosen, rejected = (dpo_losses.Answers(*side) for side in zip(*columns, strict=True))
        losses = dpo_losses.pair_losses(chosen, rejected, args)
        if args.use_weighting:
            losses = losses * torch.mul(*_wpo_weights(tokens, counts).chunk(2))
        self._batch_metrics = _pair_metrics(args.beta * plain(ratios), plain(own), tokens)
        return (losses, tokens.outputs) if return_outputs else losses

    def compute_ref_log_probs(self, model: Any, inputs: Any) -> tuple[Tensor, ...]:
        assert self._reference is not None
        with self._evaluating():
            return self._reference.log_probabilities(inputs, self._first_pair).chunk(2)

    def _up_to_the_arguments(self, args: Any, options: dict[str, Any]) -> tuple[Any, ...]:
        return options.pop("ref_model"), args

    def _reference_log_probabilities(self, inputs: Any) -> Tensor:
        if self.args.precompute_ref_log_probs:
            return torch.cat([inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]])
        assert self._reference is not None
        return self._reference.log_probabilities(inputs, self._first_pair)

    def _first_pair(self) -> Any:
        return self._batch_of([self.train_dataset[0]])

    def _batch_of(self, pairs: list[Any]) -> Any:
        return self._prepare_inputs(self.data_collator(copy.deepcopy(pairs)))

    def _precompute_ref_logps(self, dataset: Any, _: str, batch_size: int) -> Any:
        if self._reference is None:  # the models are not yet on their devices
            return dataset
        loader = DataLoader(dataset, batch_size, collate_fn=self.data_collator)
        parts = [
            self.accelerator.gather_for_metrics(self.compute_ref_log_probs(None, batch))
            for batch in self.accelerator.prepare(loader)
        ]
        for side, values in zip(("chosen", "rejected"), zip(*parts, strict=True), strict=True):
            dataset = dataset.add_column(f"ref_{side}_logps", torch.cat(values).tolist())
        return dataset

    def _precompute(self) -> None:
        args, held_out = self.args, self.eval_dataset
        size = args.precompute_ref_batch_size or args.per_device_train_batch_size
        self.train_dataset = self._precompute_ref_logps(self.train_dataset, "train", size)
        size = args.precompute_ref_batch_size or args.per_device_eval_batch_size
        if isinstance(held_out, dict):
            each = held_out.items()
            self.eval_dataset = {n: self._precompute_ref_logps(data, n, size) for n, data in each}
        elif held_out is not None:
            self.eval_dataset = self._precompute_ref_logps(held_out, "eval", size)

    def _check_loss(self, loader: DataLoader[Any]) -> bool:
        """The engine checks the trained model. Check the reference model too, if it is another."""
        data: Any = loader.dataset
        reference = self._reference
        meet = self._max_physical_batch_size() != 1 or self.args.precompute_ref_log_probs
        if self.ref_model is not None and self.privacy.check_loop and meet:
            assert reference is not None
            if (lengths := self._read_lengths(loader).lengths) is not None:
                short, long = (data[int(place)] for place in (lengths.argmin(), lengths.argmax()))
            else:
                stride = math.ceil(len(data) / _COMPARED)
                pairs = [data[place] for place in range(0, len(data), stride)]
                pairs.sort(key=lambda pair: len(str(pair)))
                short, long = pairs[0], pairs[-1]
            half = common.computes_in_half(self.ref_model)
            batches = self._batch_of([short, short]), self._batch_of([short, long])
            reference.require_pairs_apart(*batches, 0.03 if half else 1e-3)
        return super()._check_loss(loader)

    def _read_lengths(self, loader: DataLoader[Any]) -> trainer_lengths.Reading:
        """A pair takes two rows, as wide as its longer answer with the prompt."""
        if self._is_vision_dataset or not hasattr(loader.dataset, "column_names"):
            return super()._read_lengths(loader)
        parts = ("prompt_ids", "chosen_ids", "rejected_ids")
        prompt, *answers = (trainer_lengths.stored(loader.dataset, part) for part in parts)
        widths = (prompt + np.maximum(*answers)).clip(max=self.args.max_length or np.inf)
        return trainer_lengths.Reading(2 * widths)


def _folder_for(model: Any, method: str) -> str:
    name = model if isinstance(model, str) else model.config.name_or_path
    return f"{name.rpartition('/')[2]}-{method}"


def _accuracy(tokens: Tokens) -> Tensor:
    targets = plain(tokens.targets)
    return metric_rows((plain(tokens.predictions) == targets).sum(1), (targets != -100).sum(1))


def _wpo_weights(tokens: Tokens, counts: Tensor) -> Tensor:
    """Return each answer's weight in WPO: its tokens' probability over that of sampled ones."""
    logits = tokens.outputs["logits"].detach().float()
    sampled = (2 * logits).logsumexp(-1) - 2 * logits.logsumexp(-1)
    return (-((tokens.losses.detach() + sampled) * tokens.counted).sum(1) / counts).exp()


def _pair_metrics(rewards: Tensor, log_probabilities: Tensor, tokens: Tokens) -> dict[str, Tensor]:
    chosen, rejected = rewards.chunk(2)
    values = {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/accuracies": chosen > rejected,
        "rewards/margins": chosen - rejected,
        **dict(zip(("logps/chosen", "logps/rejected"), log_probabilities.chunk(2), strict=True)),
    }
    accuracy = {"mean_token_accuracy": _accuracy(tokens)[: len(chosen)]}
    return accuracy | {name: metric_rows(value) for name, value in values.items()}
