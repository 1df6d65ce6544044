"""The guarantee in words."""

import pytest
from dp_accounting.pld import privacy_loss_distribution
from scipy.stats import norm

from fsdp_dp.privacy.accounting.statement import as_markdown, best_true_positive_rate
from tests.privacy.test_record import VERSION_1


@pytest.mark.parametrize("false", [0.01, 0.001])
@pytest.mark.parametrize("sigma", [0.3, 2.0, 20.0])
def test_without_sampling_the_best_attack_is_a_threshold_on_one_gaussian(sigma, false):
    record = VERSION_1 | {"sample_rate": 1.0, "noise_multiplier": sigma, "steps": 4}
    exact = norm.cdf(norm.ppf(false) + 2 / sigma)
    assert exact * (1 - 1e-9) <= best_true_positive_rate(record, false) <= exact * 1.01


def test_with_sampling_it_is_that_of_googles_accountant():
    step = privacy_loss_distribution.from_gaussian_mechanism(
        0.6, sampling_prob=0.01, value_discretization_interval=1e-3
    )
    whole, record = (
        step.self_compose(500),
        {"sample_rate": 0.01, "noise_multiplier": 0.6, "steps": 500},
    )
    expected = min(1.02**n * 0.001 + whole.get_delta_for_epsilon(n * 0.0198026) for n in range(300))
    assert best_true_positive_rate(VERSION_1 | record, 0.001) == pytest.approx(expected, rel=0.01)


def test_it_states_the_adjacency_and_whether_the_loop_was_checked():
    history = [{"noise_multiplier": 4.0, "sample_rate": 1.0, "steps": 3}]
    fixed = {"sampler": "fixed", "adjacency": "zero-out", "sample_rate": None, "history": history}
    usual = as_markdown(VERSION_1 | {"units": 4321})
    other = as_markdown(VERSION_1 | fixed | {"epsilon_is_checked": False})
    for part in ("adding or removing one record", "the engine tested", "records | 4321", "Poisson"):
        assert part in usual
        assert part not in other
    assert all(part in other for part in ("by a blank", "**not** tested", "torch 2.13.0", "0.1%"))
