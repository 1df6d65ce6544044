"""One rank's part of the training job. It uses the library's public surface alone."""

import datetime
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from fsdp_dp import DPDDP, FSDP2Wrapper, PrivacyEngine
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.records import load_records
from fsdp_dp.job.report import Report, prepare_output_dir
from fsdp_dp.job.schema import Config, TrainConfig
from fsdp_dp.job.tasks import load_task
from fsdp_dp.job.tasks.task import IGNORED

_TIMEOUT = datetime.timedelta(minutes=15)


def train(config: Config, name: str) -> None:
    """Run the job on this rank, which torchrun has started."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=_TIMEOUT, device_id=device)
    else:
        dist.init_process_group("gloo", timeout=_TIMEOUT)
    # The report says the first. The second is about writes in place to logits, and there are none.
    warnings.filterwarnings("ignore", "This ε holds only while the seed")
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    _Job(config, name, device).run()
    dist.barrier()
    dist.destroy_process_group()


class _Job:
    def __init__(self, config: Config, name: str, device: torch.device) -> None:
        self.config, self.device = config, device
        records = load_records(config)
        if config.seed is not None:
            torch.manual_seed(
                config.seed + dist.get_rank()
            )  # rank 0's weights, each its own dropout
        self.task = load_task(config, records)
        self.steps = config.train.total_steps(len(records.train))
        folder = prepare_output_dir(config, name) if dist.get_rank() == 0 else None
        self.report = Report(folder, self.steps)
        self.engine = PrivacyEngine(secure_mode=config.seed is None, seed=config.seed)
        self._wrap(self.task.module)
        self.optimizer, self.criterion, self.loader = self._make_private(self.task.module)

    def run(self) -> None:
        config, report = self.config, self.report
        report.say(
            f"{config.model.name} on {dist.get_world_size()} x {self.device.type}, "
            f"{config.parallel.strategy}, {config.precision.checked().dtype}, "
            f"noise multiplier {self.optimizer.noise_multiplier:.3f}\n"
            f"{len(self.task.train)} training records{self.task.remark}, "
            f"{len(self.task.held_out)} held out"
        )
        self._evaluate(0)
        self.task.module.train()
        schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self._rate_factor)
        scale = self.optimizer.loss_scale
        for step, loss in zip(range(1, self.steps + 1), self._steps(), strict=False):
            more = {"loss_scale": scale} if config.precision.log_loss_scale else {}
            report.step(step, loss, float(schedule.get_last_lr()[0]), **more)
            scale = self.optimizer.loss_scale
            schedule.step()
        self._evaluate(self.steps)
        if (dropped := self.optimizer.dropped_fraction) > 0:
            report.say(f"{dropped:.1%} of rank 0's examples were not finite, and added nothing")
        trained = dict(self.task.module.named_parameters()).keys()
        state = _gathered_state(self.task.module)
        if not all(state[name].isfinite().all() for name in state.keys() & trained):
            raise JobError("the weights are not finite; lower train.learning_rate, or use bf16")
        report.finish(lambda folder: self.task.save(state, folder), self._privacy_record())

    def _wrap(self, module: nn.Module) -> None:
        setting = self.config.precision.setting()
        try:
            if self.config.parallel.strategy == "ddp":
                DPDDP(module.to(self.device), precision=setting)
            else:
                FSDP2Wrapper(module, precision=setting)
        except ValueError as error:
            raise JobError(str(error)) from None

    def _make_private(self, module: nn.Module) -> tuple[Any, ...]:
        train, privacy = self.config.train, self.config.privacy
        arguments: dict[str, Any] = {
            "module": module,
            "optimizer": _optimizer(module, train),
            "criterion": nn.CrossEntropyLoss(ignore_index=IGNORED),
            "data_loader": DataLoader(
                self.task.train, train.batch_size, collate_fn=self.task.collate
            ),
            "max_grad_norm": privacy.max_grad_norm,
            "max_physical_batch_size": train.max_physical_batch_size,
        }
        if privacy.noise_multiplier is not None:
            return self.engine.make_private(noise_multiplier=privacy.noise_multiplier, **arguments)[
                1:
            ]
        assert privacy.target_epsilon is not None
        return self.engine.make_private_with_epsilon(
            target_epsilon=privacy.target_epsilon,
            target_delta=privacy.delta,
            steps=self.steps,
            **arguments,
        )[1:]

    def _rate_factor(self, done: int) -> float:
        """Rise linearly over the warm-up, then follow the schedule."""
        warmup = self.config.train.warmup_steps
        if done < warmup:
            return (done + 1) / warmup
        left = (self.steps - done) / max(1, self.steps - warmup)
        factors = {"linear": left, "cosine": math.sin(left * math.pi / 2) ** 2, "constant": 1.0}
        return factors[self.config.train.schedule]

    def _logits(self, inputs: Tensor) -> Tensor:
        return self.task.logits(inputs.to(self.device))

    def _steps(self) -> Iterator[float | None]:
        """Take optimizer steps for as long as asked, and yield each one's mean loss."""
        totals = torch.zeros(2, device=self.device)
        while True:
            for inputs, targets in self.loader:
                self.optimizer.zero_grad()
                loss = self.criterion(
                    self._logits(inputs).flatten(0, -2), targets.to(self.device).flatten()
                )
                loss.backward()
                self.optimizer.step()
                totals[0] += loss.detach() * len(inputs)
                totals[1] += len(inputs)
                if not self.optimizer.accumulating:
                    yield _mean_over_ranks(totals)
                    totals.zero_()

    @torch.no_grad()
    def _evaluate(self, step: int) -> None:
        """Report the loss per held-out token, with each record counted once."""
        self.task.module.eval()
        rank, world = dist.get_rank(), dist.get_world_size()
        at_once = self.config.train.max_physical_batch_size * world
        totals = torch.zeros(3, dtype=torch.float64, device=self.device)
        for first in range(0, len(self.task.held_out), at_once):
            mine = range(first + rank, min(first + at_once, len(self.task.held_out)), world)
            inputs, targets = self.task.collate([self.task.held_out[i] for i in mine or [0]])
            logits = self._logits(inputs)  # a sharded model runs on every rank, needed or not
            if mine:
                targets = targets.to(self.device).flatten()
                totals[0] += F.cross_entropy(
                    logits.flatten(0, -2).float(), targets, reduction="sum"
                )
                totals[1] += (targets != IGNORED).sum()
                totals[2] += (logits.argmax(-1).flatten() == targets).sum()
        dist.all_reduce(totals)
        loss, count, right = totals.tolist()
        if count:
            self.report.held_out(step, loss / count, right / count)

    def _privacy_record(self) -> dict[str, Any]:
        train, privacy = self.config.train, self.config.privacy
        rounded = self.config.precision.checked().reduce_dtype != "float32"
        return {
            "epsilon": self.engine.get_epsilon(privacy.delta),
            "epsilon_is_approximate": rounded and dist.get_world_size() > 1,
            "delta": privacy.delta,
            "steps": self.steps,
            "noise_multiplier": self.optimizer.noise_multiplier,
            "max_grad_norm": privacy.max_grad_norm,
            "sample_rate": train.batch_size / len(self.task.train),
            "sampler": "poisson",
            "adjacency": "add-or-remove",
            "unit": "record",
            "accountant": "prv",
            "randomness": "system" if self.config.seed is None else "seed",
        }


def _optimizer(module: nn.Module, train: TrainConfig) -> torch.optim.Optimizer:
    rate, decay = train.learning_rate, train.weight_decay
    if train.optimizer == "sgd":
        return torch.optim.SGD(module.parameters(), rate, train.momentum, weight_decay=decay)
    return torch.optim.AdamW(module.parameters(), rate, weight_decay=decay)


def _mean_over_ranks(totals: Tensor) -> float | None:
    dist.all_reduce(totals)
    total, count = totals.tolist()
    return total / count if count else None


def _gathered_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the whole state on rank 0's CPU, with tied entries still one tensor."""
    gathered: dict[int, Tensor] = {}
    state = module.state_dict(keep_vars=True)
    for tensor in {id(tensor): tensor for tensor in state.values()}.values():
        whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()
        if dist.get_rank() == 0:
            gathered[id(tensor)] = whole.to("cpu", copy=True)
    return {name: gathered[id(tensor)] for name, tensor in state.items() if gathered}
