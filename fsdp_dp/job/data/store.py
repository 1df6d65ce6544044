"""Keeps records on disk, in a memory-mapped file that has no name and ends with the process."""

import array
import mmap
import pickle
import tempfile

from fsdp_dp.job.data.fields import Record
from fsdp_dp.job.errors import JobError

_READS_KEPT = 256  # after so many, the pages go back to the system's cache


class Store:
    """A data set. Append all records before reading one."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends, self._reads = array.array("q", [0]), 0
        self._map: mmap.mmap | None = None

    def append(self, record: Record) -> None:
        try:
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(record)))
        except OSError as error:
            raise JobError(
                f"cannot keep the records in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR "
                "to a folder with room for them"
            ) from None

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Record:
        start, end = self._ends[index], self._ends[index + 1]
        if self._map is None:
            self._file.flush()
            self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self._reads += 1
        if self._reads % _READS_KEPT == 0:
            self._map.madvise(mmap.MADV_DONTNEED)
        return pickle.loads(self._map[start:end])

    def __del__(self) -> None:
        self._file.close()
