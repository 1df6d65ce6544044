"""What all readers share: the columns that are wanted, and the account of what was left out."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fsdp_dp.job.errors import JobError
from fsdp_dp.job.schema import DataConfig


class Row(NamedTuple):
    location: str  # the file, and the line or row
    values: dict[str, Any]  # by field


Rows = Iterator[Row]

ID = "id in "  # starts the field of a column that looks as if it names a person

_PEOPLE = (
    "patient|person|user|subject|participant|individual|customer|client|member|account|employee"
    "|student|author|speaker|sender"
)
_ID_NAME = re.compile(
    rf"({_PEOPLE})(u?u?id|key|no|nr|num|number|name)?|mrn|ssn|[pu]id|email(address)?"
)
_MOST_UNUSED = 12  # names that are kept


class MissingColumn(JobError):
    def __init__(self, message: str, names: list[str]) -> None:
        super().__init__(message)
        self.names = names  # which may be a first row


@dataclass
class Reading:
    """One pass over a source."""

    config: DataConfig
    columns: Mapping[str, str]  # by field
    held_out: bool = False
    form: str = ""  # such as "CSV with semicolons"
    notes: Counter[str] = field(default_factory=Counter)
    unused: list[str] = field(default_factory=list)  # the names of what is left out
    seen: set[str] = field(default_factory=set)  # the fields that some row had
    _latest: tuple[list[Any], dict[str, int]] | None = None  # a mapping's keys, and their positions

    def has_columns(self, names: Iterable[str]) -> bool:
        return set(map(plain, self.columns.values())) <= set(map(plain, names))

    def find(self, names: Iterable[Any], location: str, all_rows: bool = True) -> dict[str, int]:
        """Return each field's position among `names`, whatever their letter case and spaces.

        Unless the names are those of `all_rows`, the columns of a template may be missing.
        """
        names = list(map(str, names))
        found = {}
        for key, wanted in {**self.columns, **self._optional()}.items():
            matches = [i for i, name in enumerate(names) if plain(name) == plain(wanted)]
            if len(matches) > 1 and key in self.columns:
                raise JobError(f"{location}: {len(matches)} columns are named {wanted}; rename one")
            if matches:
                found[key] = matches[0]
            elif key in self.columns and (all_rows or not key.startswith("{")):
                raise self.missing(key, names, location)
        for place, name in enumerate(names):
            if name.strip() and place not in found.values():
                self.leave_out([name.strip()])
                if _ID_NAME.fullmatch(plain(name)):
                    found[ID + name.strip()] = place
        self.seen.update(found)
        return found

    def leave_out(self, names: Iterable[str]) -> None:
        for name in names:
            shown = name[:40] if len(self.unused) < _MOST_UNUSED else "others"
            if name[:40] not in self.unused and shown not in self.unused:
                self.unused.append(shown)

    def _optional(self) -> dict[str, str]:
        """Return the columns that are read if they are there."""
        fields = ["system", "tools"] if self.columns.keys() & {"messages", "chosen"} else []
        if "chosen" in self.columns and not (
            self.config.prompt_column or self.config.prompt_template
        ):
            fields.append("prompt")
        taken = set(map(plain, self.columns.values()))
        return {key: key for key in fields if key not in taken}

    def pick(self, row: Any, location: str) -> Row:
        """Return the fields of a mapping, or of a lone text."""
        if isinstance(row, str) and list(self.columns) == ["text"]:
            return Row(location, {"text": row})
        if not isinstance(row, Mapping):
            wanted = ", ".join(self.columns.values())
            raise JobError(f"{location}: expected an object with {wanted}, got {kind(row)}")
        names = list(row)
        if self._latest is None or self._latest[0] != names:
            self._latest = names, self.find(names, location, all_rows=False)
        return Row(location, {key: row[names[i]] for key, i in self._latest[1].items()})

    def missing(self, key: str, names: Iterable[str], location: str) -> JobError:
        wanted, names = self.columns[key], list(names)
        hint = f"name it with data.{key}_column"
        # What is nearly the wanted name tells next to nothing, even if it is private.
        near = [name for name in map(plain, names) if abs(len(name) - len(plain(wanted))) < 2]
        if key.startswith("{"):
            hint = "correct data.prompt_template"
        elif close := difflib.get_close_matches(plain(wanted), near, 1, 0.8):
            hint = f"did you mean data.{key}_column={close[0]}?"
        elif key == "text" and {"prompt", "messages"} & set(map(plain, names)):
            hint = "set data.prompt_column and data.completion_column, or data.messages_column"
        return MissingColumn(f"{location}: there is no column {wanted}; {hint}", names)


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def kind(value: Any) -> str:
    names = {bool: "true or false", int: "a number", float: "a number", str: "text"}
    return "nothing" if value is None else names.get(type(value), f"a {type(value).__name__}")
