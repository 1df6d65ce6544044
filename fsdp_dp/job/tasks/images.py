"""Image classification."""

import io
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fsdp_dp.job.data.fields import Record
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.model.build import loading
from fsdp_dp.job.plugins import optional
from fsdp_dp.job.schema import TANH_CNN, Config
from fsdp_dp.job.tasks.task import VIEWS, Batch


class ImageClassification:
    """A pretrained model gets its own processor's pixels, and any other gets them from 0 to 1.

    Floats are passed on as they are.
    """

    def __init__(self, config: Config, settings: Any) -> None:
        self._grey, self._processor = config.model.name == TANH_CNN, None
        self._shape: tuple[int, ...] | None = (1, 28, 28) if self._grey else None
        if config.model.pretrained:
            with loading("model.name", config.model.name):
                kinds = optional("transformers.models.auto.image_processing_auto", "this model")
                self._processor = kinds.AutoImageProcessor.from_pretrained(config.model.name)

    def collate(self, records: list[Record]) -> Batch:
        images, labels = [], []
        for record in records:
            pixels = self._pixels(record["image"])
            views = [_view(pixels, *own) for own in record[VIEWS]] if VIEWS in record else [pixels]
            images += views
            labels += [record["label"]] * len(views)
        return {"pixel_values": torch.from_numpy(np.stack(images))}, torch.tensor(labels)

    def remarks(self, records: list[Record]) -> Counter[str]:
        if self._processor is not None:  # it resizes them
            return Counter()
        for record in records:
            shape = self._pixels(record["image"]).shape
            self._shape = self._shape or shape
            if shape != self._shape:
                raise JobError(f"its image has the shape {shape}; resize it to {self._shape}")
        return Counter()

    def examine(self, run: Any) -> None:
        """Images are not padded."""

    def save(self, folder: Path) -> None:
        if self._processor is not None:
            self._processor.save_pretrained(folder)

    def _pixels(self, image: np.ndarray | bytes) -> np.ndarray:
        if isinstance(image, bytes):
            opened = optional("PIL.Image", "reading images").open(io.BytesIO(image))
            image = np.asarray(opened.convert("L" if self._grey else "RGB"))
        if image.dtype != np.uint8:
            return image.astype(np.float32)
        if self._processor is None:
            return np.atleast_3d(image).transpose(2, 0, 1) / np.float32(255)
        picture = optional("PIL.Image", "reading images").fromarray(image).convert("RGB")
        return self._processor(picture, return_tensors="pt")["pixel_values"][0].numpy()


def _view(pixels: np.ndarray, flipped: int, down: int, right: int) -> np.ndarray:
    """Return the image mirrored and moved. Its edges are repeated where it has moved away."""
    if pixels.ndim < 2:
        raise JobError("train.views, train.flip and train.shift need images with two axes or more")
    pixels = pixels[..., ::-1] if flipped else pixels
    for axis, shift in ((-2, down), (-1, right)):
        if shift:
            pixels = pixels.take(np.arange(pixels.shape[axis]) - shift, axis, mode="clip")
    return pixels
