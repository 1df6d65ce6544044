"""The command line's average of the weights, views and bands, and what `plan` says of settings."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fsdp_dp.job.cli import main
from fsdp_dp.job.config import load_config
from fsdp_dp.job.feed import _Views
from fsdp_dp.job.tasks import load_task
from tests.job.test_data import idx
from tests.job.test_spending import by_opacus, failing
from tests.support.jobs import metrics, run_job
from tests.support.pool import RankFailed

IMAGES = np.random.default_rng(0).integers(256, size=(48, 28, 28))
GIVEN = ["data.path=a-images-idx3", "data.eval_path=a-images-idx3", "train.learning_rate=1"]


@pytest.fixture
def run(pool, tmp_path):
    (tmp_path / "a-images-idx3").write_bytes(idx(IMAGES))
    (tmp_path / "a-labels-idx1").write_bytes(idx(np.arange(48) % 10))

    def run(name, *overrides, ranks=1, job=run_job):
        given = [*GIVEN, "train.steps=2", "train.batch_size=12", f"output_dir={name}", *overrides]
        pool.run(ranks, job, tmp_path, "fashion-mnist", *given)
        record = json.loads((tmp_path / name / "privacy.json").read_text())
        assert "epsilon_is_checked" not in record
        return load_file(tmp_path / name / "model/model.safetensors"), record["epsilon"]

    return run


def test_equal_views_give_the_update_of_one_and_others_cost_no_more(run):
    one = run("one")
    torch.testing.assert_close(run("equal", "train.views=3"), one)
    fresh = "train.views=3", "train.flip=true", "train.shift=2"
    weights, epsilon = run("fresh", *fresh)
    assert epsilon == one[1]
    assert not torch.allclose(weights["0.weight"], one[0]["0.weight"], atol=1e-4)
    on_two = run("two", *fresh, "train.max_physical_batch_size=2", ranks=2)
    torch.testing.assert_close(on_two[0], weights)


def test_a_view_is_mirrored_and_moved():
    task = load_task(load_config("fashion-mnist"), None)
    image = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
    inputs, labels = task.collate([{"image": image, "label": 7, "views": [[1, 0, 0], [0, 1, -1]]}])
    assert inputs["pixel_values"][:, 0].tolist() == [[[2, 1, 0], [5, 4, 3]], [[1, 2, 2], [1, 2, 2]]]
    assert labels.tolist() == [7, 7]


def test_views_are_fresh_at_each_step_and_secret_without_a_seed():
    config = load_config("fashion-mnist", ["train.views=8", "train.shift=3"])
    one, other = _Views([{}, {}], config), _Views([{}, {}], config)
    first = one[0]
    assert first == one[0]
    assert first not in (one[1], other[0])
    one.step += 1
    assert first != one[0]


@pytest.mark.slow
def test_the_average_is_evaluated_and_exported(run, tmp_path):
    first, second = run("first", "train.steps=1")[0], run("second")[0]
    found = run("average", "train.ema=0.5", "train.eval_every=1", ranks=2)[0]
    torch.testing.assert_close(found, {k: (first[k] + 2 * second[k]) / 3 for k in found})
    run("further", "start_from=average")
    losses = (metrics(tmp_path / name, "eval_loss") for name in ("average", "further"))
    assert next(losses)[-1] == pytest.approx(next(losses)[0])


@pytest.mark.slow
def test_a_run_with_bands_keeps_to_its_target_over_a_resume(run, tmp_path):
    given = ["privacy.bands=3", "train.steps=8", "checkpoint.every=1", "privacy.target_epsilon=4"]
    given += ["privacy.noise_multiplier=null"]
    with pytest.raises(RankFailed, match="ZeroDivisionError"):
        run("a", *given, job=failing)
    epsilon = run("a", *given)[1]
    record = json.loads((tmp_path / "a/privacy.json").read_text())
    assert epsilon == by_opacus((record["noise_multiplier"], 0.75, 3)) == 4
    assert (record["steps"], "cyclic Poisson" in (tmp_path / "a/model/README.md").read_text()) == (
        8,
        True,
    )
    given.append("train.steps=9")
    with pytest.raises(RankFailed, match="ZeroDivisionError"):
        run("b", *given, job=failing)
    assert run("b", *given)[1] <= 4
    assert json.loads((tmp_path / "b/privacy.json").read_text())["steps"] == 8


def plan(capsys, *given):
    assert main(["plan", "quickstart", "privacy.accountant=rdp", *given]) == 0
    return capsys.readouterr().out


@pytest.mark.slow
def test_a_plan_compares_batches_and_lengths(capsys):
    said = plan(capsys, "--records=100000", "train.steps=300", "train.batch_size=50")
    rows = [line.replace(",", "").split() for line in re.findall(r"^ +\d.*x\b.*", said, re.M)]
    sizes = [(12, 300), (50, 300), (200, 300), (10_000, 300), (50, 75), (50, 1200)]
    assert [(int(row[0]), int(row[1])) for row in rows] == sizes
    for (size, steps), (*_, sigma, noise, cost) in zip(
        sizes, (row[:6] for row in rows), strict=True
    ):
        assert by_opacus((float(sigma), size / 100_000, steps)) == 3
        assert float(noise) == pytest.approx(float(sigma) / size, rel=0.01)
        assert float(cost[:-1]) == pytest.approx(size * steps / 50 / 300)
    assert "far too small" in said
    assert re.search(r"privacy\.bands=\d+ leaves 0\.[0-6]", said)
    said = plan(capsys, "--records=100000", "train.steps=300", "train.batch_size=10000")
    assert "far too small" not in said
    assert "gains next to nothing" in said
