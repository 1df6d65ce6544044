"""The part of DPTrainer that tells logs and experiment trackers about the mechanism."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from fsdp_dp.engine import PrivacyEngine
from fsdp_dp.integrations.trainer_arguments import PrivacyArguments
from fsdp_dp.optimizer import PrivateOptimizer

Figures = Mapping[str, Tensor]  # by name: a total and a count for each row, (rows, 2)


class Tally:
    """Means of figures over batches. They stay on their device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def add(self, figures: Figures) -> None:
        for name, rows in figures.items():
            self._sums[name] = rows.sum(0) + self._sums.get(name, 0)

    def over_ranks(self, accelerator: Any) -> Figures:
        """Return what all ranks have added. They call this together."""
        sums = accelerator.reduce(torch.stack(list(self._sums.values())), "sum")
        return dict(zip(self._sums, sums[:, None], strict=True))

    def means(self) -> dict[str, float]:
        return {name: float(total / count) for name, (total, count) in self._sums.items()}


def figure(totals: Tensor, counts: Tensor | None = None) -> Tensor:
    """Return the rows of a figure. Without `counts`, each total counts once."""
    counts = torch.ones_like(totals) if counts is None else counts
    return torch.stack([totals.detach().float(), counts.float()], 1)


class LoggingTrainer(Trainer):
    """Logs ε, and shows trackers the settings that take effect in place of those that do not."""

    privacy: PrivacyArguments
    privacy_engine: PrivacyEngine
    _parts: int  # the user's `gradient_accumulation_steps`

    def _set_up_logs(self) -> None:
        self._logged, self._since_log = (0, 0.0), Tally()
        for event in ("on_train_begin", "on_log"):  # a tracker reads the arguments in the first
            own = getattr(self.callback_handler, event)
            setattr(self.callback_handler, event, functools.partial(self._tell_trackers, own))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if (steps := len(self.privacy_engine.accountant)) != self._logged[0]:
            self._logged = steps, self.privacy_engine.get_epsilon(self.privacy.target_delta)
        if "loss" in logs:
            logs |= self._since_log.means()
            self._since_log = Tally()
        if steps:  # an ε of zero would be untrue of a model that was trained before
            logs["epsilon"] = self._logged[1]
            logs |= self._mechanism() if logs.keys() & {"loss", "train_loss"} else {}
        super().log(logs, *args, **kwargs)

    def _mechanism(self) -> dict[str, float]:
        if not isinstance(optimizer := self.optimizer, PrivateOptimizer):
            return {}
        return {
            "delta": self.privacy.target_delta,
            "noise_multiplier": optimizer.noise_multiplier,
            "per_example_max_grad_norm": optimizer.max_grad_norm,
            "expected_batch_size": optimizer.expected_batch_size,
        }

    def _tell_trackers(
        self, event: Callable[..., Any], args: Any, *others: Any, **named: Any
    ) -> Any:
        def to_dict() -> dict[str, Any]:
            stated = type(args).to_dict(args) | {"gradient_accumulation_steps": self._parts}
            stated |= vars(self.privacy) | self._mechanism()
            return {k: v for k, v in stated.items() if k not in ("max_grad_norm", "noise_seed")}

        vars(args)["to_dict"] = to_dict
        try:
            return event(args, *others, **named)
        finally:
            vars(args).pop("to_dict", None)
