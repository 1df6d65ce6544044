"""What `make_private` reads off its arguments and checks, before it hooks the model."""

import array
import dataclasses
import inspect
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fsdp_dp import check
from fsdp_dp.clipping.styles import ClippingStyle
from fsdp_dp.compat.loader import plain_loader
from fsdp_dp.mechanism import mechanism_of
from fsdp_dp.parallel.fsdp import allow_mixed_dtypes
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.parallel.ranks import Ranks, require_agreement
from fsdp_dp.platforms import require_supported_device
from fsdp_dp.precision import quantized
from fsdp_dp.precision.setting import Precision
from fsdp_dp.privacy.accounting.account import Account
from fsdp_dp.privacy.accounting.ledger import Ledger
from fsdp_dp.privacy.noise.banded import best_coefficients
from fsdp_dp.privacy.plan import Plan
from fsdp_dp.privacy.sampling.epochs import Epochs, read_loader, selection, with_bands
from fsdp_dp.privacy.sampling.loader import PrivateLoader


def prepare_model(module: nn.Module) -> Layout:
    """Return the module's layout, or raise if it cannot be trained."""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ValueError("the module has no trainable parameter; unfreeze those to be trained")
    require_supported_device(module)
    quantized.adopt(module)
    allow_mixed_dtypes(module)
    return Layout(module)


def read_sampling(
    loader: DataLoader[Any],
    ranks: Ranks,
    *,
    poisson: bool,
    rate: float | None,
    user_ids: Any,
    max_records_per_user: int | None,
    bands: int,
) -> tuple[DataLoader[Any], Epochs]:
    """Return the ordinary loader behind `loader`, and what an epoch of private batches will be."""
    if isinstance(loader, PrivateLoader):
        loader = loader.original
    loader, rate = plain_loader(loader, poisson, rate)
    epochs = read_loader(loader, ranks, poisson, rate, user_ids, max_records_per_user)
    return loader, with_bands(epochs, bands)


def noise_coefficients(bands: int, steps: int | None, ranks: Ranks) -> tuple[float, ...]:
    """Return the first rank's, as processors may round the search differently."""
    steps = None if steps is None else check.count("steps", steps)
    require_agreement(ranks, {"bands": (bands, bands > 1 and steps)})
    if bands == 1:
        return (1.0,)
    if steps is None:
        raise ValueError("bands needs steps=, the length of training, to choose its noise")
    own = array.array("d", best_coefficients(bands, steps))
    return tuple(array.array("d", ranks.first_ranks_bytes(own.tobytes())))


def settings_to_agree_on(
    layout: Layout,
    dataset: Any,
    plan: Plan,
    style: ClippingStyle,
    precision: Precision,
    ledger: Ledger,
) -> dict[str, Any]:
    """Return what must be equal on all ranks, each under the name that an error gives it."""
    epochs, account = ledger.epochs, ledger.account
    return dataclasses.asdict(plan) | {
        "data_size": epochs.data_size,
        "clipping": style,
        "precision": dataclasses.replace(precision, high_precision_layers=()),
        "the loader's sampler": epochs.signature,
        "the indices of the data's Subset": selection(dataset),
        "the people": epochs.users and (epochs.users.digest, epochs.users.cap),
        "max_physical_batch_size": ledger.max_size,
        "lengths": ledger.lengths and ledger.lengths.digest,
        "max_physical_tokens": ledger.max_tokens,
        "the parameters' shapes": [(s.name, s.parameter.shape) for s in layout.slices],
        "the trainable parameters": [s.parameter.requires_grad for s in layout.slices],
        "check_loop": ledger.follows,
        "the budget": account.budget and (account.budget.limit, account.budget.delta),
        "what was spent": (account.steps, account.draws),
    }


def require_earlier_steps(model: nn.Module, account: Account) -> None:
    """Raise if another engine has trained `model` by steps that `account` does not count."""
    if (earlier := mechanism_of(model)) is not None and not account.covers(earlier.ledger.account):
        raise ValueError(
            f"another engine has trained this model for {earlier.ledger.account.steps} steps, "
            "which this one's ε would leave out; use that engine. To resume a checkpoint, build "
            "the model anew, and to train on other data, call its to_standard_module() first"
        )


def refuse_unusable_optimizer(optimizer: Optimizer, layout: Layout, precision: Precision) -> None:
    """Raise if `optimizer` evaluates the loss itself, as LBFGS does, or cannot step shards."""
    kinds = {kind.__name__ for kind in type(optimizer).__mro__}  # transformers has an Adafactor too
    if kinds & {"Adafactor", "Rprop", "SparseAdam"} and layout.sharded:
        raise ValueError(
            f"{type(optimizer).__name__} cannot step sharded parameters; "
            "use DPDDP, or another optimizer"
        )
    stored = precision.dtype == "float16" and not precision.mixed
    for group in optimizer.param_groups:
        in_fp16 = stored or any(
            p.dtype == torch.float16 and p.requires_grad for p in group["params"]
        )
        if in_fp16 and isinstance(eps := group.get("eps"), float) and eps < 2**-24:
            raise ValueError(
                f"{type(optimizer).__name__}'s eps = {eps:g} is zero in fp16, so the weights would "
                "turn to NaN; use precision 'fp16', which keeps them in fp32, or 'bf16-true'"
            )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"{type(optimizer).__name__} needs a closure, through which it would see the loss with "
            "no noise; use an optimizer that needs only gradients, such as SGD or AdamW"
        )
