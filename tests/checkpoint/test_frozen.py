"""Checkpoints that leave out the frozen weights."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from fsdp_dp import CheckpointError, PrivacyEngine
from tests.support import frameworks as f
from tests.support.trainers import train
from tests.support.training import weights, wrap


def model_on(strategy, head_seed, change=None):
    torch.manual_seed(0)
    base = nn.Linear(301, 203).requires_grad_(False)
    if change:
        change(base.weight)
    torch.manual_seed(head_seed)
    return wrap(nn.Sequential(base, nn.Linear(203, 1)), strategy)


def save(folder, **options):
    PrivacyEngine().save_checkpoint(folder, module=(model := model_on("fsdp", 1)), **options)
    return weights(model)


def load(folder, strategy):
    changes = (
        lambda weight: weight[-1, -1].copy_(weight[-1, -1].nextafter(torch.tensor(9.0))),
        lambda weight: weight.copy_(weight.roll(1, 0)),
    )
    for change in changes:
        before = weights(model := model_on(strategy, 2, change))
        with pytest.raises(CheckpointError, match=r"another base model: 0\.weight"):
            PrivacyEngine().load_checkpoint(folder, module=model)
        torch.testing.assert_close(weights(model), before, atol=0, rtol=0)
    PrivacyEngine().load_checkpoint(folder, module=(model := model_on(strategy, 2)))
    return weights(model)


def size_and_version(folder):
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    return size > 4 * 301 * 203, json.loads((folder / "checkpoint.json").read_text())["version"]


def test_they_are_left_out_on_request_and_checked_in_any_layout(pool, tmp_path):
    pool.run(2, save, tmp_path)
    assert size_and_version(tmp_path) == (True, 1)
    expected = pool.run(2, save, tmp_path, omit_frozen=True)[0]
    assert size_and_version(tmp_path) == (False, 2)
    for ranks, strategy in (2, "fsdp"), (2, "ddp"), (1, "single"):
        torch.testing.assert_close(pool.run(ranks, load, tmp_path, strategy)[0], expected)


class Resized:
    """A script adds a token, with an embedding that differs from run to run."""

    def __init__(self, base, seed):
        self.base, self.seed = base, seed

    def __call__(self):
        model = type(f.build()).from_pretrained(self.base)
        torch.manual_seed(self.seed)
        model.resize_token_embeddings(42, mean_resizing=False)
        return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"]))


@pytest.mark.slow
def test_the_trainer_leaves_the_base_out_and_resumes_with_new_tokens(pool, tmp_path):
    f.build().save_pretrained(base := tmp_path / "base")
    options = {"save_strategy": "steps", "save_steps": 2}
    expected = pool.run(2, train, tmp_path, "fsdp", build=Resized(base, 0), **options)[0][0]
    assert size_and_version(tmp_path / "checkpoint-2" / "fsdp_dp") == (False, 2)
    options["resume"] = str(tmp_path / "checkpoint-2")
    resumed = pool.run(2, train, tmp_path, "fsdp", build=Resized(base, 1), **options)[0][0]
    f.assert_same(resumed, expected)
