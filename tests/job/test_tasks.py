"""Each task learns, and its model gives the job's held-out loss without this package."""

import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fsdp_dp.job.config import load_config
from fsdp_dp.job.errors import JobError
from fsdp_dp.job.model import export
from fsdp_dp.job.model.build import Model
from fsdp_dp.job.tasks import load_task
from fsdp_dp.job.tasks.task import IGNORED
from tests.support import models
from tests.support.jobs import WORDS, metrics, run_job, save_pretrained, write_rows
from tests.support.pool import RankFailed

ROWS = [
    {"text": "w6 w7 w8", "label": "no", "prompt": "w6 w7 w8", "completion": "w9"},
    {"text": "w10", "label": "yes", "prompt": "w10", "completion": "w11 w12"},
    {"text": "w10 w13", "label": "yes", "prompt": "w10 w13", "completion": "w11"},
]
DATA = ["model.name=base", "data.path=train.jsonl", "data.eval_path=held.jsonl"]
LORA = [[], ["lora.rank=4", "train.learning_rate=0.05"]]


def fine_tune(pool, folder, kind, config, *overrides, rows=ROWS):
    """Return the model as its card loads it, and the held-out loss that the job reported."""
    save_pretrained(kind, folder / "base")
    write_rows(folder / "train.jsonl", rows * 30)
    write_rows(folder / "held.jsonl", rows)
    pool.run(2, run_job, folder, config, *DATA, f"model.name={folder / 'base'}", *overrides)
    before, after = metrics(folder / "out", "eval_loss")
    assert after < before - 0.05
    assert "epsilon_is_checked" not in json.loads((folder / "out/privacy.json").read_text())
    card = (folder / "out/model/README.md").read_text()
    assert str(folder) not in card
    names = {"folder": folder / "out/model"}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    return names["model"].eval(), pytest.approx(after, rel=1e-4, abs=1e-5)


def tokenizer_in(folder):
    return transformers.AutoTokenizer.from_pretrained(folder / "out/model")


def ids(text):
    return torch.tensor([[WORDS.index(word) for word in text.split()]])


