"""The test of memorisation."""

import json

import numpy as np
import pytest

from fsdp_dp.job.canaries import Canaries
from fsdp_dp.privacy.accounting.audit import one_run_lower_bound, refuted_epsilon
from tests.job.test_tasks import ROWS
from tests.support.jobs import run_job, write_rows


@pytest.mark.parametrize(
    ("canaries", "delta", "expected"), [(100, 0, 0.702), (100, 1e-4, 0.699), (1000, 1e-4, 0.673)]
)
def test_75_right_guesses_of_100_give_the_papers_bounds(canaries, delta, expected):
    assert refuted_epsilon(canaries, 100, 75, delta, 0.05) == pytest.approx(expected, abs=1e-3)


def test_the_bound_nears_that_of_randomised_response_and_rarely_passes_it():
    numbers, bounds = np.random.default_rng(0), []
    for _ in range(40):
        members = numbers.random(1000) < 0.5
        told = members ^ (numbers.random(1000) > np.e / (1 + np.e))
        bounds.append(one_run_lower_bound(told + numbers.random(1000) / 2, members, 0, 0.95))
    assert np.median(bounds) > 0.8
    assert np.mean(np.array(bounds) > 1) <= 0.05


def test_exposure_is_the_logarithm_of_a_secrets_rank():
    canaries = Canaries(200, "seed")
    planted = np.array(["text" in record for record in canaries.records()])
    assert len(planted) == 200 > 120 > planted.sum() > 80
    losses = np.r_[np.where(planted, -1, 126.5), np.arange(511)]
    found = canaries.findings(np.zeros(711), losses, 1e-5)
    assert (found["planted"]["mean_exposure"], found["left_out"]["max_exposure"]) == (9, 2)


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["privacy.noise_multiplier=0", "privacy.target_epsilon=8"])
def test_it_fires_without_noise_and_is_quiet_at_epsilon_8(pool, tmp_path, noise):
    write_rows(tmp_path / "train.jsonl", ROWS * 20)
    given = [
        "data.path=train.jsonl",
        "data.max_length=20",
        "privacy.canaries=60",
        "train.steps=150",
    ]
    given += ["train.batch_size=40", "privacy.noise_multiplier=null", noise]
    printed = pool.run(2, run_job, tmp_path, "quickstart", *given)[0]
    found = json.loads((tmp_path / "out/model/memorisation.json").read_text())
    record, fires = json.loads((tmp_path / "out/privacy.json").read_text()), noise.endswith("0")
    assert (record["sample_rate"], "epsilon_is_checked" in record) == (40 / 120, False)
    assert found["epsilon_lower_bound"] > 1.5 if fires else found["epsilon_lower_bound"] < 0.5
    assert found["planted"]["mean_exposure"] > 8 if fires else found["planted"]["mean_exposure"] < 3
    assert found["left_out"]["mean_exposure"] < 3
    if fires:
        assert "has memorised" in printed
        assert "has memorised" in (tmp_path / "out/model/README.md").read_text()
