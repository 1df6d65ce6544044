"""A run's folder: whether it is new, finished or to be resumed, and by which job."""

import itertools
import json
import shutil
import time
from pathlib import Path
from typing import Any

from fsdp_dp.files import lock, write_whole
from fsdp_dp.job.config import flattened, resolved
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import Config

FORMAT_VERSION = 1  # of job.json

# Keys, and sections, that a resume may change. The data are compared by their content.
_FREE = (
    "version",
    "output_dir",
    "nproc",
    "parallel.",
    "checkpoint.",
    "data.path",
    "data.eval_path",
    "train.max_physical_batch_size",
    "train.max_physical_tokens",
    "train.sort_by_length",
    "train.chunked_loss",
    "train.compile",
    "train.activation_checkpointing",
    "train.clipping_memory",
    "train.eval_every",
    "precision.log_loss_scale",
)
# Keys that an earlier job.json lacks, with the values that its run had.
_ADDED = {"model.quantization": None}


class OutputDir:
    def __init__(self, path: Path, config: Config, data_digest: str) -> None:
        self.path, self.checkpoint = path, path / "checkpoint"
        self.draft, self._config = path / "model.partial", config
        self.metrics, self.privacy = path / "metrics.jsonl", path / "privacy.json"
        self._job_file, self._saved_mark = self.checkpoint / "job.json", self.checkpoint / "saved"
        settings = flattened(config) | {"seed": None if config.seed is None else "set"}
        self._job = {
            "version": FORMAT_VERSION,
            "settings": {k: v for k, v in settings.items() if not k.startswith(_FREE)},
            "data": data_digest,
        }

    @property
    def resumes(self) -> bool:
        return self._saved_mark.exists() or (self.checkpoint / "checkpoint.json").exists()

    def note_saved(self) -> None:
        """From now on, a checkpoint that is missing is damage, and no reason to start anew."""
        self._saved_mark.touch()

    def holds_this_job_finished(self) -> bool:
        return self.privacy.exists() and self._job_file.exists() and not self._changes()

    def check(self) -> None:
        """Raise unless this job may start here, or go on here. Change nothing."""
        if self.privacy.exists():
            raise JobError(
                f"{self.path} already holds a run; choose another output_dir, or remove it"
            )
        outputs = ["model", "config.yaml", "training.png"]
        if self.metrics.exists() and self.metrics.stat().st_size:  # `claim` leaves an empty one
            outputs.append(self.metrics.name)
        for name in () if self._job_file.exists() else outputs:
            if (self.path / name).exists():
                raise JobError(
                    f"the job would replace {self.path / name}; choose another output_dir"
                )
        if self.resumes and (changes := self._changes()):
            raise JobError(
                f"cannot resume the run in {self.path}, as {'; '.join(changes)}. Its ε would be "
                "wrong or its settings mixed; undo that, or choose another output_dir"
            )

    def claim(self) -> None:
        """Keep other jobs out while this process lives, and note which job this is."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = self.metrics.open("a")
            _wait_for_lock(self._lock, self.path)
            self.check()
            if not self.resumes:
                self.checkpoint.mkdir(exist_ok=True)
                write_whole(self._job_file, json.dumps(self._job, indent=1) + "\n")
            write_whole(self.path / "config.yaml", resolved(self._config))
        except OSError as error:
            raise JobError(f"cannot write to output_dir {self.path}: {error.strerror}") from None

    def begin_model(self) -> None:
        for left in (self.path / "model", self.draft):  # by an attempt that was killed here
            shutil.rmtree(left, ignore_errors=True)
        self.draft.mkdir()

    def finish(self, record: dict[str, Any], card: str) -> None:
        """Put the model in place, and then privacy.json, whose presence marks a finished run."""
        text = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
        write_whole(self.draft / "README.md", card)
        write_whole(self.draft / self.privacy.name, text)
        self.draft.rename(self.path / "model")
        write_whole(self.privacy, text)

    def _changes(self) -> list[str]:
        try:
            saved = json.loads(self._job_file.read_bytes())
            version, settings, data = saved["version"], dict(saved["settings"]), saved["data"]
        except (OSError, ValueError, KeyError, TypeError):
            raise JobError(
                f"{self._job_file} is missing or damaged, so the run's settings are not known; "
                "restore it, or choose another output_dir"
            ) from None
        if version != FORMAT_VERSION:
            raise JobError(f"{self._job_file} has format version {version}; upgrade fsdp_dp")
        now: Any = self._job["settings"]
        changes = [
            f"{key} was {json.dumps(value)} and is now {json.dumps(now.get(key))}"
            for key, value in (_ADDED | settings).items()
            if now.get(key) != value
        ]
        return changes + ["the training data changed"] * (data != self._job["data"])


def choose_folder(config: Config, name: str) -> Path:
    """Return `output_dir`, or else a folder under runs/ that does not exist yet."""
    if config.output_dir is not None:
        return Path(config.output_dir).expanduser()
    names = (name if n == 1 else f"{name}-{n}" for n in itertools.count(1))
    return next(path for path in (Path("runs", n) for n in names) if not path.exists())


def _wait_for_lock(file: Any, folder: Path) -> None:
    for _ in range(30):  # the ranks of a killed job take a moment to follow their launcher
        if lock(file.fileno(), wait=False):
            return
        time.sleep(0.1)
    raise JobError(f"another job is writing to {folder}; stop it, or choose another output_dir")