@pytest.mark.parametrize("lora", LORA, ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_completions(pool, tmp_path, kind, lora):
    model, reported = fine_tune(
        pool, tmp_path, kind, "distilgpt2", "data.prompt_column=prompt", *lora
    )
    losses = []
    for row in ROWS:
        tokens = ids(f"</s> {row['prompt']} {row['completion']} </s>")
        each = F.cross_entropy(
            model.float()(tokens).logits[0, :-1], tokens[0, 1:], reduction="none"
        )
        losses += each[len(row["prompt"].split()) :].tolist()
    assert np.mean(losses) == reported
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert tokenizer_in(tmp_path)("w6")["input_ids"] == [6, 1]


@pytest.mark.slow
@pytest.mark.parametrize("lora", LORA, ids=["full", "lora"])
def test_sequence_to_sequence(pool, tmp_path, lora):
    model, reported = fine_tune(pool, tmp_path, "t5", "t5", *lora)
    total = count = 0
    for row in ROWS:
        labels = ids(f"{row['completion']} </s>")
        total += model(input_ids=ids(f"{row['prompt']} </s>"), labels=labels).loss * labels.numel()
        count += labels.numel()
    assert total.item() / count == reported


@pytest.mark.slow
@pytest.mark.parametrize("lora", LORA, ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_text_classification(pool, tmp_path, kind, lora):
    model, reported = fine_tune(
        pool, tmp_path, kind, "distilbert", "data.labels=yes,no,maybe", *lora
    )
    assert model.config.id2label == {0: "yes", 1: "no", 2: "maybe"}
    logits = [model(**tokenizer_in(tmp_path)(r["text"], return_tensors="pt")).logits for r in ROWS]
    assert F.cross_entropy(torch.cat(logits), torch.tensor([1, 0, 0])).item() == reported


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora"), [("vit", LORA[0]), ("vit", LORA[1]), ("resnet", [])])
def test_image_classification(pool, tmp_path, kind, lora):
    pictures = [Image.new("RGB", (12, 9), colour) for colour in ("red", "blue", "navy")]
    rows = [{"image": f"{n}.png", "label": min(n, 1)} for n in range(3)]
    for picture, row in zip(pictures, rows, strict=True):
        picture.save(tmp_path / row["image"])
    settings = "task=image_classification", "data.classes=3", *lora
    model, reported = fine_tune(pool, tmp_path, kind, "distilbert", *settings, rows=rows)
    processor = transformers.ViTImageProcessorPil.from_pretrained(tmp_path / "out/model")
    logits = model(**processor(pictures, return_tensors="pt")).logits
    assert F.cross_entropy(logits, torch.tensor([0, 1, 1])).item() == reported


def test_only_a_chats_answers_are_learnt(tmp_path):
    save_pretrained("llama", tmp_path)
    template = "{% for m in messages %}{{ m.role }} : {{ m.content }} </s> {% endfor %}"
    template += "{{ 'assistant : ' if add_generation_prompt else '' }}"
    (tmp_path / "chat_template.jinja").write_text(template)
    task = load_task(load_config("smollm2-lora", [f"model.name={tmp_path}", "data.path=x"]), None)
    turns = [("user", "w6"), ("assistant", "w7 w8"), ("user", "w9"), ("assistant", "w10")]
    messages = [{"role": role, "content": content} for role, content in turns]
    inputs, targets = task.collate([{"messages": messages}, {"messages": messages[:2]}])
    whole = "user : w6 </s> assistant : w7 w8 </s> user : w9 </s> assistant : w10"
    assert inputs["input_ids"][:1].tolist() == ids(whole).tolist()
    learnt = [" ".join(WORDS[token] for token in row if token != IGNORED) for row in targets]
    assert learnt == ["w7 w8 </s> w10 </s>", "w7 w8 </s>"]
    assert targets[0, 5:8].tolist() == [7, 8, 1]


def test_records_are_cut_and_padded_but_never_packed():
    task = load_task(load_config("quickstart", ["data.max_length=3"]), None)
    records = [{"text": "abcde"}, {"text": "f"}, {"prompt": "long", "completion": "g"}]
    inputs, targets = task.collate(records[:2])
    assert inputs["input_ids"].tolist() == [[256, 97, 98], [256, 102, 0]]
    assert targets.tolist() == [[97, 98, 99], [102, 256, IGNORED]]
    assert +task.remarks(records) == {"cut to 3 tokens": 2, "cut before their answer": 1}


@pytest.mark.parametrize(
    ("kind", "sees_padding"),
    [("Bert", False), ("Llama", False), ("FNet", True), ("ConvBert", True)],
)
def test_one_records_length_changes_no_other_records_output(tmp_path, kind, sees_padding):
    save_pretrained("bert", tmp_path)
    shape = models.LAYERS | {"hidden_size": 16, "embedding_size": 16, "vocab_size": len(WORDS)}
    settings = getattr(transformers, f"{kind}Config")(**shape, pad_token_id=0)
    models.shaken(transformers.AutoModel.from_config(settings)).save_pretrained(tmp_path)
    job = [f"model.name={tmp_path}", "data.path=x", "data.classes=2", "precision=fp32"]
    model = Model(config := load_config("distilbert", job))
    task, cpu = load_task(config, model.settings), torch.device("cpu")
    records = [{"text": "w6 w7", "label": 0}, {"text": "w8 " * 30, "label": 0}]
    with model.evaluating():
        assert bool(task.examine(lambda inputs: model.logits(inputs, cpu))) == sees_padding
        alone, beside = (model.logits(task.collate(records[:n])[0], cpu)[0] for n in (1, 2))
    torch.testing.assert_close(alone, beside, atol=1e-7, rtol=1e-5)


def test_an_encoder_is_no_causal_model(tmp_path):
    save_pretrained("bert", tmp_path)
    model = Model(
        config := load_config(
            "distilgpt2", [f"model.name={tmp_path}", "data.path=x", "precision=fp32"]
        )
    )
    with model.evaluating(), pytest.raises(JobError, match="reads later tokens"):
        load_task(config, model.settings).examine(lambda x: model.logits(x, torch.device("cpu")))


OWN = """
import torch

def model():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))

def data():
    x = torch.randn(200, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, (x[:, 0, 0, 0] > 0).long())
"""


def test_ones_own_model_and_data_within_a_budget(pool, tmp_path):
    (tmp_path / "own_code.py").write_text(OWN)
    settings = ["model.name=own_code:model", "data.path=own_code:data", "data.classes=2"]
    settings += ["data.eval_path=own_code:data", "train.learning_rate=1", "train.steps=99"]
    settings += ["privacy.noise_multiplier=1", "privacy.max_epsilon=5"]
    output = pool.run(2, run_job, tmp_path, "fashion-mnist", *settings)[0]
    privacy = json.loads((tmp_path / "out/privacy.json").read_text())
    assert metrics(tmp_path / "out", "eval_accuracy")[-1] > 0.85
    assert 4.8 < privacy["epsilon"] <= 5
    assert f"allows no step after step {privacy['steps']}" in output
    assert load_file(tmp_path / "out/model/model.safetensors").keys() == {"1.weight", "1.bias"}
    with pytest.raises(RankFailed, match="own_code has no function nothing"):
        pool.run(2, run_job, tmp_path, "fashion-mnist", *settings, "data.path=own_code:nothing")


def test_what_a_run_on_people_leaves(pool, tmp_path):
    rows = [{"text": f"secret {n}", "who": f"patient-{n % 60}"} for n in range(200)]
    write_rows(tmp_path / "notes.jsonl", rows)
    settings = ["data.path=notes.jsonl", "data.user_column=who", "data.max_records_per_user=3"]
    settings += [
        "model.width=8",
        "seed=918273645",
        "data.eval_path=notes.jsonl",
        "train.eval_every=5",
    ]
    output = pool.run(2, run_job, tmp_path, "quickstart", *settings)[0]
    out = tmp_path / "out"
    privacy = json.loads((out / "privacy.json").read_text())
    assert (privacy["unit"], privacy["sample_rate"]) == ("user", 24 / 60)
    assert "20 people have more than 3 records" in output
    assert re.search(r"step 12/12  loss [\d.]+  epsilon [\d.]+  [\d.]+ records/s  \S+ left", output)
    assert re.search(r"step 1/12  loss [\d.]+  epsilon [\d.]+  checking the model\n", output)
    assert len(metrics(out, "eval_loss")) == 4
    assert "all the records of one person" in (out / "model/README.md").read_text()
    for content in (path.read_bytes() for path in out.rglob("*") if path.is_file()):
        assert not any(word in content for word in (b"918273645", b"secret 1", b"patient-"))
    assert "seed" not in yaml.safe_load((out / "config.yaml").read_text())
    assert load_config(str(out / "config.yaml")).data.max_records_per_user == 3
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert board.Scalars("privacy/epsilon")[-1].value == pytest.approx(privacy["epsilon"])
    assert len(board.Scalars("not_private/train_loss")) == 12
    assert len(Image.open(out / "training.png").getcolors(10**6)) > 100


def in_small_files(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "_FILE_BYTES", 4000)
        return run_job(*arguments)


@pytest.mark.parametrize("kind", ["mixtral", "bert"])
@pytest.mark.slow
def test_no_layout_changes_the_model(pool, tmp_path, kind):
    save_pretrained(kind, tmp_path / "base")
    write_rows(tmp_path / "train.jsonl", ROWS * 30)
    write_rows(tmp_path / "held.jsonl", ROWS)
    job = ["distilbert", "data.labels=yes,no"] if kind == "bert" else ["distilgpt2"]
    job += [*DATA, "train.steps=3"]
    layouts = [
        (1, "parallel.strategy=ddp"),
        (2, "parallel.cpu_offload=true train.activation_checkpointing=true"),
        (4, "parallel.strategy=hsdp parallel.shards=2 train.max_physical_batch_size=4"),
    ]
    found = []
    for world, layout in layouts:
        pool.run(world, in_small_files, tmp_path, *job, *layout.split(), f"output_dir={world}")
        folder = tmp_path / str(world)
        assert len(list(folder.glob("model/*.safetensors"))) > 1
        loader = getattr(
            transformers, transformers.AutoConfig.from_pretrained(folder / "model").architectures[0]
        )
        model, loading = loader.from_pretrained(folder / "model", output_loading_info=True)
        assert not any(loading.values())
        found.append((model.state_dict(), metrics(folder, "eval_loss")))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=2e-4, rtol=0)


def test_recomputing_the_builtin_models_blocks_changes_nothing(pool, tmp_path):
    for name in ("false", "true"):
        settings = "model.width=8", "train.steps=3", f"train.activation_checkpointing={name}"
        pool.run(2, run_job, tmp_path, "quickstart", *settings, f"output_dir={name}")
    states = (load_file(tmp_path / name / "model/model.safetensors") for name in ("false", "true"))
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)
