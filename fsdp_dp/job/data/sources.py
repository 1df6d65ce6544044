"""Finds the reader for what `data.path` names."""

import os
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fsdp_dp.job import plugins
from fsdp_dp.job.data.arrow import read_arrow, read_parquet
from fsdp_dp.job.data.idx import IMAGES, read_idx
from fsdp_dp.job.data.json_values import read_json
from fsdp_dp.job.data.reading import Reading, Row, Rows, kind
from fsdp_dp.job.data.tables import read_table
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import PYTHON_REFERENCE
from fsdp_dp.job.text import lines

_READERS = {
    **dict.fromkeys(("csv", "tsv", "tab"), read_table),
    **dict.fromkeys(("json", "jsonl", "ndjson"), read_json),
    **dict.fromkeys(("parquet", "pq"), read_parquet),
    **dict.fromkeys(("arrow", "feather"), read_arrow),
}
_PICTURES = ("png", "jpg", "jpeg", "bmp", "gif", "tif", "tiff", "webp")
_NO_DATA = re.compile(
    r"(^|/)(\.|(state|dataset_infos?|dataset_dict)\.json$|cache-\w+\.arrow$|(readme|license)\.txt$)",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|valid|val|dev|eval)(ing|ation|uation)?(?![a-z])")


def read(source: str, reading: Reading) -> Rows:
    if source == PYTHON_REFERENCE:
        reading.form = "the language reference that comes with Python"
        return (reading.pick(line, source) for line in _python_reference())
    if plugins.names_function(source):
        return _read_function(source, reading)
    path = Path(source).expanduser()
    return _read_folder(path, reading) if path.is_dir() else _read_file(path, reading)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix[1:]


def _read_file(path: Path, reading: Reading) -> Rows:
    if IMAGES in path.name:
        _require_fields(path, reading, ["image", "label"])
        yield from read_idx(path, reading)
        return
    for row in _READERS.get(reading.config.format or _suffix(path), _read_text)(path, reading):
        if isinstance(image := row.values.get("image"), str) and image.strip():
            row.values["image"] = path.parent / image.strip()
        yield row


def _read_text(path: Path, reading: Reading) -> Rows:
    reading.form = "text, one record a line"
    _require_fields(path, reading, ["text"])
    for number, line in enumerate(lines(path, reading.config.encoding), 1):
        if line.strip():
            yield Row(f"{path}, line {number}", {"text": line})
        else:
            reading.notes["blank rows skipped"] += 1


def _require_fields(path: Path, reading: Reading, fields: list[str]) -> None:
    if path.exists() and list(reading.columns) != fields:
        raise JobError(
            f"{path} gives only {' and '.join(fields)}, and this job needs "
            f"{', '.join(reading.columns.values())}; give a table, or set data.format if it is one"
        )


def _read_folder(folder: Path, reading: Reading) -> Rows:
    """Read a Hugging Face data set, or folders of images that are named for their labels."""
    walked = os.walk(folder, followlinks=True)
    found = sorted(Path(parent, name) for parent, _, names in walked for name in names)
    files = [p for p in found if not _NO_DATA.search(p.relative_to(folder).as_posix())]
    tables = [path for path in files if _suffix(path) in _READERS]
    if not tables and "image" in reading.columns:
        _require_fields(folder, reading, ["image", "label"])
        reading.form = "folders of images"
        pictures = _of_split([p for p in files if _suffix(p) in _PICTURES], folder, reading, False)
        reading.notes["other files skipped"] += len(found) - len(pictures)
        for number, path in enumerate(pictures, 1):  # a file's name may be private
            yield Row(f"{folder}, image {number}", {"image": path, "label": path.parent.name})
        return
    chosen = _of_split(tables or [p for p in files if _suffix(p) == "txt"], folder, reading, True)
    if len(formats := set(map(_suffix, chosen))) != 1:
        raise JobError(
            f"{folder} holds data files of {len(formats)} formats; name one of the files"
        )
    reading.notes["other files skipped"] += len(found) - len(chosen)
    for path in chosen:
        yield from _read_file(path, reading)
    reading.form += f", in {len(chosen)} of the folder's files"


def _of_split(files: list[Path], folder: Path, reading: Reading, by_name: bool) -> list[Path]:
    """Return the files of the training split, or of the one other, if their paths name splits."""
    splits: dict[str | None, list[Path]] = {}
    for path in files:
        parts = path.relative_to(folder).parts  # an image's last two are its label and its name
        named = _SPLIT.search("/".join(parts if by_name else parts[:-2]).lower())
        splits.setdefault(named[1] if named else None, []).append(path)
    if len(splits) < 2:
        return files
    wanted = [name for name in splits if name and (name != "train") == reading.held_out]
    if len(wanted) != 1 or None in splits:
        raise JobError(f"{folder} holds several splits; name the folder or the file of one")
    return splits[wanted[0]]


def _read_function(name: str, reading: Reading) -> Rows:
    try:
        yield from _items(name, reading)
    except JobError:
        raise
    except Exception as error:  # whose message may quote the data
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise JobError(
            f"{name} raised {type(error).__name__} in {frame.filename}, line {frame.lineno}; "
            "FSDP_DP_TRACEBACK=1 shows its message"
        ) from error


def _items(name: str, reading: Reading) -> Rows:
    reading.form, given = "a function's result", plugins.call(name, "data.path")
    items: Any = given
    if hasattr(given, "__len__") and hasattr(given, "__getitem__"):
        items = (given[index] for index in range(len(given)))
    if isinstance(given, str | dict) or not isinstance(items, Iterable):
        raise JobError(f"{name} must return a data set or a list of records, got {kind(given)}")
    for number, item in enumerate(items, 1):
        if isinstance(item, tuple) and len(item) == len(reading.columns):
            item = dict(zip(reading.columns.values(), item, strict=True))
        yield reading.pick(item, f"{name}, record {number}")


def _python_reference() -> list[str]:
    """Return the distinct lines of prose in the language reference that Python's help() shows."""
    from pydoc_data.topics import topics

    found = (line.strip() for topic in topics.values() for line in topic.split("\n"))
    return list(dict.fromkeys(line for line in found if sum(map(str.isalpha, line)) >= 20))
