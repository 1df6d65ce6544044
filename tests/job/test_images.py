"""Image classification from IDX files."""

import gzip
import json
import struct

import numpy as np
import pytest

from fsdp_dp.job.config import load_config
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.idx import read_images
from fsdp_dp.job.tasks.images import tanh_cnn
from tests.support.commands import RANKS, TRAIN, run

LABELS = np.arange(200) % 2
PIXELS = np.random.default_rng(0).integers(128, size=(200, 28, 28))
PIXELS[LABELS == 1, :14] += 127


def idx(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write(folder, images, labels):
    (folder / "a-labels-idx1-ubyte").write_bytes(labels)
    (folder / "a-images-idx3-ubyte").write_bytes(images)
    return folder / "a-images-idx3-ubyte"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_images_are_read_with_their_labels(tmp_path, pack):
    pixels, labels = zip(
        *read_images(write(tmp_path, pack(idx(PIXELS)), pack(idx(LABELS))), 2), strict=True
    )
    assert np.array_equal(pixels, PIXELS)
    assert np.array_equal(labels, LABELS)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (idx(PIXELS)[:-1], idx(LABELS), "not as long as its header says"),
        (gzip.compress(idx(PIXELS))[:-9], idx(LABELS), "cannot read"),
        (idx(LABELS), idx(LABELS), "not an IDX file"),
        (idx(PIXELS), idx(LABELS[1:]), "200 images, but .* 199 labels"),
        (idx(PIXELS), idx(2 * LABELS), "label number 2 is not below data.classes"),
    ],
    ids=["short", "cut gzip", "swapped", "unequal", "label"],
)
def test_broken_files_are_named(tmp_path, images, labels, message):
    with pytest.raises(JobError, match=message):
        read_images(write(tmp_path, images, labels), 2)


def test_the_recipe_is_the_papers():
    config = load_config("fashion-mnist")
    assert config.train.total_steps(60_000) == 1172
    assert sum(parameter.numel() for parameter in tanh_cnn(10).parameters()) == 26_010


def test_the_recipe_learns_and_a_budget_ends_it(tmp_path):
    path = write(tmp_path, idx(PIXELS), idx(LABELS))
    settings = [f"data.path={path}", f"data.eval_path={path}", "train.batch_size=100"]
    settings += ["train.learning_rate=2", "privacy.max_epsilon=5", "seed=0", "output_dir=out"]
    output = run([*TRAIN, "fashion-mnist", *settings, f"nproc={RANKS}"], tmp_path)
    last = json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[-1])
    privacy = json.loads((tmp_path / "out/privacy.json").read_text())
    assert last["eval_accuracy"] > 0.9
    assert 4.7 < privacy["epsilon"] <= 5
    assert f"allows no step after step {privacy['steps']}" in output
