"""Private training in a loop that uses Hugging Face Accelerate."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fsdp_dp.engine import PrivacyEngine
from fsdp_dp.integrations import common
from fsdp_dp.privacy.loader import PrivateLoader

with common.needs_extra("hf"):
    from accelerate import Accelerator, skip_first_batches
    from accelerate.utils import send_to_device

__all__ = ["prepare_private"]

_OTHER_STRATEGIES = ("DEEPSPEED", "MEGATRON_LM", "XLA")


def prepare_private(
    accelerator: Accelerator,
    engine: PrivacyEngine,
    *,
    module: nn.Module,
    optimizer: Optimizer,
    data_loader: DataLoader[Any],
    shard: bool | None = None,
    precision: Any = None,
    **arguments: Any,
) -> tuple[Any, ...]:
    """Take the place of `accelerator.prepare` for these three, and return what `make_private` does.

    A step's expected batch is the loader's, times the processes and the accumulation steps. The
    returned loader yields each draw in that many steps. `save_state` and `load_state` then hold
    the model, the optimizer and the privacy account.

    Args:
        accelerator: It gives the device, the precision and the accumulation.
        engine: It keeps the account.
        module: The model, not prepared.
        optimizer: Its optimizer, not prepared.
        data_loader: The training data, not prepared.
        shard: Use FSDP2 and not DDP. By default that is so if the accelerator has an FSDP plugin.
        precision: A precision setting, in place of the accelerator's `mixed_precision`.
        arguments: For `make_private`, or with `target_epsilon` for `make_private_with_epsilon`.
    """
    if (kind := accelerator.distributed_type.name) in _OTHER_STRATEGIES:
        raise ValueError(f"fsdp_dp cannot train under {kind}; configure Accelerate for DDP or FSDP")
    if precision is None and accelerator.mixed_precision != "no":
        precision = accelerator.mixed_precision
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    common.distribute(
        module, accelerator.device, kind == "FSDP" if shard is None else shard, precision
    )
    _follow_parameters(optimizer, names, module)

    parts = accelerator.gradient_accumulation_steps
    processes = 1 if accelerator.split_batches else accelerator.num_processes
    data_loader = common.enlarged(data_loader, parts, processes)
    first, private, *criterion, loader = common.make_private(
        engine, module=module, optimizer=optimizer, data_loader=data_loader, **arguments
    )
    common.accumulate(private, loader, parts)
    _take_over(accelerator, engine, module, private)
    return first, private, *criterion, _OnDevice(loader, accelerator.device)


class _OnDevice:
    """The private loader, whose length counts the batches that it yields."""

    def __init__(self, loader: PrivateLoader, device: torch.device) -> None:
        self._loader, self._device = loader, device
        self.dataset, self.sampler = loader.dataset, loader.sampler

    def __len__(self) -> int:
        return len(self._loader) * self._loader.least_parts

    def __iter__(self) -> Iterator[Any]:
        return (send_to_device(batch, self._device) for batch in self._loader)


def _follow_parameters(optimizer: Optimizer, names: dict[int, str], module: nn.Module) -> None:
    """Give the optimizer the parameters with which sharding has replaced its own."""
    now = dict(module.named_parameters())
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if (new := now.get(names.get(id(old), ""), old)) is old:
                continue
            if optimizer.state.get(old):
                raise ValueError(
                    "the optimizer has state for whole parameters; pass a new one, and resume "
                    "with accelerator.load_state afterwards"
                )
            group["params"][place] = new


def _take_over(
    accelerator: Accelerator, engine: PrivacyEngine, module: nn.Module, optimizer: Any
) -> None:
    """Keep the accelerator from wrapping, scaling and clipping, and have it save the account."""

    def clip(*_: Any, **__: Any) -> Tensor:
        common.warn_of_batch_clipping("Accelerate's gradient clipping")
        return torch.zeros(())

    def skip(dataloader: Any, num_batches: int = 0) -> Any:
        resumes_itself = isinstance(dataloader, _OnDevice)
        return dataloader if resumes_itself else skip_first_batches(dataloader, num_batches)

    parts: dict[str, Any] = {"module": module, "optimizer": optimizer}
    if accelerator.scaler is not None:  # the precision setting scales the loss
        accelerator.scaler = torch.amp.GradScaler(enabled=False)
    vars(accelerator).update(
        clip_grad_norm_=clip,
        clip_grad_value_=clip,
        no_sync=lambda model: contextlib.nullcontext(),
        skip_first_batches=skip,
    )
    vars(module)["_is_accelerate_prepared"] = True
    vars(optimizer).update(
        _is_accelerate_prepared=True, step_was_skipped=False, optimizer=optimizer.original_optimizer
    )
    accelerator.register_save_state_pre_hook(
        lambda _, __, path: engine.save_checkpoint(Path(path) / common.FOLDER, **parts)
    )
    accelerator.register_load_state_pre_hook(
        lambda _, path: engine.load_checkpoint(Path(path) / common.FOLDER, **parts)
    )
