"""Reads labelled images in the IDX format of MNIST and its kin."""

import math
import struct
from pathlib import Path

import numpy as np

from fsdp_dp.job.data.reading import Reading, Row, Rows
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.text import open_bytes

IMAGES, _LABELS = "images-idx3", "labels-idx1"


def read_idx(path: Path, reading: Reading) -> Rows:
    """Yield the images in `path`, with the labels in the file of the matching name."""
    labels_path, reading.form = path.with_name(path.name.replace(IMAGES, _LABELS)), "IDX"
    pixels, labels = _array(path, 3), _array(labels_path, 1)
    if len(pixels) != len(labels):
        raise JobError(f"{path} has {len(pixels)} images, but {labels_path} {len(labels)} labels")
    for number, (image, label) in enumerate(zip(pixels, labels.tolist(), strict=True), 1):
        yield Row(f"{labels_path}, label {number}", {"image": image, "label": label})


def _array(path: Path, dimensions: int) -> np.ndarray:
    with open_bytes(path) as file:
        raw = file.read()
    header = 4 + 4 * dimensions
    if len(raw) < header or raw[:4] != bytes([0, 0, 8, dimensions]):
        raise JobError(f"{path} is not an IDX file of bytes in {dimensions} dimensions")
    shape = struct.unpack_from(f">{dimensions}I", raw, 4)
    if len(raw) != header + math.prod(shape):
        raise JobError(f"{path} is not as long as its header says; fetch it again")
    return np.frombuffer(raw, np.uint8, offset=header).reshape(shape)
