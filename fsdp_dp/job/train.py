"""One rank's part of the training job. It uses the library's public surface alone."""

import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from signal import SIGINT, SIGTERM
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from fsdp_dp import DPDDP, BudgetExhaustedError, FSDP2Wrapper, PrivacyEngine
from fsdp_dp.job.errors import JobError, Stopped
from fsdp_dp.job.output import OutputDir, choose_folder
from fsdp_dp.job.rank import StopRequest
from fsdp_dp.job.records import Records, load_records
from fsdp_dp.job.report import Report
from fsdp_dp.job.schema import Config, TrainConfig
from fsdp_dp.job.tasks import load_task
from fsdp_dp.job.tasks.task import IGNORED


def train(config: Config, name: str, device: torch.device) -> None:
    """Run the job on this rank, from its checkpoint if it has one."""
    records, first = load_records(config), dist.get_rank() == 0
    digest = records.digest()
    if len(set(_gathered(digest))) > 1:
        raise JobError(f"the ranks read different records from {config.data.path}; make it equal")
    output = OutputDir(Path(_gathered(choose_folder(config, name))[0]), config, digest)
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if _gathered(first and restarted and output.holds_this_job_finished())[0]:
        return  # a rank was killed as the job ended
    if first:
        output.claim()
    _Job(config, records, output, device).run()


class _Job:
    def __init__(
        self, config: Config, records: Records, output: OutputDir, device: torch.device
    ) -> None:
        self.config, self.output, self.device = config, output, device
        if config.seed is not None:  # rank 0's weights, and each rank's own dropout
            text = f"torch {config.seed} {dist.get_rank()}"
            torch.manual_seed(int.from_bytes(hashlib.sha256(text.encode()).digest()[:7]))
        self.task = load_task(config, records)
        self.steps = config.train.total_steps(len(records.train))
        self.report = Report(output if dist.get_rank() == 0 else None, self.steps)
        privacy = config.privacy
        self.engine = PrivacyEngine(
            accountant=privacy.accountant,
            secure_mode=config.seed is None,
            seed=config.seed,
            max_epsilon=privacy.max_epsilon,
            delta=privacy.max_epsilon and privacy.delta,
        )
        self._wrap(self.task.module)
        self.optimizer, self.criterion, self.loader = self._make_private(self.task.module)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self._rate_factor)
        self.done = self.saved = 0  # steps

    def run(self) -> None:
        config, report = self.config, self.report
        report.say(
            f"{config.model.name} on {dist.get_world_size()} x {self.device.type}, "
            f"{config.parallel.strategy}, {config.precision.checked().dtype}, "
            f"noise multiplier {self.optimizer.noise_multiplier:.3f}\n"
            f"{len(self.task.train)} training records{self.task.remark}, "
            f"{len(self.task.held_out)} held out"
        )
        if _gathered(self.output.resumes)[0]:
            found = self.engine.load_checkpoint(self.output.checkpoint, **self._saved_objects())
            self.done = self.saved = found["step"]
            report.say(f"resumed after step {self.done}")
        report.begin(self.done)
        if not self.done:
            self._evaluate()
        self._train()
        if config.checkpoint.every:  # a job that is killed from here on trains no second model
            self._save()
        self._evaluate()
        if (dropped := self.optimizer.dropped_fraction) > 0:
            report.say(f"{dropped:.1%} of rank 0's examples were not finite, and added nothing")
        trained = dict(self.task.module.named_parameters()).keys()
        state = _gathered_state(self.task.module)
        if not all(state[name].isfinite().all() for name in state.keys() & trained):
            raise JobError("the weights are not finite; lower train.learning_rate, or use bf16")
        record = self.engine.privacy_record(config.privacy.delta)
        report.finish(lambda folder: self.task.save(state, folder), record)

    def _train(self) -> None:
        self.task.module.train()
        every, steps = self.config.checkpoint.every, self._steps(StopRequest())
        while self.done < self.steps:
            logged = self.config.precision.log_loss_scale
            more = {"loss_scale": self.optimizer.loss_scale} if logged else {}
            try:
                loss, signal = next(steps)
            except BudgetExhaustedError:
                if not self.done:
                    raise JobError("privacy.max_epsilon allows no step; raise it") from None
                self.report.say(f"privacy.max_epsilon allows no step after step {self.done}")
                return
            self.done += 1
            self.report.step(self.done, loss, float(self.schedule.get_last_lr()[0]), **more)
            self.schedule.step()
            if signal or (every and self.done % every == 0):
                self._save()
            if signal:
                self.report.say(
                    f"stopped, and saved after step {self.done}; to go on, run the same command "
                    f"with output_dir={self.output.path}"
                )
                raise Stopped(signal)

    def _saved_objects(self) -> dict[str, Any]:
        return {
            "module": self.task.module,
            "optimizer": self.optimizer,
            "schedulers": self.schedule,
        }

    def _save(self) -> None:
        if self.saved < self.done:
            self.engine.save_checkpoint(self.output.checkpoint, **self._saved_objects())
            self.saved = self.done
            if dist.get_rank() == 0:
                self.output.note_saved()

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
            arguments["noise_multiplier"] = privacy.noise_multiplier
            return self.engine.make_private(**arguments)[1:]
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

    def _steps(self, stop: StopRequest) -> Iterator[tuple[float | None, int]]:
        """Take steps for as long as asked. Yield each one's mean loss, and any rank's signal."""
        totals = torch.zeros(4, device=self.device)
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
                    totals[2:] = torch.tensor([stop.signal == SIGTERM, stop.signal == SIGINT])
                    dist.all_reduce(totals)
                    total, count, terminated, interrupted = totals.tolist()
                    signal = SIGTERM if terminated else SIGINT if interrupted else 0
                    yield total / count if count else None, signal
                    totals.zero_()

    @torch.no_grad()
    def _evaluate(self) -> None:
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
            self.report.held_out(self.done, loss / count, right / count)


def _optimizer(module: nn.Module, train: TrainConfig) -> torch.optim.Optimizer:
    rate, decay = train.learning_rate, train.weight_decay
    if train.optimizer == "sgd":
        return torch.optim.SGD(module.parameters(), rate, train.momentum, weight_decay=decay)
    return torch.optim.AdamW(module.parameters(), rate, weight_decay=decay)


def _gathered(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _gathered_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the whole state on rank 0's CPU, with tied entries still one tensor."""
    gathered: dict[int, Tensor] = {}
    state = module.state_dict(keep_vars=True)
    for tensor in {id(tensor): tensor for tensor in state.values()}.values():
        whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()
        if dist.get_rank() == 0:
            gathered[id(tensor)] = whole.to("cpu", copy=True)
    return {name: gathered[id(tensor)] for name, tensor in state.items() if gathered}
