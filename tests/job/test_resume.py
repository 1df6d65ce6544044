"""The job outlives signals and kills, and goes on only as the job that it was."""

import json
import random
import signal
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

from fsdp_dp.job.cli import main
from tests.support.commands import RANKS, SMALL, TORCHRUN, TRAIN, finish, run, start, wait_until

STEPS = 40
JOB = ["quickstart", *SMALL, "seed=5", "precision=fp32", f"train.steps={STEPS}"]
JOB += ["data.path=notes.txt", "output_dir=out"]


def with_notes(folder):
    (folder / "notes.txt").write_text("".join(f"note {n * n}\n" for n in range(300)))
    return folder


def lines(folder):
    path = folder / "out/metrics.jsonl"
    return path.read_text().splitlines() if path.exists() else []


def results(folder):
    privacy = json.loads((folder / "out/privacy.json").read_text())
    steps = [json.loads(line)["step"] for line in lines(folder)]
    assert steps == [0, *range(1, STEPS + 1), STEPS]
    return privacy, load_file(folder / "out/model/model.safetensors")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = with_notes(tmp_path_factory.mktemp("whole"))
    run([*TRAIN, *JOB, f"nproc={RANKS}"], folder)
    return results(folder)


@pytest.mark.slow
def test_sigterm_saves_and_only_the_same_job_goes_on(expected, tmp_path, monkeypatch, capsys):
    process = start([*TRAIN, *JOB, f"nproc={RANKS}"], with_notes(tmp_path))
    wait_until(lambda: len(lines(tmp_path)) > 5, process)
    ranks = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGTERM)
    status, output = finish(process)
    done = len(lines(tmp_path)) - 1
    assert (status, f"saved after step {done};" in output) == (128 + signal.SIGTERM, True)
    assert not any(rank.is_running() for rank in ranks)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.txt").write_text((tmp_path / "notes.txt").read_text().replace("49", "48"))
    for change, message in [
        ("privacy.noise_multiplier=2", "privacy.noise_multiplier was 1.0 and is now 2.0"),
        ("train.batch_size=12", "train.batch_size was 24"),
        ("seed=null", "seed was"),
        ("data.path=other.txt", "the training data changed"),
    ]:
        assert main(["train", *JOB, change]) == 2
        assert message in capsys.readouterr().err

    output = run([*TRAIN, *JOB, "nproc=1", "parallel.strategy=ddp"], tmp_path)
    assert f"resumed after step {done}" in output
    privacy, weights = results(tmp_path)
    assert privacy == expected[0]
    torch.testing.assert_close(weights, expected[1], atol=2e-3, rtol=0)


@pytest.mark.slow
def test_ranks_are_killed_at_random_moments(expected, tmp_path):
    chance, kills = random.Random(0), 3
    launcher = [*TORCHRUN, f"--nproc-per-node={RANKS}", f"--max-restarts={kills}", "-m", "fsdp_dp"]
    process = start([*launcher, "train", *JOB, "checkpoint.every=1"], with_notes(tmp_path))
    for _ in range(kills):
        moment = len(lines(tmp_path)) + chance.randint(3, 8)
        wait_until(lambda moment=moment: len(lines(tmp_path)) >= moment, process)
        time.sleep(chance.uniform(0, 0.2))  # much of which is spent in saving
        ranks = psutil.Process(process.pid).children()
        chance.choice(ranks).kill()
        assert not psutil.wait_procs(ranks, timeout=120)[1]
    status, output = finish(process)
    assert (status, output.count("resumed after step")) == (0, kills), output
    privacy, weights = results(tmp_path)
    assert privacy == expected[0]
    torch.testing.assert_close(weights, expected[1], atol=0, rtol=0)
