"""The job sorts each draw of texts by length."""

import pytest
import torch
from safetensors.torch import load_file

from fsdp_dp.job import train
from tests.support.jobs import run_job, write_rows


def tokens_in_a_job(folder, *overrides):
    """Return those of each micro-batch, with the padding."""

    def batches(job):
        for inputs, targets in own(job):
            tokens.append(inputs["input_ids"].numel())
            yield inputs, targets

    tokens, own = [], train.Job.batches
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train.Job, "batches", batches)
        small = "train.steps=2", "train.optimizer=sgd", "model.width=16", "model.layers=1"
        run_job(folder, "quickstart", "data.path=rows.jsonl", *small, *overrides)
    return tokens


def test_sorting_and_a_budget_pad_less_and_give_the_same_model(pool, tmp_path):
    write_rows(
        tmp_path / "rows.jsonl", [{"text": "word" * (1 + 2 * (n % 3 == 0))} for n in range(48)]
    )
    layouts = {
        "plain": ["train.max_physical_batch_size=4", "train.sort_by_length=false"],
        "sorted": ["train.max_physical_batch_size=4"],
        "budget": ["train.max_physical_tokens=30"],
    }
    tokens = {
        name: pool.run(2, tokens_in_a_job, tmp_path, f"output_dir={name}", *overrides)[0]
        for name, overrides in layouts.items()
    }
    assert sum(tokens["sorted"]) < sum(tokens["plain"])
    assert max(tokens["budget"]) <= 30
    plain, *others = (load_file(tmp_path / name / "model/model.safetensors") for name in layouts)
    for other in others:
        torch.testing.assert_close(other, plain, atol=1e-6, rtol=0)
