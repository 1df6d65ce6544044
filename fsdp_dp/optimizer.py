"""The optimizer that `make_private` returns."""

import contextlib
import functools
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_dp import check, missing, torch_compat
from fsdp_dp.clipping.forward.additions import HOW_TO_ADOPT
from fsdp_dp.mechanism import Mechanism, changed_mid_draw
from fsdp_dp.non_private import is_in_use
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.privacy.accounting.account import Account

_SCALE_KEY = "loss_scale"  # in `state_dict`
_ACCOUNT_KEY = "privacy_account"  # in its first group, which a plain optimizer loads whole


class PrivateOptimizer(torch_compat.NotifiedByGradScaler, Optimizer):
    """Steps the user's optimizer on noised sums of clipped gradients, and on nothing else.

    Parameter groups, state and hooks are the wrapped optimizer's, so a learning-rate scheduler may
    be built on either.
    """

    def __init__(self, optimizer: Optimizer, mechanism: Mechanism) -> None:
        self.original_optimizer, self._mechanism = optimizer, mechanism
        self._rates_in_draw: list[float] | None = None
        with contextlib.suppress(AttributeError):  # a wrapper may have skipped `Optimizer.__init__`
            hook = functools.partial(_refuse_direct_step, weakref.ref(mechanism))
            optimizer.register_step_pre_hook(hook)

    @property
    def noise_multiplier(self) -> float:
        """For the coming step. A schedule may set it between steps, alike on all ranks."""
        return self._mechanism.plan.noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        self._mechanism.set_noise_multiplier(check.non_negative("noise_multiplier", value))

    @property
    def max_grad_norm(self) -> float:
        """The bound over all parameters together, for the coming step. A schedule may set it."""
        return self._mechanism.plan.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float) -> None:
        self._mechanism.set_bound(check.positive("max_grad_norm", value))

    @property
    def expected_batch_size(self) -> float:
        """The batch size that was asked for, over all ranks."""
        return self._mechanism.plan.batch_size

    @property
    def accumulating(self) -> bool:
        """Whether the last `step()` only added a micro-batch, with more of its draw to come."""
        return self._mechanism.ledger.mid_draw

    @property
    def loss_scale(self) -> float:
        """The scale that the precision setting applies in the coming step."""
        return 1.0 if (scale := self._mechanism.loss_scale) is None else scale.value

    @property
    def dropped_fraction(self) -> float:
        """The share of this rank's examples so far that were not finite. It has no noise."""
        return self._mechanism.clipper.dropped.fraction

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the noised sum, unless the draw has further micro-batches.

        Under `engine.non_private()`, apply the plain gradients instead, and charge nothing.
        """
        loss, layout = None, self._mechanism.layout
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not self._mechanism.hooks.private:
            self._step_on_plain_gradients()
            return loss
        check_optimizer(self.original_optimizer, layout)
        if closure is None and self._only_creates_state():
            return self.original_optimizer.step()
        adopt_account(self.param_groups, self._mechanism.ledger.account)
        rates = [float(group.get("lr") or 0) for group in self.param_groups]
        if self.accumulating and rates != self._rates_in_draw:
            raise changed_mid_draw("the learning rate")
        self._rates_in_draw = rates
        if not self._mechanism.step():
            return loss
        self._mechanism.hooks.spectral_norms.advance()
        if isinstance(self.original_optimizer, torch.optim.SparseAdam):
            for piece in layout.slices:
                if piece.parameter.grad is not None:
                    piece.parameter.grad = piece.parameter.grad.to_sparse(1)
        self.original_optimizer.step()
        return loss

    def _only_creates_state(self) -> bool:
        """Tell whether this is the idle step by which torch's `get_state_dict` fills the state."""
        groups = self.param_groups
        if self.state or any(float(group.get("lr", 1) or 0) for group in groups):
            return False
        gradients = [p.grad for group in groups for p in group["params"] if p.requires_grad]
        if self._mechanism.ledger.matcher.mid_step or any(g is None for g in gradients):
            return False
        own = (g.to_local() if isinstance(g, DTensor) else g for g in gradients)
        return not self._mechanism.layout.ranks.count_on_hosts(any(g.any() for g in own))[0]

    def _step_on_plain_gradients(self) -> None:
        if self._mechanism.ledger.matcher.mid_step:
            raise RuntimeError(
                "optimizer.step() under non_private() or disable_hooks() applies plain gradients, "
                "but a private backward is waiting for its step; take that step first, outside"
            )
        self.original_optimizer.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the last step's noised gradients, and any backward that no `step` has taken."""
        self._mechanism.clipper.note_zero_grad()
        self.original_optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state with the engine's account, so that no resume loses that."""
        state, scale = self.original_optimizer.state_dict(), self._mechanism.loss_scale
        account = json.dumps(self._mechanism.ledger.account.state())
        state["param_groups"][0][_ACCOUNT_KEY] = account
        return state if scale is None else state | {_SCALE_KEY: scale.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict)
        state["param_groups"] = list(map(dict, state["param_groups"]))
        scale = state.pop(_SCALE_KEY, None)
        adopt_account(state["param_groups"], self._mechanism.ledger.account)
        self.original_optimizer.load_state_dict(state)
        if self._mechanism.loss_scale is not None:
            self._mechanism.loss_scale.load(scale)

    def __getattr__(self, name: str) -> Any:
        if name == "original_optimizer":
            raise AttributeError(name)
        if name in missing.INSTEAD and not hasattr(self.original_optimizer, name):
            raise AttributeError(missing.lacks("the private optimizer", name))
        return getattr(self.original_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "expected_batch_size":
            raise AttributeError(f"{name} is fixed; call make_private again to change it")
        if name == "grad_scale":
            raise ValueError(
                "torch's GradScaler would have scaled gradients clipped, and skips steps by the "
                "data; use fsdp_dp.GradScaler, which takes the same arguments"
            )
        shared = name in ("param_groups", "state", "defaults")
        object.__setattr__(self.original_optimizer if shared else self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a private optimizer holds the noise key; use engine.save_checkpoint")


def _refuse_direct_step(reference: "weakref.ref[Mechanism]", *_: Any) -> None:
    """Raise if the wrapped optimizer steps while a clipped sum waits, of which it sees nothing."""
    if (mechanism := reference()) is None or not is_in_use(mechanism):
        return
    if mechanism.hooks.private and mechanism.ledger.matcher.mid_step:
        raise RuntimeError(
            "step() was called on the optimizer that was passed to make_private, which gets no "
            "gradients from a private backward; step the optimizer that make_private returned"
        )


def mechanism_behind(optimizer: Optimizer | None) -> Mechanism | None:
    return optimizer._mechanism if isinstance(optimizer, PrivateOptimizer) else None


def adopt_account(groups: list[dict[str, Any]], account: Account) -> None:
    """Move the account that came with a loaded optimizer state, if one did, to `account`."""
    if _ACCOUNT_KEY in groups[0]:
        account.load(json.loads(groups[0][_ACCOUNT_KEY]))
        del groups[0][_ACCOUNT_KEY]


def check_optimizer(optimizer: Optimizer, layout: Layout) -> None:
    """Raise unless `optimizer` holds only parameters whose gradients the engine writes."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}")
    if type(optimizer).__module__.startswith(("accelerate.", "opacus.")):
        raise TypeError(
            f"{type(optimizer).__name__} scales or skips steps itself; pass the plain optimizer. "
            "Under Accelerate, use fsdp_dp.integrations.accelerate.prepare_private"
        )
    covered = layout.parameter_ids
    for number, group in enumerate(optimizer.param_groups):
        if covered.issuperset(map(id, group["params"])):
            continue
        for parameter in group["params"]:
            if id(parameter) not in covered:
                raise ValueError(
                    f"the optimizer's group {number} holds a parameter of shape "
                    f"{tuple(parameter.shape)} that is stale or not the model's. Sharding replaces "
                    "the parameters, so build the optimizer after FSDP2Wrapper or fully_shard, "
                    "from model.parameters(), and not between a forward and its backward. "
                    f"Is it newer than make_private? {HOW_TO_ADOPT}"
                )
