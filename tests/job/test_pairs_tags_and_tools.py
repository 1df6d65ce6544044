"""Preferences, tags and chats with tools, from their records to a model."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from fsdp_dp.job.config import load_config
from fsdp_dp.job.tasks import load_task
from fsdp_dp.job.tasks.task import IGNORED
from tests.job.test_files import CALL, CHAT
from tests.job.test_tasks import fine_tune, ids
from tests.support import chats
from tests.support.jobs import metrics, run_job, save_pretrained, write_rows
from tests.support.pool import RankFailed

slow = pytest.mark.slow
PAIRS = [
    {"prompt": "w6 w7", "chosen": "w8", "rejected": "w9 w10 w11"},
    {"prompt": "w12", "chosen": "w13 w14", "rejected": "w15"},
    {"prompt": "w16 w6 w7", "chosen": "w17", "rejected": "w8"},
]


def margin(model, pair):
    start, sums = len(pair["prompt"].split()), []
    for side in ("chosen", "rejected"):
        tokens = ids(f"</s> {pair['prompt']} {pair[side]} </s>")
        logits = model(tokens).logits[0, start:-1]
        sums.append(-F.cross_entropy(logits, tokens[0, start + 1 :], reduction="sum"))
    return sums[0] - sums[1]


@pytest.mark.parametrize(
    ("strategy", "vocabulary"), [("fsdp", None), pytest.param("ddp", 8192, marks=slow)]
)
def test_dpo_clips_each_pair_as_one(pool, tmp_path, strategy, vocabulary):
    base = chats.save_model(tmp_path / "base", vocabulary)
    write_rows(tmp_path / "pairs.jsonl", PAIRS * 2)
    given = [
        "task=dpo",
        f"model.name={base}",
        "data.path=pairs.jsonl",
        "data.eval_path=pairs.jsonl",
    ]
    given += ["train.steps=2", "train.batch_size=6", "train.optimizer=sgd", "train.dpo_beta=0.3"]
    given += ["train.schedule=constant", "train.learning_rate=0.1", "privacy.noise_multiplier=0"]
    pool.run(2, run_job, tmp_path, "distilgpt2", *given, f"parallel.strategy={strategy}")
    assert "epsilon_is_checked" not in (tmp_path / "out/privacy.json").read_text()

    model = transformers.LlamaForCausalLM.from_pretrained(base)
    before, parameters = [margin(model, pair).item() for pair in PAIRS], list(model.parameters())

    def losses():
        pairs = zip(PAIRS, before, strict=True)
        return [-F.logsigmoid(0.3 * (margin(model, pair) - own)) for pair, own in pairs]

    for _ in range(2):
        for own in [torch.autograd.grad(loss, parameters) for loss in losses()]:
            norm = torch.cat([gradient.flatten() for gradient in own]).norm()
            assert norm > 1
            for parameter, gradient in zip(parameters, own, strict=True):
                parameter.data -= 0.1 * gradient / norm / len(PAIRS)
    trained = load_file(tmp_path / "out/model/model.safetensors")
    torch.testing.assert_close(trained, dict(model.state_dict()), atol=1e-5, rtol=0)
    assert metrics(tmp_path / "out", "eval_loss")[-1] == pytest.approx(
        sum(losses()).item() / 3, 1e-4
    )


TAGGED = [
    {"tokens": ["w6", "w7 w8", "w9"], "tags": ["name", "other", "name"]},
    {"tokens": ["w10"], "tags": ["other"]},
]


@pytest.mark.parametrize("lora", [[], pytest.param(["lora.rank=4"], marks=slow)])
def test_a_words_tag_is_learnt_at_its_first_token(pool, tmp_path, lora):
    keys = "task=token_classification", "data.labels=other,name", *lora
    model, reported = fine_tune(pool, tmp_path, "bert", "distilbert", *keys, rows=TAGGED)
    texts = ("w6 w7 w8 w9 </s>", [0, 1, 3]), ("w10 </s>", [0])
    logits = torch.cat([model(ids(text)).logits[0, places] for text, places in texts])
    assert F.cross_entropy(logits, torch.tensor([1, 0, 1, 0])).item() == reported
    assert model.config.id2label == {0: "other", 1: "name"}


def learnt_and_read(task, record):
    inputs, targets = task.collate([record])
    return (
        task.tokens.text(row[row != IGNORED].tolist()) for row in (targets, inputs["input_ids"])
    )


def test_tools_are_written_out_where_the_template_would_drop_them():
    task = load_task(load_config("quickstart", ["data.max_length=400"]), None)
    record = {"messages": [*CHAT, CHAT[0], CHAT[3] | {"weight": 1}], "tools": [{"name": "lamp"}]}
    learnt, read = learnt_and_read(task, record | {"system": "Be brief."})
    assert learnt == '<tool_call>{"name": "lamp", "arguments": {"on": true}}</tool_call>\nDone\n'
    assert read.startswith('system:\nBe brief.\n\n<tools>[{"name": "lamp"}]</tools>\nuser:')
    assert "<tool_response>ok</tool_response>\nassistant:\nDone\nuser:" in read


def test_a_template_that_knows_tools_gets_them(tmp_path):
    save_pretrained("llama", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for t in tools or [] %}{{ t.function.description }} {% endfor %}"
        "{% for m in messages %}{{ 'assistant' if m.role == 'assistant' else 'user' }} : "
        "{{ m.content }} {% for c in m.tool_calls %}w40 {{ c.function.arguments.on }} {% endfor %}"
        "{% endfor %}{{ 'assistant : ' if add_generation_prompt else '' }}"
    )
    task = load_task(load_config("smollm2-lora", [f"model.name={tmp_path}", "data.path=x"]), None)
    call = CALL | {"function": {"name": "lamp", "arguments": {"on": "w8"}}}
    turns = [{"role": "user", "content": "w7"}, CHAT[1] | {"tool_calls": [call]}]
    record = {"messages": turns, "tools": [{"function": {"description": "w6"}}]}
    assert tuple(learnt_and_read(task, record)) == ("w40 w8", "w6 user : w7 assistant : w40")


@pytest.mark.slow
def test_records_cut_before_their_answer_stop_a_job_or_leave_its_loss_alone(pool, tmp_path):
    short, long = ({"prompt": "a" * size, "completion": "b"} for size in (2, 40))
    write_rows(tmp_path / "some.jsonl", [short] * 13 + [long] * 11)
    write_rows(tmp_path / "most.jsonl", [short] * 11 + [long] * 13)
    write_rows(tmp_path / "held.jsonl", [short])
    given = "data.path=some.jsonl", "data.eval_path=held.jsonl", "train.steps=1"
    pool.run(2, run_job, tmp_path, "quickstart", *given)
    losses = (metrics(tmp_path / "out", name)[0] for name in ("train_loss", "eval_loss"))
    assert next(losses) == pytest.approx(next(losses), rel=1e-5)
    with pytest.raises(RankFailed, match=r"13 of the 24 .* raise data\.max_length"):
        pool.run(2, run_job, tmp_path, "quickstart", "data.path=most.jsonl", "output_dir=other")
    assert not (tmp_path / "other/metrics.jsonl").read_text()


def test_messages_that_the_template_drops_are_counted(tmp_path):
    save_pretrained("llama", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}{{ m.content | trim }} {% endfor %}"
    )
    turns = [{"role": "user", "content": " w6"}, {"role": "assistant", "content": "w7"}]
    for name in "causal_lm", "dpo":
        keys = f"model.name={tmp_path}", "data.path=x", f"task={name}"
        record = {"messages": turns, "chosen": {}, "rejected": {}}
        found = load_task(load_config("smollm2-lora", keys), None).remarks(
            [record, record | {"system": "w8"}]
        )
        assert +found == {"with text that the chat template drops": 1}
