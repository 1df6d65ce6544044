"""What the collate function does to a record: mixing it with others, and padding it."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from fsdp_dp import UnsupportedModelError
from tests.loop.test_padding import Tagger, next_tokens, padder, texts
from tests.support import reference, steps
from tests.support.steps import SOUND, Run, table


def with_features(change):
    def collate(records):
        x, *others = default_collate(records)
        return change(x), *others

    return collate


class OwnGenerator:
    def __init__(self, mixes):
        self.generator, self.mixes = np.random.default_rng(5), mixes

    def __call__(self, records):
        x, *others = default_collate(records)
        noise = torch.from_numpy(self.generator.random(x.shape)).float()
        return x + noise * (x.flip(0) if self.mixes else 1), *others


def negatives(records):
    x, y, *others = default_collate(records)
    return x, y.roll(1, 0), *others


MIXING = {
    "mixup": with_features(lambda x: 0.8 * x + 0.2 * x.roll(1, 0)),
    "now and then": with_features(lambda x: x + x.flip(0) if random.random() < 0.3 else x),
    "standardised": with_features(lambda x: (x - x.mean()) / x.std()),
    "own generator": OwnGenerator(mixes=True),
    "negatives": negatives,
}


@pytest.mark.parametrize("name", MIXING)
def test_a_collate_function_that_mixes_is_refused(name):
    with pytest.raises(UnsupportedModelError, match=r"(?s)collate_fn mixes.*test_collate\.py"):
        Run(table(), collate_fn=MIXING[name]).train(SOUND["plain"])


def test_that_is_found_beside_workers():
    with pytest.raises(UnsupportedModelError, match="collate_fn mixes"):
        Run(table(), collate_fn=negatives, num_workers=1).train(SOUND["plain"])


def test_a_total_from_the_collate_function_must_not_reach_the_gradients():
    def collate(records):
        x, y, k, _ = default_collate(records)
        return x, y, k, k.sum()

    Run(table(), collate_fn=collate).train(SOUND["own masked mean"])
    with pytest.raises(UnsupportedModelError, match="statistic that the collate function"):
        Run(table(), collate_fn=collate).train(lambda m, x, y, k, n: (m(x) * k).mean() / (n + 1))


def two_views(records, interleaved):
    x, *others = default_collate(records)
    return torch.stack([x, -x], int(interleaved)).flatten(0, 1), *others


def sorted_by_length(records):
    return default_collate(sorted(records, key=lambda record: int(record[2].sum())))


@pytest.mark.parametrize(
    ("collate", "loss"),
    [
        (sorted_by_length, SOUND["own masked mean"]),
        (lambda r: two_views(r, False), lambda m, x, y, *_: F.mse_loss(m(x), y.repeat(2, 1))),
        (
            lambda r: two_views(r, True),
            lambda m, x, y, *_: F.mse_loss(m(x), y.repeat_interleave(2, 0)),
        ),
        (with_features(torch.t), lambda m, x, y, *_: F.mse_loss(m(x.t()), y)),
    ],
)
def test_sound_collate_functions_are_exact(collate, loss):
    alone = steps.gradients_alone(loss, table(), collate=collate)
    bound = reference.median_norm(alone)
    found = Run(table(), collate_fn=collate, max_grad_norm=bound).train(loss, 3)
    reference.assert_matches(found, reference.clipped_sum(alone, bound), 1e-5)


def test_a_collate_functions_own_generator_is_left_as_it_was():
    collates = OwnGenerator(mixes=False), OwnGenerator(mixes=False)
    for collate, check in zip(collates, (True, False), strict=True):
        Run(table(), collate_fn=collate, check_loop=check).train(SOUND["plain"], 3)
    assert collates[0].generator.random() == collates[1].generator.random()


def test_cutting_records_to_the_shortest_is_refused():
    def collate(records):
        return padder()([record[: min(map(len, records))] for record in records])

    with pytest.raises(UnsupportedModelError, match="collate_fn mixes"):
        Run(texts(), Tagger, collate_fn=collate).train(next_tokens)


def test_offsets_are_not_taken_for_mixing():
    def collate(records):
        return torch.cat(records), torch.tensor([0, *map(len, records)])[:-1].cumsum(0)

    run = Run(texts(), lambda: nn.EmbeddingBag(20, 4), collate_fn=collate)
    run.train(lambda m, ids, offsets: m(ids, offsets).square().mean(), 3)
    assert run.record["sampler"] == "poisson"
