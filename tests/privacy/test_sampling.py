import collections
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from fsdp_dp import PrivacyEngine
from fsdp_dp.privacy.keys import Key
from fsdp_dp.privacy.sampling.empty_batch import empty_batch
from fsdp_dp.privacy.sampling.samplers import draw
from tests.support import models
from tests.support.pool import device
from tests.support.training import privatise, weights, wrap

KEY = Key.from_seed(0)


def test_examples_are_drawn_independently_at_the_rate():
    count, size, rate = 20_000, 12, 0.3
    chosen = np.zeros((count, size))
    for number in range(count):
        chosen[number, draw(KEY, number, size, rate)] = 1
    assert np.abs(chosen.mean(0) - rate).max() < 4 * (rate * (1 - rate) / count) ** 0.5
    with_next_draw = np.corrcoef(np.hstack([chosen[:-1], chosen[1:]]).T)
    assert np.abs(with_next_draw - np.eye(2 * size)).max() < 4.5 / count**0.5
    sizes = np.bincount(np.minimum(chosen.sum(1), 9).astype(int))
    binomial = stats.binom(size, rate)
    assert (
        stats.chisquare(sizes, count * np.r_[binomial.pmf(range(9)), binomial.sf(8)]).pvalue > 1e-3
    )


@given(size=st.integers(1, 10**12), expected=st.integers(1, 300), number=st.integers(0, 2**40))
def test_a_draw_holds_valid_distinct_indices_however_large_the_data(size, expected, number):
    expected = min(expected, size)
    indices = draw(KEY, number, size, expected / size)
    assert (np.diff(np.r_[-1, indices, size]) > 0).all()
    assert abs(len(indices) - expected) < 6 * expected**0.5


def epochs_of(strategy, per_rank=False, max_physical_batch_size=None, **loader_options):
    data = list(range(50))
    if per_rank:
        loader_options |= {"batch_size": 5, "sampler": DistributedSampler(data)}
    _, optimizer, _, loader = privatise(
        wrap(nn.Linear(1, 1), strategy),
        DataLoader(data, **{"batch_size": 15} | loader_options),
        max_physical_batch_size=max_physical_batch_size,
    )
    assert (len(loader), optimizer.expected_batch_size) == (4, 15)
    if per_rank:
        loader.sampler.set_epoch(1)
    return [batch.tolist() for _ in range(3) for batch in loader]


@pytest.mark.parametrize("per_rank", [False, True])
def test_one_global_draw_is_dealt_evenly(pool, per_rank):
    expected = epochs_of("single")
    assert len({tuple(drawn) for drawn in expected}) == 12
    for drawn, *shares in zip(expected, *pool.run(3, epochs_of, "ddp", per_rank), strict=True):
        assert sorted(index for share in shares for index in share) == drawn
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_every_rank_gets_as_many_micro_batches(pool):
    ranks = pool.run(3, epochs_of, "ddp", max_physical_batch_size=2)
    assert len({len(batches) for batches in ranks}) == 1
    assert max(len(batch) for batches in ranks for batch in batches) == 2
    drawn = sorted(index for batches in ranks for batch in batches for index in batch)
    assert drawn == sorted(index for batch in epochs_of("single") for index in batch)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_change_no_draw(persistent):
    assert epochs_of("single", num_workers=2, persistent_workers=persistent) == epochs_of("single")


@pytest.mark.parametrize(
    ("size", "options", "rate", "batches"),
    [(40, {}, 0.3, 4), (40, {"sample_rate": 0.07}, 0.07, 15), (10**9, {}, 12e-9, 83_333_334)],
)
def test_the_rate_is_the_one_asked_for(size, options, rate, batches):
    engine = PrivacyEngine(seed=0)
    model, optimizer, _, loader = privatise(
        nn.Linear(1, 1), DataLoader(range(size), 12, shuffle=True), engine=engine, **options
    )
    model(next(iter(loader))[:, None].float()).mean().backward()
    optimizer.step()
    assert engine.privacy_record(1e-5)["sample_rate"] == rate
    assert (len(loader), optimizer.expected_batch_size) == (batches, pytest.approx(rate * size))
    drawn = sum(map(len, itertools.islice((b for _ in range(200) for b in loader), 600)))
    assert abs(drawn - 600 * rate * size) < 4 * (600 * rate * size) ** 0.5


