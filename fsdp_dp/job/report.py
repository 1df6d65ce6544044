"""What a run shows and leaves: progress, metrics.jsonl, privacy.json and the model."""

import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import Config

FORMAT_VERSION = 1  # of privacy.json and of each line of metrics.jsonl

_RESULTS = ("model", "privacy.json")


def prepare_output_dir(config: Config, name: str) -> Path:
    """Return the run's folder, created if need be. No finished run is overwritten."""
    if config.output_dir is None:
        names = (name if n == 1 else f"{name}-{n}" for n in itertools.count(1))
        folder = next(path for path in (Path("runs", n) for n in names) if not path.exists())
    else:
        folder = Path(config.output_dir).expanduser()
    if any((folder / result).exists() for result in _RESULTS):
        raise JobError(f"{folder} already holds a run; choose another output_dir, or remove it")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "metrics.jsonl").write_text("")
    except OSError as error:
        raise JobError(f"cannot write to output_dir {folder}: {error.strerror}") from None
    return folder


class Report:
    """Rank 0's voice. Without a folder, as on the other ranks, it does nothing."""

    def __init__(self, folder: Path | None, steps: int) -> None:
        self._folder = folder
        self._steps = steps
        self._bar: Any = None

    def say(self, message: str) -> None:
        if self._folder is not None:
            print(message, flush=True)

    def step(self, step: int, loss: float | None, learning_rate: float, **more: float) -> None:
        """Log a step. An empty draw has no loss."""
        if self._folder is None:
            return
        self._log(step=step, train_loss=loss, learning_rate=learning_rate, **more)
        shown = "none" if loss is None else f"{loss:.3f}"
        if sys.stderr.isatty():
            self._bar = self._bar or tqdm(total=self._steps, unit="step")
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
        if self._folder is None:
            return
        partial = self._folder / "model.partial"
        partial.mkdir(exist_ok=True)
        save_model(partial)
        partial.rename(self._folder / "model")
        record = {"version": FORMAT_VERSION, **privacy}
        (self._folder / "privacy.json").write_text(json.dumps(record, indent=2) + "\n")
        sign = "is approximately" if privacy["epsilon_is_approximate"] else "="
        self.say(f"epsilon {sign} {privacy['epsilon']:.3f} at delta = {privacy['delta']:g}")
        if privacy["randomness"] == "seed":
            self.say("This run is seeded: its epsilon holds only while the seed stays secret.")
        self.say(
            f"Wrote {self._folder}. The guarantee covers model/ and privacy.json, and not the "
            "losses shown here and in metrics.jsonl."
        )

    def _log(self, **values: Any) -> None:
        if self._folder is not None:
            with (self._folder / "metrics.jsonl").open("a") as file:
                file.write(json.dumps({"version": FORMAT_VERSION, **values}) + "\n")
