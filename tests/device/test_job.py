"""The job on the pretend device."""

from unittest import mock

import pytest

from fsdp_dp.job import train
from tests.support.commands import SMALL
from tests.support.jobs import metrics, run_job
from tests.support.pretend import waits

JOB = ["quickstart", *SMALL, "data.path=notes.txt", "train.steps=4", "checkpoint.every=4"]
JOB += ["train.max_physical_batch_size=5"]


def own_waits_by_step(folder, *overrides):
    step, found = train.Job.step, []

    def recorded(*args):
        with waits.recorded() as each:
            result = step(*args)
        found.append([wait.kind for wait in each if wait.place.startswith("fsdp_dp/job/")])
        return result

    with mock.patch.object(train.Job, "step", recorded):
        run_job(folder, *JOB, *overrides)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_loop_waits_only_for_a_steps_last_loss(pretend, pool, tmp_path, strategy):
    (tmp_path / "notes.txt").write_text("".join(f"note {n * n}\n" for n in range(70)))
    found = pretend.run(2, own_waits_by_step, tmp_path, f"parallel.strategy={strategy}")
    assert found == [[["event"]] * 4] * 2
    pool.run(1, run_job, tmp_path, *JOB, "output_dir=cpu")
    losses = [metrics(tmp_path / name, "train_loss") for name in ("out", "cpu")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
