"""The folders of jobs in format version 1 keep opening.

Commit d34dc54 wrote both folders in version-1/, from one config, under FSDP2 on two ranks. One job
was stopped by SIGTERM after step 5, and the other ran all 12 steps. Never write them again.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import TRAIN, run
from tests.support.jobs import metrics

STORED = Path(__file__).with_name("version-1")
FINISHED = STORED / "finished"


def train_from(stored, folder, *overrides):
    """Run the config of a stored job on one process, beside a copy of the job and its data."""
    shutil.copytree(STORED / stored, folder / stored)
    # The stored job.json holds the digest of exactly these records.
    (folder / "notes.txt").write_text("".join(f"note {n * n}\n" for n in range(300)))
    return run([*TRAIN, f"{stored}/config.yaml", "nproc=1", *overrides], folder)


def record(folder):
    return json.loads((folder / "privacy.json").read_bytes())


@pytest.mark.slow
def test_a_stopped_job_ends_as_the_release_ended_it(tmp_path):
    output = train_from("stopped", tmp_path, "output_dir=stopped", "seed=5")
    assert "resumed after step 5" in output
    resumed, expected = tmp_path / "stopped", record(FINISHED)
    del expected["versions"], expected["notes"]
    assert {key: record(resumed)[key] for key in expected} == pytest.approx(expected)
    for name in ("step", "train_loss", "learning_rate", "eval_loss"):
        assert metrics(resumed, name) == pytest.approx(metrics(FINISHED, name), rel=1e-4)
    weights = [load_file(folder / "model/model.safetensors") for folder in (resumed, FINISHED)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_finished_job_hands_on_its_byte_model_and_its_epsilon(tmp_path):
    more = ["start_from=finished", "output_dir=more", "seed=6", "privacy.target_epsilon=4"]
    train_from("finished", tmp_path, *more)
    before_training = metrics(tmp_path / "more", "eval_loss")[0]
    assert before_training == pytest.approx(metrics(FINISHED, "eval_loss")[-1], rel=1e-4)
    first = record(tmp_path / "more")["history"][0]
    for key in ("steps", "sample_rate", "noise_multiplier"):
        assert first[key] == record(FINISHED)[key]
