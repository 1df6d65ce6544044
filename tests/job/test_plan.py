import re

import pytest
from transformers import GPT2Config, LlamaConfig

from fsdp_dp.job.cli import main
from fsdp_dp.job.config import load_config
from fsdp_dp.job.model.build import Model


def plan(capsys, *arguments):
    assert main(["plan", *arguments]) == 0
    output = capsys.readouterr().out
    return lambda name: float(
        re.search(rf"{name}\S*: ([\d.,]+)", output)[1].replace(",", "")
    ), output


def test_the_fashion_mnist_recipe_is_the_papers(capsys):
    number, _ = plan(capsys, "fashion-mnist", "--records=60000")
    assert (number("steps"), number("parameters")) == (1172, 26_010)
    assert number("epsilon") == pytest.approx(2.39, abs=0.005)


def test_the_8b_recipe_fits_its_gpus(capsys, tmp_path):
    shape = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
    LlamaConfig(**shape).save_pretrained(tmp_path)
    number, output = plan(capsys, "llama-8b", "--records=1000000", f"model.name={tmp_path}")
    assert number("parameters") == 8_030_261_248
    assert 7.92 <= number("epsilon") <= 8
    assert 20 < number("on 8 ranks with fsdp") < 70
    assert "3.7 GiB  weights" in output
    model = Model(load_config("llama-8b", ["data.path=x", f"model.name={tmp_path}"]), weights=False)
    assert all(parameter.is_meta for parameter in model.module.parameters())


def test_a_plan_of_lora_on_gpt2_shows_no_warning_about_its_transposed_layers(
    capsys, tmp_path, recwarn
):
    GPT2Config(n_layer=1, n_embd=12).save_pretrained(tmp_path)
    plan(capsys, "synthetic", "--records=2000", f"model.name={tmp_path}")
    assert not [warning for warning in recwarn if "fan_in_fan_out" in str(warning.message)]


def test_a_plan_reads_the_data_and_writes_nothing(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("".join(f"note {n}\n" for n in range(960)))
    number, output = plan(capsys, "data.path=a.txt", "data.eval_fraction=0", "privacy.delta=0.01")
    assert "at sample rate 0.1\n" in output
    assert "delta is above one over the 960 records" in output
    assert 2.97 <= number("epsilon") <= 3
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]
