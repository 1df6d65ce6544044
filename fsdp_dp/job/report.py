"""What a run shows as it goes: progress, metrics.jsonl, TensorBoard's log and the trackers."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fsdp_dp.clipping.checks.schedule import STEPS_CHECKED
from fsdp_dp.figures import rounded_up
from fsdp_dp.job import terminal
from fsdp_dp.job.output import OutputDir
from fsdp_dp.job.trackers import Trackers

FORMAT_VERSION = 1  # of each line of metrics.jsonl

_LINES, _SECONDS = 20, 60  # ε is computed so often in a run, or after so long
_EPSILON_SHARE = 0.05  # of the run's time, at most


class Report:
    """Logs on rank 0. Without a folder, as on the other ranks, it does nothing."""

    def __init__(self, output: OutputDir | None, epsilon: Callable[[], float]) -> None:
        self._output, self._steps, self._epsilon = output, 0, epsilon
        self._bar: Any = None
        self._board: Any = None
        self.trackers: Trackers | None = None
        self._began = self._shown = time.monotonic()
        self._first = self._timed_from = self._records = 0
        self._spent = self._pause = 0.0

    def say(self, message: str) -> None:
        if self._output is not None:
            with tqdm.external_write_mode():
                terminal.say(message)

    def begin(self, done: int, steps: int) -> None:
        """Open the logs, to go on after step `done`."""
        self._steps = steps
        if self._output is None:
            return
        _drop_later_metrics(self._output.metrics, done)
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            self.say("There is no TensorBoard log, as tensorboard is not installed.")
        else:
            self._board = SummaryWriter(str(self._output.path / "tensorboard"), purge_step=done + 1)
        self._first = self._timed_from = done
        self.say("Losses, accuracies and speeds have no noise: they are not private.")

    def start_clock(self) -> None:
        self._began = self._shown = time.monotonic()
        if self._first < self._steps:
            self.say(
                f"checking the model in the first {STEPS_CHECKED} steps, which take several "
                "times as long as the others"
            )

    def step(self, step: int, loss: float | None, records: int, **more: float) -> None:
        """Log a step. An empty draw has no loss."""
        if self._output is None:
            return
        now, self._records = time.monotonic(), self._records + records
        waited, ends = now - self._shown, (self._first + 1, self._steps)
        regular = step % max(1, self._steps // _LINES) == 0 or waited > _SECONDS
        if due := step in ends or (regular and waited >= self._pause):
            self._spent = more["epsilon"] = self._epsilon()
            self._shown, self._pause = now, (time.monotonic() - now) / _EPSILON_SHARE
        self._log(step=step, train_loss=loss, **more)
        if step <= self._first + STEPS_CHECKED:  # which says little about the time left
            self._began, self._timed_from, self._records, pace = now, step, 0, "checking the model"
        else:
            taken = now - self._began
            left = tqdm.format_interval(taken / (step - self._timed_from) * (self._steps - step))
            pace = f"{self._records / taken:.1f} records/s  {left} left"
        shown = (
            f"loss {'none' if loss is None else f'{loss:.3f}'}  "
            f"epsilon {rounded_up(self._spent):g}  {pace}"
        )
        if sys.stderr.isatty():
            if self._bar is None:
                form = "step {n}/{total} |{bar}| {desc}"
                self._bar = tqdm(total=self._steps, initial=step - 1, bar_format=form)
            self._bar.set_description_str(shown, refresh=False)
            self._bar.update()
        elif due:
            self.say(f"step {step}/{self._steps}  {shown}")

    def held_out(self, step: int, loss: float, accuracy: float, last: bool) -> None:
        self._log(step=step, eval_loss=loss, eval_accuracy=accuracy)
        when = "after training" if last else f"after step {step}" if step else "before training"
        self.say(f"held-out loss {when}: {loss:.3f}, accuracy {accuracy:.2%}")

    def end_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def close(self, finished: bool) -> None:
        self.end_bar()
        if self.trackers is not None:
            self.trackers.close(finished)
        if self._board is not None:
            self._board.close()

    def _log(self, step: int, **values: float | None) -> None:
        if self._output is None:
            return
        with self._output.metrics.open("a") as file:
            entry = {"version": FORMAT_VERSION, "step": step, **values, "noised": False}
            file.write(json.dumps(entry) + "\n")
        if self.trackers is not None:
            self.trackers.log(step, values)
        for name, value in values.items():
            if self._board is not None and value is not None:
                group = "privacy" if name == "epsilon" else "not_private"
                self._board.add_scalar(f"{group}/{name}", value, step)


def _drop_later_metrics(path: Path, done: int) -> None:
    """Drop the lines of steps that were lost, and one that a kill cut short."""
    with path.open("r+b") as file:
        kept = 0
        for line in file:
            try:
                entry = json.loads(line)
            except ValueError:
                break
            if not done or not line.endswith(b"\n") or entry["step"] > done:
                break
            if "eval_loss" in entry and entry["step"] == done:  # it is measured again
                break
            kept += len(line)
        file.truncate(kept)
