"""Overrides of an Accelerator's methods for a private run, and the loader that it gets."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate import utils
from torch import Tensor, nn

from fsdp_dp.engine import PrivacyEngine
from fsdp_dp.integrations import common
from fsdp_dp.parallel import gather
from fsdp_dp.privacy.sampling.loader import PrivateLoader

_MARK = "_fsdp_dp_taken_over"


class OnDevice:
    """The private loader, whose length counts the batches that it yields."""

    def __init__(self, loader: PrivateLoader, accelerator: Any, total_batch_size: int) -> None:
        self._loader, self._accelerator = loader, accelerator
        self.dataset, self.sampler = loader.dataset, loader.sampler
        self.batch_size, self.total_batch_size = None, total_batch_size  # as in Accelerate's own

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader) * self._loader.least_parts

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            if self._accelerator.gradient_accumulation_steps != self._loader.least_parts:
                raise ValueError("gradient_accumulation_steps is fixed by prepare_private")
            yield utils.send_to_device(batch, self._accelerator.device)

    @property
    def batch_sampler(self) -> Any:
        raise AttributeError(
            "after load_state the private loader goes on where it was; drop skip_first_batches, "
            "or call the accelerator's method of that name"
        )


def is_taken_over(thing: Any) -> bool:
    return _MARK in vars(thing)


def take_over(accelerator: Any, engine: PrivacyEngine, module: nn.Module, optimizer: Any) -> None:
    """Keep the accelerator from wrapping, scaling and clipping, and have it save the account."""
    if not is_taken_over(accelerator):
        vars(accelerator)[_MARK] = _Methods(accelerator)
    vars(accelerator)[_MARK].runs[module] = engine, optimizer
    for thing in (module, optimizer):
        vars(thing).update({"_is_accelerate_prepared": True, _MARK: True})
    vars(optimizer).update(step_was_skipped=False, optimizer=optimizer.original_optimizer)


class _Methods:
    """Each public one takes the place of the accelerator's own."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator, self._own = accelerator, type(accelerator)
        self.runs: dict[nn.Module, tuple[PrivacyEngine, Any]] = {}  # engine and optimizer
        if accelerator.scaler is not None:  # the precision setting scales the loss
            accelerator.scaler = torch.amp.GradScaler(enabled=False)
        names = [name for name in vars(_Methods) if not name.startswith("_")]
        vars(accelerator).update({name: getattr(self, name) for name in names})
        accelerator.register_save_state_pre_hook(self._save_runs)
        accelerator.register_load_state_pre_hook(self._load_runs)

    def clip_grad_norm_(self, *_: Any, **__: Any) -> Tensor:
        common.warn_of_batch_clipping("Accelerate's gradient clipping")
        return torch.zeros(())

    clip_grad_value_ = clip_grad_norm_

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        if model in self.runs:
            return contextlib.nullcontext()
        return self._own.no_sync(self._accelerator, model)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if isinstance(dataloader, OnDevice):  # it goes on where the checkpoint was
            return dataloader
        return accelerate.skip_first_batches(dataloader, num_batches)

    def gather(self, tensor: Any) -> Any:
        """Join the ranks' tensors, which a draw makes unequally long."""

        def joined(own: Tensor) -> Tensor:
            own = torch.atleast_1d(own)
            sizes = utils.gather(torch.tensor([len(own)], device=own.device)).tolist()
            padded = own.new_zeros(max(sizes) or 1, *own.shape[1:])
            padded[: len(own)] = own.detach()
            parts = utils.gather(padded).split(len(padded))
            return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

        if self._accelerator.num_processes == 1:
            return tensor
        return utils.recursively_apply(joined, tensor, error_on_other_type=True)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Return a private model's state whole, on each node's first rank. All ranks call this."""
        if model not in self.runs:
            return self._own.get_state_dict(self._accelerator, model, unwrap)
        return gather.wholes(model.state_dict(), self._accelerator.is_local_main_process)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        self._unregister_private_objects()
        folder = self._own.save_state(self._accelerator, *args, **kwargs)
        # The generators' state shows the draws' sizes, and a seed that may also be the key's.
        name = f"{utils.RNG_STATE_NAME}_{self._accelerator.process_index}.pkl"
        Path(folder, name).unlink(missing_ok=True)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        self._unregister_private_objects()
        self._own.load_state(self._accelerator, *args, **kwargs)
        self._accelerator.step = 0  # the loader goes on with a whole draw

    def free_memory(self, *objects: Any) -> Any:
        self.runs.clear()
        return self._own.free_memory(self._accelerator, *objects)

    def _unregister_private_objects(self) -> None:
        """Leave private objects that `prepare` has got as well to the engine's checkpoint."""
        for listed in (self._accelerator._models, self._accelerator._optimizers):
            listed[:] = [thing for thing in listed if not is_taken_over(thing)]

    def _save_runs(self, _models: Any, _weights: Any, path: str) -> None:
        for number, (module, (engine, optimizer)) in enumerate(self.runs.items()):
            engine.save_checkpoint(_folder_of(number, path), module=module, optimizer=optimizer)

    def _load_runs(self, _models: Any, path: str) -> None:
        for number, (module, (engine, optimizer)) in enumerate(self.runs.items()):
            engine.load_checkpoint(_folder_of(number, path), module=module, optimizer=optimizer)


def _folder_of(run: int, path: str) -> Path:
    return Path(path, f"{common.FOLDER}_{run}" if run else common.FOLDER)
