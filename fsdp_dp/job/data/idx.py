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
    size = 4 + 4 * dimensions
    with open_bytes(path) as file:
        if len(header := file.read(size)) < size or header[:4] != bytes([0, 0, 8, dimensions]):
            raise JobError(f"{path} is not an IDX file of bytes in {dimensions} dimensions")
        shape, raw = struct.unpack_from(f">{dimensions}I", header, 4), bytearray()
        # In pieces, as both the header and a gzipped file may claim more than memory holds.
        while len(raw) <= math.prod(shape) and (piece := file.read(2**20)):
            raw += piece
    if len(raw) != math.prod(shape):
        raise JobError(f"{path} is not as long as its header says; fetch it again")
    return np.frombuffer(raw, np.uint8).reshape(shape)
