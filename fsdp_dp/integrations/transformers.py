"""DPTrainer: Hugging Face's Trainer, with DP-SGD.

To the Trainer, one draw is one batch: `training_step` runs all its micro-batches. So steps, the
schedule and the callbacks count draws, whose number does not depend on the data.
"""

import copy
import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fsdp_dp import check
from fsdp_dp.clipping.replay import RandomState
from fsdp_dp.engine import PrivacyEngine
from fsdp_dp.errors import CheckpointError, UnsupportedModelError
from fsdp_dp.integrations import common, model_losses
from fsdp_dp.parallel.fsdp import fsdp_units
from fsdp_dp.privacy.loader import PrivateLoader

with common.needs_extra("hf"):
    import accelerate  # noqa: F401  (the Trainer asks for it only later)
    from transformers import Trainer, TrainingArguments

if not hasattr(Trainer, "_prepare_for_training"):
    raise ImportError("DPTrainer needs a newer transformers; run pip install -U transformers")

__all__ = ["DPTrainer", "PrivacyArguments"]

# Why each argument must keep its default.
_REFUSED = {
    "deepspeed_plugin": "it combines gradients before they are clipped; use fsdp=True",
    "parallelism_config": "only data parallelism is supported; use fsdp=True",
    "auto_find_batch_size": "the batch size is part of the guarantee",
    "neftune_noise_alpha": "its scale depends on the other examples' lengths",
    "ignore_data_skip": "a resumed run always goes on with the next draw",
}


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(kw_only=True)
class PrivacyArguments:
    """The privacy settings of a `DPTrainer`. `HfArgumentParser` reads them too."""

    target_epsilon: float | None = _option(None, "The whole run's ε, and a hard limit.")
    noise_multiplier: float | None = _option(None, "The noise, in place of target_epsilon.")
    target_delta: float = _option(1e-5, "The δ at which ε is stated.")
    per_example_max_grad_norm: float = _option(1.0, "The bound on each example's gradient.")
    clipping: str = _option("flat", "flat, per_layer, automatic or adaptive.")
    accountant: str = _option("prv", "prv, rdp or gdp.")
    noise_seed: int | None = _option(None, "For experiments: derive the key from this number.")

    def __post_init__(self) -> None:
        if (self.target_epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("give either target_epsilon or noise_multiplier")
        check.probability("target_delta", self.target_delta)


class DPTrainer(Trainer):
    """Takes the Trainer's arguments, `privacy`, and a `precision` setting in place of `bf16`.

    Batches are Poisson draws of the usual total batch size, and no device gets more than
    `per_device_train_batch_size` examples at once. `fsdp=True` shards the model with
    `FSDP2Wrapper`. `compute_loss` and `compute_loss_func` return one loss per example.
    """

    is_fsdp_enabled: bool

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        *others: Any,
        privacy: PrivacyArguments,
        precision: Any = None,
        **options: Any,
    ) -> None:
        if model is None:
            raise ValueError("DPTrainer needs model=, as each new model would spend more privacy")
        args = copy.copy(args) if args else TrainingArguments("tmp_trainer")
        _check_arguments(args)
        shard, args.fsdp, args.fsdp_plugin_args = bool(args.fsdp), False, None
        super().__init__(model, args, *others, **options)
        shard, self.is_fsdp_enabled = shard or self.is_fsdp_enabled, False
        self._parts, args.gradient_accumulation_steps = args.gradient_accumulation_steps, 1
        self.privacy, self._logged = privacy, (0, 0.0)
        self.privacy_engine = PrivacyEngine(
            accountant=privacy.accountant,
            secure_mode=privacy.noise_seed is None,
            seed=privacy.noise_seed,
            max_epsilon=privacy.target_epsilon,
            delta=privacy.target_epsilon and privacy.target_delta,
        )
        if precision is None and args.mixed_precision != "no":
            precision = args.mixed_precision
        common.distribute(model, args.device, shard, precision)
        vars(model)["_is_accelerate_prepared"] = True  # or evaluation would add an autocast

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return args.per_device_train_batch_size * self._parts * args.world_size

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return the loader that `train` makes private. Its batch size is over all devices."""
        data, collator, args = self.train_dataset, self.data_collator, self.args
        if data is None:
            raise ValueError("DPTrainer needs a train_dataset")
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

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, **_: Any
    ) -> Any:
        """Return one loss per example."""
        labels = self._labels(inputs)
        if not model_losses.is_encoder_decoder(model):  # whose decoder takes them as its input
            inputs = {key: value for key, value in inputs.items() if key not in labels}
        outputs = model(**inputs)
        if self.compute_loss_func is not None:
            losses = self.compute_loss_func(outputs, labels.get("labels", labels))
        else:
            smoothing = self.args.label_smoothing_factor
            losses = model_losses.example_losses(model, outputs, labels, smoothing)
        if not return_outputs:
            return losses
        return losses, outputs if isinstance(outputs, dict) else (losses, *_as_tuple(outputs))

    def training_step(self, model: nn.Module, draw: Any, *_: Any) -> Tensor:
        """Run the backward of each micro-batch, and return the examples' mean loss."""
        model.train()
        getattr(self.optimizer, "train", bool)()  # a schedule-free one has modes
        total = torch.zeros((), device=self.args.device)
        for inputs, size in draw:
            losses = self.compute_loss(model, self._prepare_inputs(inputs))
            if losses.shape != (size,):
                raise UnsupportedModelError(
                    f"the loss has shape {tuple(losses.shape)} for {size} examples; return one "
                    "loss per example, and use a collator that keeps one row for each"
                )
            loss = self._criterion(losses)
            loss.backward()
            total += size * loss.detach()
        return total / max(sum(size for _, size in draw), 1)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if (steps := len(self.privacy_engine.accountant)) != self._logged[0]:
            self._logged = steps, self.privacy_engine.get_epsilon(self.privacy.target_delta)
        logs["epsilon"] = self._logged[1]
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model whole, with `privacy.json`. All ranks call this."""
        folder, args = Path(output_dir or self.args.output_dir), self.args
        state = common.gathered(self.model.state_dict(), args.should_save)
        if args.should_save:
            self._save(str(folder), state_dict=state)
            record = self.privacy_engine.privacy_record(self.privacy.target_delta)
            (folder / "privacy.json").write_text(json.dumps(record, indent=2) + "\n")
        if args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=args.hub_revision)

    def _prepare_for_training(
        self, max_steps: int, loader: DataLoader[Any], checkpoint: str | None
    ) -> tuple[nn.Module, "_Draws"]:
        privacy = self.privacy
        noise: dict[str, Any] = {"noise_multiplier": privacy.noise_multiplier}
        if privacy.target_epsilon is not None:
            noise = {"target_epsilon": privacy.target_epsilon, "target_delta": privacy.target_delta}
            noise["steps"] = max_steps
        self._check_the_loss(loader)
        if self._created_lr_scheduler:
            self.lr_scheduler = None
        _, self.optimizer, self._criterion, private = common.make_private(
            self.privacy_engine,
            module=self.model,
            optimizer=self.create_optimizer(),
            criterion=lambda losses: losses,
            data_loader=loader,
            max_grad_norm=privacy.per_example_max_grad_norm,
            clipping=privacy.clipping,
            max_physical_batch_size=self.args.per_device_train_batch_size,
            **noise,
        )
        self.create_scheduler(num_training_steps=max_steps)
        if checkpoint is not None:
            self._resume(checkpoint, max_steps)
        handler = self.callback_handler
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler
        handler.train_dataloader = draws = _Draws(private)
        return self.model, draws

    def _resume(self, checkpoint: str, max_steps: int) -> None:
        engine, target = self.privacy_engine, self.privacy.target_epsilon
        with warnings.catch_warnings():
            if target is not None:  # for which the noise is chosen anew
                warnings.filterwarnings("ignore", "The checkpoint's run had noise multiplier")
            done = engine.load_checkpoint(_state_in(checkpoint), **self._state())["step"]
        if target is not None:
            delta = self.privacy.target_delta
            common.keep_to_target(engine, self.optimizer, target, delta, max_steps - done)

    def _move_model_to_device(self, *_: Any) -> None:
        pass  # wrapping does, a shard at a time

    def _check_the_loss(self, loader: DataLoader[Any]) -> None:
        if self.compute_loss_func or type(self).compute_loss is not DPTrainer.compute_loss:
            return
        random, modes = RandomState(self.args.device), [m.training for m in self.model.modules()]
        try:
            with torch.no_grad():
                inputs = self._prepare_inputs(loader.collate_fn([loader.dataset[0]]))
                outputs = self.model.eval()(**inputs)
                model_losses.require_the_models_loss(self.model, outputs, self._labels(inputs))
        finally:
            random.restore()
            for unit in fsdp_units(self.model):  # the optimizer needs the sharded parameters
                unit.reshard()
            for module, training in zip(self.model.modules(), modes, strict=True):
                module.training = training

    def _labels(self, inputs: Any) -> dict[str, Tensor]:
        return {name: inputs[name] for name in self.label_names or ["labels"] if name in inputs}

    def _state(self) -> dict[str, Any]:
        return {"module": self.model, "optimizer": self.optimizer, "schedulers": self.lr_scheduler}

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.privacy_engine.save_checkpoint(Path(output_dir) / common.FOLDER, **self._state())

    def _load_from_checkpoint(self, checkpoint: str, model: nn.Module | None = None) -> None:
        _state_in(checkpoint)  # which is loaded once the optimizer exists

    def _load_best_model(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This engine counts")  # the later steps stay in ε
            folder = _state_in(self.state.best_model_checkpoint)
            self.privacy_engine.load_checkpoint(folder, module=self.model)

    def get_resumed_dataloader(self, loader: Any, *_: Any) -> Any:
        return loader  # it goes on where the checkpoint was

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


def _check_arguments(args: TrainingArguments) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"DPTrainer cannot use {name}, as {reason}")
    if (strategy := getattr(args, "train_sampling_strategy", "random")) != "random":
        raise ValueError(f"ε needs Poisson draws; drop train_sampling_strategy={strategy!r}")
    if args.n_gpu > 1:
        raise ValueError("one process would use several GPUs; start the script with torchrun")
    if args.save_only_model and args.load_best_model_at_end:
        raise ValueError("load_best_model_at_end needs whole checkpoints; drop save_only_model")
    if args.max_grad_norm not in (0, 1, None):
        common.warn_of_batch_clipping("TrainingArguments.max_grad_norm")
    defaults = {"min_num_params", "xla", "xla_fsdp_v2", "xla_fsdp_grad_ckpt", "version"}
    if unread := sorted((args.fsdp_config or {}).keys() - defaults) + ["torch_compile"] * bool(
        args.torch_compile
    ):
        warnings.warn(
            f"DPTrainer does not apply {', '.join(unread)}. To choose how the model is sharded, "
            "pass one that FSDP2Wrapper has wrapped.",
            stacklevel=3,
        )


def _state_in(checkpoint: str) -> Path:
    if not (folder := Path(checkpoint) / common.FOLDER).is_dir():
        raise CheckpointError(
            f"{checkpoint} holds no privacy account, so a resumed ε would be too low; resume from "
            "a checkpoint that DPTrainer saved without save_only_model"
        )
    return folder


def _as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
