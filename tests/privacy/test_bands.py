"""Correlated noise with cyclic Poisson sampling."""

import itertools
import json

import numpy as np
import pytest
import torch
from scipy.linalg import toeplitz
from scipy.stats import chi2_contingency
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

from fsdp_dp import PrivacyEngine
from fsdp_dp.job.cli import main
from fsdp_dp.privacy.accounting import accountants
from fsdp_dp.privacy.accounting.history import sampled
from fsdp_dp.privacy.keys import Key
from fsdp_dp.privacy.noise.banded import best_coefficients, squared_error
from fsdp_dp.privacy.sampling.samplers import groups
from tests.support import frameworks as f
from tests.support import trainers
from tests.support.pool import device
from tests.support.training import privatise, whole, wrap

SIZE, BATCH, BANDS, STEPS = 400, 20, 4, 10


def matrix(coefficients, steps):
    return np.tril(toeplitz(np.r_[coefficients, np.zeros(steps)][:steps]))


class Run:
    """Every gradient is zero, so what is released is the noise."""

    def __init__(self, strategy="single", bands=BANDS, engine=None, **options):
        self.engine = engine or PrivacyEngine(seed=3, accountant="rdp")
        model = nn.Sequential(nn.Linear(1, 7), nn.Linear(7, 3))
        if strategy == "by layer":
            self.model = fully_shard(nn.Sequential(*map(fully_shard, model.to(device()))))
        else:
            self.model = wrap(model, strategy)
        options = {"noise_multiplier": 2.0, "max_grad_norm": 0.5, "steps": STEPS} | options
        _, self.optimizer, self.loader = privatise(
            self.model,
            TensorDataset(torch.arange(float(SIZE))[:, None]),
            batch_size=BATCH,
            engine=self.engine,
            optimizer=torch.optim.SGD(self.model.parameters(), lr=0.0),
            criterion=None,
            bands=bands,
            **options,
        )
        self.batches = itertools.chain.from_iterable(itertools.repeat(self.loader))
        self.drawn = []

    def step(self, batch=None):
        """Return the noise, in units of σ · C."""
        (x,) = batch or next(self.batches)
        std = self.optimizer.noise_multiplier * self.optimizer.max_grad_norm
        self.drawn.append(x.flatten().long().tolist())
        (0 * self.model(x.to(device()))).mean().backward()
        self.optimizer.step()
        return self.released(std)

    def released(self, std):
        gradients = [whole(p.grad).flatten() for p in self.model.parameters() if p.requires_grad]
        return torch.cat(gradients).double().numpy() * BATCH / std

    def noise(self, steps=STEPS):
        return np.stack([self.step() for _ in range(steps)])

    @property
    def history(self):
        return sorted(self.engine.accountant.history)


def assert_filtered(noise, fresh):
    """One stretch of steps is the fresh noise, through the inverse of the banded matrix."""
    whitened = matrix(best_coefficients(BANDS, STEPS), len(noise)) @ noise
    np.testing.assert_allclose(whitened, fresh, atol=1e-5)


def noise_on(strategy):
    return Run(strategy).noise()


@pytest.fixture(scope="module")
def fresh():
    return Run(bands=1).noise()


def test_the_figures_for_16_bands_and_1024_steps():
    coefficients = best_coefficients(16, 1024)
    running_sum = np.tril(np.ones((1024, 1024))) @ np.linalg.inv(matrix(coefficients, 1024))
    assert np.linalg.norm(coefficients) == pytest.approx(1, abs=1e-12)
    assert (running_sum**2).sum(1).mean() == pytest.approx(squared_error(coefficients, 1024))
    assert squared_error(coefficients, 1024) == pytest.approx(40.2, abs=0.05)
    assert squared_error((1.0,), 1024) == 512.5
    found = accountants.epsilon(sampled(1, 1 / 256, 1024, 16), 1e-5, "prv")
    assert found.value == pytest.approx(3.6273, abs=1e-3)


