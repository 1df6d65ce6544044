"""One example adds at most the bound, whatever it holds."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fsdp_dp.clipping.gradients import ExampleGradients
from fsdp_dp.clipping.parts import Factors
from tests.support import models, reference
from tests.support.models import Composed
from tests.support.training import assert_exact, classify, private_sums


def difference(model, x, y, criterion=None):
    """Score two items against each other, so that their gradients all but cancel."""
    scores = (model(x).float() * y[:, None]).sum(2)
    return (scores[:, 0] - scores[:, 1]).mean()


@settings(max_examples=80)
@given(
    gap=st.sampled_from([0, 1e-7, 1e-4, 1e-2, 0.1, 0.3, 1]),
    exponent=st.sampled_from([-20, -3, 0, 3, 10, 20]),
    width=st.sampled_from([2, 64]),
    bf16=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_near_equal_items(gap, exponent, width, bf16, seed):
    torch.manual_seed(seed)
    item = torch.randn(1, 1, width)
    x = torch.cat([item, item * (1 + gap * torch.randn(width))], 1) * 10.0**exponent
    y = torch.randn(1, width)
    if bf16:
        x, y = x.bfloat16().float(), y.bfloat16().float()
    bound = 1e-3
    true_norm = float(y.double().norm() * (x[0, 0].double() - x[0, 1].double()).norm())
    for update in private_sums(nn.Linear(width, width), x, y, bound, bf16=bf16, loss=difference):
        assert reference.norm(update) <= 1.001 * bound
        if true_norm > 2 * bound and gap >= 1e-4:
            assert reference.norm(update) >= 0.99 * bound


def test_an_ill_conditioned_example_among_others_is_exact():
    torch.manual_seed(0)
    x = torch.randn(4, 2, 64)
    x[1, 1] = x[1, 0] * (1 + 1e-3 * torch.randn(64))
    x[1] *= 1e4
    assert_exact(nn.Linear(64, 64), x, torch.randn(4, 64), loss=difference)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_example_adds_nothing(poison):
    model, x, y = models.convnet()
    gradients = reference.example_gradients(model, classify, x[1:], y[1:])
    x[0, 0, 0, 0] = poison
    with pytest.warns(UserWarning, match="not finite"):
        updates = private_sums(model, x, y, 0.5)
    for update in updates:
        reference.assert_matches(update, reference.clipped_sum(gradients, 0.5), 1e-5)


def test_the_norm_of_a_large_parameter_does_not_drift():
    model = Composed(lambda m, x: m.weight * x, weight=torch.ones(3_000_000))
    x = torch.full((1, 3_000_000), 0.1)
    update = private_sums(model, x, x, 1.0, loss=lambda m, x, y, _: m(x).sum())[0]
    assert reference.norm(update) == pytest.approx(1.0, rel=1e-5)


@pytest.mark.parametrize(("rows", "formed"), [(15, False), (16, True)])
def test_factors_are_kept_only_while_they_are_smaller(rows, formed):
    left, right = torch.randn(2, 3, rows, 32)
    gradients = ExampleGradients((32, 32))
    gradients.add(Factors(left, right))
    gradients.settle()
    left.zero_()  # shows whether the factors are still in use
    assert bool(gradients.weighted_sum(torch.ones(3)).any()) == formed
