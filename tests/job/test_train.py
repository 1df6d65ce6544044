"""The job, from its command line to its files."""

import json
import re
import sys

import psutil
import pytest
import torch
from opacus.accountants import PRVAccountant
from safetensors.torch import load_file

from fsdp_dp.job.cli import main
from fsdp_dp.job.model.builtin import ByteTransformer
from tests.support.commands import RANKS, ROOT, SMALL, TORCHRUN, TRAIN, finish, run, start
from tests.support.jobs import metrics


def test_the_quickstart_learns_and_reports_its_epsilon(tmp_path):
    output = run([ROOT / "launch/train.sh", "train.steps=15", f"nproc={RANKS}"], tmp_path)
    folder = tmp_path / "runs/quickstart"
    before, after = metrics(folder, "eval_loss")
    assert after < before - 1.5
    privacy = json.loads((folder / "privacy.json").read_text())
    assert (privacy["steps"], privacy["delta"], privacy["randomness"]) == (15, 1e-5, "system")
    accountant = PRVAccountant()
    accountant.history = [(privacy["noise_multiplier"], privacy["sample_rate"], 15)]
    assert privacy["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5) - 0.01, abs=0.011)
    assert 2.97 <= privacy["epsilon"] <= 3
    assert "epsilon_is_checked" not in privacy
    assert "step 15/15" in output
    assert 0 <= float(re.findall(r"epsilon = (\S+)", output)[-1]) - privacy["epsilon"] < 0.001
    shape = json.loads((folder / "model/config.json").read_text())
    model = ByteTransformer(**{k: shape[k] for k in ("width", "layers", "heads", "max_length")})
    model.load_state_dict(load_file(folder / "model/model.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("command", [["data"], ["train", *SMALL, "train.steps=2", "nproc=1"]])
def test_a_command_goes_on_quietly_once_its_output_is_not_read(command, tmp_path):
    script = 'set -o pipefail; "$@" | true'
    assert (
        run(["bash", "-c", script, "-", sys.executable, "-m", "fsdp_dp", *command], tmp_path) == ""
    )
    assert (tmp_path / "runs/quickstart/privacy.json").exists() == ("train" in command)


@pytest.mark.slow
def test_a_seed_gives_one_model_under_either_strategy_and_is_not_saved(tmp_path):
    common = ["quickstart", *SMALL, "seed=918273645", "train.steps=4", "precision.dtype=fp32"]
    run([*TRAIN, *common, "output_dir=a", "nproc=1", "parallel.strategy=ddp"], tmp_path)
    torchrun = [*TORCHRUN, f"--nproc-per-node={RANKS}", "-m", "fsdp_dp", "train"]
    output = run([*torchrun, *common, "output_dir=b", "train.max_physical_batch_size=5"], tmp_path)
    assert "seed stays secret" in output
    first, second = (load_file(tmp_path / name / "model/model.safetensors") for name in "ab")
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)
    assert metrics(tmp_path / "a", "eval_loss") == pytest.approx(
        metrics(tmp_path / "b", "eval_loss"), 1e-5
    )
    assert not any(b"918273645" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


@pytest.mark.slow
def test_a_killed_rank_ends_the_job(tmp_path):
    process = start([*TRAIN, *SMALL, "train.steps=100000", f"nproc={RANKS}"], tmp_path)
    for line in process.stdout:
        if line.startswith("step 1/"):
            break
    ranks = psutil.Process(process.pid).children()
    ranks[-1].kill()
    status, output = finish(process, timeout=120)
    assert (status, output.count("fsdp-dp: ")) == (2, 1)
    assert "was ended by SIGKILL" in output
    assert not any(rank.is_running() for rank in ranks)
    assert not (tmp_path / "runs/quickstart/privacy.json").exists()


def test_help_imports_no_torch(tmp_path):
    output = run([sys.executable, "-X", "importtime", "-m", "fsdp_dp", "--help"], tmp_path)
    assert "plan" in output
    assert not re.search(r"\| +(torch|numpy|pydantic)", output)


@pytest.mark.slow
def test_an_error_on_the_ranks_shows_once(tmp_path):
    process = start([*TRAIN, "model.name=absent:model", f"nproc={RANKS}"], tmp_path)
    status, output = finish(process)
    assert (status, len(output.splitlines())) == (2, 1)
    assert "there is no module absent" in output


def test_mistakes_get_one_sentence_and_a_finished_run_is_kept(tmp_path, capsys):
    (tmp_path / "privacy.json").write_text("kept")
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "metrics.jsonl").write_text("kept")
    for arguments, message in [
        (["distilgpt2"], "data.path is missing"),
        (["quickstart", f"data.path={tmp_path / 'none.txt'}"], "No such file"),
        (["train.batch_size=9999"], "training records, fewer than train.batch_size"),
        ([f"output_dir={tmp_path}"], "already holds a run"),
        ([f"output_dir={tmp_path / 'own'}"], "would replace"),
    ]:
        assert main(["train", *arguments]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert (tmp_path / "privacy.json").read_text() == "kept"
