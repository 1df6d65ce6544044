"""Reads JSON Lines, and a JSON list, one value at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_dp.job.data.reading import Reading, Rows
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.text import MOST_CHARACTERS, pieces, too_long

_SPACE = re.compile(r"\s*")
_LONGEST = 7 * MOST_CHARACTERS  # a character's escape takes six


def read_json(path: Path, reading: Reading) -> Rows:
    text = _Text(path, pieces(path, reading.config.encoding))
    listed = text.take("[")
    reading.form = "a JSON list" if listed else "JSON Lines"
    while text.peek() not in ("", "]" if listed else ""):
        location = text.location
        yield reading.pick(text.value(), location)
        if listed and not text.take(","):
            break
    if listed and not (text.take("]") and text.peek() == ""):
        raise JobError(f"{text.location}: not valid JSON; a comma or the list's one end is missing")


class _Text:
    """A window on the file, which holds at least the value that is being read."""

    def __init__(self, path: Path, source: Iterator[str]) -> None:
        self._path, self._source = path, source
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object)

    @property
    def location(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Return the next character that is no space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read(1):
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                held = len(self._text) - self._at
                if "\n" not in self._text[error.pos :] or not self._text[error.pos :].strip():
                    if held > _LONGEST:
                        raise too_long(self.location) from None
                    if self._read(held):  # it may be only cut short
                        continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                begun = f", in the record from line {self._line}" if line != self._line else ""
                raise JobError(
                    f"{self._path}, line {line}: not valid JSON{begun} "
                    f"({error.msg.removesuffix(' at').removesuffix(' starting')})"
                ) from None
            except (RecursionError, ValueError):
                raise JobError(
                    f"{self.location}: nested too deeply, or a number too long"
                ) from None
            self._move(end)
            return value

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise JobError(f"{self.location}: an object has a key twice; keep one")
        return found

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self, least: int) -> bool:
        more = []
        for piece in self._source:
            more.append(piece)
            if (least := least - len(piece)) <= 0:
                break
        if more:
            self._text, self._at = self._text[self._at :] + "".join(more), 0
        return bool(more)
