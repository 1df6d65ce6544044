"""DPTrainer with a collator that packs each micro-batch into one row."""

import pytest
from transformers import DataCollatorWithFlattening

from fsdp_dp import UnsupportedModelError, language_model_loss
from tests.support import frameworks as f
from tests.support import packing
from tests.support.trainers import train, trainer_for


def own_loss(self, model, inputs, **_):
    return model(**inputs).loss


def by_document(outputs, labels):
    return language_model_loss(outputs.logits, labels)


def packed(collator=None, **own):
    data = packing.records(shortest=2)
    collator = collator or DataCollatorWithFlattening()
    return {"train_dataset": data, "eval_dataset": data[:5], "data_collator": collator} | own


def padded():
    data = [
        {
            key: values + [fill] * (12 - len(values))
            for (key, values), fill in zip(own.items(), (0, -100), strict=True)
        }
        for own in packing.records(shortest=2)
    ]
    return {"train_dataset": data}


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("fsdp", {"own": packed()}),
        pytest.param(
            "ddp", {"own": packed(), "methods": {"compute_loss": own_loss}}, marks=pytest.mark.slow
        ),
        pytest.param("ddp", {"own": packed(compute_loss_func=by_document)}, marks=pytest.mark.slow),
        pytest.param("fsdp", {"own": packed(), "precision": "bf16"}, marks=pytest.mark.slow),
    ],
)
def test_packing_gives_the_weights_and_epsilon_of_padding(pool, tmp_path, strategy, options):
    sizes = {"per_device_train_batch_size": 3, "precision": options.get("precision")}
    expected = pool.run(2, train, tmp_path, strategy, own=padded(), **sizes)[0][0]
    actual = pool.run(2, train, tmp_path, strategy, **sizes | options)[0][0]
    f.assert_same(actual, expected, sizes["precision"])


@pytest.mark.slow
def test_a_rank_may_get_no_document(pool, tmp_path):
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    expected = pool.run(2, train, tmp_path, "fsdp", own=padded(), **sizes)[0][0]
    f.assert_same(pool.run(2, train, tmp_path, "fsdp", own=packed(), **sizes)[0][0], expected)


def with_no_borders(folder):
    own = packed(DataCollatorWithFlattening(return_position_ids=False))
    for methods in ({}, {"compute_loss": own_loss}):
        with f.as_under_torchrun(), pytest.raises(UnsupportedModelError, match="position_ids"):
            trainer_for(folder, "ddp", own=own, methods=methods).train()


def test_a_row_that_does_not_show_its_documents_is_refused(pool, tmp_path):
    pool.run(1, with_no_borders, tmp_path)
