"""Reads the users' text files, configs and data alike, and writes the job's own."""

import codecs
import os
from pathlib import Path

from fsdp_dp.job.errors import JobError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 file, or of one with a byte-order mark. Errors quote no text."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise JobError(f"cannot read {path}: {error.strerror}") from None
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    try:
        lines = _split(raw.decode(encoding).lstrip("\ufeff").removesuffix("\x1a"))
    except UnicodeDecodeError as error:
        line = len(_split(raw[: error.start].decode(encoding, errors="replace")))
        raise JobError(
            f"{path}, line {line}: not valid {encoding.upper()}; save the file as UTF-8 text"
        ) from None
    for number, text in enumerate(lines, 1):
        if "\0" in text:
            raise JobError(
                f"{path}, line {number}: holds a NUL byte, as binary files and UTF-16 without a "
                "byte-order mark do; save the file as UTF-8 text"
            )
    return lines


def write_whole(path: Path, text: str) -> None:
    """Replace the file at once, so that a kill leaves the old one or the new one."""
    draft = path.with_name(f"{path.name}.partial")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _split(text: str) -> list[str]:
    # str.splitlines would also cut a record at a form feed or a Unicode separator.
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
