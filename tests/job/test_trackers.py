"""`report_to`. Each tracker writes to a folder, which is searched for what it may not have."""

import os
from unittest import mock

import pytest

from tests.job.test_tasks import ROWS
from tests.support.jobs import run_job, write_rows


def tracked(folder, *overrides):
    settings = {"MLFLOW_TRACKING_URI": (folder / "mlflow").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "1"}
    settings |= {f"WANDB_{kind}_DIR": str(folder / "own") for kind in ("CACHE", "CONFIG", "DATA")}
    with mock.patch.dict(os.environ, settings):
        return run_job(folder, "quickstart", "data.path=secret.jsonl", "train.steps=2", *overrides)


@pytest.mark.slow
@pytest.mark.parametrize("unnoised", [False, True])
def test_figures_without_noise_are_sent_only_on_request(pool, tmp_path, unnoised):
    write_rows(tmp_path / "secret.jsonl", ROWS * 10)
    given = "report_to=mlflow,wandb", f"report_unnoised={unnoised}", "seed=918273645"
    assert "no further figures" not in pool.run(1, tracked, tmp_path, *given)[0]
    files = [path for path in (tmp_path / "mlflow").rglob("*") if path.is_file()]
    to_mlflow = b"".join(os.fsencode(p.relative_to(tmp_path)) + p.read_bytes() for p in files)
    to_wandb = next((tmp_path / "out/wandb").glob("offline-*/*.wandb")).read_bytes()
    for sent in (to_mlflow, to_wandb):
        assert all(part in sent for part in (b"privacy/epsilon", b"privacy.noise_multiplier"))
        assert (b"train_loss" in sent) == unnoised
        assert not any(part in sent for part in (b"secret.jsonl", b"918273645", b"records/s"))
