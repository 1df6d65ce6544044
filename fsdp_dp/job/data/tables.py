"""Reads CSV and TSV, as spreadsheets and people save them. Every value stays text."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fsdp_dp.job.data.reading import Reading, Row, Rows, plain
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.text import MOST_CHARACTERS, lines, too_long

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_NO_DELIMITER = "\0"  # which no line holds
TOP = 21  # lines, among which a header is looked for


def read_table(path: Path, reading: Reading) -> Rows:
    text, skipped = lines(path, reading.config.encoding), reading.config.skip_rows or 0
    top = list(itertools.islice(text, skipped, skipped + TOP))
    above, header, dialect = _find_header(top, path, reading)
    delimiter, first = dialect["delimiter"], skipped + above + 1
    names = _DELIMITERS | {_NO_DELIMITER: "one column"}
    reading.form = f"a table with {names.get(delimiter, f'the delimiter {delimiter}')}"
    reading.notes["lines above the header skipped"] += first - 1

    def checked() -> Iterator[tuple[int, list[str]]]:
        for number, cells in _rows(
            itertools.chain(top[above + 1 :], text), first + 1, path, dialect
        ):
            if reading.config.quotes is None and _may_be_several(cells, delimiter, reading):
                raise JobError(
                    f"{path}, line {number}: quotes join lines that each look like a row; set "
                    "data.quotes=true if they are one record, or data.quotes=false if the quotes "
                    "are part of the text"
                )
            reading.notes["rows that span several lines"] += any("\n" in cell for cell in cells)
            yield number, cells

    joint = f"{delimiter} " if dialect["skipinitialspace"] else delimiter
    yield from read_rows(header, first, checked(), f"{path}, line", reading, joint)


def read_rows(
    header: list[str],
    header_at: int,
    rows: Iterable[tuple[int, list[str]]],
    place: str,
    reading: Reading,
    joint: str,
) -> Rows:
    """Yield the fields of numbered `rows`. `joint` lay between the parts of a split cell."""
    positions, extra = reading.find(header, f"{place} {header_at}"), reading.config.extra_fields
    width = max(i for i, name in enumerate(header) if plain(name)) + 1
    unnamed = [i for i, name in enumerate(header[:width]) if not name.strip()]
    for number, cells in rows:
        location, filled = f"{place} {number}", [i for i, cell in enumerate(cells) if cell.strip()]
        if not filled:
            reading.notes["blank rows skipped"] += 1
            continue
        spills = filled[-1] >= width
        if len(cells) < width or (spills and extra == "refuse"):
            fix = "set data.extra_fields=join to add the rest to the last column, or =skip; or "
            raise JobError(
                f"{location}: it has {len(cells)} fields, and the header {width}; "
                f"{fix if spills else ''}put quotes around a field that holds the delimiter or a "
                "line break, and remove what is no record"
            )
        if width > 1 and cells[:width] == header[:width]:
            raise JobError(f"{location}: the header is repeated; remove it")
        if spills:
            if extra == "skip":
                reading.notes["rows with extra fields skipped"] += 1
                continue
            reading.notes["rows with extra fields joined"] += 1
            cells = [*cells[: width - 1], joint.join(cells[width - 1 : filled[-1] + 1])]
        reading.leave_out(f"column {i + 1}, which has no name" for i in unnamed if i in filled)
        yield Row(location, {key: cells[i] for key, i in positions.items()})


def header_among(top: list[list[str]], place: str, reading: Reading) -> int:
    """Return which of the first rows, whose cells are known, names all wanted columns."""
    top = top if reading.config.skip_rows is None else top[:1]
    found = [number for number, cells in enumerate(top) if reading.has_columns(cells)]
    if not found:
        raise _no_header([cell for cells in top for cell in cells], place, reading)
    _refuse_doubt({n: top[n] for n in found}, top[found[0] - 1] if found[0] else [], place, reading)
    return found[0]


def _find_header(top: list[str], path: Path, reading: Reading) -> tuple[int, list[str], Any]:
    """Return the first line that names all wanted columns, with its cells and its dialect."""
    quoting = csv.QUOTE_NONE if reading.config.quotes is False else csv.QUOTE_MINIMAL
    seen: list[str] = []
    dialect: Any
    headers = []
    stated = reading.config.delimiter
    for number, line in enumerate(top if reading.config.skip_rows is None else top[:1]):
        found = []
        for delimiter in stated or _DELIMITERS:
            spaced = not delimiter.isspace() and f"{delimiter} " in line
            dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": spaced}
            cells = next(csv.reader([line[:10_000]], **dialect), [])
            seen += cells
            if reading.has_columns(cells):
                found.append((cells, dialect))
        if len(several := [entry for entry in found if len(entry[0]) > 1]) > 1:
            line_number = (reading.config.skip_rows or 0) + number + 1
            raise JobError(
                f"{path}, line {line_number}: the header mixes delimiters; set data.delimiter"
            )
        if found:
            cells, dialect = several[0] if several else found[0]
            headers.append(
                (number, cells, dialect if several else dialect | {"delimiter": _NO_DELIMITER})
            )
    if not headers:
        raise _no_header(seen, f"{path}, line", reading)
    number, _, dialect = headers[0]
    above = next(csv.reader([top[number - 1][:10_000]], **dialect), []) if number else []
    _refuse_doubt({n: cells for n, cells, _ in headers}, above, f"{path}, line", reading)
    return headers[0]


def _no_header(seen: list[str], place: str, reading: Reading) -> JobError:
    absent = (key for key, name in reading.columns.items() if plain(name) not in map(plain, seen))
    location = f"{place} {(reading.config.skip_rows or 0) + 1}"
    error = reading.missing(next(absent, next(iter(reading.columns))), seen, location)
    error.args = (f"{error} (if the header is not found, see data.delimiter and data.skip_rows)",)
    return error


def _refuse_doubt(
    headers: dict[int, list[str]], above: list[str], place: str, reading: Reading
) -> None:
    """One name alone may as well be a title, or a value. `above` precedes the first header."""

    def filled(cells: list[str]) -> int:
        return sum(bool(cell.strip()) for cell in cells)

    number, cells = min(headers.items())
    rivals = [n for n, other in headers.items() if filled(other) > filled(cells) == 1]
    if filled(above) >= filled(cells) > 1:
        rivals.append(number - 1)
    if rivals and len(reading.columns) == 1:
        raise JobError(
            f"{place} {number + 1}: this or number {rivals[0] + 1} could be the header; set "
            "data.skip_rows to the number of those above it, or name the column with "
            "data.text_column"
        )


def _may_be_several(cells: list[str], delimiter: str, reading: Reading) -> bool:
    """Tell whether stray quotes may have joined rows, where that is likely or would mix people."""
    parts = delimiter.join(cells).split("\n")
    if len(parts) < 2 or len(cells) < 2:
        return False
    alike = all(part.count(delimiter) == len(cells) - 1 for part in parts)
    return alike and (delimiter == "\t" or "user" in reading.columns)


def _rows(
    text: Iterable[str], first: int, path: Path, dialect: Any
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with the number of its first line."""
    csv.field_size_limit(MOST_CHARACTERS)
    reader, number = csv.reader(text, strict=True, **dialect), first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        if "limit" in str(error) and first + reader.line_num == number + 1:
            raise too_long(f"{path}, line {number}") from None
        raise JobError(
            f"{path}, line {number}: a quoted field is not closed where it ends; double the quotes "
            "inside it, or set data.quotes=false if the file uses none"
        ) from None
