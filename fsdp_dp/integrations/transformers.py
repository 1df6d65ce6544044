"""DPTrainer: Hugging Face's Trainer, with DP-SGD.

To the Trainer, one draw is one batch: `training_step` runs all its micro-batches. So steps, the
schedule and the callbacks count draws, whose number does not depend on the data.

The class's bases are in the files `trainer_*.py`: data, loss, evaluation, logs and files.
"""

import copy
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
from fsdp_dp.integrations import common, fsdp_options, model_losses
from fsdp_dp.integrations.trainer_arguments import (
    PrivacyArguments,
    check_training_arguments,
    refuse_trl_options,
)
from fsdp_dp.integrations.trainer_chunks import TrainerChunks
from fsdp_dp.privacy.sampling.epochs import refuse_stream
from fsdp_dp.privacy.sampling.loader import PrivateLoader
from fsdp_dp.trees import tensors_in

with common.needs_extra("hf"):
    import accelerate  # noqa: F401  (the Trainer asks for it only later)
    from transformers import Trainer, TrainingArguments

    from fsdp_dp.integrations.trainer_files import SavingTrainer
    from fsdp_dp.integrations.trainer_logs import LoggingTrainer, RunningMeans
    from fsdp_dp.integrations.trainer_loss import LossTrainer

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


class DPTrainer(LossTrainer, LoggingTrainer, SavingTrainer):
    """Takes the Trainer's arguments, `privacy`, and a `precision` setting in place of `bf16`.

    Batches are Poisson draws of the usual total batch size, and no device gets more than
    `per_device_train_batch_size` examples at once. `fsdp=True` shards the model with
    `FSDP2Wrapper`. `compute_loss` and `compute_loss_func` return one loss per example, their mean,
    or the model's own loss. With an `engine`, its accountant, key and limit hold, and its ε
    includes its earlier runs. Each draw is sorted by its records' numbers of tokens, which are read
    from the data set unless `lengths` gives them.
    """

    is_fsdp_enabled: bool
    _knows_trl = False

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
        shard = bool(args.fsdp) or fsdp_options.launched_with_fsdp()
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
        self._accumulation_steps = args.gradient_accumulation_steps
        self._finished, self._lengths = False, lengths
        self.privacy = privacy
        self.privacy_engine = engine or PrivacyEngine(
            accountant=privacy.accountant,
            secure_mode=privacy.noise_seed is None,
            seed=privacy.noise_seed,
            max_epsilon=privacy.target_epsilon,
            delta=None if privacy.target_epsilon is None else privacy.target_delta,
        )
        self._precision = common.precision_or(precision, args.mixed_precision)
        fsdp_options.warn_of_ignored(self.accelerator, args.fsdp_config)
        common.distribute(model, args.device, shard, self._precision, self.optimizer)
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
        self._accumulation_steps = self.args.gradient_accumulation_steps
        with self._accumulation_steps_set_to(1):  # to the Trainer's loop, a draw is one batch
            output = super().train(resume_from_checkpoint, *others, **options)
        self._finished = self.state.global_step >= self.state.max_steps
        return output

    def training_step(self, model: nn.Module, draw: Any, *_: Any) -> Tensor:
        """Run the backward of each micro-batch, and return the mean loss of those with labels."""
        model.train()
        if hasattr(self.optimizer, "train"):  # a schedule-free one has modes
            self.optimizer.train()
        total, labelled = torch.zeros(2, device=self.args.device)
        running = RunningMeans()
        for inputs, size in draw:
            if self._padding is not None:
                self._padding.refuse_on_the_left(inputs)
            prepared, self._batch_metrics = self._prepare_inputs(inputs), {}
            labelled += model_losses.have_labels(self._labels(prepared), size, total.device).sum()
            losses = self.compute_loss(model, prepared)
            _require_whole_examples(losses, inputs, size)
            loss = self._mean(losses) if losses.dim() else losses
            loss.backward()
            running.add(self._batch_metrics)
            if size:  # the mean of none may be NaN
                total += size * plain(loss).detach()
        running.add({"loss": torch.stack([total, labelled])[None]})
        sums = dict(running.over_ranks(self.accelerator))
        total, labelled = sums.pop("loss")[0]
        self._since_log.add(sums)
        return total / labelled.clamp(min=1)

    def _construct(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)

    def _training_data_in(self, others: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return others[1] if len(others) > 1 else options.get("train_dataset")

    def _prepare_for_training(
        self, max_steps: int, loader: DataLoader[Any], checkpoint: str | None
    ) -> tuple[nn.Module, "_Draws"]:
        privacy = self.privacy
        noise: dict[str, Any] = {"noise_multiplier": privacy.noise_multiplier}
        if privacy.target_epsilon is not None:
            noise = {"target_epsilon": privacy.target_epsilon, "target_delta": privacy.target_delta}
        if (privacy.max_records_per_user or 0) > (self._max_physical_batch_size() or math.inf):
            raise ValueError(
                f"a person's {privacy.max_records_per_user} records must fit on a device at once; "
                "raise per_device_train_batch_size, or lower max_records_per_user"
            )
        is_scalar, lengths = self._check_loss(loader), self._lengths_of(loader)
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
            max_physical_batch_size=self._max_physical_batch_size(),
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

    def _move_model_to_device(self, *_: Any) -> None:
        pass  # wrapping does, a shard at a time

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
