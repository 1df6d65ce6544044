"""The accountants, against published values, dp-accounting and a closed form."""

import functools
import math

import dp_accounting
import pytest
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from fsdp_dp.privacy.accounting import accountants
from fsdp_dp.privacy.accounting.history import Gaussian, condensed


def epsilon(history, delta=1e-5, kind="prv"):
    return accountants.epsilon({Gaussian(s, q): n for s, q, n in history}, delta, kind).value


def oracle(history, delta, accountant):
    for sigma, rate, steps in history:
        step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
        accountant.compose(step, steps)
    return accountant.get_epsilon(delta)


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
def test_published_values(kind, rate, sigma, steps, delta, published):
    assert epsilon([(sigma, rate, steps)], delta, kind) == pytest.approx(published, abs=1e-3)


GRID = [
    *([(s, q, n)] for s in (0.7, 1.5, 6) for q in (0.002, 0.05, 0.6) for n in (3, 400)),
    [(2, 0.1, 50), (1, 0.01, 300)],
    [(1.2, 0.05, 100), (5, 1, 3)],
]


@pytest.mark.parametrize("history", GRID, ids=str)
@pytest.mark.parametrize("delta", [1e-4, 1e-8])
def test_a_grid_against_dp_accounting(history, delta):
    loose = oracle(history, delta, dp_accounting.rdp.RdpAccountant())
    # Its fractional orders are bounded from above, and it stops at order 1024.
    assert epsilon(history, delta, "rdp") <= loose * 1.001
    interval = min(loose, 20) / 20_000
    tight = oracle(
        history, delta, dp_accounting.pld.PLDAccountant(value_discretization_interval=interval)
    )
    assert epsilon(history, delta) == pytest.approx(tight, rel=3e-3)
    assert epsilon(history, delta, "rdp") > tight


@pytest.mark.parametrize(
    "history",
    [
        [(0.7, 0.05, 3)],
        [(0.7, 0.6, 400)],
        [(0.8, 0.01, 5)],
        [(1.5, 0.05, 20)],
        [(1.5, 0.6, 2)],
        [(6, 0.05, 10)],
        [(6, 0.6, 100)],
        [(2, 0.3, 20), (1, 0.1, 10)],
        [(1.2, 0.1, 30), (5, 1, 3)],
    ],
    ids=str,
)
def test_composed_steps_are_never_below_dp_accountings_optimistic_estimate(history):
    # It rounds each step's loss down, by half this on average: by 0.05% of ε in all.
    interval = epsilon(history, 1e-4) / 1000 / sum(steps for _, _, steps in history)
    optimistic = functools.partial(
        from_gaussian_mechanism,
        pessimistic_estimate=False,
        use_connect_dots=False,
        value_discretization_interval=interval,
        log_mass_truncation_bound=-35,
    )
    parts = [optimistic(s, sampling_prob=q).self_compose(n) for s, q, n in history]
    composed = functools.reduce(lambda first, second: first.compose(second), parts)
    for delta in (1e-4, 1e-8):
        lower = composed.get_epsilon_for_delta(delta)
        assert lower <= epsilon(history, delta) <= 1.001 * lower


@settings(max_examples=15)
@given(sigma=st.floats(0.3, 20), rate=st.floats(1e-3, 0.99), digits=st.integers(3, 12))
def test_one_step_is_never_below_its_closed_form(sigma, rate, digits):
    def excess(epsilon):
        edge = 0.5 + sigma**2 * math.log((math.exp(epsilon) - 1 + rate) / rate)
        without, within = stats.norm.sf(edge, 0, sigma), stats.norm.sf(edge, 1, sigma)
        return rate * within - (math.expm1(epsilon) + rate) * without - 10.0**-digits

    exact = optimize.brentq(excess, 0, 100, xtol=1e-14) if excess(0) > 0 else 0
    assert exact <= epsilon([(sigma, rate, 1)], 10.0**-digits) <= 1.01 * exact + 1e-5


@pytest.mark.parametrize("kind", accountants.ACCOUNTANTS)
def test_no_steps_cost_nothing_and_no_noise_costs_everything(kind):
    assert epsilon([], kind=kind) == 0
    assert epsilon([(0.0, 0.01, 1)], kind=kind) == math.inf
    assert epsilon([(1000, 1e-6, 1)], 0.5, kind) == 0


@pytest.mark.parametrize("sigma", [0.01, 0.4, 1000])
@pytest.mark.parametrize(("rate", "steps"), [(1e-5, 1), (1e-5, 10**6), (0.9, 10**6)])
def test_extremes_give_a_bound(sigma, rate, steps):
    history = [(sigma, rate, steps)]
    assert 0 <= epsilon(history) <= epsilon(history, kind="rdp") < math.inf


def test_a_looser_bound_says_so():
    assert accountants.epsilon({Gaussian(1, 0.01): 1000}, 1e-5, "prv").remark is None
    found = accountants.epsilon({Gaussian(0.3, 1e-9): 10**6}, 1e-12, "prv")
    assert "valid bound, but may be looser" in found.remark


def test_gdp_is_the_central_limit_and_marked_as_an_approximation():
    from opacus.accountants.analysis.gdp import compute_eps_poisson

    found = accountants.epsilon({Gaussian(1.1, 0.01): 3000}, 1e-5, "gdp")
    expected = compute_eps_poisson(steps=3000, noise_multiplier=1.1, sample_rate=0.01, delta=1e-5)
    assert found.value == pytest.approx(expected, rel=1e-6)
    assert "approximation" in found.remark


def test_a_long_schedule_is_rounded_towards_less_noise():
    history = {Gaussian(2 * 0.9999**n, 0.01): 1 for n in range(3000)}
    few, rounded = condensed(history)
    assert rounded
    assert len(few) <= 256
    kept = sorted(step.sigma for step, count in few.items() for _ in range(count))
    true = sorted(step.sigma for step in history)
    assert all(0.99 * t < k <= t for k, t in zip(kept, true, strict=True))
    found = accountants.epsilon(history, 1e-5, "prv")
    assert epsilon([(2, 0.01, 3000)]) < found.value < epsilon([(true[0], 0.01, 3000)])
    assert "rounded down" in found.remark


@pytest.mark.parametrize("kind", accountants.ACCOUNTANTS)
@pytest.mark.parametrize(
    ("target", "rate", "steps"), [(0.01, 0.01, 100), (3, 1e-3, 10**6), (1000, 0.5, 20), (8, 1, 1)]
)
def test_calibration_lands_just_under_the_target(kind, target, rate, steps):
    sigma = accountants.calibrate(target, 1e-5, kind, lambda s: {Gaussian(s, rate): steps})
    assert 0.99 * target <= epsilon([(sigma, rate, steps)], kind=kind) <= target
