"""Reads labelled images in the IDX format of MNIST and its kin."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsdp_dp.job.errors import JobError

_IMAGES, _LABELS = "images-idx3", "labels-idx1"


class Image(NamedTuple):
    pixels: np.ndarray
    label: int


def read_images(path: Path, classes: int) -> list[Image]:
    """Return the images in `path`, with the labels in the file of the matching name."""
    if _IMAGES not in path.name:
        raise JobError(
            f"{path} is not named like an IDX file of images; give one such as "
            f"train-{_IMAGES}-ubyte.gz, with train-{_LABELS}-ubyte.gz beside it"
        )
    labels_path = path.with_name(path.name.replace(_IMAGES, _LABELS))
    pixels, labels = _array(path, 3), _array(labels_path, 1)
    if len(pixels) != len(labels):
        raise JobError(f"{path} has {len(pixels)} images, but {labels_path} {len(labels)} labels")
    if len(outside := np.flatnonzero(labels >= classes)):
        raise JobError(
            f"{labels_path}: label number {outside[0] + 1} is not below data.classes, {classes}"
        )
    return list(map(Image, pixels, labels.tolist()))


def _array(path: Path, dimensions: int) -> np.ndarray:
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError, zlib.error) as error:
        raise JobError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    header = 4 + 4 * dimensions
    if len(raw) < header or raw[:4] != bytes([0, 0, 8, dimensions]):
        raise JobError(f"{path} is not an IDX file of bytes in {dimensions} dimensions")
    shape = struct.unpack_from(f">{dimensions}I", raw, 4)
    if len(raw) != header + math.prod(shape):
        raise JobError(f"{path} is not as long as its header says; fetch it again")
    return np.frombuffer(raw, np.uint8, offset=header).reshape(shape)
