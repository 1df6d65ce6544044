"""Chooses the files of a data folder, so that none is read twice."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from fsdp_dp.job.data.reading import Reading
from fsdp_dp.job.errors import JobError

_NO_DATA = re.compile(
    r"(^|/)(\.|~\$|(state|dataset_infos?|dataset_dict)\.json$|cache-\w+\.arrow$"
    r"|(readme|license)\.txt$)",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|valid|val|dev|eval)(ing|ation|uation)?(?![a-z])")


def files_in(folder: Path) -> list[Path]:
    """Return all, through links too, but through none that leads back to where it lies."""
    return sorted(_walk(folder, frozenset()))


def may_hold_data(path: Path, folder: Path) -> bool:
    return not _NO_DATA.search(path.relative_to(folder).as_posix())


def choose(files: list[Path], folder: Path, reading: Reading, by_name: bool) -> list[Path]:
    """Return the files of the wanted split, each once."""
    chosen: dict[object, Path] = {}
    files = _of_split(files, folder, reading, by_name)
    for path in files:
        chosen.setdefault(_identity(path), path)
    links = len(files) - len(chosen)
    reading.notes["links to a file that is read already, among those skipped"] += links
    for path in chosen.values():
        if path.suffix.lower() == ".gz" and _identity(path.with_suffix("")) in chosen:
            raise JobError(
                f"{path} lies beside {path.stem}, so their records may be read twice; remove one, "
                "or name the file"
            )
    return list(chosen.values())


def _walk(folder: Path, above: frozenset[object]) -> Iterator[Path]:
    if (own := _identity(folder)) in above:
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        if folder.name == "lost+found" or folder.name.startswith("."):
            return
        raise JobError(f"cannot read {folder}: {error.strerror}") from None
    for path in map(Path, entries):
        yield from _walk(path, above | {own}) if os.path.isdir(path) else [path]


def _identity(path: Path) -> object:
    try:
        found = path.stat()
    except OSError:  # reading it says why
        return path
    return (found.st_dev, found.st_ino) if found.st_ino else path.resolve()


def _of_split(files: list[Path], folder: Path, reading: Reading, by_name: bool) -> list[Path]:
    """Return the files of the training split, or of the one other, if their paths name splits."""
    splits: dict[str | None, list[Path]] = {}
    for path in files:
        parts = path.relative_to(folder).parts  # an image's last two are its label and its name
        named = _SPLIT.search("/".join(parts if by_name else parts[:-2]).lower())
        splits.setdefault(named[1] if named else None, []).append(path)
    if len(splits) < 2:
        return files
    wanted = [name for name in splits if name and (name != "train") == reading.held_out]
    if len(wanted) != 1 or None in splits:
        raise JobError(f"{folder} holds several splits; name the folder or the file of one")
    return splits[wanted[0]]
