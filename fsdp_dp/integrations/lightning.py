"""DPStrategy: private training under Lightning's Trainer."""

import math
from collections.abc import Iterator, Mapping, Sized
from typing import Any, cast

import numpy as np
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from fsdp_dp.checkpoint import progress
from fsdp_dp.checkpoint.group import CheckpointGroup
from fsdp_dp.compat.validator import ModuleValidator
from fsdp_dp.engine import PrivacyEngine
from fsdp_dp.errors import CheckpointError
from fsdp_dp.integrations import common, people
from fsdp_dp.optimizer import PrivateOptimizer
from fsdp_dp.parallel import gather
from fsdp_dp.parallel.blocks import has_forward
from fsdp_dp.privacy.sampling.loader import PrivateLoader

with common.needs_extra("lightning"):
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import (
        BatchSizeFinder,
        LearningRateFinder,
        StochasticWeightAveraging,
        WeightAveraging,
    )
    from lightning.pytorch.plugins import Precision
    from lightning.pytorch.strategies import DDPStrategy

__all__ = ["DPStrategy"]

FORMAT_VERSION = 1  # of the entry in the optimizer's state
_ENTRY = "fsdp_dp"


class DPStrategy(DDPStrategy):
    """Trains a LightningModule privately, on one device or many.

    A step's expected batch is the loader's, times the devices and `accumulate_grad_batches`.
    `training_step` returns the mean of one loss per example, or the model's own loss. Checkpoints
    hold the account.

    Args:
        engine: It keeps the account. The default has `secure_mode=True`, and a `target_epsilon` as
            its hard limit.
        shard: Use FSDP2 and not DDP.
        precision: A precision setting, in place of the Trainer's.
        ddp_options: For Lightning's `DDPStrategy`, such as `timeout`.
        arguments: For `make_private`, or with `target_epsilon` for `make_private_with_epsilon`,
            which is given the Trainer's number of steps. `check_loop=False` is one of them.
            `user_column` names the records' entry that takes the place of `user_ids`.
    """

    precision_plugin: Precision
    optimizers: list[Optimizer]

    def __init__(
        self,
        engine: PrivacyEngine | None = None,
        *,
        shard: bool = False,
        precision: Any = None,
        ddp_options: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        if "criterion" in arguments or arguments.get("wrap_model") is False:
            raise TypeError("DPStrategy takes its loss from training_step; drop that argument")
        if (ddp_options or {}).get("start_method", "popen") != "popen":
            raise ValueError(
                "ranks that Lightning forks or spawns would not bring their privacy account back; "
                "drop start_method, and run a script"
            )
        super().__init__(**ddp_options or {})
        limit, delta = arguments.get("target_epsilon"), arguments.get("target_delta")
        self.engine = engine or PrivacyEngine(secure_mode=True, max_epsilon=limit, delta=delta)
        self._shard, self._setting, self._arguments = shard, precision, arguments
        self._batches: _Batches | None = None

    def _configure_launcher(self) -> None:
        if self.num_processes * self.num_nodes > 1:  # one process needs none, as in a notebook
            super()._configure_launcher()

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        assert self.lightning_module is not None
        if trainer.state.fn == "fit":
            self._refuse_settings(trainer)
        self.accelerator.setup(trainer)
        self._take_over_precision()
        root = self.precision_plugin.convert_module(self.lightning_module)
        network = _network_in(root)
        common.distribute(network, self.root_device, self._shard, self._setting)
        self.model_to_device()
        if trainer.state.fn == "fit":
            self._make_private(trainer, network)
        self.setup_precision_plugin()

    def process_dataloader(self, dataloader: Any) -> Any:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if not trainer.training:
            return dataloader
        if self._batches is not None:
            raise ValueError(
                "DPStrategy takes one training loader, once; drop the others, and "
                "reload_dataloaders_every_n_epochs"
            )
        parts, devices = trainer.accumulate_grad_batches, self.world_size
        self._batches = _Batches(dataloader, parts, devices, self._arguments)
        return self._batches

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self._batches is not None
        assert self.lightning_module is not None
        if self.lightning_module.trainer.accumulate_grad_batches != self._batches.parts:
            raise ValueError(
                "accumulate_grad_batches is part of the guarantee, and must not change"
            )

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return gather.wholes(super().lightning_module_state_dict(), self.is_global_zero)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        own = self.lightning_module.state_dict()
        state = {
            name: common.sharded_like(v, own.get(name))
            for name, v in checkpoint["state_dict"].items()
        }
        self.lightning_module.load_state_dict(state, strict=strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        mechanism = common.mechanism_in(self._optimizer())
        draws, saved = progress.note(mechanism, None, CheckpointGroup(mechanism.layout.ranks))
        # Lightning's loader refuses arrays.
        saved["orders"] = [np.asarray(order).tolist() for order in saved["orders"]]
        account = mechanism.ledger.account.state() | {"draws": draws}
        state = self._optimizer().original_optimizer.state_dict()
        entry = {"version": FORMAT_VERSION, "account": account, "progress": saved}
        return gather.wholes(state, self.is_global_zero) | {_ENTRY: entry}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        optimizer, state = self._optimizer(), dict(checkpoint["optimizer_states"][0])
        if (entry := state.pop(_ENTRY, None)) is None:
            raise CheckpointError(
                "the checkpoint holds no privacy account; to start from its weights, use "
                "load_from_checkpoint in place of ckpt_path"
            )
        if entry["version"] > FORMAT_VERSION:
            raise CheckpointError(f"the checkpoint has format {entry['version']}; upgrade fsdp_dp")
        mechanism, account = common.mechanism_in(optimizer), entry["account"]
        mechanism.ledger.account.load(account)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        state["state"] = {
            number: {
                key: common.sharded_like(value, parameters[number]) for key, value in own.items()
            }
            for number, own in state["state"].items()
        }
        optimizer.original_optimizer.load_state_dict(state)
        orders = [np.array(o) if isinstance(o, list) else o for o in entry["progress"]["orders"]]
        saved = entry["progress"] | {"orders": orders}
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if not 0 < _rewind_to_the_draws_start(trainer) < trainer.num_training_batches:
            saved["epoch"] = None  # Lightning has ended it, perhaps before the loader's end
        steps = sum(account["steps_by_engine"].values())
        loaded = progress.Progress(saved, steps, CheckpointGroup(mechanism.layout.ranks))
        loaded.resume(mechanism, None)
        if (target := self._arguments.get("target_epsilon")) is None:
            loaded.warn_of_other_noise(mechanism)
        else:
            delta, left = self._arguments["target_delta"], self._steps_left(trainer)
            common.keep_to_target(self.engine, optimizer, target, delta, left)

    def _steps_left(self, trainer: Trainer) -> int:
        """Count them as Lightning will, whose earlier epochs may have had another length."""
        arguments, loop, left = self._arguments, trainer.fit_loop, []
        most_steps = arguments.get("steps", trainer.max_steps)
        most_epochs = arguments.get("epochs", trainer.max_epochs)
        if most_steps is not None and most_steps >= 0:
            left.append(most_steps - trainer.global_step)
        if most_epochs is not None and most_epochs >= 0:
            epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
            count = (most_epochs - epochs.ready) * trainer.num_training_batches
            if epochs.processed < epochs.ready and not batches.is_last_batch:
                count += max(trainer.num_training_batches - batches.current.processed, 0)
            left.append(count // trainer.accumulate_grad_batches)
        return min(left)

    def _optimizer(self) -> PrivateOptimizer:
        (optimizer,) = self.optimizers
        assert isinstance(optimizer, PrivateOptimizer)
        return optimizer

    def _refuse_settings(self, trainer: Trainer) -> None:
        for callback in trainer.callbacks:
            name = type(callback).__name__
            if isinstance(callback, LearningRateFinder | BatchSizeFinder):
                raise ValueError(f"{name} would steer by losses with no noise; tune on public data")
            if self._shard and isinstance(callback, StochasticWeightAveraging | WeightAveraging):
                raise ValueError(f"{name} cannot average sharded weights; drop shard=True")

    def _take_over_precision(self) -> None:
        """Have the model's setting cast and scale: Lightning's scaler skips steps by the data."""
        name = self.precision_plugin.precision
        if name not in ("32-true", "64-true"):
            self._setting = name if self._setting is None else self._setting
            self.precision_plugin = Precision()
            self.precision_plugin.precision = name

    def _make_private(self, trainer: Trainer, network: nn.Module) -> None:
        ModuleValidator.validate(trainer.lightning_module, strict=True)
        if trainer.gradient_clip_val:
            common.warn_of_batch_clipping("gradient_clip_val")
        if trainer.fit_loop._combined_loader is None:
            self._batches = None
        self.setup_optimizers(trainer)
        trainer.fit_loop.setup_data()
        if len(self.optimizers) != 1 or self._batches is None:
            raise ValueError("DPStrategy needs one optimizer and one training loader")
        if trainer.num_training_batches % self._batches.parts and not trainer.fast_dev_run:
            raise ValueError(
                f"an epoch of {trainer.num_training_batches} batches would end within a step; make "
                "limit_train_batches a multiple of accumulate_grad_batches"
            )
        arguments = dict(self._batches.arguments)
        fixed = arguments.get("poisson_sampling") is False and "target_epsilon" in arguments
        if fixed and trainer.num_training_batches < len(self._batches):
            raise ValueError(
                "with poisson_sampling=False an epoch costs as much however short it is, so the "
                "run would pass target_epsilon; drop limit_train_batches"
            )
        needs_end = "target_epsilon" in arguments or arguments.get("bands", 1) != 1
        if needs_end and not {"steps", "epochs"} & arguments.keys():
            arguments["steps"] = trainer.estimated_stepping_batches
            if not 0 <= arguments["steps"] < math.inf:
                raise ValueError(
                    "target_epsilon and bands need an end; set max_epochs or max_steps"
                )
        _, optimizer, loader = common.make_private(
            self.engine,
            module=network,
            optimizer=self.optimizers[0],
            **arguments,
        )
        common.accumulate(optimizer, loader, self._batches.parts)
        self.optimizers, self._batches.private = [optimizer], loader
        if len(loader) != self._batches.draws:
            raise ValueError(
                f"an epoch has {len(loader)} draws, where Lightning counts {self._batches.draws}; "
                "set the rate by the loader's batch_size, without sample_rate"
            )


class _Batches:
    """Stands for the private loader, whose length Lightning needs before there is an optimizer."""

    def __init__(
        self, loader: DataLoader[Any], parts: int, devices: int, arguments: Mapping[str, Any]
    ) -> None:
        larger, self.parts = common.with_total_batch_size(loader, parts, devices), parts
        self.arguments = people.with_user_ids({**arguments, "data_loader": larger})
        self.private: PrivateLoader | None = None
        self.sampler, self.draws = getattr(loader, "sampler", None), len(larger)
        ids = self.arguments.get("user_ids")
        if ids is not None or (isinstance(self.sampler, DistributedSampler) and loader.drop_last):
            units = len(cast(Sized, loader.dataset)) if ids is None else people.count(ids)
            size = devices * parts * (loader.batch_size or 1)
            self.draws = units // size if loader.drop_last else math.ceil(units / size)

    def __len__(self) -> int:
        return self.draws * self.parts

    def __iter__(self) -> Iterator[Any]:
        assert self.private is not None
        yield from self.private


def _rewind_to_the_draws_start(trainer: Trainer) -> int:
    """Forget the batches of a step that was under way, as the loader gives its draw again.

    Return the number of batches that are done in this epoch.
    """
    counts = trainer.fit_loop.epoch_loop.batch_progress
    if surplus := counts.current.processed % trainer.accumulate_grad_batches:
        for count in (counts.current, counts.total):
            count.ready = count.started = count.completed = count.processed - surplus
            count.processed -= surplus
        counts.is_last_batch = False
    return counts.current.processed


def _network_in(module: nn.Module) -> nn.Module:
    """Return the child that holds all the state, if one does, as `training_step` may call that."""
    count = len(module.state_dict())
    for child in module.children():
        if has_forward(child) and len(child.state_dict()) == count:
            return child
    return module
