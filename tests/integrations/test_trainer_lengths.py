"""DPTrainer sorts each draw by the lengths that it reads from the data set."""

import random
import time

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from fsdp_dp import UnsupportedModelError
from fsdp_dp.following import isolation
from fsdp_dp.integrations import trainer_lengths
from tests.support import frameworks as f
from tests.support.trainers import trainer_for

LENGTHS = [2, 8, 3, 7, 2, 3, 8, 2, 5, 2, 3, 6] * 2


def records():
    pairs = zip(f.records(), LENGTHS, strict=True)
    return [dict.fromkeys(record, record["input_ids"][:length]) for record, length in pairs]


def pad(records, side="right"):
    rows = [torch.as_tensor(record["input_ids"]) for record in records]
    ids = pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.where(ids != 0, -100)}


def train(folder, strategy="ddp", own=None, options=None, **privacy):
    """Return the outcome, and the shape of each micro-batch."""

    def training_step(self, model, draw, *_):
        shapes.extend(tuple(inputs["input_ids"].shape) for inputs, _ in draw)
        return super(type(self), self).training_step(model, draw)

    shapes = []
    with f.as_under_torchrun():
        trainer = trainer_for(
            folder,
            strategy,
            privacy={"noise_multiplier": f.SIGMA, "noise_seed": f.SEED, "accountant": "rdp"}
            | privacy,
            own={"train_dataset": records(), "data_collator": pad} | (own or {}),
            methods={"training_step": training_step},
            **{"gradient_accumulation_steps": 5, "max_steps": 2} | (options or {}),
        )
        trainer.train()
        return f.outcome(trainer.model, trainer.privacy_engine), shapes


def test_it_pads_less_by_default_and_gives_the_same_weights(pool, tmp_path):
    def tokens(ranks):
        return [rows * width for _, shapes in ranks for rows, width in shapes]

    plain = pool.run(2, train, tmp_path, sort_by_length=False)
    by_default = pool.run(2, train, tmp_path)
    f.assert_same(by_default[0][0], plain[0][0])
    assert sum(tokens(by_default)) < sum(tokens(plain))
    budgeted = pool.run(2, train, tmp_path, "fsdp", max_physical_tokens=16)
    f.assert_same(budgeted[0][0], plain[0][0])
    assert max(tokens(budgeted)) <= 16
    assert max(rows for rows, _ in budgeted[0][1]) > f.PER_DEVICE


def pad_on_the_left(folder):
    own = {"data_collator": lambda records: pad(records, "left")}
    with pytest.raises(UnsupportedModelError, match="pads on the left"):
        train(folder, "ddp", own, {"per_device_train_batch_size": 1}, max_physical_tokens=16)


def test_under_a_budget_records_meet_though_the_batch_size_is_one(pool, tmp_path):
    pool.run(2, pad_on_the_left, tmp_path)


class Cropped(torch.utils.data.Dataset):
    """Loads lazily, and draws from three generators."""

    def __init__(self, seconds=0.0):
        self.loaded, self.own, self.seconds = {}, np.random.default_rng(0), seconds

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        ids = self.loaded.setdefault(index, torch.randint(1, 41, (LENGTHS[index] + 3,)))
        return {"input_ids": ids[random.randrange(2) + self.own.integers(2) :]}


@pytest.mark.parametrize("forks", [isolation.CAN_FORK, False])
def test_reading_leaves_no_trace_and_repeats(monkeypatch, forks):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), data.own.bit_generator.state

    monkeypatch.setattr(isolation, "CAN_FORK", forks)
    data = Cropped()
    before = states()
    first, second = (trainer_lengths.read(data, pad, ["input_ids"]).lengths for _ in range(2))
    assert (states(), data.loaded) == (before, {})
    assert first.tolist() == second.tolist() != LENGTHS


class Table:
    """What is used of a Hugging Face data set. It counts the records that are decoded."""

    column_names = ("text", "input_ids", "labels")

    def __init__(self, kind=None):
        self.format, self.decoded = {"type": kind}, 0

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        self.decoded += 1
        if self.format["type"] == "custom":
            return {"input_ids": [1] * (10 - LENGTHS[index])}
        assert self.decoded <= len(set(LENGTHS)) + 1
        return {"input_ids": [1] * LENGTHS[index], "labels": [1] * 4}

    def with_format(self, kind, columns):
        rows = {"input_ids": [[1] * n for n in LENGTHS], "labels": [[1] * 4] * len(LENGTHS)}
        return pa.table(rows).select(columns)


def test_where_lengths_come_from():
    def read(data, collate=pad, fields=("input_ids",)):
        lengths, failure = trainer_lengths.read(data, collate, fields)
        return failure if lengths is None else lengths.tolist()

    def tokenize(texts):
        return pad([{"input_ids": list(text.encode())} for text in texts])

    def to_fours(records):
        return {"input_ids": torch.ones(1, -(-len(records[0]["input_ids"]) // 4) * 4)}

    def with_labels(records):
        return transformers.default_data_collator(records)

    assert read(records()) == read(Table()) == read(["a" * n for n in LENGTHS], tokenize) == LENGTHS
    assert read(Table(), with_labels, ["input_ids", "labels"]) == [max(n, 4) for n in LENGTHS]
    assert read(Table("custom")) == [10 - n for n in LENGTHS]
    assert read(records(), to_fours) == [4 if n <= 4 else 8 for n in LENGTHS]
    assert read([{"input_ids": [1] * n} for n in (1000, 1001, 1100)]) == [1001, 1001, 1100]
    assert read([{"pixel_values": [0.0]}], transformers.default_data_collator) is None
    assert "raised TypeError" in read([*records(), {"input_ids": None}])


def test_a_slow_data_set_is_not_read_to_its_end(monkeypatch):
    monkeypatch.setattr(trainer_lengths, "_FORECAST_AFTER", 0)
    monkeypatch.setattr(trainer_lengths, "_SECONDS", 2)
    lengths, failure = trainer_lengths.read(Cropped(seconds=0.1), pad, ["input_ids"])
    assert (lengths, failure) == (None, "reading them all would take more than 2 s")


def without_lengths(folder):
    def failing(*_):
        return trainer_lengths.Reading(failure="it is slow")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer_lengths, "read", failing)
        with pytest.raises(ValueError, match="but it is slow; give DPTrainer lengths="):
            train(folder, max_physical_tokens=16)
        return train(folder, "ddp", {"lengths": LENGTHS}, {"max_steps": 1}, max_physical_tokens=9)[
            1
        ]


def test_a_budget_needs_lengths_which_may_be_given(pool, tmp_path):
    assert max(rows * width for rows, width in pool.run(2, without_lengths, tmp_path)[0]) <= 9
