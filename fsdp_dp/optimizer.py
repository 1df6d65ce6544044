"""The optimizer that `make_private` returns."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fsdp_dp import torch_compat
from fsdp_dp.clipping.backward import Backward, Sink
from fsdp_dp.clipping.styles import Flat
from fsdp_dp.clipping.tape import Tape
from fsdp_dp.parallel.accumulator import Accumulator, Intake
from fsdp_dp.parallel.cap import Cap
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.parallel.wire import Wire
from fsdp_dp.precision.loss_scale import LossScale
from fsdp_dp.precision.setting import Precision
from fsdp_dp.privacy.dropped import Dropped
from fsdp_dp.privacy.ledger import Ledger, Tally
from fsdp_dp.privacy.noise import Noise
from fsdp_dp.privacy.plan import Plan

_SCALE_KEY = "loss_scale"  # in `state_dict`


class PrivateOptimizer(torch_compat.NotifiedByGradScaler, Optimizer):
    """Steps the user's optimizer on noised sums of clipped gradients, and on nothing else.

    Parameter groups, state and hooks are the wrapped optimizer's, so a learning-rate scheduler may
    be built on either.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        model: nn.Module,
        layout: Layout,
        plan: Plan,
        style: Flat,
        precision: Precision,
        ledger: Ledger,
        noise: Noise,
    ) -> None:
        self.original_optimizer = optimizer
        self._layout, self._plan, self._ledger, self._noise = layout, plan, ledger, noise
        self._accumulator = Accumulator(layout)
        self._rates_in_draw: list[float] | None = None
        self._style, self._precision = style, precision
        self._loss_scale, self._dropped = LossScale.of(precision), Dropped()
        self._scalers_counts: list[tuple[float, float]] | None = None
        sink = Sink(self._open_intake, self._dropped.note)
        self.tape = Tape(model, layout, Backward(layout.ranks, plan, style, self._loss_scale, sink))
        self._clear_gradients()

    @property
    def noise_multiplier(self) -> float:
        return self._plan.noise_multiplier

    @property
    def max_grad_norm(self) -> float:
        """The bound over all parameters together, for the coming step."""
        return self._style.bound

    @property
    def expected_batch_size(self) -> int:
        """The batch size that was asked for, over all ranks."""
        return self._plan.batch_size

    @property
    def accumulating(self) -> bool:
        """Whether the last `step()` only added a micro-batch, with more of its draw to come."""
        return self._ledger.mid_draw

    @property
    def loss_scale(self) -> float:
        """The scale that the precision setting applies in the coming step."""
        return 1.0 if self._loss_scale is None else self._loss_scale.value

    @property
    def dropped_fraction(self) -> float:
        """The share of this rank's examples so far that were not finite. It has no noise."""
        return self._dropped.fraction

    @contextlib.contextmanager
    def counting_overflows(self, counts: list[tuple[float, float]]) -> Iterator[None]:
        """Have each update append its noised count of overflows, and that noise's deviation."""
        self._scalers_counts = counts
        try:
            yield
        finally:
            self._scalers_counts = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the noised sum, unless the draw has further micro-batches."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        check_optimizer(self.original_optimizer, self._layout)
        self._check_rates()
        self._drop_abandoned_draw()
        tally = self._ledger.settle()
        if tally is None:
            self._rates_in_draw = self._rates()
            return loss
        self._rates_in_draw = None
        self.tape.steps += 1
        self._layout.reshard()
        self._clear_gradients()
        self._release(tally)
        if isinstance(self.original_optimizer, torch.optim.SparseAdam):
            for piece in self._layout.slices:
                if piece.parameter.grad is not None:
                    piece.parameter.grad = piece.parameter.grad.to_sparse(1)
        self.original_optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the last step's noised gradients. The sum for the coming step is out of reach."""
        self.original_optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        state = self.original_optimizer.state_dict()
        return state if self._loss_scale is None else state | {_SCALE_KEY: self._loss_scale.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.original_optimizer.load_state_dict(
            {key: value for key, value in state_dict.items() if key != _SCALE_KEY}
        )
        if self._loss_scale is not None:
            self._loss_scale.load(state_dict.get(_SCALE_KEY))

    def __getattr__(self, name: str) -> Any:
        if name == "original_optimizer":
            raise AttributeError(name)
        return getattr(self.original_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("noise_multiplier", "max_grad_norm", "expected_batch_size"):
            raise AttributeError(f"{name} is fixed; call make_private again to change it")
        if name == "grad_scale":
            raise ValueError(
                "torch's GradScaler would have scaled gradients clipped, and skips steps by the "
                "data; use fsdp_dp.GradScaler, which takes the same arguments"
            )
        shared = name in ("param_groups", "state", "defaults")
        object.__setattr__(self.original_optimizer if shared else self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a private optimizer holds the noise key; save optimizer.state_dict()")

    def _release(self, tally: Tally) -> None:
        """Write the noised gradients, charge the step, and act on its noised counts."""
        plan, scale, noise = self._plan, self._loss_scale, self._noise
        counted = self._scalers_counts is not None or (scale is not None and scale.dynamic)
        add_noise = noise.next_step(plan.gradient_noise_multiplier(counted) * self._style.bound)
        cap = Cap(self._precision.max_gradient_norm, self._precision.max_gradient_value)
        (*totals, overflows), votes = self._accumulator.release(
            add_noise, plan.divisor, (*tally, self._dropped.overflows_in_step), self._wire(), cap
        )
        self._ledger.charge(Tally(*totals))
        if (sigma := plan.count_noise_multiplier) is not None:
            noised = noise.noised_count("votes", float(votes), sigma / 2)  # a vote is ±½
            self._style.adapt(noised / plan.batch_size)
        if scale is not None:
            scale.log(self.tape.steps)
        if counted:
            std = plan.overflow_noise_multiplier
            count = noise.noised_count("overflows", overflows, std), std
            if self._scalers_counts is not None:
                self._scalers_counts.append(count)
            if scale is not None and scale.dynamic:
                scale.observe(*count)
        self._dropped.end_step(scaled=counted)

    def _wire(self) -> Wire:
        name, ranks = self._precision.reduce_dtype, self._layout.ranks.size
        return Wire.of(name, self._style.bound, self._plan.batch_size, ranks)

    def _open_intake(self, examples: int, calls: int) -> Intake:
        self._drop_abandoned_draw()
        self._ledger.note_pass(examples, calls)
        return self._accumulator.open_intake(self._wire())

    def _drop_abandoned_draw(self) -> None:
        if self._ledger.drop_abandoned_draw():
            self._accumulator.discard()
            self._dropped.discard_step()
            self._rates_in_draw = None

    def _clear_gradients(self) -> None:
        for piece in self._layout.slices:
            piece.parameter.grad = None

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.param_groups]

    def _check_rates(self) -> None:
        if self._rates_in_draw is not None and self._rates_in_draw != self._rates():
            raise RuntimeError(
                "the learning rate changed between two micro-batches of one draw. Their number "
                "depends on the data, so the schedule would too; write "
                "`if not optimizer.accumulating: scheduler.step()`"
            )


def check_optimizer(optimizer: Optimizer, layout: Layout) -> None:
    """Raise unless `optimizer` holds only parameters whose gradients the engine writes."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}")
    covered = {id(piece.parameter) for piece in layout.slices}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) not in covered:
                raise ValueError(
                    f"the optimizer's group {number} holds a parameter of shape "
                    f"{tuple(parameter.shape)} that is stale or not the model's. Sharding replaces "
                    "the parameters, so build the optimizer after FSDP2Wrapper or fully_shard, "
                    "from model.parameters(), and not between a forward and its backward"
                )


def refuse_unusable(optimizer: Optimizer, layout: Layout, precision: Precision) -> None:
    """Raise if `optimizer` evaluates the loss itself, as LBFGS does, or cannot step shards."""
    whole_only = (torch.optim.Adafactor, torch.optim.Rprop, torch.optim.SparseAdam)
    if isinstance(optimizer, whole_only) and any(s.unit is not None for s in layout.slices):
        raise ValueError(
            f"torch's {type(optimizer).__name__} cannot step sharded parameters; "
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