Pair = collections.namedtuple("Pair", "ids name")


@dataclasses.dataclass(frozen=True)
class Batch:
    ragged: list
    time_major: torch.Tensor
    array: np.ndarray
    task: str


class Holder:
    def __init__(self, rows):
        self.rows = torch.stack(rows)


def test_empty_batches_keep_their_structure():
    def empty(collate, example):
        return empty_batch(collate([example]), collate([example, example]))

    row = torch.ones(3, dtype=torch.int32)
    nested = empty(default_collate, {"pair": Pair(row, "x"), "more": [row, 1.5]})
    assert (nested["pair"].ids.shape, nested["pair"].ids.dtype) == ((0, 3), torch.int32)
    assert not nested["pair"].name
    assert [tensor.shape for tensor in nested["more"]] == [(0, 3), (0,)]
    custom = empty(lambda rows: Batch(rows, torch.stack(rows, 1), np.ones(len(rows)), "a"), row)
    assert (custom.ragged, custom.task) == ([], "a")
    assert (custom.time_major.shape, custom.array.shape) == ((3, 0), (0,))
    assert empty(Holder, row).rows.shape == (0, 3)


def train_on_dict_batches(build, strategy):
    model, x, y = build()
    data = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
        for ids, labels in zip(x, y, strict=True)
    ]
    model, optimizer, criterion, loader = privatise(
        wrap(model, strategy),
        DataLoader(data, batch_size=1),
        engine=PrivacyEngine(seed=1),
        noise_multiplier=0.01,
    )
    empty = 0
    for batch in loader:
        batch = {key: value.to(device()) for key, value in batch.items()}
        labels, before = batch.pop("labels"), weights(model)["lm_head.weight"]
        logits = model(**batch).logits
        assert logits.shape == (len(labels), 8, 41)
        loss = criterion(logits.view(-1, 41), labels.view(-1), shape=logits.shape)
        loss.backward()
        optimizer.step()
        assert loss.isfinite()
        assert not torch.equal(weights(model)["lm_head.weight"], before)
        empty += len(labels) == 0
    return empty, weights(model)


@pytest.mark.parametrize("build", [models.gpt2, models.llama])
def test_stock_models_survive_empty_dict_batches(pool, build):
    empty, expected = train_on_dict_batches(build, "single")
    assert 0 < empty < 8
    for _, actual in pool.run(2, train_on_dict_batches, build, "fsdp"):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


class Stream(IterableDataset):
    def __iter__(self):
        yield 1


DATA = list(range(8))


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader(Stream()), "IterableDataset"),
        (DataLoader(DATA, sampler=WeightedRandomSampler([1] * 8, 8)), "WeightedRandomSampler"),
        (DataLoader(DATA, sampler=SubsetRandomSampler([1, 2])), "Subset"),
        (DataLoader(DATA, sampler=RandomSampler(DATA, replacement=True)), "repeat"),
        (DataLoader(DATA, sampler=RandomSampler(DATA, num_samples=16)), "repeat"),
        (DataLoader(DATA, sampler=DistributedSampler(DATA, 2, 0)), "rank 0 of 2"),
        (DataLoader(DATA, batch_sampler=[[0, 1]]), "batch_sampler"),
        (DataLoader(DATA, batch_size=9), "exceeds the 8 examples"),
    ],
)
def test_loaders_that_cannot_be_accounted_for(loader, message):
    with pytest.raises(ValueError, match=message):
        privatise(nn.Linear(1, 1), loader)
