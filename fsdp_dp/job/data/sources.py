"""Finds the reader for what `data.path` names."""

import itertools
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fsdp_dp.job import plugins
from fsdp_dp.job.data import folders
from fsdp_dp.job.data.arrow import read_arrow, read_parquet
from fsdp_dp.job.data.idx import IMAGES, read_idx
from fsdp_dp.job.data.json_values import read_json
from fsdp_dp.job.data.reading import Reading, Row, Rows, kind
from fsdp_dp.job.data.tables import read_table
from fsdp_dp.job.data.workbooks import read_workbook, refuse_other_workbook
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
_WORKBOOKS = {
    **dict.fromkeys(("xlsx", "xlsm"), read_workbook),
    **dict.fromkeys(("xls", "xlsb", "ods", "numbers"), refuse_other_workbook),
}
# The readers that each key is for.
_KEYS = {"sheet": [read_workbook], "delimiter": [read_table]}


def read(source: str, reading: Reading) -> Rows:
    if source == PYTHON_REFERENCE:
        reading.form = "the language reference that comes with Python"
        return (reading.pick(line, source) for line in _python_reference())
    if plugins.names_function(source):
        return _read_function(source, reading)
    path = Path(source).expanduser()
    return _read_folder(path, reading) if path.is_dir() else _read_file(path, reading)


def is_text(path: Path) -> bool:
    return not path.is_dir() and _suffix(path) not in _READERS | _WORKBOOKS


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix[1:]


def _read_file(path: Path, reading: Reading) -> Rows:
    if IMAGES in path.name:
        _require_fields(path, reading, ["image", "label"])
        yield from read_idx(path, reading)
        return
    reader = (_READERS | _WORKBOOKS).get(reading.config.format or _suffix(path), _read_text)
    for key, readers in (_KEYS | {"skip_rows": [read_table, read_workbook, _read_text]}).items():
        if getattr(reading.config, key) and reader not in readers and not reading.held_out:
            raise JobError(f"data.{key} is of no use for {path}; drop it, or set data.format")
    for row in reader(path, reading):
        if isinstance(image := row.values.get("image"), str) and image.strip():
            row.values["image"] = path.parent / image.strip()
        yield row


def _read_text(path: Path, reading: Reading) -> Rows:
    reading.form = "text, one record a line"
    _require_fields(path, reading, ["text"])
    reading.notes["first lines skipped"] += (skipped := reading.config.skip_rows or 0)
    numbered = enumerate(lines(path, reading.config.encoding), 1)
    for number, line in itertools.islice(numbered, skipped, None):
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
    found = folders.files_in(folder)
    files = [path for path in found if folders.may_hold_data(path, folder)]
    tables = [path for path in files if _suffix(path) in _READERS]
    if not tables and "image" in reading.columns:
        _require_fields(folder, reading, ["image", "label"])
        reading.form = "folders of images"
        pictures = folders.choose(
            [p for p in files if _suffix(p) in _PICTURES], folder, reading, False
        )
        reading.notes["other files skipped"] += len(found) - len(pictures)
        for number, path in enumerate(pictures, 1):  # a file's name may be private
            yield Row(f"{folder}, image {number}", {"image": path, "label": path.parent.name})
        return
    texts, books = ([p for p in files if _suffix(p) in kinds] for kinds in (["txt"], _WORKBOOKS))
    chosen = folders.choose(tables or texts or books, folder, reading, True)
    if len(formats := set(map(_suffix, chosen))) != 1:
        raise JobError(
            f"{folder} holds data files of {len(formats)} formats; name one of the files"
        )
    reading.notes["other files skipped"] += len(found) - len(chosen)
    for path in chosen:
        yield from _read_file(path, reading)
    reading.form += f", in {len(chosen)} of the folder's files"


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
