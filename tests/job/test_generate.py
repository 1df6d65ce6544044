"""`fsdp-dp generate`."""

import contextlib
import csv
import io
import json
import sys

import pytest

from fsdp_dp.job.cli import main
from fsdp_dp.job.config import load_config
from fsdp_dp.job.schema import GenerateSettings
from fsdp_dp.job.synthesis.generate import Generation
from fsdp_dp.job.synthesis.requests import Requests
from tests.job.test_tasks import ROWS
from tests.support.commands import run
from tests.support.jobs import run_job, save_pretrained, write_rows
from tests.support.pool import device

slow = pytest.mark.slow
LEARN = ["data.path=train.jsonl", "train.steps=40", "privacy.noise_multiplier=0.01"]


def generate(folder, **options):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        Generation(GenerateSettings(run="out", **options)).run(device())


def rows_in(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


@pytest.fixture(scope="module")
def labelled(pool, tmp_path_factory):
    """A run whose data are gone."""
    folder = tmp_path_factory.mktemp("labelled")
    write_rows(
        data := folder / "train.jsonl",
        [{"note": r["text"], "label": r["label"]} for r in ROWS[:2]] * 30,
    )
    pool.run(
        1, run_job, folder, "quickstart", *LEARN, "data.labels=yes,no", "data.text_column=note"
    )
    data.unlink()
    return folder


def test_texts_follow_their_labels_and_carry_the_record(pool, labelled):
    options = {"count": 8, "labels": "YES=3,no", "temperature": 0, "batch_size": 3}
    pool.run(2, generate, labelled, output="a.csv", **options)
    rows = sorted(rows_in(labelled / "a.csv"), key=str)
    assert rows == [{"note": "w10", "label": "yes"}] * 6 + [{"note": "w6 w7 w8", "label": "no"}] * 2
    files = "a.csv.privacy.json", "out/privacy.json"
    record, own = (json.loads((labelled / name).read_text()) for name in files)
    assert (record.pop("synthetic")["records"], record) == (8, own)


def test_a_seed_gives_the_same_records_on_any_number_of_ranks(pool, labelled):
    options = {"count": 7, "temperature": 3, "top_p": 0.9, "batch_size": 2}
    for name, ranks, seed in ("b", 1, 0), ("c", 2, 0), ("d", 2, None):
        pool.run(ranks, generate, labelled, output=f"{name}.jsonl", seed=seed, **options)
    one, two, unseeded = (rows_in(labelled / f"{name}.jsonl") for name in "bcd")
    assert one == two != unseeded
    assert len({row["note"] for row in one}) == 7


def test_mistakes_are_named_before_any_rank_starts(labelled, capsys, monkeypatch):
    monkeypatch.chdir(labelled)
    (labelled / "train.jsonl").write_text("{}")
    for flags, message in [
        ("nowhere", "holds no finished run"),
        ("out --labels maybe", "some of yes, no"),
        ("out --output a.txt", ".jsonl or .csv"),
        ("out --output train.jsonl", "exists"),
        ("out --prompts ./train.jsonl", "the run's own data"),
        ("out --top-p 2", "--top-p"),
    ]:
        assert main(["generate", *flags.split()]) == 2
        assert message in capsys.readouterr().err
    (labelled / "train.jsonl").unlink()


def chat(row):
    roles = {"user": "prompt", "assistant": "completion"}
    return {"messages": [{"role": role, "content": row[key]} for role, key in roles.items()]}


def completion(row):
    return {key: row[key] for key in ("prompt", "completion")}


def alpaca(row):
    return {"instruction": row["prompt"], "input": "", "output": row["completion"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "overrides"),
    [
        ("llama", chat, []),
        pytest.param(
            "gpt2", alpaca, ["lora.rank=8", "lora.targets=c_attn,c_fc,lm_head"], marks=slow
        ),
        pytest.param("t5", completion, ["task=seq2seq", "train.steps=120"], marks=slow),
    ],
)
def test_prompts_get_the_answers_that_were_learnt(pool, tmp_path, kind, layout, overrides):
    save_pretrained(kind, tmp_path / "base")
    write_rows(tmp_path / "train.jsonl", (expected := list(map(layout, ROWS))) * 30)
    pool.run(2, run_job, tmp_path, "distilgpt2", *LEARN, "model.name=base", *overrides)
    (tmp_path / "prompts.txt").write_text("\r\n".join(row["prompt"] for row in ROWS))
    pool.run(2, generate, tmp_path, prompts="prompts.txt", temperature=0)
    found = rows_in(tmp_path / "out/synthetic.jsonl")
    if layout is alpaca:  # this tokenizer puts a space between any two words
        found = [row | {"input": "", "output": row["output"].strip()} for row in found]
    assert found == expected


@slow
@pytest.mark.slow
def test_a_run_on_pairs_of_chats_is_prompted_with_chats(pool, tmp_path):
    pairs = [{"chosen": chat(row)["messages"], "rejected": "no"} | completion(row) for row in ROWS]
    write_rows(tmp_path / "train.jsonl", pairs * 8)
    given = "task=dpo", "train.steps=1", "data.max_length=48", "model.width=8", "model.layers=1"
    pool.run(1, run_job, tmp_path, "quickstart", *LEARN, *given)
    (tmp_path / "prompts.txt").write_text("Why?")
    pool.run(1, generate, tmp_path, prompts="prompts.txt")
    (row,) = rows_in(tmp_path / "out/synthetic.jsonl")
    assert row["messages"][0] == {"role": "user", "content": "Why?"}


@slow
@pytest.mark.slow
def test_an_answer_ends_where_the_chat_template_ends_it(pool, tmp_path):
    save_pretrained("llama", tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }} : {{ m.content }} w40 {% endfor %}"
        "{{ 'assistant : ' if add_generation_prompt else '' }}"
    )
    write_rows(tmp_path / "train.jsonl", (expected := list(map(chat, ROWS))) * 30)
    pool.run(1, run_job, tmp_path, "distilgpt2", *LEARN, "model.name=base")
    (tmp_path / "prompts.txt").write_text("\n".join(row["prompt"] for row in ROWS))
    pool.run(1, generate, tmp_path, prompts="prompts.txt", temperature=0)
    assert rows_in(tmp_path / "out/synthetic.jsonl") == expected


def test_all_parts_of_a_prompt_reach_the_model(tmp_path):
    def request(*keys):
        config = load_config("quickstart", keys)
        return next(iter(Requests(config, None, tmp_path / "prompts.csv"))).record

    (tmp_path / "prompts.csv").write_text("prompt,system\nWhy?,Be brief.\n")
    assert request("data.prompt_template={prompt} {age}{system}") == {"prompt": "Why? Be brief."}
    assert request("data.messages_column=messages")["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Why?"},
    ]


@slow
def test_the_command_starts_its_ranks(labelled):
    run([sys.executable, "-m", "fsdp_dp", "generate", "out", "--count=5"], labelled)
    assert len(rows_in(labelled / "out/synthetic.jsonl")) == 5
