"""Reads Excel's workbooks. Each cell becomes the text of its value."""

import datetime
import io
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_dp.job.data import tables
from fsdp_dp.job.data.reading import Reading, Rows, plain
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.plugins import optional
from fsdp_dp.job.text import open_bytes

_EXPORT = "save it again as .xlsx, with no password, or export it as CSV"


def read_workbook(path: Path, reading: Reading) -> Rows:
    rows, skipped = _rows(path, reading), reading.config.skip_rows or 0
    top = list(itertools.islice(rows, skipped, skipped + tables.TOP))
    above = tables.header_among(top, f"{path}, row", reading)
    reading.notes["rows above the header skipped"] += skipped + above
    first, header = skipped + above + 1, top[above]
    filled = (
        cells + [""] * (len(header) - len(cells))
        for cells in itertools.chain(top[above + 1 :], rows)
    )
    yield from tables.read_rows(
        header, first, enumerate(filled, first + 1), f"{path}, row", reading, " "
    )


def refuse_other_workbook(path: Path, reading: Reading) -> Rows:
    raise JobError(f"{path} is a kind of spreadsheet that is not read; {_EXPORT}")


def _rows(path: Path, reading: Reading) -> Iterator[list[str]]:
    openpyxl = optional("openpyxl", str(path))
    with open_bytes(path) as file:
        packed = io.BytesIO(file.read())
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and other parts that it drops
            book = openpyxl.load_workbook(packed, read_only=True, data_only=True)
        sheet = _sheet_in(book, path, reading)
        unescape = openpyxl.utils.escape.unescape
        for values in sheet.iter_rows(values_only=True):
            yield [unescape(_text(value)) for value in values]
    except JobError:
        raise
    except Exception:  # it raises many kinds, whose messages may quote a cell
        raise JobError(f"{path} is not an Excel workbook, or is damaged; {_EXPORT}") from None


def _sheet_in(book: Any, path: Path, reading: Reading) -> Any:
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # which some programs state wrongly, so that rows would be lost
    filled = [sheet for sheet in book.worksheets if any(map(any, sheet.values))]
    wanted = reading.config.sheet
    chosen = [sheet for sheet in filled if wanted is None or plain(sheet.title) == plain(wanted)]
    if len(chosen) != 1:
        fix = f"set data.sheet to one of {', '.join(sheet.title for sheet in filled)}"
        raise JobError(
            f"{path} has {len(filled)} sheets with data; {fix}"
            if filled
            else f"{path} holds no record"
        )
    reading.form = "an Excel workbook"
    reading.notes["other sheets skipped"] += len(filled) - 1
    return chosen[0]


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value)
