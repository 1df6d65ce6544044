"""The files that people fine-tune on: no part is dropped in silence, and none is read twice."""

import datetime
import gzip
import io
import json
import os
import struct
import tracemalloc

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from fsdp_dp.job.cli import main
from fsdp_dp.job.config import load_config
from fsdp_dp.job.errors import JobError
from tests.job.test_data import EXPECTED, LABELS, ROWS, idx, json_lines, load, table


@pytest.fixture
def read(tmp_path):
    """Write rows or a file's content, and read it for a causal model unless another is named."""

    def read(name, content, *overrides, config="quickstart"):
        if name.endswith("parquet"):
            parquet.write_table(pa.Table.from_pylist(content), tmp_path / name)
        else:
            content = json_lines(content) if isinstance(content, list) else content
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load(tmp_path / name, *overrides, config=config)

    return read


def said(records):
    return "\n".join(records.summary())


ALPACA = [
    {"instruction": "Add.", "input": "1 {and} 2", "output": "3"},
    {"instruction": "Greet.", "input": "", "output": "Hello"},
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_alpaca_is_recognised_with_its_input(read, name):
    found = read(name, table(ALPACA, ALPACA[0]) if "csv" in name else ALPACA)
    assert list(found.train) == [
        {"prompt": "Add.\n\n1 {and} 2\n\n", "completion": "3"},
        {"prompt": "Greet.\n\n", "completion": "Hello"},
    ]
    assert "data.completion_column=output" in said(found)
    assert "not used" not in said(found)


def test_a_template_takes_columns_that_some_rows_lack_but_none_that_all_do(read):
    rows = [{"q": "Why?", "a": "So."}, {"q": "Old?", "Age": 7, "a": "No."}]
    keys = r"data.prompt_template={{Q}} {q}\n\nAge: {age}\n\nA:", "data.completion_column=a"
    prompts = [record["prompt"] for record in read("a.jsonl", rows, *keys).train]
    assert prompts == ["{Q} Why?\n\nA:", "{Q} Old?\n\nAge: 7\n\nA:"]
    with pytest.raises(JobError, match=r"no column age; correct data\.prompt_template"):
        read("a.jsonl", rows[:1], *keys)


def test_what_is_left_out_is_named(read):
    keys = "data.prompt_column=instruction", "data.completion_column=output"
    assert "not used: input" in said(read("a.parquet", ALPACA, *keys))
    assert "not used: column 1, which has no name" in said(read("a.csv", ",text\n0,a"))
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "why": "c"}]
    assert "unknown role" in said(
        read("a.jsonl", [{"messages": [*turns, turns[0] | {"role": "gtp"}]}])
    )
    assert "not used: a message's why" in said(read("a.jsonl", [{"messages": turns}]))


CALL = {"type": "function", "function": {"name": "lamp", "arguments": {"on": True}}}
CHAT = [
    {"role": "user", "content": "Light\nplease"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "ok"},
    {"role": "assistant", "content": "Done", "weight": 0},
]
SHAREGPT = [
    {"from": "human", "value": "Light\nplease"},
    {"from": "function_call", "value": json.dumps(CALL["function"])},
    {"from": "observation", "value": "ok"},
    {"from": "gpt", "value": "Done", "weight": 0.0},
]
AS_TEXT = {"name": "lamp", "arguments": '{"on": true}'}
OPENAI = [
    {"role": "user", "content": [{"type": "text", "text": word} for word in ("Light", "please")]},
    {"role": "assistant", "content": None, "tool_calls": [{"function": AS_TEXT}], "weight": 1},
    *CHAT[2:],
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [{"conversations": SHAREGPT}]),
        ("a.parquet", [{"conversations": SHAREGPT}]),
        ("a.jsonl", [{"messages": OPENAI}]),
        ("a.csv", table([{"messages": json.dumps(OPENAI)}], ["Messages"])),
    ],
)
def test_each_way_to_write_a_chat_gives_one_form(read, name, content):
    assert list(read(name, content).train) == [{"messages": CHAT}]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"content": [{"type": "image_url", "image_url": "secret"}]}, "a part that is not text"),
        ({"content": "secret", "weight": 0.5}, "weight 2 must be 0"),
        ({"content": "secret", "weight": 0}, "has no answer"),
        ({"tool_calls": ["secret"]}, "tool call in message 2 needs a name"),
    ],
)
def test_a_chat_that_cannot_be_learnt_is_refused(read, turn, message):
    with pytest.raises(JobError, match=f"line 1: .*{message}") as error:
        read("a.jsonl", [{"messages": [CHAT[0], {"role": "assistant", **turn}]}])
    assert "secret" not in str(error.value)


