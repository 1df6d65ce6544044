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

Metrics = Mapping[str, Tensor]  # by name: a total and a count for each row, (rows, 2)


class RunningMeans:
    """Means of metrics over batches. They stay on their device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def add(self, metrics: Metrics) -> None:
        for name, rows in metrics.items():
            self._sums[name] = rows.sum(0) + self._sums.get(name, 0)

    def over_ranks(self, accelerator: Any) -> Metrics:
        """Return what all ranks have added. They call this together."""
        sums = accelerator.reduce(torch.stack(list(self._sums.values())), "sum")
        return dict(zip(self._sums, sums[:, None], strict=True))

    def means(self) -> dict[str, float]:
        return {name: float(total / count) for name, (total, count) in self._sums.items()}


def metric_rows(totals: Tensor, counts: Tensor | None = None) -> Tensor:
    """Return the rows of a metric. Without `counts`, each total counts once."""
    counts = torch.ones_like(totals) if counts is None else counts
    return torch.stack([totals.detach().float(), counts.float()], 1)


class LoggingTrainer(Trainer):
    """Logs ε, and shows trackers the settings that take effect in place of those that do not."""

    privacy: PrivacyArguments
    privacy_engine: PrivacyEngine
    _accumulation_steps: int  # the user's `gradient_accumulation_steps`

    def _set_up_logs(self) -> None:
        self._logged, self._since_log = (0, 0.0), RunningMeans()
        for event in ("on_train_begin", "on_log"):  # a tracker reads the arguments in the first
            own = getattr(self.callback_handler, event)
            setattr(self.callback_handler, event, functools.partial(self._call_trackers, own))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if (steps := len(self.privacy_engine.accountant)) != self._logged[0]:
            self._logged = steps, self.privacy_engine.get_epsilon(self.privacy.target_delta)
        if "loss" in logs:
            logs |= self._since_log.means()
            self._since_log = RunningMeans()
        if steps:  # an ε of zero would be untrue of a model that was trained before
            logs["epsilon"] = self._logged[1]
            if logs.keys() & {"loss", "train_loss"}:
                logs |= self._mechanism()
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

    def _call_trackers(
        self, event: Callable[..., Any], args: Any, *others: Any, **named: Any
    ) -> Any:
        """Call `event` while `args.to_dict()`, which trackers read, gives the settings in force."""

        def to_dict() -> dict[str, Any]:
            stated = type(args).to_dict(args) | vars(self.privacy) | self._mechanism()
            stated["gradient_accumulation_steps"] = self._accumulation_steps
            return {k: v for k, v in stated.items() if k not in ("max_grad_norm", "noise_seed")}

        vars(args)["to_dict"] = to_dict
        try:
            return event(args, *others, **named)
        finally:
            vars(args).pop("to_dict", None)
