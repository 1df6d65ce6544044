"""`user_column` makes the person the unit in each framework, as `user_ids` does in a plain loop."""

import json

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from fsdp_dp.integrations import people
from tests.support import frameworks as f
from tests.support import trainers
from tests.support.trainers import NOISE, PEOPLE


def in_trainer(folder, strategy, **options):
    own = {"train_dataset": f.with_people()}
    return trainers.train(folder, strategy, privacy=NOISE | PEOPLE, own=own, **options)[0]


def in_accelerate(_, strategy):
    return trainers.train_in_accelerate(strategy, None, private=PEOPLE)


def in_lightning(folder, strategy):
    noise = {"noise_multiplier": f.SIGMA} | PEOPLE
    return trainers.train_in_lightning(folder, strategy, None, noise=noise)


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("ddp", marks=pytest.mark.slow)])
@pytest.mark.parametrize("train", [in_trainer, in_accelerate, in_lightning])
def test_it_gives_the_plain_loops_weights_and_epsilon(pool, tmp_path, train, strategy):
    ids = {"user_ids": [record["patient"] for record in f.with_people()], "max_records_per_user": 2}
    expected = pool.run(2, f.plain_loop, strategy, None, **ids)[0]
    f.assert_same(pool.run(2, train, tmp_path, strategy)[0], expected)


def test_an_epoch_goes_through_the_people(pool, tmp_path):
    options = {"max_steps": -1, "num_train_epochs": 2, "save_strategy": "epoch"}
    assert pool.run(2, in_trainer, tmp_path, "ddp", **options)[0][2] == 4
    record = json.loads((tmp_path / "checkpoint-4" / "privacy.json").read_text())
    assert (record["unit"], record["sample_rate"]) == ("user", 8 / 12)


def refusals(folder):
    with pytest.raises(ValueError, match="raise per_device_train_batch_size"):
        in_trainer(folder, "ddp", per_device_train_batch_size=1)
    for privacy, message in (PEOPLE, r"record 0 has \['input_ids'"), ({"user_column": "a"}, "both"):
        with pytest.raises(ValueError, match=message):
            trainers.train(folder, "ddp", privacy=privacy | {"target_epsilon": 8})


def test_mistakes_are_named(pool, tmp_path):
    pool.run(1, refusals, tmp_path)


def test_ids_are_read_from_tables_lists_and_subsets():
    from datasets import Dataset

    rows = [{"x": 1, "who": who} for who in "abac"]
    table = Dataset.from_list(rows).select([3, 0, 1])
    assert people.ids_in(table.with_transform(lambda _: {}), "who") == ["c", "a", "b"]
    assert people.ids_in(Subset(rows, [3, 2]), "who") == ["c", "a"]
    assert people.ids_in([{"who": torch.tensor(7)}], "who") == [7]
    with pytest.raises(ValueError, match="NoneType in record 4"):
        people.ids_in([*rows, {"who": None}], "who")


def with_own_loaders(folder):
    from datasets import Dataset

    def trained(prepare):
        def loader(self):
            return DataLoader(prepare(self, self.train_dataset), 4, collate_fn=self.data_collator)

        trainer = trainers.trainer_for(
            folder,
            "ddp",
            privacy={"noise_multiplier": f.SIGMA} | PEOPLE,
            own={"train_dataset": table},
            methods={"get_train_dataloader": loader},
            max_steps=1,
        )
        trainer.train()
        return trainer._user_ids

    table = Dataset.from_list(f.with_people())
    with f.as_under_torchrun():
        found = trained(lambda self, data: self._remove_unused_columns(data.shuffle(0)))
        assert found == list(table.shuffle(0)["patient"])
        with pytest.raises(ValueError, match="keep that column"):
            trained(lambda self, data: self._remove_unused_columns(data).shuffle(0))


def test_the_ids_are_those_of_the_records_in_a_subclasses_loader(pool, tmp_path):
    pool.run(1, with_own_loaders, tmp_path)
