"""`verify`: tests the engine's guarantee on the user's own model, data and loop."""

import re
import warnings
from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from fsdp_dp import recompute_compat
from fsdp_dp.check import positive
from fsdp_dp.clipping.loop import faults
from fsdp_dp.platforms import require_supported_device
from fsdp_dp.random_state import RandomState
from fsdp_dp.verification import exactness, sensitivity
from fsdp_dp.verification.copies import NoDropout, device_of

Loss = Callable[[nn.Module, Any], Tensor]


@overload
def verify(
    model: nn.Module, batch: Any, loss: nn.Module | Loss, *, tolerance: float | None = None
) -> dict[str, float]: ...


@overload
def verify(
    model: nn.Module,
    batch: DataLoader[Any],
    *,
    step: Callable[..., Any],
    tolerance: float | None = None,
    **arguments: Any,
) -> float: ...


def verify(
    model: nn.Module,
    batch: Any,
    loss: nn.Module | Loss | None = None,
    *,
    step: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    **arguments: Any,
) -> dict[str, float] | float:
    """Raise `UnsupportedModelError` if a `loss` is not clipped exactly, or a `step` is not bounded.

    With `loss`, the engine's clipped sum must be the one-example loop's. Return each trainable
    parameter's relative error.

    With `step`, one record more must move the clipped sum by no more than the bound. Each record of
    one batch is tried, through the collate function and the step. Return the farthest move, in
    units of the bound.

    All runs are on copies of the model, on this rank alone, with no DP noise and no dropout, and
    with a bound that clips about half of the examples. A `step` also runs with one that clips all.
    An example gets the same numbers from torch's generators in every run. Where other randomness
    hides the answer, the error says so. What the engine would refuse in training raises here too.

    Args:
        model: The model, private or not, but not yet sharded.
        batch: Tensors, or containers of them, with two or more examples along the first dimension.
            With `step`, a `DataLoader`. Its `batch_size` records are used, and 16 at most.
        loss: A `torch.nn` loss, for a batch of (inputs, targets). Or a function of the model and
            a batch, which returns one loss per example or their mean.
        step: The loop's body, up to and with `optimizer.step()`. It is given what `make_private`
            returns, with a batch in place of the loader: `step(model, optimizer, batch)`, or
            `step(model, optimizer, criterion, batch)`.
        tolerance: The largest relative error. The default is 5e-2 in half precision. Otherwise it
            is 1e-3 with `step`, and with `loss` it is 1e-4 or five times what rounding alone does
            to the loop, up to 0.1.
        arguments: With `step`, further ones for `make_private`, such as `criterion`,
            `loss_reduction`, or a `max_grad_norm` in place of those two bounds.
    """
    if (loss is None) == (step is None):
        raise TypeError("verify takes either a batch and a loss, or a DataLoader and step=")
    if arguments and step is None:
        raise TypeError(f"verify takes {', '.join(arguments)} only with step=")
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError("verify needs whole parameters; call it before FSDP2Wrapper")
    require_supported_device(model)
    tolerance = None if tolerance is None else positive("tolerance", tolerance)
    state = RandomState(device_of(model))
    try:
        with (
            NoDropout(),
            torch.enable_grad(),
            recompute_compat.repeatable_checkpoints(),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "The model is not wrapped")
            warnings.filterwarnings("ignore", re.escape(faults.NOT_FOLLOWED))  # it points here
            if step is not None:
                return sensitivity.measure(model, batch, step, tolerance, arguments)
            return exactness.compare(model, batch, loss, tolerance)
    finally:
        state.restore()
