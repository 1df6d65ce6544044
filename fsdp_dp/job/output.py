"""A run's folder: whether it is new, finished or to be resumed, and by which job."""

import contextlib
import itertools
import json
import shutil
import time
from pathlib import Path
from typing import Any

from fsdp_dp.files import lock, sync, write_whole
from fsdp_dp.job.config import default_of, flattened, load_config, resolved
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.record_files import write_record
from fsdp_dp.job.schema import Config

FORMAT_VERSION = 1  # of job.json

# Keys, and sections, that a resume may change. The data are compared by their content.
_FREE = (
    "version",
    "output_dir",
    "nproc",
    "report_",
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
                f"{self.path} already holds a run; choose another output_dir. A second run on the "
                f"same data adds to its ε: set start_from={self.path} to train it further, or "
                "give the runs one privacy.account, and ε counts them all"
            )
        outputs = ["model", "config.yaml", "training.png"]
        if self.metrics.exists() and self.metrics.stat().st_size:  # `claim` leaves an empty one
            outputs.append(self.metrics.name)
        present = [self.path / name for name in outputs if (self.path / name).exists()]
        if present and not self._job_file.exists():
            raise JobError(f"the job would replace {present[0]}; choose another output_dir")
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
        write_whole(self.draft / "README.md", card)
        write_record(self.draft / self.privacy.name, record)
        for path in (*self.draft.rglob("*"), self.draft):
            sync(path)
        self.draft.rename(self.path / "model")
        sync(self.path)
        write_record(self.privacy, record)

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
        added = {key: default_of(key) for key in now if key not in settings}  # since it was saved
        changes = [
            f"{key} was {json.dumps(value)} and is now {json.dumps(now.get(key))}"
            for key, value in (settings | added).items()
            if now.get(key) != value
        ]
        if data != self._job["data"]:
            changes.append("the training data changed")
        return changes


def trained_on_same_data(run: Path, config: Config, digest: str | None) -> bool:
    """Tell whether the run in this folder had the same records, or the same file."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((run / "checkpoint" / "job.json").read_bytes())["data"] == digest:
            return True
    with contextlib.suppress(JobError):
        paths = load_config(str(run / "config.yaml")).data.path, config.data.path
        return len({Path(path).expanduser().resolve() for path in paths}) == 1
    return False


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
