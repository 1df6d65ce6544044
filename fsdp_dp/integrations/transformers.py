"""DPTrainer: Hugging Face's Trainer, with DP-SGD.

To the Trainer, one draw is one batch: `training_step` runs all its micro-batches. So steps, the
schedule and the callbacks count draws, whose number does not depend on the data.
"""

import contextlib
import copy
import inspect
import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fsdp_dp.clipping.forward.call import documents_behind
from fsdp_dp.engine import PrivacyEngine
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.following.tensor import plain
from fsdp_dp.integrations import common, model_losses, people, trainer_lengths
from fsdp_dp.integrations.padding import PaddingCheck
from fsdp_dp.integrations.trainer_arguments import (
    PrivacyArguments,
    check_training_arguments,
    refuse_trl_options,
)
from fsdp_dp.integrations.trainer_chunks import TrainerChunks
from fsdp_dp.parallel.fsdp import fsdp_modules
from fsdp_dp.privacy.sampling.epochs import refuse_stream
from fsdp_dp.privacy.sampling.loader import PrivateLoader
from fsdp_dp.random_state import RandomState
from fsdp_dp.trees import tensors_in

with common.needs_extra("hf"):
    import accelerate  # noqa: F401  (the Trainer asks for it only later)
    from transformers import Trainer, TrainingArguments

    from fsdp_dp.integrations.trainer_evaluation import EvaluatingTrainer
    from fsdp_dp.integrations.trainer_files import SavingTrainer
    from fsdp_dp.integrations.trainer_logs import LoggingTrainer, Tally

# Were one of these renamed, its override would be skipped in silence.
_OVERRIDDEN = (
    *("_prepare_for_training", "get_resumed_dataloader", "_get_num_items_in_batch"),
    *("_clip_grad_norm", "_save_optimizer_and_scheduler", "_load_from_checkpoint"),
    *("_load_best_model", "_save_rng_state", "_push_from_checkpoint", "_get_train_sampler"),
    *("_get_grad_norm", "_load_rng_state", "_move_model_to_device", "_track_num_input_tokens"),
    *("set_initial_training_values", "get_total_train_batch_size", "floating_point_ops"),
    *("create_accelerator_and_postprocess", "_remove_unused_columns"),
)
if absent := [name for name in _OVERRIDDEN if not hasattr(Trainer, name)]:
    raise ImportError(
        f"DPTrainer relies on Trainer.{absent[0]}, which this release of transformers lacks; run "
        "pip install 'transformers==5.27.*'"
    )

__all__ = ["DPTrainer", "PrivacyArguments"]


