"""Each clipping style against a loop that follows its definition."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fsdp_dp import PrivacyEngine
from tests.support import models, reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import classify, on_ranks, private_sums, privatise, weights, wrap

GROUPS = {("lm_head", "*.1.mlp"): 0.3, "model.layers.0": 0.9, "*": 0.5}


def group_of(name):
    if name.startswith(("lm_head.", "model.layers.1.mlp.")):
        return 0.3
    return 0.9 if name.startswith("model.layers.0.") else 0.5


def by_group(gradients, groups):
    """Return the sum when each of the (names, bound) is clipped alone."""
    total = {}
    for names, bound in groups:
        total |= reference.clipped_sum([{n: g[n] for n in names} for g in gradients], bound)
    return total


def expectation(style, gradients):
    names, median = list(gradients[0]), reference.median_norm(gradients)
    if style == "per_layer":
        return median, by_group(gradients, [([n], median / len(names) ** 0.5) for n in names])
    if style == "per_block":
        starts = "model.embed", *(f"model.layers.{i}." for i in range(3)), ("model.norm", "lm_head")
        groups = [([n for n in names if n.startswith(s)], median / 5**0.5) for s in starts]
        return median, by_group(gradients, groups)
    if style == "a bound for each":
        bounds = [0.01 * (1 + i) for i in range(len(names))]
        return bounds, by_group(gradients, [([n], b) for n, b in zip(names, bounds, strict=True)])
    if style == "per_group":
        groups = [([n for n in names if group_of(n) == b], b) for b in GROUPS.values()]
        return GROUPS, by_group(gradients, groups)
    factors = [0.7 / (reference.norm(gradient) + 0.01) for gradient in gradients]
    pairs = list(zip(factors, gradients, strict=True))
    return 0.7, {name: sum(f * gradient[name] for f, gradient in pairs) for name in names}


def llama(checkpointed):
    model, x, y = models.llama(layers=3, tied=False)
    if checkpointed:
        model.gradient_checkpointing_enable()
        model.disable_input_require_grads()
    return model, x, y


@pytest.mark.parametrize("checkpointed", [False, True], ids=["", "checkpointed"])
@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp"])
@pytest.mark.parametrize(
    "style", ["per_block", "per_layer", "a bound for each", "per_group", "automatic"]
)
def test_styles_match_their_definitions(pool, style, strategy, checkpointed):
    model, x, y = llama(checkpointed)
    bound, expected = expectation(style, reference.example_gradients(model, classify, x, y))
    run = private_sums if strategy == "single" else on_ranks(pool, 2)
    clipping = "per_layer" if style == "a bound for each" else style
    for actual in run(model, x, y, bound, strategy, private={"clipping": clipping}):
        reference.assert_matches(actual, expected, 1e-5)


@pytest.mark.parametrize("frozen", ["nothing", "model.embed", "model.layers.1"])
def test_the_blocks_of_one_example_add_up_to_the_bound(frozen):
    model, x, y = models.llama(tied=frozen == "nothing")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    for update in private_sums(model, x[:1], y[:1], 1e-4, private={"clipping": "per_block"}):
        assert reference.norm(update) == pytest.approx(1e-4, rel=1e-3)


@pytest.mark.parametrize("checkpointed", [False, True], ids=["one pass", "two passes"])
def test_the_adaptive_bound_follows_its_rule(checkpointed):
    model, x, y = llama(checkpointed)
    gradients = reference.example_gradients(model, classify, x, y)
    norms = [reference.norm(gradient) for gradient in gradients]
    bound = 1.01 * sorted(norms)[6]
    options = {"target_unclipped_quantile": 0.2, "clipbound_learning_rate": 0.3}
    options |= {"clipping": "adaptive", "clipping_memory": 0}
    for actual in private_sums(model, x, y, bound, private=options):
        reference.assert_matches(actual, reference.clipped_sum(gradients, bound), 1e-5)
        bound *= math.exp(-0.3 * (sum(norm <= bound for norm in norms) / 8 - 0.2))


def noise_alone(steps, width, **options):
    """Return the noise in units of the bound, and the bounds, of steps on zero gradients."""
    model = wrap(Composed(lambda m, x: 0 * m.a(x), a=nn.Linear(width, width)), "single")
    engine = PrivacyEngine(seed=1)
    model, optimizer, _, loader = privatise(
        model,
        TensorDataset(torch.ones(20, width)),
        batch_size=20,
        engine=engine,
        loss_reduction="sum",
        **options,
    )
    noise, bounds = [], [optimizer.max_grad_norm]
    for _ in range(steps):
        for (x,) in loader:
            model(x.to(device())).sum().backward()
            optimizer.step()
        noise.append(model.a.weight.grad / bounds[-1])
        bounds.append(optimizer.max_grad_norm)
    return torch.stack(noise), torch.tensor(bounds, dtype=torch.float64), engine.get_epsilon(1e-5)


@pytest.mark.slow
def test_count_and_gradient_are_one_mechanism_with_the_reported_noise():
    adaptive = {"unclipped_num_std": 1.25, "clipbound_learning_rate": 0.01}
    noise, bounds, epsilon = noise_alone(
        1000, 16, noise_multiplier=2.0, clipping="adaptive", **adaptive
    )
    votes = bounds.log().diff() / -0.01 * 20  # all 20 examples vote ½
    assert float(votes.mean()) == pytest.approx(10, abs=0.15)
    assert float(votes.std()) == pytest.approx(1.25, rel=0.07)
    joint = (float(noise.std()) ** -2 + (1.25 / 0.5) ** -2) ** -0.5
    assert joint == pytest.approx(2.0, rel=0.003)
    assert epsilon == noise_alone(1000, 1, noise_multiplier=2.0)[2]


@pytest.mark.parametrize(
    ("clipping", "bound"),
    [
        ("per_layer", [3, 4]),
        ("per_layer", 5),
        ("per_group", {"*.bias": 3, "a": 4}),
        ("automatic", 5),
    ],
)
def test_the_noise_covers_the_bound_over_all_groups(clipping, bound):
    options = {"noise_multiplier": 2.0, "clipping": clipping, "max_grad_norm": bound}
    noise, bounds, _ = noise_alone(2, 256, **options)
    assert bounds.tolist() == [5, 5, 5]
    assert float(noise.std()) == pytest.approx(2.0, rel=0.01)


def test_the_adaptive_bound_stays_within_its_limits():
    limits = {"min_clipbound": 0.8, "max_clipbound": 1.1, "unclipped_num_std": 100}
    bounds = noise_alone(30, 2, noise_multiplier=1.0, clipping="adaptive", **limits)[1]
    assert (float(bounds.min()), float(bounds.max())) == (0.8, 1.1)


def noisy_steps(strategy, clipping, max_physical_batch_size=None):
    model, x, y = llama(checkpointed=True)
    model = wrap(model, strategy)
    model, optimizer, criterion, loader = privatise(
        model,
        DataLoader(TensorDataset(x, y), batch_size=3),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.02),
        noise_multiplier=0.3,
        max_grad_norm=GROUPS if clipping == "per_group" else 3.0,
        clipping=clipping,
        max_physical_batch_size=max_physical_batch_size,
    )
    for _ in range(2):
        for x, y in loader:
            classify(model, x.to(device()), y.to(device()), criterion).backward()
            optimizer.step()
    return weights(model), optimizer.max_grad_norm


@pytest.mark.slow
@pytest.mark.parametrize("clipping", ["flat", "per_layer", "per_group", "automatic", "adaptive"])
def test_the_layout_changes_no_style(pool, clipping):
    expected = noisy_steps("single", clipping)
    assert clipping != "adaptive" or expected[1] != 3.0
    for world, strategy, size in [(2, "ddp", None), (2, "fsdp", 1), (4, "hsdp", None)]:
        for actual in pool.run(world, noisy_steps, strategy, clipping, size):
            torch.testing.assert_close(actual[0], expected[0], atol=1e-5, rtol=1e-4)
            assert actual[1] == expected[1]


@pytest.mark.parametrize("clipping", ["per_layer", "automatic", "adaptive"])
def test_an_example_that_is_not_finite_adds_nothing_in_any_style(clipping):
    model, x, y = models.mlp()
    run = partial(private_sums, model, bound=0.5, private={"clipping": clipping})
    expected = run(x[1:], y[1:])[0]
    x[0, 0] = torch.nan
    with pytest.warns(UserWarning, match="not finite"):
        reference.assert_matches(run(x, y)[0], {n: g.double() for n, g in expected.items()}, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_grad_norm": [1.0] * 6}, "needs clipping='per_layer'"),
        ({"max_grad_norm": {"*": 1.0}, "clipping": "per_layer"}, "needs clipping='per_group'"),
        ({"max_grad_norm": [1.0], "clipping": "per_layer"}, "1 bounds for 6 trainable"),
        ({"max_grad_norm": [math.nan] * 6, "clipping": "per_layer"}, "must be positive"),
        ({"clipping": "per_block"}, "finds no blocks"),
        ({"clipping": "per_group"}, "takes a dict"),
        ({"max_grad_norm": {"0": 1.0}, "clipping": "per_group"}, r"no key .* matches 2\.weight"),
        ({"max_grad_norm": {"*": 1, "0": 1}, "clipping": "per_group"}, "key '0' matches no"),
        ({"max_grad_norm": {0: 1.0}, "clipping": "per_group"}, "keys are names"),
        ({"min_clipbound": 0.1}, "min_clipbound needs clipping='adaptive'"),
        ({"clipping": "adaptive", "min_clipbound": 2.0}, "must lie between"),
        ({"clipping": "adaptive", "target_unclipped_quantile": 2}, "target_unclipped_quantile"),
        ({"clipping": "adaptive", "unclipped_num_std": 0.5}, "above half the noise multiplier"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        privatise(models.mlp()[0], noise_multiplier=1.0, **options)


def test_unfreezing_a_parameter_that_has_no_bound():
    model, x, y = models.mlp()
    model[0].requires_grad_(False)
    options = {"clipping": "per_layer", "max_grad_norm": [1.0] * 4}
    model, _, criterion, _ = privatise(wrap(model, "single"), **options)
    model[0].requires_grad_(True)
    with pytest.raises(ValueError, match=r"0\.weight was frozen at make_private"):
        classify(model, x.to(device()), y.to(device()), criterion).backward()