def test_a_chats_new_parts_leave_the_hash_by_which_a_run_resumes(read):
    plain = [CHAT[0], {"role": "assistant", "content": "Done"}]
    rows = [{"messages": [plain[0], CHAT[3], *plain], "system": "Be brief."}]
    assert read("a.jsonl", rows).digest[:16] == "974c6fe4570a8ff9"  # as format 1 has it


ASKED, GOOD, BAD = CHAT[0], *({"role": "assistant", "content": text} for text in ("Yes", "No"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [ASKED], "chosen": "Yes", "rejected": "No"},
        {"prompt": ASKED["content"], "chosen": GOOD, "rejected": BAD},
        {"prompt": ASKED["content"], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"chosen": json.dumps([ASKED, GOOD]), "rejected": json.dumps([ASKED, BAD])},
    ],
)
def test_each_way_to_write_a_preference_gives_two_whole_chats(read, row):
    expected = {"chosen": {"messages": [ASKED, GOOD]}, "rejected": {"messages": [ASKED, BAD]}}
    assert list(read("a.jsonl", [row], "task=dpo").train) == [expected]


def test_pairs_are_all_chats_or_all_texts(read):
    found = read("a.csv", "system,prompt,chosen,rejected\nHush.,a,b,c\n,a,b,c", "task=dpo")
    assert all("messages" in pair["chosen"] for pair in found.train)
    assert "duplicates" not in said(found)
    rows = [{"prompt": prompt, "chosen": "Yes", "rejected": "No"} for prompt in ("Well?", [ASKED])]
    with pytest.raises(JobError, match="line 2: some pairs are chats"):
        read("a.jsonl", rows, "task=dpo")


def test_tags_are_lists_or_words_and_match_their_tokens(read):
    rows = [
        {"tokens": ["Ann", 7], "ner_tags": [0, 1]},
        {"tokens": "Ann 7", "ner_tags": "SICK well"},
    ]
    options = {"config": "distilbert"}
    found = read("a.jsonl", rows, "task=token_classification", **options)
    assert list(found.train) == [{"tokens": ["Ann", "7"], "tags": [0, 1]}] * 2
    with pytest.raises(JobError, match="line 2: it needs one tag for each token"):
        read("a.csv", "tokens,tags\na b,sick", "task=token_classification", **options)


def workbook(**sheets):
    book, packed = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(packed)
    return packed.getvalue()


def test_a_workbook_gives_the_records_of_a_table(read):
    rows = [["Ward notes"], [], ["Text", "label"], *([*row.values()] for row in ROWS), []]
    assert list(read("a.xlsx", workbook(notes=rows), config="distilbert").train) == EXPECTED
    values = [["text"], [7.0], [2.5], [datetime.datetime(2024, 2, 1)], ["a_x000D_\nb"]]
    both = workbook(notes=rows, values=values)
    found = read("a.xlsx", both, "data.sheet=Values")
    assert [record["text"] for record in found.train] == ["7", "2.5", "2024-02-01", "a\nb"]
    assert "other sheets skipped: 1" in said(found)
    with pytest.raises(JobError, match=r"data\.sheet to one of notes, values"):
        read("a.xlsx", both)
    for name in ("a.xlsx", "a.xls"):
        with pytest.raises(JobError, match="export it as CSV"):
            read(name, both[:100])


