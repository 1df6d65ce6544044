"""What the integrations share: they wrap the model, and turn accumulation into one large draw."""

import contextlib
import copy
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from fsdp_dp.engine import PrivacyEngine
from fsdp_dp.errors import failed_import
from fsdp_dp.integrations.people import with_user_ids
from fsdp_dp.mechanism import Mechanism
from fsdp_dp.optimizer import mechanism_behind
from fsdp_dp.parallel.ddp import DPDDP, is_wrapped
from fsdp_dp.parallel.fsdp import FSDP2Wrapper
from fsdp_dp.precision.dtypes import HALF
from fsdp_dp.precision.models import half_dtype, set_up_whole, setting_of
from fsdp_dp.precision.setting import Precision
from fsdp_dp.privacy.accounting import accountants
from fsdp_dp.privacy.accounting.budget import Budget
from fsdp_dp.privacy.sampling.loader import PrivateLoader

FOLDER = "fsdp_dp"  # of the engine's checkpoint, inside the library's


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, RuntimeError) as error:  # a lazy import may raise either
        raise ImportError(failed_import(error, "this", extra)) from error


def require_all_ranks(counted: int, by: str, fix: str) -> None:
    """Raise if a library sees fewer processes than run, as on CPUs unless it is told of them."""
    running = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", 1)
    if counted < int(running):
        raise ValueError(f"{by} counts {counted} of the {running} processes; on CPUs, set {fix}")


def precision_or(setting: Any, mixed_precision: str) -> Any:
    """Return the user's precision `setting`, or else Hugging Face's `mixed_precision`, if set."""
    return mixed_precision if setting is None and mixed_precision != "no" else setting


def computes_in_half(model: nn.Module) -> bool:
    setting = setting_of(model)
    return bool(setting and half_dtype(setting)) or any(p.dtype in HALF for p in model.parameters())


def distribute(
    model: nn.Module,
    device: torch.device,
    shard: bool,
    precision: Any,
    optimizer: Optimizer | None = None,
) -> None:
    """Wrap `model` for all ranks, in place, unless it already is, with this `precision`."""
    own = setting_of(model)
    if is_wrapped(model) or (own is not None and not dist.is_initialized()):
        settings = own or Precision(), Precision.read(precision)
        first, second = (dataclasses.replace(s, high_precision_layers=()) for s in settings)
        if precision is not None and first != second:
            raise ValueError(
                f"the model is already wrapped, with a precision other than {precision!r}; give "
                "the wrapper that setting too, or set it there alone"
            )
        if not any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            model.to(device)
        return
    if not dist.is_initialized():
        set_up_whole(model.to(device), Precision.read(precision))
    elif shard:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        FSDP2Wrapper(model, mesh=mesh, precision=precision)
        if optimizer is not None:
            _follow_parameters(optimizer, names, model)
    else:
        DPDDP(model.to(device), precision=precision)


def make_private(engine: PrivacyEngine, **arguments: Any) -> tuple[Any, ...]:
    arguments = with_user_ids(arguments)
    sampler = getattr(arguments["data_loader"], "sampler", None)
    several = dist.is_initialized() and dist.get_world_size() > 1
    fixed_batches = arguments.get("poisson_sampling") is False
    if fixed_batches and several and not isinstance(sampler, DistributedSampler):
        raise ValueError("with poisson_sampling=False, give the loader a DistributedSampler")
    if "target_epsilon" not in arguments:
        return engine.make_private(**arguments)
    result = engine.make_private_with_epsilon(**arguments)
    budget, target = mechanism_in(result[1]).ledger.account.budget, arguments["target_epsilon"]
    if budget and budget.limit < target and budget.delta <= arguments["target_delta"]:
        raise ValueError(
            f"the engine's max_epsilon = {budget.limit:g} would end the run with an error before "
            f"target_epsilon = {target:g}; lower the target"
        )
    return result


def mechanism_in(optimizer: Optimizer) -> Mechanism:
    mechanism = mechanism_behind(optimizer)
    assert mechanism is not None
    return mechanism


def keep_to_target(
    engine: PrivacyEngine, optimizer: Optimizer, target: float, delta: float, steps: int
) -> None:
    """After a resume, choose the noise anew unless the `steps` left end just under the target."""
    if steps <= 0:
        return
    mechanism, accountant = mechanism_in(optimizer), engine.accountant.mechanism()
    history, ledger = mechanism.ledger.account.history, mechanism.ledger
    price = functools.partial(ledger.price_of_the_rest, steps=steps)
    end = accountants.epsilon(history + price(mechanism.plan.noise_multiplier), delta, accountant)
    if not mechanism.layout.ranks.first_ranks_number(0.99 * target <= end.value <= target):
        sigma = accountants.calibrate_the_rest(target, delta, accountant, history, price)
        sigma, before = mechanism.layout.ranks.first_ranks_number(sigma), mechanism.plan
        mechanism.set_noise_multiplier(sigma)
        if (bands := ledger.epochs.bands) > 1 and sigma > 1.2 * before.noise_multiplier:
            warnings.warn(
                "A resume begins a new cycle of bands, so to keep to target_epsilon the noise "
                f"multiplier rises from {before.noise_multiplier:.4g} to {sigma:.4g} for the "
                f"{steps} steps left. Save checkpoints at multiples of {bands} steps.",
                stacklevel=2,
            )
    ledger.hold_to(Budget(target, delta, accountant), price(mechanism.plan.noise_multiplier), steps)


def with_total_batch_size(loader: DataLoader[Any], parts: int, devices: int) -> DataLoader[Any]:
    """Return `loader` as the engine must read it, for draws of `parts` batches on each device."""
    batcher = getattr(loader, "batch_sampler", None)
    if type(batcher) is not BatchSampler:
        return loader  # which the engine refuses
    factor = parts if isinstance(batcher.sampler, DistributedSampler) else parts * devices
    size, larger = factor * batcher.batch_size, copy.copy(loader)
    batcher = BatchSampler(batcher.sampler, size, batcher.drop_last)
    vars(larger).update(batch_size=size, batch_sampler=batcher)
    return larger


def accumulate(optimizer: Optimizer, loader: PrivateLoader, parts: int) -> None:
    """Fit a loop that takes `parts` batches for each step, and divides each one's loss by that."""
    if (mechanism := mechanism_in(optimizer)).ledger.cuts_draws:
        limit = "batch_size" if mechanism.ledger.max_size else "tokens"
        raise ValueError(
            f"max_physical_{limit} would give the loop more batches than it counts on; "
            "lower the loader's batch_size and accumulate more"
        )
    loader.least_parts = mechanism.clipper.scale.loss_divisor = parts


def sharded_like(value: Any, like: Any) -> Any:
    """Return this rank's shard of `value`, if `like` is sharded and has its shape."""
    if isinstance(like, DTensor) and isinstance(value, Tensor) and value.shape == like.shape:
        return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    return value


def warn_of_batch_clipping(what: str) -> None:
    warnings.warn(
        f"{what} has no effect, as each example is clipped and only optimizer.step() writes "
        "gradients. To clip the noised gradient, set max_gradient_norm in the precision setting.",
        stacklevel=3,
    )


def _follow_parameters(optimizer: Optimizer, names: dict[int, str], module: nn.Module) -> None:
    """Give the optimizer the parameters with which sharding has replaced its own."""
    now = dict(module.named_parameters())
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if (new := now.get(names.get(id(old), ""), old)) is old:
                continue
            if optimizer.state.get(old):
                raise ValueError(
                    "the optimizer has state for whole parameters; pass a new one, and resume "
                    "from a checkpoint afterwards"
                )
            group["params"][index] = new
