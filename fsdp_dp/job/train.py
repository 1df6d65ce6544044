"""One rank's part of the training job."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from fsdp_dp import BudgetExhaustedError, PrivacyEngine, WeightAverage
from fsdp_dp.figures import rounded_up
from fsdp_dp.files import write_whole
from fsdp_dp.job import canaries
from fsdp_dp.job.data.records import Records, require_room_for_bands
from fsdp_dp.job.errors import JobError, Stopped
from fsdp_dp.job.evaluation import evaluate, survey
from fsdp_dp.job.feed import Feed
from fsdp_dp.job.lengths import lengths_of
from fsdp_dp.job.loss import JobLoss
from fsdp_dp.job.memory import Memory, capacity_here, image_shape
from fsdp_dp.job.model.build import Model
from fsdp_dp.job.model.card import model_card
from fsdp_dp.job.model.distribute import distribute
from fsdp_dp.job.model.export import export
from fsdp_dp.job.optimizing import build_optimizer, build_schedule
from fsdp_dp.job.output import OutputDir, choose_folder
from fsdp_dp.job.rank import StopRequest, gathered, seed_torch
from fsdp_dp.job.report import Report
from fsdp_dp.job.schema import Config
from fsdp_dp.job.spending import RunPlan, Spending
from fsdp_dp.job.step_losses import StepLosses
from fsdp_dp.job.tasks import load_task
from fsdp_dp.job.tasks.task import UNANSWERED, Batch
from fsdp_dp.job.trackers import Trackers
from fsdp_dp.optimizer import mechanism_behind
from fsdp_dp.privacy.accounting.history import cycle_count
from fsdp_dp.random_state import RandomState


def train(config: Config, name: str, device: torch.device) -> None:
    """Run the job on this rank, from its checkpoint if it has one."""
    records, first = Records(config), dist.get_rank() == 0
    records.require_a_batch()
    config = records.config
    if len(set(gathered((records.digest, len(records.held_out))))) > 1:
        raise JobError(f"the ranks read different records from {config.data.path}; make it equal")
    output = OutputDir(Path(gathered(choose_folder(config, name))[0]), config, records.digest)
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if gathered(first and restarted and output.holds_this_job_finished())[0]:
        return  # a rank was killed as the job ended
    if first:
        output.claim()
    job = Job(config, records, output, device)
    try:
        job.prepare()
        job.run()
    finally:
        job.close()


class Job:
    def __init__(
        self, config: Config, records: Records, output: OutputDir, device: torch.device
    ) -> None:
        self.config, self.records, self.output, self.device = config, records, output, device
        self.at_once = _most_records(config, records)
        seed = gathered(torch.seed() if config.seed is None else config.seed)[0]
        seed_torch(seed, 0)  # new layers are the same on all ranks
        self.model = Model(config)
        if dist.get_rank():  # and dropout is not
            seed_torch(seed, dist.get_rank())
        self.task = load_task(config, self.model.settings)
        self.steps = config.train.total_steps(records.units)
        self.first, self.resumes = dist.get_rank() == 0, gathered(output.resumes)[0]
        self.report = Report(output if self.first else None, lambda: self._record()["epsilon"])
        self._describe_data()
        if config.train.activation_checkpointing:
            self.model.checkpoint_blocks()
        distribute(self.model.module, config, device)
        self.loss = JobLoss(config, self.model, device)
        for remark in self.loss.examine(self.task):
            self.report.say(remark)
        units = records.units + (config.privacy.canaries or 0)
        require_room_for_bands(config, units)
        self.spending = Spending(config, units, records.digest) if self.first else None
        self.plan: RunPlan = gathered(self.spending and self.spending.begin(output, self.steps))[0]
        self.engine, self.finished = _engine(config, self.plan), False
        self.shortened = False  # by a resume
        self.done = self.saved = 0  # steps

    def prepare(self) -> None:
        config = self.config
        seed = self.plan.id if config.seed is None else f"canaries {config.seed} {self.plan.salt}"
        self.feed = Feed(self.records, self.task, self.loss, self.at_once, seed)
        self.optimizer, self.criterion, self.loader = self._make_private(self.model.module)
        if config.train.compile and (mechanism := mechanism_behind(self.optimizer)):
            mechanism.compile_blocks()
        self.average = config.train.ema and WeightAverage(self.optimizer, config.train.ema)
        self.schedule = build_schedule(self.optimizer, config.train, self.steps)

    def close(self) -> None:
        """A run that cannot go on gives back the steps that it has not taken."""
        self.report.close(self.finished)
        if self.spending and not (self.finished or self.output.resumes):
            self.spending.end(self.plan, self._own_record())

    def run(self) -> None:
        config, report = self.config, self.report
        report.say(
            f"{config.model.name} on {dist.get_world_size()} x {self.device.type}, "
            f"{config.parallel.strategy}, {config.precision.checked().dtype}, "
            f"noise multiplier {self.optimizer.noise_multiplier:.3f}"
        )
        if config.train.max_physical_batch_size == "auto":
            report.say(f"a rank takes at most {self.at_once} records at once")
        if self.model.new_layers:
            report.say(f"not pretrained, and so new: {', '.join(self.model.new_layers)}")
        if self.plan.others:
            report.say(f"epsilon also counts {self.plan.others} steps of other runs")
        if self.resumes:
            found = self.engine.load_checkpoint(self.output.checkpoint, **self._saved_objects())
            self.done = self.saved = found["step"]
            report.say(f"resumed after step {self.done}")
            self._keep_to_the_planned_cycles()
        report.begin(self.done, self.plan.steps)
        if self.first and config.report_to:
            noise = {"privacy.noise_multiplier": self.optimizer.noise_multiplier}
            report.trackers = Trackers(config, self.output.path, self.plan.id, noise, report.say)
        stop = StopRequest()
        try:
            self._train(stop)
            report.end_bar()
            if config.checkpoint.every:  # a job that is killed from here on trains no second model
                self._save()
            self._evaluate(stop, last=True)
        except Stopped:
            self._save()
            when = f", and saved after step {self.done}" if self.done else " before the first step"
            report.say(
                f"stopped{when}; to go on, run the same command with output_dir={self.output.path}"
            )
            raise
        if (dropped := self.optimizer.dropped_fraction) > 0:
            report.say(f"{dropped:.1%} of rank 0's examples were not finite, and added nothing")
        self._finish()

    def _keep_to_the_planned_cycles(self) -> None:
        """A resume begins a new cycle of bands, so the rest of the last is paid for and lost."""
        bands, paid = self.config.privacy.bands, sum(n for *_, n in self.engine.accountant.history)
        last = self.done + max(cycle_count(self.plan.steps, bands) - paid, 0) * bands
        if bands > 1 and last < self.plan.steps:
            self.report.say(
                f"the resume begins a new cycle of bands, so the run ends after step {last}"
            )
            self.plan, self.shortened = self.plan._replace(steps=last), True

    def _describe_data(self) -> None:
        for line in self.records.summary():
            self.report.say(line)
        for side, store in (("training", self.records.train), ("held-out", self.records.held_out)):
            for remark, count in survey(self.task, store, side).items():
                self.report.say(f"{side} records {remark}: {count}")
                is_most = side == "training" and 2 * count > len(store)
                if remark == UNANSWERED and is_most and not self.resumes:
                    raise JobError(
                        f"{count} of the {len(store)} training records are cut before their "
                        "answer, so the run would spend ε on next to nothing; raise "
                        f"data.max_length, which is {self.config.data.max_length}"
                    )

    def _train(self, stop: StopRequest) -> None:
        train, every, batches = self.config.train, self.config.checkpoint.every, self.batches()
        logs_scale = self.config.precision.checked().log_loss_scale
        if not self.done:
            self._evaluate(stop)
        self.report.start_clock()
        while self.done < self.plan.steps:
            if self.done and train.eval_every and self.done % train.eval_every == 0:
                self._evaluate(stop)
            logged = {"learning_rate": float(self.schedule.get_last_lr()[0])}
            if logs_scale:
                logged["loss_scale"] = self.optimizer.loss_scale
            try:
                loss, records = self.step(batches, stop)
            except BudgetExhaustedError:
                if not self.done:
                    raise JobError("privacy.max_epsilon allows no step; raise it") from None
                break
            self.done += 1
            self.report.step(self.done, loss, records, **logged)
            self.schedule.step()
            if every and self.done % every == 0:
                self._save()
            stop.check()
        if self.done < self.steps and not self.shortened:
            self.report.say(f"privacy.max_epsilon allows no step after step {self.done}")

    def batches(self) -> Iterator[Batch]:
        while True:
            yield from self.loader

    def step(self, batches: Iterator[Batch], stop: StopRequest) -> tuple[float | None, int]:
        """Train on one draw. Return its mean loss and its number of records, over all ranks.

        If a signal stops it between two micro-batches, it has released nothing and is not charged,
        and a checkpoint holds the state from before it.
        """
        self.feed.begin_step(self.done)
        before, losses = RandomState(self.device), StepLosses(self.device)
        for inputs, targets in batches:
            self.optimizer.zero_grad()
            loss = self.loss.mean((inputs, targets), self.criterion)
            losses.add(loss, *self.loss.counts((inputs, targets)))
            loss.backward()
            self.optimizer.step()
            if not self.optimizer.accumulating:
                break
            try:
                stop.poll()  # the loader gives all ranks equally many micro-batches
            except Stopped:
                before.restore()  # so that a seeded resume repeats this step's dropout
                raise
        return losses.mean_and_count()

    def _evaluate(self, stop: StopRequest, last: bool = False) -> None:
        records = self.feed.held_out
        with self.average.applied() if self.average else contextlib.nullcontext():
            found = evaluate(self.loss, self.task, records, self.at_once, self.device, stop)
        if found:
            self.report.held_out(self.done, *found, last)
        if not last:
            stop.check()

    def _own_record(self) -> dict[str, Any]:
        return self.engine.privacy_record(self.config.privacy.delta)

    def _record(self) -> dict[str, Any]:
        assert self.spending is not None
        return self.spending.total(self.plan, self._own_record())

    def _finish(self) -> None:
        if self.average:
            self.average.copy_to_model()
        output, say, memorised = self.output, self.report.say, self.feed.memorisation()
        if self.first:
            output.begin_model()
        export(self.model, output.draft, self.device, adapters=bool(self.config.lora.rank))
        if self.spending is None:
            return
        self.spending.end(self.plan, self._own_record())
        record = self._record()
        if test := memorised and canaries.in_words(memorised, record["epsilon"]):
            write_whole(output.draft / "memorisation.json", json.dumps(memorised, indent=2) + "\n")
            say(test)
        self.task.save(output.draft)
        try:
            from fsdp_dp.job.picture import draw
        except ImportError:
            say("There is no picture, as matplotlib is not installed.")
        else:
            draw(output.metrics, record, self.done, output.path / "training.png")
        output.finish(record, model_card(self.config, record, self.model, test or None))
        self.finished = True
        sign = "is approximately" if record["epsilon_is_approximate"] else "="
        epsilon, delta, unit = record["epsilon"], record["delta"], record["unit"]
        say(f"epsilon {sign} {rounded_up(epsilon):g} at delta = {delta:g}, per {unit}")
        for note in record["notes"]:
            say(note)
        covered = "The guarantee covers model/ and privacy.json; release nothing else from there."
        say(f"Wrote {output.path}. {covered if epsilon < math.inf else 'It is not private.'}")

    def _saved_objects(self) -> dict[str, Any]:
        return {
            "module": self.model.module,
            "optimizer": self.optimizer,
            "schedulers": self.schedule,
        }

    def _save(self) -> None:
        if self.saved < self.done:
            parts, omit = self._saved_objects(), bool(self.config.lora.rank)
            self.engine.save_checkpoint(self.output.checkpoint, **parts, omit_frozen=omit)
            self.saved = self.done
            if self.first:
                self.output.note_saved()

    def _make_private(self, module: nn.Module) -> tuple[Any, ...]:
        train, privacy = self.config.train, self.config.privacy
        data = self.feed.train
        lengths = lengths_of(self.task, data) if train.sort_by_length else None
        arguments: dict[str, Any] = {
            "module": module,
            "optimizer": build_optimizer(module, train),
            "criterion": self.loss.criterion,
            "data_loader": DataLoader(
                data,
                train.batch_size,
                collate_fn=self.task.collate,
                pin_memory=self.device.type == "cuda",
            ),
            "max_grad_norm": privacy.max_grad_norm,
            "clipping": privacy.clipping,
            "bands": privacy.bands,
            "steps": self.steps,
            "clipping_memory": train.clipping_memory,
            "max_physical_batch_size": self.at_once,
            "lengths": lengths,
            "max_physical_tokens": train.max_physical_tokens,
            "user_ids": self.feed.owners,
            "max_records_per_user": self.config.data.max_records_per_user,
        }
        if (sigma := self.plan.noise_multiplier or privacy.noise_multiplier) is not None:
            arguments["noise_multiplier"] = sigma
            return self.engine.make_private(**arguments)[1:]
        arguments |= {"target_epsilon": privacy.target_epsilon, "target_delta": privacy.delta}
        return self.engine.make_private_with_epsilon(**arguments)[1:]


def _most_records(config: Config, records: Records) -> int:
    """Return how many a rank takes at once. All ranks call this together."""
    if (most := config.train.max_physical_batch_size) != "auto":
        return most
    ranks = dist.get_world_size()
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    memory = Memory(config, records.units, ranks, per_node, image_shape(config, records))
    return min(gathered(memory.most_records(capacity_here(per_node))))


def _engine(config: Config, plan: RunPlan) -> PrivacyEngine:
    privacy, seed = config.privacy, config.seed
    return PrivacyEngine(
        accountant=privacy.accountant,
        secure_mode=seed is None,
        seed=None if seed is None else seed + (plan.salt << 64),  # no other run's noise
        max_epsilon=privacy.max_epsilon,
        delta=privacy.max_epsilon and privacy.delta,
    )
