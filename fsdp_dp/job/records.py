"""The job's data. One line of text, or one image, is one record and one unit of privacy."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdp_dp.job.errors import JobError
from fsdp_dp.job.idx import Image, read_images
from fsdp_dp.job.schema import PYTHON_REFERENCE, Config
from fsdp_dp.job.text import read_lines


@dataclass(frozen=True)
class Records:
    train: list[Any]
    held_out: list[Any]

    def digest(self) -> str:
        """Return a hash of the training records, in their order. It is as private as they are."""
        whole = hashlib.sha256()
        for record in self.train:
            whole.update(_hash(record))
        return whole.hexdigest()


def load_records(config: Config) -> Records:
    """Return the records to train on and those held out, or raise if they are too few."""
    data = config.data
    records = _read(config, data.path)
    if data.eval_path is not None:
        split = Records(records, _read(config, data.eval_path))
    else:
        split = Records([], [])
        for record in records:
            (split.held_out if _place(record) < data.eval_fraction else split.train).append(record)
    if len(split.train) < config.train.batch_size:
        raise JobError(
            f"{data.path} gives {len(split.train)} training records, fewer than train.batch_size, "
            f"{config.train.batch_size}; lower that, or add records"
        )
    return split


def _hash(record: str | Image) -> bytes:
    if isinstance(record, str):
        return hashlib.sha256(record.encode()).digest()
    return hashlib.sha256(record.pixels.tobytes() + bytes([record.label])).digest()


def _place(record: str | Image) -> float:
    """Map a record to [0, 1) by its content alone, so that no record changes another's side."""
    return int.from_bytes(_hash(record)[:6]) / 2**48


def _read(config: Config, path: str) -> list[Any]:
    if config.data.classes is not None:
        return read_images(Path(path).expanduser(), config.data.classes)
    if path == PYTHON_REFERENCE:
        return _python_reference()
    records = [text for line in read_lines(Path(path).expanduser()) if (text := line.strip())]
    if not records:
        raise JobError(f"{path} holds no text; give one record a line")
    return records


def _python_reference() -> list[str]:
    """Return the distinct lines of prose in the language reference that Python's help() shows."""
    from pydoc_data.topics import topics

    lines = (line.strip() for topic in topics.values() for line in topic.split("\n"))
    return list(dict.fromkeys(line for line in lines if sum(map(str.isalpha, line)) >= 20))