def test_extra_fields_are_joined_or_skipped_on_request(read):
    content = "label,text,,\nham,hello,,\nham,see you, at noon,\n"
    with pytest.raises(JobError, match=r"line 3: .*data\.extra_fields=join"):
        read("a.csv", content)
    for way, more in ("join", ["see you, at noon"]), ("skip", []):
        found = read("a.csv", content, f"data.extra_fields={way}")
        assert [record["text"] for record in found.train] == ["hello", *more]
        assert f"rows with extra fields {way}" in said(found)


def test_the_delimiter_and_the_rows_above_the_header_can_be_stated(read):
    content = "text^label\n" * 30 + table(delimiter="^")
    found = read("a.csv", content, "data.delimiter=^", "data.skip_rows=30", config="distilbert")
    assert list(found.train) == EXPECTED
    assert list(read("a.txt", "title\nbody", "data.skip_rows=1").train) == [{"text": "body"}]
    with pytest.raises(JobError, match="line 1: there is no column text"):
        read("a.csv", "title\ntext\na", "data.skip_rows=0")
    with pytest.raises(JobError, match=r"data\.delimiter is of no use"):
        read("a.jsonl", ROWS, "data.delimiter=tab")
    with pytest.raises(JobError, match=r"data\.encoding=cp1252"):
        read("a.txt", "café".encode("cp1252"))


def test_a_folders_file_is_read_once(tmp_path):
    (tmp_path / "v1").mkdir()
    (file := tmp_path / "v1/notes.csv").write_text(table())
    (tmp_path / "latest").symlink_to("v1")
    (tmp_path / "v1/up").symlink_to("..")
    os.link(file, tmp_path / "copy.csv")
    assert list(load(tmp_path).train) == EXPECTED
    (tmp_path / "v1/notes.csv.gz").write_bytes(gzip.compress(file.read_bytes()))
    with pytest.raises(JobError, match=r"notes\.csv\.gz lies beside notes\.csv"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_duplicates_and_repeating_ids_are_reported(read, name):
    rows = [{"text": text, "Patient_ID": who} for text, who in zip("aaabc", "12333", strict=True)]
    found = said(read(name, rows))
    assert "2 training records are exact duplicates" in found
    assert "Patient_ID repeats, in up to 3 records" in found
    assert "data.user_column=Patient_ID" in found
    people = "data.user_column=patient_id", "data.max_records_per_user=2"
    assert "ε" not in said(read(name, rows, *people)) + said(read(name, rows[1:2] + rows[3:4]))


def test_bombs_are_refused_before_they_are_unpacked(read, tmp_path):
    lines = ["?", "  - &a0 [x, x]", *(f"  - &a{n + 1} [*a{n}, *a{n}]" for n in range(24)), ": 1"]
    (tmp_path / "config.yaml").write_text("\n".join(lines))
    (tmp_path / "a-labels-idx1").write_bytes(idx(LABELS))
    header = struct.pack(">4B3I", 0, 0, 8, 3, 4, 28, 28)
    bomb = gzip.compress(header) + gzip.compress(bytes(2**20)) * 200
    load_config("quickstart")
    tracemalloc.start()
    try:
        with pytest.raises(JobError, match="line 2: a key must be a name"):
            load_config(str(tmp_path / "config.yaml"))
        with pytest.raises(JobError, match="not as long as its header says"):
            read("a-images-idx3", bomb, "data.eval_path=null", config="fashion-mnist")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_control_characters_reach_the_terminal_escaped(tmp_path, capsys):
    (file := tmp_path / "a\x1b.jsonl").write_text(json_lines([{"text": "a\x9b", "b\u202e\n": 1}]))
    assert main(["data", f"data.path={file}", "data.eval_fraction=0"]) == 0
    assert main(["data", "\x07key=1"]) == 2
    shown = "".join(capsys.readouterr())
    assert all(part in shown for part in (r"a\x1b.jsonl", r"a\x9b", r"b\u202e", r"\x07key"))
    assert shown.replace("\n", "").isprintable()
