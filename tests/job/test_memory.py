"""The planned memory is that of the job, and `auto` chooses from it."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import planned_memory
from benchmarks.planned_memory import CASES
from fsdp_dp.job.cli import main
from fsdp_dp.job.config import load_config
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.memory import Memory
from tests.support.jobs import run_job, write_rows
from tests.support.pool import device

SMALL = "data.path=rows.jsonl", "train.optimizer=sgd", "model.width=16", "model.layers=1"
AUTO = "train.max_physical_batch_size=auto"


def planned_over_measured(name, folder):
    planned, measured = planned_memory.compare(CASES[name], "tiny", folder, device())
    return planned / measured


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="an allocator rounds small tensors up")
@pytest.mark.parametrize("name", ["few tokens", "checkpointed"])
def test_the_plan_is_within_15_percent_of_the_peak(pool, tmp_path, name):
    for ratio in pool.run(2, planned_over_measured, name, tmp_path):
        assert ratio == pytest.approx(1, abs=0.15)


def test_auto_takes_the_most_records_that_fit():
    memory = Memory(load_config("quickstart", [AUTO]), 10_000, 2, 2)
    most = memory.most_records(2**24)
    fits, more = (sum(memory.parts(n).values()) for n in (most, most + 1))
    assert fits <= 0.8 * 2**24 < more
    assert memory.most_records(2**40) == memory.largest_share
    with pytest.raises(JobError, match=r"smallest micro-batch would take .* lower data\.max_len"):
        memory.most_records(2**19)


def test_plan_shows_the_choice_and_bad_values_are_named(capsys):
    assert main(["plan", AUTO, "--records=10000", "--device-memory=16MiB"]) == 0
    assert "for a device of 16.0 MiB" in capsys.readouterr().out
    assert main(["plan", AUTO, "--device-memory=much"]) == 2
    assert "--device-memory must be bytes" in capsys.readouterr().err
    with pytest.raises(JobError, match="a whole number from 1 up, or auto, got 'most'"):
        load_config("quickstart", ["train.max_physical_batch_size=most"])


def test_a_model_that_needs_values_is_planned_without_activations(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Embedding):\n"
        "    def forward(self, ids):\n"
        "        return super().forward(ids) * float(self.weight.sum())\n"
        "def build():\n"
        "    return Model(257, 257)\n"
    )
    (tmp_path / "own.yaml").write_text(
        "model: {name: 'own:build'}\ndata: {path: none}\n"
        "train: {steps: 1, batch_size: 8, learning_rate: 1}\n"
        "privacy: {noise_multiplier: 1, delta: 1e-5, max_grad_norm: 1, accountant: rdp}\n"
    )
    assert main(["plan", "own.yaml", "--records=100"]) == 0
    assert "leaves out the activations" in capsys.readouterr().out
    assert main(["plan", "own.yaml", AUTO, "--records=100"]) == 2
    assert "set train.max_physical_batch_size to a number" in capsys.readouterr().err


@pytest.mark.parametrize("key", [AUTO, pytest.param("train.compile=true", marks=pytest.mark.slow)])
def test_the_model_is_the_same(pool, tmp_path, key):
    write_rows(tmp_path / "rows.jsonl", [{"text": f"word {n:02}"} for n in range(24)])
    job = tmp_path, "quickstart", *SMALL, "train.steps=5"  # every record is drawn
    pool.run(2, run_job, *job, "output_dir=plain")
    printed = pool.run(2, run_job, *job, "output_dir=other", key)[0]
    assert ("a rank takes at most 12 records" in printed) == (key == AUTO)
    plain, other = (load_file(tmp_path / n / "model/model.safetensors") for n in ("plain", "other"))
    torch.testing.assert_close(other, plain, atol=1e-6, rtol=0)
