"""What the collate function does to a record: mixing it with others, and padding it."""

import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset, default_collate, get_worker_info

from fsdp_dp import UnsupportedModelError
from fsdp_dp.following import isolation
from fsdp_dp.following.collate import trials
from fsdp_dp.following.collate.batch_maker import BatchMaker
from fsdp_dp.following.collate.findings import RecordLayout
from tests.loop.test_padding import Tagger, labelled, next_tokens, padder, texts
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


def is_checked(run):
    return run.record.get("epsilon_is_checked", True)


def train_on_whole_batches(run, loss, epochs=1):
    for _ in range(epochs):
        for batch in run.loader:
            run.optimizer.zero_grad()
            loss(run.model, *batch).backward()
            run.optimizer.step()


class Augmented:
    def __init__(self):
        self.records, self.reads = table(), 0
        self.options = {"transforms": [OwnGenerator(mixes=False)]}

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        self.reads += 1
        return [tensor[0] for tensor in self.options["transforms"][0]([self.records[index]])]


@pytest.mark.parametrize("child", ["works", "dies", "is not possible"])
def test_trials_move_no_state_of_the_data_set_or_the_collate_function(child, monkeypatch):
    monkeypatch.setattr(isolation, "CAN_FORK", isolation.CAN_FORK and child != "is not possible")
    states, main = [], os.getpid()
    for check in True, False:
        data, own = Augmented(), OwnGenerator(mixes=False)

        def collate(records, own=own):
            if child == "dies" and os.getpid() != main:
                os._exit(1)
            return own(records)

        run = Run(data, collate_fn=collate, check_loop=check)
        run.train(SOUND["plain"])
        assert is_checked(run) == check
        drawn = own.generator.random(), data.options["transforms"][0].generator.random()
        states.append((data.reads, *drawn, torch.rand(1).item()))
    assert states[0] == states[1]


class OnDisk:
    def __init__(self, path):
        np.arange(66, dtype="f4").tofile(path)
        self.path, self.file = path, None

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.file = self.file or self.path.open("rb", buffering=0)
        self.file.seek(24 * index)
        return torch.tensor(np.frombuffer(self.file.read(24), "f4")), index


def stacked(records):
    return default_collate(records)


def test_trials_open_no_file_that_workers_would_inherit(tmp_path):
    run = Run(data := OnDisk(tmp_path / "records"), collate_fn=stacked, num_workers=1)
    run.train(lambda m, x, _: m(x).mean())
    assert is_checked(run)
    assert data.file is None


@pytest.mark.skipif(not isolation.CAN_FORK, reason="an open file cannot be copied")
def test_trials_leave_an_open_file_where_it_was(tmp_path):
    run = Run(data := OnDisk(tmp_path / "records"), collate_fn=stacked)
    x, _ = next(run.batches())
    with data.file:
        data.file.seek(5)
        run.model(x).mean().backward()
        run.optimizer.step()
        assert data.file.tell() == 5
    assert is_checked(run)


def set_up_worker(_):
    get_worker_info().dataset.shift = 1


def by_the_workers_shift(records):
    x, y, *others = default_collate(records)
    return x, y.roll(get_worker_info().dataset.shift, 0), *others


@pytest.mark.skipif(not isolation.CAN_FORK, reason="only a child acts as a worker")
def test_trials_are_set_up_as_a_worker_is():
    run = Run(table(), collate_fn=by_the_workers_shift, num_workers=1)
    run.loader.worker_init_fn = run.loader.original.worker_init_fn = set_up_worker
    with pytest.raises(UnsupportedModelError, match="collate_fn mixes"):
        run.train(SOUND["plain"])


@pytest.mark.parametrize("interleaved", [False, True])
def test_labels_that_fit_either_layout_follow_the_features(interleaved):
    def collate(records):
        x, labels = default_collate(records)
        views = torch.stack([x, -x], int(interleaved)).flatten(0, 1)
        return views, labels.repeat_interleave(2) if interleaved else labels.repeat(2)

    def loss(m, x, labels):
        return F.cross_entropy(m(x), labels)

    data = [(x, label % 2) for x, _, _, label in table(12, seed=4)]
    alone = steps.gradients_alone(loss, data, collate=collate)
    bound = reference.median_norm(alone)
    found = Run(data, collate_fn=collate, max_grad_norm=bound).train(loss, 2)
    reference.assert_matches(found, reference.clipped_sum(alone, bound), 1e-5)


def test_chosen_and_rejected_may_be_concatenated():
    def collate(pairs):
        return padder()([pair[side] for side in (0, 1) for pair in pairs])

    def preference(m, ids, mask):
        chosen, rejected = m(ids, mask)[:, 0].chunk(2)
        return F.softplus(rejected - chosen).mean()

    data = [(a[:4], b[:4]) for a, b in zip(texts(), texts()[1:] + texts()[:1], strict=True)]
    run = Run(data, lambda: Tagger(pooling="masked"), collate_fn=collate)
    run.train(preference)
    assert is_checked(run)