@pytest.mark.parametrize(
    ("ranks", "strategy"),
    [(1, "single"), (2, "ddp"), (2, "fsdp"), pytest.param(4, "hsdp", marks=pytest.mark.slow)],
)
def test_the_noise_is_the_filtered_one_in_any_layout(pool, fresh, ranks, strategy):
    for noise in pool.run(ranks, noise_on, strategy):
        assert_filtered(noise, fresh)


def noise_after_freezing(strategy):
    (run := Run(strategy)).noise(2)
    list(run.model.parameters())[-1].requires_grad_(False)
    return run.noise(2), run.history


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "single"), (2, "by layer")])
def test_freezing_empties_all_buffers_in_any_layout(pool, fresh, ranks, strategy):
    noise, history = pool.run(ranks, noise_after_freezing, strategy)[0]
    assert_filtered(noise, fresh[2:4, :-3])
    assert history == [(2.0, 0.2, 1)]


def test_a_unit_is_drawn_only_in_its_groups_steps_at_the_groups_rate():
    (run := Run()).noise(200)
    seen = [set(itertools.chain(*run.drawn[group::BANDS])) for group in range(BANDS)]
    assert sum(map(len, seen)) == len(set().union(*seen)) == SIZE
    assert np.mean(list(map(len, run.drawn))) == pytest.approx(BATCH, rel=0.05)
    assert len(set(map(len, seen))) > 1  # an equal split would tie the units together


def test_groups_are_independent_and_one_more_unit_moves_no_other():
    def group_of(size):
        found = np.empty(size, int)
        for number, members in enumerate(groups(Key.from_seed(0), size, 3)):
            found[members] = number
        return found

    own = group_of(9000)
    assert np.array_equal(own, group_of(9001)[:-1])
    assert chi2_contingency(np.histogram2d(own[:-1], own[1:], 3)[0]).pvalue > 0.01


def test_each_cycle_is_charged_at_its_first_step_and_the_record_recomputes(tmp_path, capsys):
    run, counts = Run(), []
    for _ in range(9):
        run.step()
        counts.append(run.history[0][2])
    assert (counts, run.history) == ([1] * 4 + [2] * 4 + [3], [(2.0, 0.2, 3)])
    record = run.engine.privacy_record(1e-5)
    assert (record["steps"], record["bands"], record["adjacency"]) == (9, 4, "add-or-remove")
    (tmp_path / "privacy.json").write_text(json.dumps(record))
    flags = "--noise-multiplier=2 --sample-rate=0.05 --steps=9 --bands=4 --delta=1e-5"
    assert main(["epsilon", str(tmp_path)]) == main(["epsilon", *flags.split(), "--accountant=rdp"])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("epsilon")]
    assert lines[0] == lines[1]


def test_schedules_scale_the_noise_and_a_cycle_costs_its_least_sigma(fresh):
    run, noise = Run(), []
    for sigma, bound in zip([2, 1.5, 3, 1.5, 4, 4], [0.5, 2, 1, 3, 1, 1], strict=True):
        run.optimizer.noise_multiplier, run.optimizer.max_grad_norm = sigma, bound
        noise.append(run.step())
    assert_filtered(np.stack(noise), fresh[:6])
    assert run.history == [(1.5, 0.2, 1), (4, 0.2, 1)]


def test_adaptive_clipping_leaves_the_gradient_its_share_of_the_noise(fresh):
    run = Run(clipping="adaptive", unclipped_num_std=2.0)
    assert_filtered(run.noise() * 2 * (2**-2 - 4**-2) ** 0.5, fresh)
    assert run.optimizer.max_grad_norm != 0.5
    assert run.history == [(2.0, 0.2, 3)]


def test_a_draw_that_is_passed_over_begins_a_new_cycle_with_empty_buffers(fresh):
    run = Run()
    first = run.noise(2)
    next(iter(run.loader))
    run.batches = iter(run.loader)
    with pytest.warns(UserWarning, match="new cycle of bands"):
        second = run.noise(2)
    assert_filtered(first, fresh[:2])
    assert_filtered(second, fresh[2:4])
    assert run.history == [(2.0, 0.2, 2)]


