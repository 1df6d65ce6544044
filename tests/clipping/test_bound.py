"""One example adds at most the bound, whatever it holds."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

from fsdp_dp import PrivacyEngine
from fsdp_dp.clipping.gradients.forms import Factors
from fsdp_dp.clipping.gradients.per_parameter import ExampleGradients
from tests.support import models, reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import assert_exact, classify, private_sums, privatise, wrap


def difference(model, x, y, criterion=None):
    """Score two items against each other, so that their gradients all but cancel."""
    scores = (model(x).float() * y[:, None]).sum(2)
    return (scores[:, 0] - scores[:, 1]).mean()


def near_equal_items(mode, strategy, gap, exponent, width, bound, seed, loud):
    """Return the norms of one example's updates, its true norm, and whether it was dropped."""
    torch.manual_seed(seed)
    item = torch.randn(1, 1, width)
    x = torch.cat([item, item * (1 + gap * torch.randn(width))], 1) * 10.0**exponent
    y = torch.randn(1, width) * 10.0**loud
    dtype = {"bf": torch.bfloat16, "fp": torch.float16}[mode[:2]] if "16" in mode else torch.float32
    x, y = x.to(dtype).float(), y.to(dtype).float()
    true_norm = float(y.double().norm() * (x[0, 0].double() - x[0, 1].double()).norm())
    setting = {"dtype": mode, "loss_scaling_factor": 1}
    options = (
        {"private": {"precision": setting}} if strategy == "single" else {"precision": setting}
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = nn.Linear(width, width, bias=False)
        updates = private_sums(model, x, y, bound, strategy, loss=difference, **options)
    dropped = any("not finite" in str(warning.message) for warning in caught)
    return [reference.norm(update) for update in updates], true_norm, dropped


@pytest.mark.parametrize("strategy", ["single", "fsdp"])
@settings(max_examples=250)
@given(
    mode=st.sampled_from(["fp32", "bf16-mixed", "bf16-true", "fp16-mixed"]),
    gap=st.sampled_from([0, 1e-7, 1e-4, 1e-2, 1e-2, 0.1, 0.1, 1]),
    exponent=st.sampled_from([-24, -20, -10, -3, 0, 0, 3, 10, 20]),
    loud=st.sampled_from([0, 0, -20, 17]),
    width=st.sampled_from([2, 64]),
    bound=st.sampled_from([1e-3, 1e-3, 1e-9, 1e-22, 1e12]),
    seed=st.integers(0, 1000),
)
def test_near_equal_items(pool, strategy, mode, gap, exponent, width, bound, seed, loud):
    case = (mode, strategy, gap, exponent, width, bound, seed, loud)
    found = (
        near_equal_items(*case) if strategy == "single" else pool.run(1, near_equal_items, *case)[0]
    )
    norms, true_norm, dropped = found
    assert max(norms) <= 1.001 * bound
    if dropped:
        assert max(norms) == 0
        assert "fp16" in mode or exponent + loud > 30
    elif gap >= 1e-4 and true_norm > 1e-30:
        assert min(norms) >= 0.99 * min(bound, true_norm)


@pytest.mark.parametrize("mode", ["bf16-mixed", "bf16-true", "fp16-mixed"])
@settings(max_examples=10)
@given(build=st.sampled_from([models.mlp, models.convnet, models.llama]), pick=st.integers(0, 7))
def test_an_ordinary_example_loses_at_most_a_hundredth(mode, build, pick):
    model, x, y = build()
    setting = {"dtype": mode, "loss_scaling_factor": 1}
    for update in private_sums(model, x[[pick]], y[[pick]], 0.01, private={"precision": setting}):
        assert 0.0099 <= reference.norm(update) <= 0.01001


def half_precision_sum(examples, way):
    """Return the clipped sum of so many copies of one example."""
    torch.manual_seed(0)
    model, x = wrap(nn.Linear(8, 4), "single"), torch.randn(1, 8).to(device()).expand(examples, 8)
    y = torch.zeros(examples, dtype=torch.long, device=device())
    mode = "hooks" if way == "plain" else "ghost"
    model, optimizer, *rest = privatise(
        model, batch_size=1000, max_grad_norm=0.1, precision="bf16", grad_sample_mode=mode
    )
    criterion = nn.CrossEntropyLoss() if way == "plain" else rest[0]
    criterion(model(x), y).backward()
    optimizer.step()
    return 1000 * torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("way", ["criterion", "plain"])
def test_one_more_example_does_not_change_how_the_others_are_rounded(way):
    sums = torch.stack([half_precision_sum(examples, way) for examples in range(1020, 1028)])
    assert sums.diff(dim=0).norm(dim=1).tolist() == pytest.approx([0.1] * 7, rel=5e-3)


def criterion_and_a_plain_term(model, x, y, criterion=None):
    output = model(x)
    return (criterion or nn.CrossEntropyLoss())(output, y) + output.float().square().mean()


def test_a_criterion_beside_a_plain_term_in_half_precision():
    model, x, y = models.mlp()
    gradients = reference.example_gradients(model, criterion_and_a_plain_term, x, y)
    private = {"precision": "bf16"}
    for update in private_sums(model, x, y, 99.0, loss=criterion_and_a_plain_term, private=private):
        reference.assert_matches(update, reference.clipped_sum(gradients, 99.0), 2e-2)


def test_an_ill_conditioned_example_among_others_is_exact():
    torch.manual_seed(0)
    x = torch.randn(4, 2, 64)
    x[1, 1] = x[1, 0] * (1 + 1e-3 * torch.randn(64))
    x[1] *= 1e4
    assert_exact(nn.Linear(64, 64), x, torch.randn(4, 64), loss=difference)


def test_an_input_whose_squares_underflow_is_still_clipped():
    torch.manual_seed(0)
    x, y = torch.randn(1, 2, 64) * 1e-23, torch.randn(1, 64) * 1e17
    for update in private_sums(nn.Linear(64, 64, bias=False), x, y, 1e-9, loss=difference):
        assert reference.norm(update) == pytest.approx(1e-9, rel=1e-3)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_example_adds_nothing(poison):
    model, x, y = models.convnet()
    gradients = reference.example_gradients(model, classify, x[1:], y[1:])
    x[0, 0, 0, 0] = poison
    with pytest.warns(UserWarning, match="not finite"):
        updates = private_sums(model, x, y, 0.5)
    for update in updates:
        reference.assert_matches(update, reference.clipped_sum(gradients, 0.5), 1e-5)


def test_an_infinite_loss_with_a_finite_gradient_adds_nothing():
    def run(x, y):
        private = {"criterion": nn.L1Loss()}
        return private_sums(model, x, y, 0.5, loss=lambda m, x, y, c: c(m(x), y), private=private)

    model, (x, y) = nn.Linear(4, 4), torch.randn(2, 5, 4)
    y[0, 0] = torch.inf
    with pytest.warns(UserWarning, match="not finite"):
        torch.testing.assert_close(run(x, y), run(x[1:], y[1:]))


def test_a_run_that_drops_most_examples_is_noised_charged_and_loud():
    model, x, y = models.mlp()
    x[1:] = torch.nan
    engine = PrivacyEngine(secure_mode=True)
    model, optimizer, criterion, loader = privatise(
        wrap(model, "single"),
        TensorDataset(x, y),
        batch_size=8,
        engine=engine,
        noise_multiplier=1.0,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for x, y in (batch for _ in range(8) for batch in loader):
            classify(model, x.to(device()), y.to(device()), criterion).backward()
            optimizer.step()
    alarms = [str(w.message)[:11] for w in caught if w.category is RuntimeWarning]
    assert alarms == ["For 2 steps", "For 4 steps", "For 8 steps"]
    assert optimizer.dropped_fraction == 7 / 8
    assert engine.get_epsilon(1e-5) > 15
    assert all(parameter.isfinite().all() for parameter in model.parameters())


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
    assert bool(gradients.form().any()) == formed
