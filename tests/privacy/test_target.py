"""The steps that `make_private_with_epsilon` planned never pass the target."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fsdp_dp import BudgetExhaustedError, PrivacyEngine
from fsdp_dp.integrations.common import keep_to_target
from fsdp_dp.privacy.accounting import accountants
from tests.support.pool import device
from tests.support.training import weights, wrap

TARGET, DELTA, STEPS = 3.0, 1e-5, 12


class Run:
    def __init__(self, strategy="single", engine=None, **options):
        self.engine = engine or PrivacyEngine(seed=0, accountant="rdp")
        model = wrap(nn.Linear(2, 1), strategy)
        self.model, self.optimizer, self.loader = self.engine.make_private_with_epsilon(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            data_loader=DataLoader(torch.randn(40, 2), 10),
            max_grad_norm=1.0,
            **{"target_epsilon": TARGET, "target_delta": DELTA, "steps": STEPS} | options,
        )
        self.state = {"module": self.model, "optimizer": self.optimizer}
        self.batches = itertools.chain.from_iterable(itertools.repeat(self.loader))

    def train(self, steps, batches=None):
        for x in itertools.islice(batches or self.batches, steps):
            self.before = weights(self.model)
            self.model(x.to(device())).mean().backward()
            self.optimizer.step()
        return self

    def stopped(self, cause, steps=STEPS, batches=None):
        with pytest.raises(BudgetExhaustedError, match=f"target_epsilon = 3 .*{cause}"):
            self.train(steps, batches)
        torch.testing.assert_close(weights(self.model), self.before, atol=0, rtol=0)
        assert self.epsilon <= TARGET
        return len(self.engine.accountant)

    @property
    def epsilon(self):
        return self.engine.get_epsilon(DELTA)


def with_less_noise(strategy):
    run = Run(strategy).train(2)
    run.optimizer.noise_multiplier *= 0.8
    return run.stopped("noise multiplier was")


def test_less_noise_stops_all_ranks_at_the_step_that_would_pass(pool):
    steps = with_less_noise("single")
    assert 4 < steps < STEPS
    assert pool.run(2, with_less_noise, "fsdp") == [steps] * 2
    unguarded = Run(steps=2, target_epsilon=1e3)
    unguarded.optimizer.noise_multiplier = Run().optimizer.noise_multiplier
    unguarded.train(2).optimizer.noise_multiplier *= 0.8
    assert unguarded.train(steps - 1).epsilon > TARGET


@pytest.mark.filterwarnings("ignore")
def test_lost_amplification_is_named():
    assert Run().stopped("no amplification", batches=itertools.repeat(torch.ones(33, 2))) < 3


def test_fixed_epochs_that_are_left_early_are_named():
    run = Run(poisson_sampling=False)
    firsts = (next(iter(run.loader)) for _ in range(STEPS))
    assert run.stopped("left early", batches=firsts) == 3


@pytest.mark.parametrize("poisson", [True, False])
def test_a_resumed_run_as_planned_evaluates_nothing_and_may_go_on(poisson, tmp_path, monkeypatch):
    first, second = Run(poisson_sampling=poisson), Run(poisson_sampling=poisson)
    with monkeypatch.context() as patch:
        patch.delattr(accountants, "epsilon")
        first.train(5).engine.save_checkpoint(tmp_path / "run", **first.state)
        second.engine.load_checkpoint(tmp_path / "run", **second.state)
        second.train(STEPS - 5)
    assert 0.99 * TARGET <= second.epsilon <= TARGET
    assert second.train(1).epsilon > TARGET


def test_noise_chosen_anew_after_a_resume_is_held_to_its_own_steps(tmp_path):
    first, second = Run(), Run()
    first.train(5).engine.save_checkpoint(tmp_path / "run", **first.state)
    second.engine.load_checkpoint(tmp_path / "run", **second.state)
    keep_to_target(second.engine, second.optimizer, TARGET, DELTA, 30)
    second.train(20).optimizer.noise_multiplier *= 0.7
    assert 25 < second.stopped("noise multiplier was", 10) < 35


def test_a_resume_in_the_last_cycle_of_bands_says_that_the_noise_rises(tmp_path):
    first, second = Run(bands=4), Run(bands=4)
    first.train(STEPS - 2).engine.save_checkpoint(tmp_path / "run", **first.state)
    second.engine.load_checkpoint(tmp_path / "run", **second.state)
    with pytest.warns(UserWarning, match="noise multiplier rises"):
        keep_to_target(second.engine, second.optimizer, TARGET, DELTA, 2)
    assert second.train(2).epsilon <= TARGET


def test_two_models_share_the_target_of_their_engine():
    first = Run()
    second = Run(engine=first.engine)
    first.train(STEPS // 2)
    assert second.stopped("another model") == STEPS


def test_a_later_target_replaces_the_earlier():
    first = Run().train(STEPS // 2)
    assert 7.9 < Run(engine=first.engine, target_epsilon=8.0).train(STEPS).epsilon <= 8
