"""The job, from its command line to its files."""

import json

import psutil
import pytest
import torch
from opacus.accountants import PRVAccountant
from safetensors.torch import load_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from fsdp_dp.job.cli import main
from fsdp_dp.job.tasks.byte_transformer import ByteTransformer
from tests.support import models
from tests.support.commands import RANKS, ROOT, SMALL, TORCHRUN, TRAIN, finish, run, start


def held_out_losses(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["eval_loss"] for line in lines if "eval_loss" in line]


def test_the_quickstart_learns_and_reports_its_epsilon(tmp_path):
    output = run([ROOT / "launch/train.sh", "train.steps=15", f"nproc={RANKS}"], tmp_path)
    folder = tmp_path / "runs/quickstart"
    before, after = held_out_losses(folder)
    assert after < before - 1.5
    privacy = json.loads((folder / "privacy.json").read_text())
    assert (privacy["steps"], privacy["delta"], privacy["randomness"]) == (15, 1e-5, "system")
    accountant = PRVAccountant()
    accountant.history = [(privacy["noise_multiplier"], privacy["sample_rate"], 15)]
    assert privacy["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5) - 0.01, abs=0.011)
    assert 2.97 <= privacy["epsilon"] <= 3
    assert "step 15/15" in output
    assert f"epsilon = {privacy['epsilon']:.3f}" in output
    shape = json.loads((folder / "model/config.json").read_text())
    model = ByteTransformer(**{k: shape[k] for k in ("width", "layers", "heads", "max_length")})
    model.load_state_dict(load_file(folder / "model/model.safetensors"))


def test_a_seed_gives_one_model_under_either_strategy_and_is_not_saved(tmp_path):
    common = ["quickstart", *SMALL, "seed=918273645", "train.steps=4", "precision.dtype=fp32"]
    run([*TRAIN, *common, "output_dir=a", "nproc=1", "parallel.strategy=ddp"], tmp_path)
    torchrun = [*TORCHRUN, f"--nproc-per-node={RANKS}", "-m", "fsdp_dp", "train"]
    output = run([*torchrun, *common, "output_dir=b", "train.max_physical_batch_size=5"], tmp_path)
    assert "seed stays secret" in output
    first, second = (load_file(tmp_path / name / "model/model.safetensors") for name in "ab")
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)
    assert held_out_losses(tmp_path / "a") == pytest.approx(held_out_losses(tmp_path / "b"), 1e-5)
    assert not any(b"918273645" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


def test_a_hugging_face_model_is_fine_tuned_and_loads_again(tmp_path):
    words = Tokenizer(WordLevel({f"w{n}": n for n in range(41)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(tmp_path / "m")
    models.llama()[0].save_pretrained(tmp_path / "m")
    (tmp_path / "notes.txt").write_text("w2 w3 w4 w5\nw2 w3\n" * 200)
    (tmp_path / "held.txt").write_text("w2 w3 w4 w5\n")
    settings = ["model.name=m", "data.path=notes.txt", "data.eval_path=held.txt", "train.steps=8"]
    settings += ["train.batch_size=40", "train.learning_rate=0.01", "privacy.noise_multiplier=0.5"]
    run([*TRAIN, "distilgpt2", *settings, "output_dir=out", f"nproc={RANKS}"], tmp_path)

    before, after = held_out_losses(tmp_path / "out")
    assert after < before - 0.5
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out/model")
    assert model.config.architectures == ["LlamaForCausalLM"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    ids = AutoTokenizer.from_pretrained(tmp_path / "out/model")("w0 w2 w3 w4 w5 w0")["input_ids"]
    ids = torch.tensor([ids])
    assert model(ids, labels=ids).loss.item() == pytest.approx(after, abs=0.05)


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


def test_mistakes_get_one_sentence_and_a_finished_run_is_kept(tmp_path, capsys):
    (tmp_path / "privacy.json").write_text("kept")
    for arguments, message in [
        (["distilgpt2"], "data.path is missing"),
        (["quickstart", f"data.path={tmp_path / 'none.txt'}"], "No such file"),
        ([f"output_dir={tmp_path}"], "already holds a run"),
    ]:
        assert main(["train", *arguments]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert (tmp_path / "privacy.json").read_text() == "kept"
