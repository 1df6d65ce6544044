"""A job at a large vocabulary takes its loss in chunks, with the same result."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from fsdp_dp import losses
from fsdp_dp.clipping.head import chunks
from fsdp_dp.job.model.build import Model
from tests.job.test_tasks import DATA, ROWS
from tests.support.jobs import metrics, run_job, save_pretrained, write_rows


def run_in_small_chunks(*job):
    """Return what the job printed, and how often it asked for whole logits."""
    with (
        mock.patch.multiple(losses, _LARGE_VOCABULARY=41),
        mock.patch.multiple(chunks, _CHUNK_ON_CPU=400, _CHUNK_ON_DEVICE=400),
        mock.patch.object(Model, "logits", autospec=True, side_effect=Model.logits) as logits,
    ):
        return run_job(*job), logits.call_count


def with_and_without(pool, folder, kind, config, *overrides):
    save_pretrained(kind, folder / "base")
    write_rows(folder / "train.jsonl", ROWS * 10)
    write_rows(folder / "held.jsonl", ROWS)
    job = [*DATA, "train.steps=3", "train.batch_size=6", "train.optimizer=sgd", *overrides]
    printed, results = [], []
    for flag in ("true", "false"):
        own = f"train.chunked_loss={flag}", f"output_dir={flag}"
        printed.append(pool.run(2, run_in_small_chunks, folder, config, *job, *own)[0])
        logged = [metrics(folder / flag, n) for n in ("train_loss", "eval_loss", "eval_accuracy")]
        results.append((logged, load_file(next((folder / flag).glob("model/*.safetensors")))))
        assert "epsilon_is_checked" not in json.loads((folder / flag / "privacy.json").read_text())
    assert all(results[0][0])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    return printed[0]


@pytest.mark.parametrize(
    ("kind", "config", "strategy"),
    [("gpt2", "distilgpt2", "fsdp"), pytest.param("t5", "t5", "ddp", marks=pytest.mark.slow)],
)
def test_only_the_trial_takes_whole_logits(pool, tmp_path, kind, config, strategy):
    overrides = "data.prompt_column=prompt", f"parallel.strategy={strategy}"
    printed, whole = with_and_without(pool, tmp_path, kind, config, *overrides)
    assert whole == 1
    assert "whole logits" not in printed


@pytest.mark.slow
def test_adapters_on_the_head_take_whole_logits_and_the_job_says_so(pool, tmp_path):
    overrides = "lora.rank=2", "lora.targets=[lm_head]"
    printed, _ = with_and_without(pool, tmp_path, "llama", "distilgpt2", *overrides)
    assert "whole logits are computed, as it calls add" in printed