def crops(records):
    starts = [random.randint(0, len(record) - 6) for record in records]
    return (torch.stack([r[i : i + 6] for r, i in zip(records, starts, strict=True)]),)


def test_a_crop_whose_draws_depend_on_the_lengths_is_not_taken_for_mixing():
    generator = torch.Generator().manual_seed(0)
    data = [torch.randn(length, generator=generator) for length in range(10, 50, 3)]
    run = Run(data, collate_fn=crops)
    run.train(lambda m, x: m(x).mean())
    assert is_checked(run)
    with pytest.raises(UnsupportedModelError, match="collate_fn mixes"):
        Run(data, collate_fn=lambda r: [x + x.flip(0) for x in crops(r)]).train(
            lambda m, x: m(x).mean()
        )


def with_ragged_targets(records):
    x, y, k, _ = default_collate(records)
    return x, y, k[k > 0]


def lists_first(records):
    x, y, *_ = zip(*records, strict=True)
    return [{"y": row, "twice": 2 * row} for row in y], torch.stack(x)


@pytest.mark.parametrize(
    ("collate", "stack", "checked"),
    [
        (lambda records: tuple(zip(*records, strict=True)), lambda x, *_: torch.stack(x), True),
        (lists_first, lambda targets, x: x, True),
        (lists_first, lambda targets, x: torch.stack([t["twice"] for t in targets]), True),
        (with_ragged_targets, lambda x, *_: x, False),
    ],
)
def test_lists_and_ragged_fields_do_not_hide_mixing_in_the_loop(collate, stack, checked):
    def centred(m, *batch):
        x = stack(*batch)
        return m(x - x.mean(0)).mean()

    run = Run(table(), collate_fn=collate)
    train_on_whole_batches(run, lambda m, *batch: m(stack(*batch)).mean())
    assert (run.record["sampler"], is_checked(run)) == ("poisson", checked)
    with pytest.raises(UnsupportedModelError, match="before the model"):
        train_on_whole_batches(Run(table(), collate_fn=collate), centred)


def test_padding_in_getitems_is_checked():
    class Padding(list):
        def __getitems__(self, indices):
            ids = pad_sequence([self[index] for index in indices], batch_first=True)
            return list(zip(ids, ids > 0, strict=True))

    run = Run(Subset(Padding(texts()), range(8)), lambda: Tagger(pooling="all"))
    with pytest.raises(UnsupportedModelError, match="how far it is padded"):
        run.train(labelled)


@pytest.mark.parametrize("chance", [0.3, 1])
def test_noise_that_no_seed_repeats_leaves_a_gap(chance):
    def jitter(x):
        entropy = random.SystemRandom()
        return x + entropy.random() * (entropy.random() < chance) + 0 * torch.rand(1)

    run = Run(table(), collate_fn=with_features(jitter))
    run.train(SOUND["plain"], 2)
    assert not is_checked(run)


def test_each_study_has_other_seeds():
    torch.manual_seed(0)
    rare = with_features(lambda x: x + x.flip(0) if torch.initial_seed() > 100 else x)
    run = Run(table(), collate_fn=rare)
    run.train(SOUND["plain"])
    with pytest.raises(UnsupportedModelError, match="collate_fn mixes"):
        run.train(SOUND["plain"], 7)


def test_mixing_is_found_in_the_epoch_in_which_it_starts():
    weight = 0
    run = Run(table(36), batch_size=2, collate_fn=with_features(lambda x: x + weight * x.flip(0)))
    train_on_whole_batches(run, SOUND["plain"])
    weight = 1
    with pytest.raises(UnsupportedModelError, match="collate_fn mixes"):
        run.train(SOUND["plain"], 2)


def test_a_rare_long_record_is_found_in_its_step():
    data = [text[:3] for text in texts()] * 7
    run = Run(data, lambda: Tagger(pooling="all"), collate_fn=padder())
    run.train(labelled, 4)
    data[-1] = texts()[2]
    with pytest.raises(UnsupportedModelError, match="how far it is padded"):
        run.train(labelled)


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


def test_the_layout_of_pairs_is_found_among_repeated_records():
    def collate(records):
        return torch.stack(records).transpose(0, 1).flatten(0, 1)

    data = list(torch.arange(24.0).view(3, 2, 4)) * 8
    found = trials.study(BatchMaker(data, collate), range(24), {0: (48, 4)}, 0)
    assert found.layouts == {0: RecordLayout(0, 2, interleaved=True)}
