"""GradScaler: loss scaling that keeps the privacy guarantee."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fsdp_dp import check
from fsdp_dp.clipping.forward.call import Call, call_of
from fsdp_dp.graphs import walk
from fsdp_dp.mechanism import Mechanism
from fsdp_dp.optimizer import mechanism_behind
from fsdp_dp.precision.loss_scale import LossScale
from fsdp_dp.trees import map_tensors


class GradScaler:
    """Takes the place of `torch.amp.GradScaler`, with the same arguments and calls.

    Each example is unscaled before it is clipped. One that overflows adds nothing, and no step is
    skipped. The scale follows a noised count of overflows, which is paid for out of the optimizer's
    noise multiplier, so ε is the same as with no scaler. `device` is accepted and not needed.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not isinstance(device, str | torch.device):
            raise TypeError(f"device must be a name such as 'cuda', got {device!r}")
        if check.positive("growth_factor", growth_factor) <= 1:
            raise ValueError(f"growth_factor must be above 1, got {growth_factor}")
        self._enabled = check.flag("enabled", enabled)  # until a loss in bf16 switches it off
        self._has_state = self._enabled
        self._scale = LossScale(
            value=check.positive("init_scale", init_scale),
            lowest=min(init_scale, 1.0),
            growth=growth_factor,
            backoff=check.probability("backoff_factor", backoff_factor),
            interval=check.count("growth_interval", growth_interval),
        )
        self._counts: list[tuple[float, float]] = []  # from steps since the last `update`

    def scale(self, outputs: Any) -> Any:
        """Return a loss, or a container of losses, multiplied by the scale."""
        return map_tensors(self._scaled, outputs)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Do nothing: gradients are unscaled in the backward, and written only by the step.

        To clip the noised gradient, set `max_gradient_norm` in the precision setting.
        """
        _require_private(optimizer)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Step the private `optimizer`, whatever has overflowed."""
        mechanism = _require_private(optimizer)
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if not mechanism.hooks.private:
            raise RuntimeError(
                "fsdp_dp.GradScaler unscales only private gradients; under non_private(), use "
                "torch.amp.GradScaler with optimizer.original_optimizer"
            )
        with mechanism.counting_overflows(self._counts):
            return optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Move the scale by the latest step's count, or set it. A micro-batch moves nothing."""
        counts, self._counts = self._counts, []
        if new_scale is not None:
            self._scale.value = check.positive("new_scale", float(new_scale))
            return
        for count, std in counts:
            self._scale.observe(count, std)

    def get_scale(self) -> float:
        return self._scale.value if self._enabled else 1.0

    def is_enabled(self) -> bool:
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        if not self._has_state:
            return {}
        scale = self._scale
        settings = {"growth_factor": scale.growth, "backoff_factor": scale.backoff}
        return scale.state() | settings | {"growth_interval": scale.interval}

    def load_state_dict(self, state_dict: Mapping[str, Any] | None) -> None:
        """Load the state of this class or of torch's. An empty one loads with a notice."""
        if not self._enabled:
            return
        scale, state = self._scale, state_dict or {}
        scale.load(state)
        scale.growth = state.get("growth_factor", scale.growth)
        scale.backoff = state.get("backoff_factor", scale.backoff)
        scale.interval = state.get("growth_interval", scale.interval)

    def _scaled(self, loss: Tensor) -> Tensor:
        calls = [call for call in map(call_of, walk([loss.grad_fn])) if call]
        dtypes = {dtype for call in calls for dtype in call.dtypes}
        if self._enabled and torch.bfloat16 in dtypes and torch.float16 not in dtypes:
            self._enabled = False
            warnings.warn(
                "bf16 has the range of fp32 and uses no loss scaler, so this one is switched off.",
                stacklevel=2,
            )
        return _Scaled.apply(loss, self._scale.value, calls) if self._enabled else loss


class _Scaled(torch.autograd.Function):
    """Scales a loss, and tells the model's calls so when its backward passes."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, scale: float, calls: list[Call]) -> Any:
        ctx.scale, ctx.calls = scale, calls
        return loss * scale

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        for call in ctx.calls:
            call.loss_scale = ctx.scale
        return gradient * ctx.scale, None, None


def _require_private(optimizer: torch.optim.Optimizer) -> Mechanism:
    if (mechanism := mechanism_behind(optimizer)) is None:
        raise TypeError(
            f"fsdp_dp.GradScaler needs the optimizer that make_private returned, got "
            f"{type(optimizer).__name__}; for other training, use torch.amp.GradScaler"
        )
    return mechanism