class DPTrainer(EvaluatingTrainer, LoggingTrainer, SavingTrainer):
    """Takes the Trainer's arguments, `privacy`, and a `precision` setting in place of `bf16`.

    Batches are Poisson draws of the usual total batch size, and no device gets more than
    `per_device_train_batch_size` examples at once. `fsdp=True` shards the model with
    `FSDP2Wrapper`. `compute_loss` and `compute_loss_func` return one loss per example, their mean,
    or the model's own loss. With an `engine`, its accountant, key and limit hold, and its ε
    includes its earlier runs. Each draw is sorted by its records' numbers of tokens, which are read
    from the data set unless `lengths` gives them.
    """

    is_fsdp_enabled: bool
    _padding: PaddingCheck | None
    _knows_trl = False
    _narrowed: tuple[Any, Any] = None, None  # the latest table to lose columns: after, and before

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        *others: Any,
        privacy: PrivacyArguments,
        precision: Any = None,
        engine: PrivacyEngine | None = None,
        lengths: Any = None,
        **options: Any,
    ) -> None:
        if model is None:
            raise ValueError("DPTrainer needs model=, as each new model would spend more privacy")
        args = copy.copy(args) if args else TrainingArguments("tmp_trainer")
        check_training_arguments(args)
        if not self._knows_trl:
            refuse_trl_options(type(self), args)
        if args.max_steps <= 0:  # or the Trainer would ask for them
            refuse_stream(self._training_data_in(others, options))
        if type(self)._get_train_sampler is not Trainer._get_train_sampler:
            raise TypeError("ε needs DPTrainer's own Poisson draws; drop _get_train_sampler")
        if engine is not None and privacy.noise_seed is not None:
            raise ValueError("the engine has its own key; give it the seed, and drop noise_seed")
        if lengths is not None and not privacy.sort_by_length:
            raise ValueError("lengths= is for sorting; drop it, or sort_by_length=False")
        shard = bool(args.fsdp) or common.launched_with_fsdp()
        args.fsdp, args.fsdp_plugin_args = False, None
        self._construct(model, args, *others, **options)
        model, args = self.model, self.args  # a subclass may have loaded or wrapped it
        if privacy.noise_seed is None and getattr(self.data_collator, "seed", None) is not None:
            raise ValueError(
                "with a known seed for its masks, one record visibly shifts those of the others; "
                "drop the collator's seed"
            )
        if shard and model_losses.learns_a_prompt(model):
            raise ValueError("peft cannot save a learnt prompt that is sharded; drop fsdp=True")
        self._parts = args.gradient_accumulation_steps
        self._finished, self._lengths = False, lengths
        self.privacy = privacy
        self._user_ids: list[int | str] | None = None
        self.privacy_engine = engine or PrivacyEngine(
            accountant=privacy.accountant,
            secure_mode=privacy.noise_seed is None,
            seed=privacy.noise_seed,
            max_epsilon=privacy.target_epsilon,
            delta=privacy.target_epsilon and privacy.target_delta,
        )
        if precision is None and args.mixed_precision != "no":
            precision = args.mixed_precision
        self._precision = precision
        common.distribute(model, args.device, shard, precision, self.optimizer)
        model.__dict__["_is_accelerate_prepared"] = True  # or evaluation would add an autocast
        self._chunks = TrainerChunks(model, privacy.chunked_loss, self.is_world_process_zero())
        self._set_up_logs()
        self._set_up_evaluation()

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.is_fsdp_enabled = False  # FSDP2Wrapper takes the plugin's place

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        if self._finished and self.privacy.target_epsilon and not resume_from_checkpoint:
            raise RuntimeError(
                "the first train() has spent target_epsilon; to go on, resume from its last "
                "checkpoint in a new DPTrainer, with more steps and a higher target"
            )
        self._parts = self.args.gradient_accumulation_steps
        with self._stating_accumulation(1):  # to the Trainer's loop, a draw is one batch
            output = super().train(resume_from_checkpoint, *others, **options)
        self._finished = self.state.global_step >= self.state.max_steps
        return output

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return args.per_device_train_batch_size * self._parts * args.world_size

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return the loader that `train` makes private. Its batch size is over all devices."""
        data, collator, args = self.train_dataset, self._training_collator(), self.args
        if data is None:
            raise ValueError("DPTrainer needs a train_dataset")
        refuse_stream(data)
        if hasattr(data, "column_names"):
            data = self._remove_unused_columns(data, description="Training")
        else:
            collator = self._get_collator_with_removed_columns(collator, description="Training")
        return DataLoader(
            data,
            self.get_total_train_batch_size(args),
            collate_fn=collator,
            drop_last=args.dataloader_drop_last,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
        )

    def set_initial_training_values(self, args: TrainingArguments, loader: DataLoader[Any]) -> Any:
        """Where people are drawn, an epoch goes through those."""
        if (column := self.privacy.user_column) is not None:
            # A subclass may have reordered the records, so train_dataset does not tell.
            narrow, whole = self._narrowed
            data = whole if loader.dataset is narrow else loader.dataset
            self._user_ids = people.ids_in(data, column)
            everyone: Any = range(people.count(self._user_ids))
            loader = DataLoader(everyone, loader.batch_size, drop_last=loader.drop_last)
        return super().set_initial_training_values(args, loader)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, **_: Any
    ) -> Any:
        """Return one loss per example, or for a task that is not known, the model's own loss."""
        labels, smoothing = self._labels(inputs), self.args.label_smoothing_factor
        needs_logits = return_outputs or self.compute_loss_func or model is not self.model
        if (
            not needs_logits
            and (each := self._chunks.losses(inputs, labels, smoothing)) is not None
        ):
            return each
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
        return losses, outputs if isinstance(outputs, dict) else (losses, *_as_tuple(outputs))

    def training_step(self, model: nn.Module, draw: Any, *_: Any) -> Tensor:
        """Run the backward of each micro-batch, and return the mean loss of those with labels."""
        model.train()
        getattr(self.optimizer, "train", bool)()  # a schedule-free one has modes
        total, labelled, tally = *torch.zeros(2, device=self.args.device), Tally()
        for inputs, size in draw:
            if self._padding is not None:
                self._padding.refuse_on_the_left(inputs)
            prepared, self._figures = self._prepare_inputs(inputs), {}
            labelled += model_losses.have_labels(self._labels(prepared), size, total.device).sum()
            losses = self.compute_loss(model, prepared)
            _require_whole_examples(losses, inputs, size)
            loss = self._mean(losses) if losses.dim() else losses
            loss.backward()
            tally.add(self._figures)
            if size:  # the mean of none may be NaN
                total += size * plain(loss).detach()
        tally.add({"loss": torch.stack([total, labelled])[None]})
        sums = dict(tally.over_ranks(self.accelerator))
        total, labelled = sums.pop("loss")[0]
        self._since_log.add(sums)
        return total / labelled.clamp(min=1)

    def _construct(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)

    def _training_data_in(self, others: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return others[1] if len(others) > 1 else options.get("train_dataset")

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        self._narrowed = super()._remove_unused_columns(dataset, description), dataset
        return self._narrowed[0]

    def _training_collator(self) -> Any:
        return self.data_collator

    def _losses_without_logits(self, inputs: Any) -> Tensor | None:
        if not (self._has_the_usual_loss() and self._chunks.pays):
            return None
        # The Trainer prepares the inputs too, and an override may change them in place.
        own = self._prepare_inputs(copy.deepcopy(inputs))
        with torch.no_grad():
            return self._chunks.losses(own, self._labels(own), self.args.label_smoothing_factor)

    def _prepare_for_training(
        self, max_steps: int, loader: DataLoader[Any], checkpoint: str | None
    ) -> tuple[nn.Module, "_Draws"]:
        privacy = self.privacy
        noise: dict[str, Any] = {"noise_multiplier": privacy.noise_multiplier}
        if privacy.target_epsilon is not None:
            noise = {"target_epsilon": privacy.target_epsilon, "target_delta": privacy.target_delta}
        if (privacy.max_records_per_user or 0) > (self._most_records() or math.inf):
            raise ValueError(
                f"a person's {privacy.max_records_per_user} records must fit on a device at once; "
                "raise per_device_train_batch_size, or lower max_records_per_user"
            )
        is_scalar, lengths = self._try_the_loss(loader), self._lengths_of(loader)
        # The criterion keeps a mean out of half precision. For a scalar, the engine widens instead.
        criterion = None if is_scalar else lambda losses: losses
        if self._created_lr_scheduler:
            self.lr_scheduler = None
        _, self.optimizer, *mean, private = common.make_private(
            self.privacy_engine,
            module=self.model,
            optimizer=self.create_optimizer(),
            criterion=criterion,
            data_loader=loader,
            max_grad_norm=privacy.per_example_max_grad_norm,
            clipping=privacy.clipping,
            clipping_memory=privacy.clipping_memory,
            max_physical_batch_size=self._most_records(),
            lengths=lengths,
            max_physical_tokens=privacy.max_physical_tokens,
            user_ids=self._user_ids,
            max_records_per_user=privacy.max_records_per_user,
            bands=privacy.bands,
            steps=max_steps,
            check_loop=privacy.check_loop,
            **noise,
        )
        if self.args.torch_compile:
            common.mechanism_in(self.optimizer).compile_blocks(
                backend=self.args.torch_compile_backend or "inductor",
                mode=self.args.torch_compile_mode,
            )
        self._mean = mean[0] if mean else torch.mean
        self.create_scheduler(num_training_steps=max_steps)
        if checkpoint is not None:
            self._resume(checkpoint, max_steps)
        handler = self.callback_handler
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler
        handler.train_dataloader = draws = _Draws(private)
        return self.model, draws

    def _most_records(self) -> int | None:
        """Return how many a device gets at once, unless a budget of tokens decides that."""
        return None if self.privacy.max_physical_tokens else self.args.per_device_train_batch_size

    def _lengths_of(self, loader: DataLoader[Any]) -> Any:
        """Return the lengths to sort by, if there are any, and sorting can gain something."""
        if self._lengths is not None or not self.privacy.sort_by_length:
            return self._lengths
        lengths, failure = self._read_lengths(loader)
        fix = "give DPTrainer lengths=, each record's number of tokens"
        if self.privacy.max_physical_tokens:
            if lengths is None:
                why = failure or "the batches hold no input_ids"
                raise ValueError(
                    f"max_physical_tokens needs the records' lengths, but {why}; {fix}"
                )
            return lengths
        if failure and self.is_world_process_zero():
            message = f"The records are not sorted by length, as {failure}. To pad less, {fix}."
            logging.getLogger("fsdp_dp").warning(message)
        return None if lengths is None or lengths.min() == lengths.max() else lengths

    def _read_lengths(self, loader: DataLoader[Any]) -> trainer_lengths.Reading:
        fields = ["input_ids"]
        if model_losses.is_encoder_decoder(self.model):
            fields += ["decoder_input_ids", "labels"]
        return trainer_lengths.read(loader.dataset, loader.collate_fn, fields)

    def _move_model_to_device(self, *_: Any) -> None:
        pass  # wrapping does, a shard at a time

    def _try_the_loss(self, loader: DataLoader[Any]) -> bool:
        """Refuse what shows before training. Tell whether examples meet in a scalar loss."""
        model, collate, random = self.model, loader.collate_fn, RandomState(self.args.device)

        def losses(batch: Any) -> Tensor:
            random.restore()
            return self.compute_loss(model, self._prepare_inputs(batch))

        with self._evaluating():
            inputs = self._prepare_inputs(collate([copy.copy(loader.dataset[0])]))
            if self._has_the_usual_loss():
                few = self._chunks.shortened(inputs, self._labels(inputs))
                model_losses.require_the_models_loss(model, model(**few), self._labels(few))
            if self._chunks.pays:
                losses(copy.copy(inputs))  # which holds the trial of the chunks
            self._padding = None
            if self._most_records() == 1:  # no two records meet
                return False
            if self.privacy.check_loop:
                self._padding = PaddingCheck(loader.dataset, collate)
                source = self.compute_loss_func or self.compute_loss
                self._padding.refuse_if_seen(model, losses, common.computes_in_half(model), source)
            return losses(inputs).dim() == 0

    def _has_the_usual_loss(self) -> bool:
        own = getattr(self.compute_loss, "__func__", None)
        return not self.compute_loss_func and own is DPTrainer.compute_loss

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Run the model with no trace of it afterwards."""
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

    def floating_point_ops(self, draw: Any) -> int:
        return 0  # the count would show the draws' sizes

    def _track_num_input_tokens(self, draw: Any) -> None:
        for inputs, _ in draw:
            super()._track_num_input_tokens(inputs)

    def _get_num_items_in_batch(self, *_: Any) -> None:
        return None  # no loss is divided by the batch's tokens

    def _clip_grad_norm(self, *_: Any, **__: Any) -> None:
        return None  # there is no gradient before the step

    _get_grad_norm = _clip_grad_norm


class _Draws:
    def __init__(self, loader: PrivateLoader) -> None:
        self._loader, self.dataset = loader, loader.dataset

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[tuple[Any, int]]]:
        return self._loader.by_draw()


def _require_whole_examples(losses: Tensor, inputs: Any, size: int) -> None:
    """Raise unless each example has equally many losses, or for a scalar, rows of some input."""
    counted = [losses] if losses.dim() else [t for t in tensors_in(inputs) if t.dim()]
    uneven = size and counted and all(len(t) % size for t in counted)
    if losses.dim() > 1 or (uneven and (losses.dim() or not documents_behind(losses))):
        raise UnsupportedModelError(
            f"the {'loss' if losses.dim() else 'batch'} has shape {tuple(counted[0].shape)} for "
            f"{size} examples; return one loss per example, and use a collator that gives each "
            "its own rows, or packs them into one with position_ids"
        )


def _as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
