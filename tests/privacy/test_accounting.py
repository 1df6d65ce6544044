import math

import pytest

from fsdp_dp.privacy.accounting import Accountant


@pytest.mark.parametrize(
    ("kind", "rate", "sigma", "steps", "delta", "published"),
    [
        ("prv", 1024 / 50000, 4, 10000, 1e-5, 2.092),
        ("rdp", 1024 / 50000, 4, 10000, 1e-5, 2.275),
        ("prv", 0.1, 3, 512, 1e-6, 3.77),
        ("rdp", 0.001, 1, 30000, 1e-7, 1.4155),
        ("prv", 1, 1, 1, 1e-5, 4.377),
    ],
)
def test_known_values(kind, rate, sigma, steps, delta, published):
    accountant = Accountant(kind)
    accountant.charge_sampled(sigma, rate, steps)
    assert published - 0.005 <= accountant.epsilon(delta) <= published + 0.02


def test_no_steps_cost_nothing_and_no_noise_costs_everything():
    accountant = Accountant("prv")
    assert accountant.epsilon(1e-5) == 0
    accountant.charge_sampled(0.0, 0.01)
    assert accountant.epsilon(1e-5) == math.inf


@pytest.mark.parametrize(("sigma", "steps"), [(0.05, 1000), (1000, 1)])
def test_extreme_noise_gives_a_bound(sigma, steps):
    tight, loose = Accountant("prv"), Accountant("rdp")
    for accountant in (tight, loose):
        accountant.charge_sampled(sigma, 0.01, steps)
    assert 0 <= tight.epsilon(1e-5) <= loose.epsilon(1e-5) < math.inf


def test_sampled_and_unsampled_steps_compose():
    mixed, unsampled = Accountant("prv"), Accountant("prv")
    mixed.charge_sampled(2.0, 0.999, 3)
    mixed.charge_unsampled(2.0, 1)
    unsampled.charge_unsampled(2.0, 4)
    assert mixed.epsilon(1e-5) == pytest.approx(unsampled.epsilon(1e-5), abs=0.02)


@pytest.mark.parametrize("kind", ["prv", "rdp"])
@pytest.mark.parametrize("target", [0.3, 8])
def test_calibration_lands_just_under_the_target_and_counts_what_was_spent(kind, target):
    accountant = Accountant(kind)
    accountant.charge_sampled(8.0, 0.05, 50)
    sigma = accountant.calibrate(target, 1e-5, lambda a, s: a.charge_sampled(s, 0.05, 100))
    accountant.charge_sampled(sigma, 0.05, 100)
    assert 0.99 * target <= accountant.epsilon(1e-5) <= target
    with pytest.raises(ValueError, match="already spent"):
        accountant.calibrate(target / 2, 1e-5, lambda a, s: a.charge_sampled(s, 0.05, 100))
