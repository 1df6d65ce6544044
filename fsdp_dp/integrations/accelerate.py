"""Private training in a loop that uses Hugging Face Accelerate."""

from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fsdp_dp.engine import PrivacyEngine
from fsdp_dp.integrations import common, fsdp_options

with common.needs_extra("hf"):
    from accelerate import Accelerator

from fsdp_dp.integrations.accelerator import OnDevice, is_taken_over, take_over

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
            `check_loop=False` is one of them. `user_column` names the records' entry that takes the
            place of `user_ids`.
    """
    if (kind := accelerator.distributed_type.name) in _OTHER_STRATEGIES:
        raise ValueError(f"fsdp_dp cannot train under {kind}; configure Accelerate for DDP or FSDP")
    precision = common.precision_or(precision, accelerator.mixed_precision)
    common.require_all_ranks(accelerator.num_processes, "the accelerator", "cpu=True")
    for name, thing in (("model", module), ("optimizer", optimizer), ("loader", data_loader)):
        if getattr(thing, "_is_accelerate_prepared", False) and not is_taken_over(thing):
            raise ValueError(f"the {name} is prepared already; leave it out of accelerator.prepare")
    if shard is None:
        shard = kind == "FSDP" or fsdp_options.launched_with_fsdp()
    fsdp_options.warn_of_ignored(accelerator)
    common.distribute(module, accelerator.device, shard, precision, optimizer)

    parts = accelerator.gradient_accumulation_steps
    processes = 1 if accelerator.split_batches else accelerator.num_processes
    data_loader = common.with_total_batch_size(data_loader, parts, processes)
    first, private, *criterion, loader = common.make_private(
        engine, module=module, optimizer=optimizer, data_loader=data_loader, **arguments
    )
    common.accumulate(private, loader, parts)
    take_over(accelerator, engine, module, private)
    total = round(private.expected_batch_size / parts)
    return first, private, *criterion, OnDevice(loader, accelerator, total)
