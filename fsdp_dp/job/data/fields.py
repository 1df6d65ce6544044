"""Checks each value of a row, and gives it the one form that the tasks know."""

import io
import re
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fsdp_dp.job import templates
from fsdp_dp.job.data import chats
from fsdp_dp.job.data.reading import ID, Reading, Row, kind
from fsdp_dp.job.data.values import as_name, as_text, decoded, is_empty
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.plugins import optional

Record = dict[str, Any]  # by field


class Fields:
    def __init__(self, reading: Reading) -> None:
        self._reading, labels = reading, reading.config.label_names
        self._labels = {_folded(label): number for number, label in enumerate(labels)}
        # A number is a label's position only where no label is itself a number.
        named = not any(re.fullmatch(r"-?\d+", label) for label in labels)
        self._positions = {str(number): number for number in range(len(labels)) if named}

    def record(self, row: Row) -> Record | None:
        """Return the row as a record, or None if it has an empty value and may be skipped."""
        reading, record = self._reading, self._with_prompt(row)
        checks: dict[str, Callable[[Any, str], Any]] = {
            **dict.fromkeys(("chosen", "rejected"), self._text_or_chat),
            "prompt": self._text_or_chat if "chosen" in record else as_text,
            "messages": self._messages,
            "tools": chats.read_tools,
            "label": self._label,
            "tokens": lambda value, at: _each(as_name, value, at),
            "tags": lambda value, at: _each(self._label, value, at),
            "user": self._person,
            "image": _image,
        }
        for key, value in list(record.items()):
            location = f"{row.location}: {reading.columns.get(key, key)}"
            if not is_empty(value):
                record[key] = checks.get(key, as_text)(value, location)
            elif key not in reading.columns and (key != "prompt" or "chosen" in record):
                del record[key]
            elif reading.config.skip_empty:
                reading.notes["rows with an empty value skipped"] += 1
                return None
            else:
                raise JobError(f"{location} is empty; fill it in, or set data.skip_empty=true")
        if "text" in record:
            record["text"] = record["text"].strip()
        if "tags" in record and not 0 < len(record["tags"]) == len(record["tokens"]):
            raise JobError(f"{row.location}: it needs one tag for each token, and at least one")
        if "chosen" not in record:
            return record
        return _as_pair(record, row.location, has_system="system" in row.values)

    def _with_prompt(self, row: Row) -> Record:
        """Return the row's fields, with one prompt in place of a template's columns."""
        fields = {k: value for k, value in row.values.items() if not k.startswith(("{", ID))}
        if (template := self._reading.config.prompt_template) is None:
            return fields
        parts = {}
        for name in templates.columns_in(template):
            value = row.values.get(f"{{{name}}}")
            value = str(value) if isinstance(value, int | float) else "" if value is None else value
            parts[name] = as_text(value, f"{row.location}: {name}")
        is_blank = all(map(is_empty, parts.values()))
        return {"prompt": "" if is_blank else templates.filled(template, parts)} | fields

    def _messages(self, value: Any, location: str) -> list[chats.Message]:
        messages = chats.read_messages(value, location, self._reading)
        chats.require_an_answer(messages, location)
        return messages

    def _text_or_chat(self, value: Any, location: str) -> str | list[chats.Message]:
        if isinstance(value, str) and not re.match(r'\s*\[\s*\{\s*"(role|content|from)"', value):
            return as_text(value, location)
        listed = [value] if isinstance(value, Mapping) else value
        return chats.read_messages(listed, location, self._reading)

    def _person(self, value: Any, location: str) -> str:
        """Return one id for all its spellings. Two people as one are safe; one as two is not."""
        name = as_name(value, location)
        plain = _folded(name)
        if number := re.fullmatch(r"0*(\d+)(\.0*)?", plain):
            plain = number[1]
        self._reading.notes["ids read with no regard to case or leading zeros"] += plain != name
        return plain

    def _label(self, value: Any, location: str) -> int:
        name = _folded(as_name(value, location))
        if name in self._labels:
            return self._labels[name]
        if name not in self._positions:
            key = "data.labels" if self._reading.config.labels else "the numbers below data.classes"
            raise JobError(f"{location} is not one of {key}; declare every label, which is public")
        self._reading.notes["labels read as positions in data.labels, from 0"] += 1
        return self._positions[name]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _each(check: Callable[[Any, str], Any], value: Any, location: str) -> list[Any]:
    """Check the entries of a list. A table's cell holds it as JSON, or with spaces in between."""
    if isinstance(value, str):
        is_json = re.fullmatch(r'\s*\[\s*["\d].*\]\s*', value, re.DOTALL)
        if not is_json and re.fullmatch(r"\s*\['.*\]\s*", value, re.DOTALL):
            raise JobError(
                f"{location} is a list as Python prints it; save the table as JSON Lines"
            )
        value = decoded(value, location) if is_json else value.split()
    if not isinstance(value, list | tuple | np.ndarray):
        raise JobError(f"{location} must be a list, got {kind(value)}")
    return [check(entry, f"{location}, entry {number}") for number, entry in enumerate(value, 1)]


def _as_pair(record: Record, location: str, has_system: bool) -> Record:
    """Return a preference with each side as a whole record: a text, a completion or a chat."""
    prompt, answers = record.pop("prompt", None), [record["chosen"], record["rejected"]]
    is_chat = any(isinstance(part, list) for part in (prompt, *answers)) or has_system
    for side, answer in zip(("chosen", "rejected"), answers, strict=True):
        if not is_chat:
            record[side] = {"prompt": prompt, "completion": answer} if prompt else {"text": answer}
            continue
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or []
        turns = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        repeats_prompt = all(turn in turns[:-1] for turn in asked)
        record[side] = {"messages": turns if repeats_prompt else [*asked, *turns]}
        chats.require_an_answer(record[side]["messages"], f"{location}: {side}")
    return record


def _image(value: Any, location: str) -> np.ndarray | bytes:
    """Return a file's content, pixels (height, width[, colour]), or floats for the model."""
    if isinstance(value, Mapping):  # as Hugging Face stores one
        value = value.get("bytes") or value.get("path")
    if not isinstance(value, str | Path | bytes):
        array = np.asarray(value)
        if array.dtype.kind != "f" and not (array.dtype == np.uint8 and array.ndim in (2, 3)):
            raise JobError(
                f"{location} must be a file's path, an image or floats, got {kind(value)}"
            )
        return array
    pillow = optional("PIL.Image", "reading images")
    try:
        content = value if isinstance(value, bytes) else Path(value).read_bytes()
        (opened := pillow.open(io.BytesIO(content))).load()
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large or no image"
        raise JobError(f"{location} cannot be read: {cause}") from None
    if opened.mode[0] in "IF":
        raise JobError(f"{location} has more than 8 bits a pixel; save it with 8, or give floats")
    return content