def test_a_foreign_batch_stands_alone(fresh):
    run = Run()
    run.step()
    with pytest.warns(UserWarning, match="no amplification"):
        foreign = run.step([torch.ones(BATCH, 1)])
    assert_filtered(foreign[None], fresh[1:2])
    assert_filtered(run.noise(2), fresh[2:4])
    assert [(sigma, rate) for sigma, rate, _ in run.history] == [(2.0, 0.2), (2.0, 1.0)]
    assert run.history[0][2] == 2


def test_a_step_that_dropped_its_draw_after_an_error_stands_alone(fresh):
    def fail(*_):
        raise torch.OutOfMemoryError

    run = Run()
    run.step()
    with run.model[1].register_forward_hook(fail), pytest.raises(torch.OutOfMemoryError):
        run.step()
    with pytest.warns(UserWarning, match="not retried"):
        run.optimizer.step()
    assert_filtered(run.released(2 * 0.5)[None], fresh[1:2])
    assert_filtered(run.noise(2), fresh[2:4])
    assert run.history == [(2.0, 0.2, 2), (2.0, 1.0, 1)]


@pytest.mark.parametrize("bands", [1, BANDS])
def test_a_step_on_none_of_a_draws_examples_is_not_that_draw(bands):
    run = Run(bands=bands)
    (x,) = next(run.batches)
    with pytest.warns(UserWarning, match="none of the batch's examples"):
        run.step([x[:0]])
    assert run.history == [(2.0, 1.0, 1)]


def test_a_resume_rounds_up_each_part_and_no_file_holds_a_buffer(tmp_path):
    runs = [Run(engine=PrivacyEngine(secure_mode=True)) for _ in range(2)]
    noise = runs[0].noise(5) * 2 * 0.5
    runs[0].engine.save_checkpoint(tmp_path, module=runs[0].model, optimizer=runs[0].optimizer)
    runs[1].engine.load_checkpoint(tmp_path, module=runs[1].model, optimizer=runs[1].optimizer)
    runs[1].noise(5)
    assert runs[1].history == [(2.0, 0.2, 4)]
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(pair.tobytes() in stored for pair in noise.astype(np.float32).reshape(-1, 2))


def test_a_target_is_met_and_mistakes_are_named():
    engine, model = PrivacyEngine(seed=0, accountant="rdp"), nn.Linear(1, 1)
    _, optimizer, _ = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=torch.utils.data.DataLoader(torch.ones(SIZE, 1), BATCH),
        target_epsilon=2,
        target_delta=1e-5,
        epochs=1,
        max_grad_norm=1,
        bands=3,
    )
    spent = accountants.epsilon(sampled(optimizer.noise_multiplier, 0.15, 7), 1e-5, "rdp")
    assert 1.98 < spent.value <= 2
    for message, options in [
        ("set bands to 20 at most", {"bands": 21}),
        ("needs steps=", {"steps": None}),
        ("needs Poisson sampling", {"poisson_sampling": False}),
    ]:
        with pytest.raises(ValueError, match=message):
            Run(**options)


def in_trainer(folder):
    privacy = {"noise_multiplier": f.SIGMA, "noise_seed": f.SEED, "bands": 2}
    return trainers.train(folder, "fsdp", privacy=privacy)[0]


def in_accelerate(_):
    return trainers.train_in_accelerate("fsdp", None, private={"bands": 2, "steps": f.STEPS})


def in_lightning(folder):
    return trainers.train_in_lightning(
        folder, "fsdp", None, noise={"noise_multiplier": f.SIGMA, "bands": 2}
    )


@pytest.mark.slow
@pytest.mark.parametrize("train", [in_trainer, in_accelerate, in_lightning])
def test_the_frameworks_give_the_weights_of_a_plain_loop_in_another_layout(pool, tmp_path, train):
    expected = pool.run(2, f.plain_loop, "ddp", None, bands=2)[0]
    f.assert_same(pool.run(2, train, tmp_path)[0], expected)
