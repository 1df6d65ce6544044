"""Reads the users' text files, configs and data alike."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from fsdp_dp.job.errors import JobError

MOST_CHARACTERS = 1_000_000  # in a line, and in a record

_FIX = "save the file as UTF-8 text"
_FIX_DATA = f"{_FIX}, or name its encoding, as in data.encoding=cp1252"

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MARK_FAULT = "fsdp_dp.mark"  # a decoder reads ahead, so its own error would not tell the line
codecs.register_error(_MARK_FAULT, lambda error: ("\udfff", error.end))  # type: ignore[attr-defined]


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that may be gzipped."""
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(b"\x1f\x8b"):
                with gzip.open(file) as unpacked:
                    yield cast(IO[bytes], unpacked)
            else:
                yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "it is cut short or damaged"
        raise JobError(f"cannot read {path}: {cause}") from None


def pieces(path: Path, encoding: str | None = None, fix: str = _FIX_DATA) -> Iterator[str]:
    """Yield the text line by line, and a long line in parts. Every line ending becomes \\n.

    A byte-order mark outranks `encoding`. Errors quote no text.
    """
    with open_bytes(path) as file:
        start = file.peek(4)  # type: ignore[attr-defined]
        marked = next((name for mark, name in _MARKS if start.startswith(mark)), None)
        encoding = marked or ("utf-8" if start.startswith(codecs.BOM_UTF8) else encoding or "utf-8")
        text, number = io.TextIOWrapper(file, encoding, _MARK_FAULT), 1
        while piece := text.readline(2 * MOST_CHARACTERS):
            if "\0" in piece or "\udfff" in piece:
                cause = f"not valid {encoding.upper()}"
                if "\0" in piece:
                    cause = (
                        "holds a NUL byte, as binary files and UTF-16 without a byte-order mark do"
                    )
                raise JobError(f"{path}, line {number}: {cause}; {fix}")
            number += piece.endswith("\n")
            # Files that were joined keep their byte-order marks and DOS's end-of-file mark.
            yield piece.lstrip("\ufeff").removesuffix("\x1a")


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines with their endings, or raise at one that is too long."""
    for number, line in enumerate(pieces(path, encoding), 1):
        if len(line) > MOST_CHARACTERS + 1:
            raise too_long(f"{path}, line {number}")
        yield line


def too_long(location: str) -> JobError:
    return JobError(f"{location}: a record may have a million characters at most; shorten it")


def read_small(path: Path, most: int) -> str:
    """Return the whole text, or raise as soon as it has more than `most` characters."""
    found, size = [], 0
    for piece in pieces(path, None, _FIX):
        found.append(piece)
        if (size := size + len(piece)) > most:
            raise JobError(f"{path} has more than {most:,} characters; is it the right file?")
    return "".join(found)
