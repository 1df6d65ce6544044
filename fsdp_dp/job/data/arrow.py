"""Reads Parquet, and the Arrow files of Hugging Face data sets, a batch at a time."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fsdp_dp.job.data.reading import Reading, Row, Rows
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.plugins import optional
from fsdp_dp.job.text import open_bytes

_BATCH = 256  # rows


def read_parquet(path: Path, reading: Reading) -> Rows:
    parquet, reading.form = optional("pyarrow.parquet", str(path)), "Parquet"
    with _opened(path, reading.form) as file:
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        names = table.schema_arrow.names
        wanted = {key: names[i] for key, i in reading.find(names, str(path)).items()}
        batches = table.iter_batches(_BATCH, columns=list({*wanted.values()}), use_threads=False)
        yield from _rows(batches, wanted, path)


def read_arrow(path: Path, reading: Reading) -> Rows:
    ipc, reading.form = optional("pyarrow.ipc", str(path)), "Arrow"
    with _opened(path, reading.form) as file:
        indexed = file.read(6) == b"ARROW1"
        file.seek(0)
        table = ipc.open_file(file) if indexed else ipc.open_stream(file)
        batches = map(table.get_batch, range(table.num_record_batches)) if indexed else table
        names = table.schema.names
        wanted = {key: names[i] for key, i in reading.find(names, str(path)).items()}
        yield from _rows(batches, wanted, path)


@contextlib.contextmanager
def _opened(path: Path, form: str) -> Iterator[IO[bytes]]:
    errors = optional("pyarrow", str(path)).ArrowException, UnicodeDecodeError
    with open_bytes(path) as file, tempfile.TemporaryFile() as unpacked:
        if packed := hasattr(file, "mtime"):  # gzip, in which a reader cannot seek
            shutil.copyfileobj(file, unpacked)
            unpacked.seek(0)
        try:
            yield unpacked if packed else file
        except errors:
            raise JobError(f"{path} is not {form}, or is damaged; write it again") from None


def _rows(batches: Any, wanted: dict[str, str], path: Path) -> Rows:
    number = 0
    for batch in batches:
        for start in range(0, len(batch), _BATCH):
            columns = [batch.column(name)[start : start + _BATCH] for name in wanted.values()]
            for values in zip(*(column.to_pylist() for column in columns), strict=True):
                number += 1
                yield Row(f"{path}, row {number}", dict(zip(wanted, values, strict=True)))
