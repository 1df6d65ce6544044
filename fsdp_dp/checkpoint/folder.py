"""How a checkpoint lies on disk, so that it is replaced at once and damage is seen.

Note [Checkpoint format]
    checkpoint.json        the format's version, the privacy account, the name of the folder below,
                           the SHA-256 of each file in it, and the SHA-256 of all that
    state-<16 hex digits>/ the files of `torch.distributed.checkpoint`, and objects.pt

Version 2 differs from 1 only in that weights may be left out, so a whole checkpoint states 1.

A save writes a new state folder, syncs it, and then renames a new checkpoint.json into place. Only
after that does it remove the old folder. Saves and loads of one path take turns, by a lock on it.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fsdp_dp.checkpoint.group import CheckpointGroup
from fsdp_dp.errors import CheckpointError
from fsdp_dp.files import lock, sync, write_whole

FORMAT_VERSION = 2

_MANIFEST = "checkpoint.json"
_STATE = re.compile(r"state-[0-9a-f]{16}")


@contextlib.contextmanager
def locked(path: Path, group: CheckpointGroup, writing: bool) -> Iterator[None]:
    """Keep other processes' saves away from `path`, and their loads too if `writing`."""
    with contextlib.ExitStack() as held:
        if group.index == 0:
            # The save or load reports what fails here. Windows opens no folder, and takes no lock.
            with contextlib.suppress(OSError):
                if writing:
                    path.mkdir(parents=True, exist_ok=True)
                held.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                lock(descriptor, shared=not writing)
        yield


def write(
    path: Path,
    group: CheckpointGroup,
    account: dict[str, Any],
    fill: Callable[[Path], None],
    whole: bool,
) -> None:
    """Replace the checkpoint at `path` by one whose state folder all ranks `fill`."""
    folder = path / group.first(lambda: _begin(path))
    try:
        group.each(lambda: _require_shared(folder))
        fill(folder)
        names = group.first(lambda: sorted(file.name for file in folder.iterdir()))
        found = group.each(lambda: _hashes(folder, names[group.index :: group.size]))
    except CheckpointError as error:
        group.first(lambda: shutil.rmtree(folder, ignore_errors=True))
        raise _not_saved(path, error) from error
    files = {name: digest for share in found for name, digest in share.items()}
    version = 1 if whole else FORMAT_VERSION
    manifest = {"version": version, "account": account, "state": folder.name, "files": files}
    group.first(lambda: _commit(path, manifest))


def verify(path: Path, group: CheckpointGroup) -> tuple[Path, dict[str, Any]]:
    """Return the state folder and the account, or raise unless every byte is as it was saved."""
    manifest = group.first(lambda: _read_manifest(path))
    folder, files = path / manifest["state"], manifest["files"]

    def compare() -> None:
        for name, digest in _hashes(folder, sorted(files)[group.index :: group.size]).items():
            if digest != files[name]:
                raise _damaged(folder / name, "is not as it was saved")

    group.each(compare)
    return folder, manifest["account"]


def _begin(path: Path) -> str:
    name = f"state-{secrets.token_hex(8)}"
    if path.is_file():
        raise CheckpointError(f"{path} is a file, and a checkpoint is a folder; give another path")
    with _saving(path):
        path.mkdir(parents=True, exist_ok=True)
        if not (path / _MANIFEST).exists():
            _remove_all_but(path, None)
        with contextlib.suppress(CheckpointError):  # make room: killed saves leave their folders
            _remove_all_but(path, _read_manifest(path)["state"])
        (path / name).mkdir()
    return name


def _require_shared(folder: Path) -> None:
    if not folder.is_dir():
        raise CheckpointError("not every rank sees it; save to a file system that they all share")


def _commit(path: Path, manifest: dict[str, Any]) -> None:
    text = json.dumps(manifest | {"sha256": _hash_of(manifest)}, indent=1) + "\n"
    with _saving(path):
        sync(path / manifest["state"])
        sync(path)
        write_whole(path / _MANIFEST, text)
        sync(path.parent)
    _remove_all_but(path, manifest["state"])


def _read_manifest(path: Path) -> dict[str, Any]:
    file = path / _MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(
            f"{path} holds no checkpoint, as {_MANIFEST} is missing; give the path that "
            "save_checkpoint got"
        ) from None
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise _damaged(file, "is not valid JSON") from None
    version = manifest.get("version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(f"{file} has format version {version}; upgrade fsdp_dp")
    if version is None or manifest.pop("sha256", None) != _hash_of(manifest):
        raise _damaged(file, "is not as it was saved")
    return manifest


def _hash_of(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _hashes(folder: Path, names: list[str]) -> dict[str, str]:
    hashes = {}
    for name in names:
        try:
            with (folder / name).open("rb") as file:
                hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise _damaged(folder / name, f"cannot be read ({error.strerror})") from None
    return hashes


def _remove_all_but(path: Path, kept: str | None) -> None:
    for entry in path.iterdir():
        if entry.name != kept and _STATE.fullmatch(entry.name):
            shutil.rmtree(entry, ignore_errors=True)


@contextlib.contextmanager
def _saving(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _not_saved(path, error.strerror) from None


def _not_saved(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"cannot save a checkpoint to the folder {path}: {cause}. Any earlier one there is intact"
    )


def _damaged(file: Path, how: str) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint is damaged: {file} {how}. Nothing was loaded; restore it from a copy"
    )
