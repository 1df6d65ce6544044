"""`model.quantization`, and the checkpoints of a job with adapters."""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F

from fsdp_dp.job.cli import main
from fsdp_dp.job.config import load_config
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.output import OutputDir
from tests.job.test_tasks import ROWS, ids
from tests.support import chats
from tests.support.jobs import metrics, run_job, write_rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "strategy"), [("4bit", "fsdp"), ("8bit", "fsdp"), ("4bit", "ddp")]
)
def test_it_learns_resumes_and_loads_as_its_card_says(pool, tmp_path, bits, strategy):
    write_rows(tmp_path / "train.jsonl", ROWS * 30)
    write_rows(tmp_path / "held.jsonl", ROWS[:1])
    given = [f"model.name={chats.save_model(tmp_path / 'base')}", f"model.quantization={bits}"]
    given += ["data.path=train.jsonl", "data.eval_path=held.jsonl", "lora.rank=4"]
    given += [f"parallel.strategy={strategy}", "checkpoint.every=6"]
    pool.run(2, run_job, tmp_path, "distilgpt2", *given)
    out = tmp_path / "out"
    assert json.loads((out / "checkpoint/checkpoint.json").read_text())["version"] == 2
    out = shutil.copytree(out, tmp_path / "killed", ignore=shutil.ignore_patterns("privacy.json"))
    printed = pool.run(2, run_job, tmp_path, "distilgpt2", *given, "output_dir=killed")[0]
    assert "resumed after step 12" in printed
    before, *_, after = metrics(out, "eval_loss")
    assert after < before - 0.05
    names = {"folder": out / "model"}
    exec(re.search(r"```python\n(.*?)```", (out / "model/README.md").read_text(), re.S)[1], names)
    assert getattr(names["model"], f"is_loaded_in_{bits}")
    tokens = ids("</s> w6 w7 w8 </s>").to(names["model"].device)
    with torch.no_grad():
        loss = F.cross_entropy(names["model"](tokens).logits[0, :-1].float(), tokens[0, 1:])
    assert loss.item() == pytest.approx(after, rel=0.02)


@pytest.mark.slow
def test_a_plan_counts_the_smaller_weights(capsys, tmp_path):
    base = chats.save_model(tmp_path, num_hidden_layers=64)
    given = ["plan", "smollm2-lora", f"model.name={base}", "--records=1000", "nproc=1"]
    sizes = []
    for more in ([], ["model.quantization=8bit"]):
        assert main([*given, "lora.rank=1", *more]) == 0
        sizes.append(float(re.search(r"([\d.]+) MiB  weights", capsys.readouterr().out)[1]))
    assert sizes[0] - sizes[1] == pytest.approx(3 * 64 * 7 * 64 * 64 / 2**20, abs=0.11)


def test_it_needs_adapters_and_cannot_join_a_run_of_format_1(tmp_path):
    given = ["data.path=x", "model.quantization=4bit"]
    with pytest.raises(JobError, match=r"lora\.rank"):
        load_config("distilgpt2", given)
    (output := OutputDir(tmp_path, load_config("smollm2-lora", given[:1]), "")).claim()
    output.note_saved()
    job = json.loads((file := tmp_path / "checkpoint/job.json").read_text())
    del job["settings"]["model.quantization"]
    file.write_text(json.dumps(job))
    output.check()
    with pytest.raises(JobError, match=r"model\.quantization was null"):
        OutputDir(tmp_path, load_config("smollm2-lora", given), "").check()
