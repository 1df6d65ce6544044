"""Loops that stop at the loader's length, where draws are cut into micro-batches."""

import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from fsdp_dp import BatchMemoryManager, PrivacyEngine
from fsdp_dp.privacy.sampling import cuts
from fsdp_dp.privacy.sampling.epochs import Epochs
from tests.support.pool import device
from tests.support.training import weights, wrap


class Run:
    def __init__(self, strategy="single", seed=0, **options):
        torch.manual_seed(0)
        self.engine, model = PrivacyEngine(seed=seed), wrap(nn.Linear(2, 1), strategy)
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            data_loader=DataLoader(torch.randn(110, 2), 30),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            **options,
        )

    def cut(self, size):
        return BatchMemoryManager(
            data_loader=self.loader, max_physical_batch_size=size, optimizer=self.optimizer
        )

    def train(self, batches):
        sizes = []
        for x in batches:
            self.model(x.to(device())).square().mean().backward()
            self.optimizer.step()
            sizes.append(len(x))
        return sizes


def stop_at_len(strategy, **options):
    run = Run(strategy, **options)
    with run.cut(8) as small:
        length = len(small)
        for _ in range(2):
            sizes = run.train(itertools.islice(small, length))
            assert len(sizes) == length
            assert 0 < min(sizes) <= max(sizes) <= 8
        assert len(run.loader) == 4
    assert len(run.engine.accountant) == 8
    return weights(run.model)


@pytest.mark.parametrize("poisson", [True, False])
def test_a_loop_that_stops_at_the_length_gets_every_step(poisson):
    whole = Run(poisson_sampling=poisson)
    whole.train(itertools.chain(whole.loader, whole.loader))
    actual = stop_at_len("single", poisson_sampling=poisson)
    torch.testing.assert_close(actual, weights(whole.model))


def test_all_ranks_stop_at_the_length_together(pool):
    torch.testing.assert_close(pool.run(2, stop_at_len, "fsdp"), [stop_at_len("single")] * 2)


def with_a_bar_on_rank_0():
    with Run("ddp").cut(8) as small:
        if not dist.get_rank():
            len(small)
        return sum(1 for _ in small)


def test_ranks_cut_alike_if_one_alone_asks_for_the_length(pool):
    assert len(set(pool.run(2, with_a_bar_on_rank_0))) == 1


def test_the_length_does_not_depend_on_the_draws():
    lengths, needed = set(), set()
    for seed in range(5):
        with Run(seed=seed).cut(4) as small:
            needed.add(sum(1 for _ in small))
        with Run(seed=seed).cut(4) as small:
            lengths.add(len(small))
    assert len(lengths) == 1 < len(needed)


def test_no_empty_batch_is_made_to_reach_the_length():
    with Run().cut(1) as small:
        length = len(small)
        sizes = [len(x) for x in small]
    assert set(sizes) == {1}
    assert len(sizes) < length


@pytest.mark.parametrize(
    ("size", "batch", "ranks", "most"), [(40, 8, 1, 2), (50_000, 512, 1, 128), (9000, 300, 4, 3)]
)
def test_the_length_is_enough_and_not_wasteful(size, batch, ranks, most):
    epochs = Epochs(
        data_size=size, batch_size=batch, batches=size // batch, sample_rate=batch / size
    )
    drawn = np.random.default_rng(0).binomial(size, batch / size, (20_000, size // batch))
    needed = np.ceil(np.ceil(drawn / ranks) / most).clip(min=1).sum(1)
    length = cuts.enough_parts(epochs, ranks, most, 1)
    assert needed.max() < length < needed.mean() + 7 * needed.std()


def test_lightning_takes_every_step_and_validates(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    run, validated = Run(), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = run.model

        def training_step(self, x):
            return self.network(x).square().mean()

        def validation_step(self, x):
            validated.append(len(run.engine.accountant))

        def configure_optimizers(self):
            return run.optimizer

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(max_epochs=3, num_sanity_val_steps=0, devices=1, **quiet)
    with run.cut(8) as small, warnings.catch_warnings(action="ignore"):
        trainer.fit(Module(), small, DataLoader(torch.ones(1, 2)))
    assert validated == [4, 8, 12]


@pytest.mark.parametrize("ahead", [0, 1])
def test_stopping_at_the_number_of_draws_is_reported(ahead):
    run = Run(max_physical_batch_size=8)
    batches = iter(run.loader)
    run.train(itertools.islice(batches, len(run.loader)))
    list(itertools.islice(batches, ahead))
    with pytest.warns(UserWarning, match=r"len\(loader\) = 4 micro-batches.*BatchMemoryManager"):
        del batches


def test_a_loop_over_whole_draws_may_stop_at_any():
    run = Run(max_physical_batch_size=20)
    with warnings.catch_warnings(record=True, action="always") as caught:
        draws = list(itertools.islice(run.loader.by_draw(), 2))
    assert sum(map(len, draws)) == len(run.loader)
    assert not caught


@pytest.mark.parametrize(("size", "taken"), [(100, 4), (8, 3), (8, 1000)])
def test_other_loops_are_not_reported(size, taken):
    run = Run(max_physical_batch_size=size)
    with warnings.catch_warnings(record=True, action="always") as caught:
        run.train(itertools.islice(run.loader, taken))
    assert not caught
