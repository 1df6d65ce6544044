"""What a run shows and leaves: progress, metrics.jsonl, privacy.json and the model."""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fsdp_dp.job.output import OutputDir
from fsdp_dp.job.text import write_whole

FORMAT_VERSION = 1  # of each line of metrics.jsonl


class Report:
    """Rank 0's voice. Without a folder, as on the other ranks, it does nothing."""

    def __init__(self, output: OutputDir | None, steps: int) -> None:
        self._output = output
        self._steps = steps
        self._bar: Any = None

    def say(self, message: str) -> None:
        if self._output is not None:
            tqdm.write(message)
            sys.stdout.flush()

    def begin(self, done: int) -> None:
        """Drop the metrics of steps that were lost, and a line that a kill cut short."""
        if self._output is None:
            return
        with self._output.metrics.open("r+b") as file:
            kept = 0
            for line in file if done else ():
                try:
                    entry = json.loads(line)
                except ValueError:
                    break
                final = "eval_loss" in entry and entry["step"] == done  # it is measured again
                if not line.endswith(b"\n") or entry["step"] > done or final:
                    break
                kept += len(line)
            file.truncate(kept)
        self.say("Losses and accuracies have no noise: they are not private.")

    def step(self, step: int, loss: float | None, learning_rate: float, **more: float) -> None:
        """Log a step. An empty draw has no loss."""
        if self._output is None:
            return
        self._log(step=step, train_loss=loss, learning_rate=learning_rate, **more)
        shown = "none" if loss is None else f"{loss:.3f}"
        if sys.stderr.isatty():
            self._bar = self._bar or tqdm(total=self._steps, initial=step - 1, unit="step")
            self._bar.set_postfix_str(f"loss {shown}", refresh=False)
            self._bar.update()
            if step == self._steps:
                self._bar.close()
        elif step in (1, self._steps) or step % max(1, self._steps // 10) == 0:
            self.say(f"step {step}/{self._steps}  loss {shown}")

    def held_out(self, step: int, loss: float, accuracy: float) -> None:
        self._log(step=step, eval_loss=loss, eval_accuracy=accuracy)
        when = "after" if step else "before"
        self.say(f"held-out loss {when} training: {loss:.3f}, accuracy {accuracy:.2%}")

    def finish(self, save_model: Callable[[Path], None], privacy: dict[str, Any]) -> None:
        """Write the model, then privacy.json, whose presence marks a finished run."""
        if self._output is None:
            return
        model, partial = self._output.path / "model", self._output.path / "model.partial"
        for left in (model, partial):  # by an attempt of this job that was killed here
            shutil.rmtree(left, ignore_errors=True)
        partial.mkdir()
        save_model(partial)
        partial.rename(model)
        write_whole(self._output.privacy, json.dumps(privacy, indent=2, ensure_ascii=False) + "\n")
        sign = "is approximately" if privacy["epsilon_is_approximate"] else "="
        self.say(f"epsilon {sign} {privacy['epsilon']:.3f} at delta = {privacy['delta']:g}")
        for note in privacy["notes"]:
            self.say(note)
        self.say(
            f"Wrote {self._output.path}. The guarantee covers model/ and privacy.json; release "
            "nothing else from there."
        )

    def _log(self, **values: Any) -> None:
        if self._output is not None:
            with self._output.metrics.open("a") as file:
                file.write(json.dumps({"version": FORMAT_VERSION, **values, "noised": False}))
                file.write("\n")
