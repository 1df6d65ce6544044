import copy
import math
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fsdp_dp import PrivacyEngine
from tests.support import models
from tests.support.commands import run
from tests.support.pool import device
from tests.support.training import classify, privatise, weights, wrap


def arguments(**changes):
    model, x, y = models.mlp()
    return {
        "module": wrap(model, "single"),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "criterion": nn.CrossEntropyLoss(),
        "data_loader": DataLoader(TensorDataset(x, y), batch_size=3),
        "max_grad_norm": 1.0,
    } | changes


def run_epoch(model, optimizer, criterion, loader):
    for x, y in loader:
        classify(model, x.to(device()), y.to(device()), criterion).backward()
        optimizer.step()
    return weights(model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("noise_multiplier", v) for v in (math.nan, -1, math.inf, None, "1", True)),
        *(("max_grad_norm", v) for v in (math.nan, -1, 0, math.inf, None, [1.0])),
        *(("max_physical_batch_size", v) for v in (0, 1.5, math.nan)),
        *(("sample_rate", v) for v in (0, 1.5, math.nan)),
        ("poisson_sampling", "no"),
        ("grad_sample_mode", "ghosts"),
        ("loss_reduction", "none"),
        ("clipping", "per_example"),
        ("batch_first", "no"),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        PrivacyEngine().make_private(**arguments(noise_multiplier=1.0) | {name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("target_epsilon", v) for v in (math.nan, -1, 0, math.inf, None)),
        *(("target_delta", v) for v in (math.nan, -1, 0, 1, None)),
        *(("epochs", v) for v in (math.nan, 0, None)),
    ],
)
def test_bad_targets_are_named(name, value):
    target = {"target_epsilon": 1.0, "target_delta": 1e-5, "epochs": 1, name: value}
    with pytest.raises(ValueError, match=name):
        PrivacyEngine().make_private_with_epsilon(**arguments(**target))


def test_missing_and_unknown_keywords_are_named():
    with pytest.raises(TypeError, match="noise_multiplier"):
        PrivacyEngine().make_private(**arguments())
    with pytest.raises(TypeError, match="poison_sampling"):
        PrivacyEngine().make_private(**arguments(noise_multiplier=1.0, poison_sampling=False))
    with pytest.raises(TypeError, match="poison_sampling"):
        PrivacyEngine().make_private_with_epsilon(
            **arguments(target_epsilon=1.0, target_delta=1e-5, epochs=1, poison_sampling=False)
        )
    with pytest.raises(ValueError, match="accountant must be one of"):
        PrivacyEngine(accountant="moments")
    with pytest.raises(ValueError, match="delta"):
        PrivacyEngine().get_epsilon(math.nan)


@pytest.mark.parametrize("poisson", [True, False])
def test_a_target_epsilon_is_met(poisson):
    engine = PrivacyEngine()
    private = engine.make_private_with_epsilon(
        **arguments(target_epsilon=2.0, target_delta=1e-5, epochs=3, poisson_sampling=poisson)
    )
    for _ in range(3):
        run_epoch(*private)
    assert 1.98 <= engine.get_epsilon(1e-5) <= 2.0


def test_a_target_counts_what_was_spent():
    engine = PrivacyEngine()
    run_epoch(*engine.make_private(**arguments(noise_multiplier=3.0)))
    spent = engine.get_epsilon(1e-5)
    with pytest.raises(ValueError, match="already spent"):
        engine.make_private_with_epsilon(
            **arguments(target_epsilon=spent / 2, target_delta=1e-5, epochs=1)
        )
    target = arguments(target_epsilon=1.2 * spent, target_delta=1e-5, epochs=1)
    run_epoch(*engine.make_private_with_epsilon(**target))
    assert 1.19 * spent <= engine.get_epsilon(1e-5) <= 1.2 * spent


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 4),
        ({"criterion": None}, 3),
        ({"criterion": None, "grad_sample_mode": "ghost"}, 4),
        ({"grad_sample_mode": "hooks"}, 3),
    ],
)
def test_what_is_returned(options, count):
    assert len(PrivacyEngine().make_private(**arguments(noise_multiplier=1.0, **options))) == count


def test_where_the_key_comes_from():
    def train(torch_seed, generator_seed=None, **engine):
        generator = generator_seed and torch.Generator().manual_seed(generator_seed)
        given = arguments(noise_multiplier=1.0, noise_generator=generator)
        torch.manual_seed(torch_seed)
        return run_epoch(*PrivacyEngine(**engine).make_private(**given))["0.bias"].tolist()

    assert train(1) == train(1) != train(2)
    assert train(1, seed=5) == train(2, seed=5) != train(1, seed=6)
    assert train(1, 5) == train(2, 5) != train(1, 6)
    assert train(1, secure_mode=True) != train(1, secure_mode=True)
    with pytest.raises(ValueError, match="drop seed"):
        PrivacyEngine(secure_mode=True, seed=1)
    with pytest.raises(ValueError, match="only one of"):
        train(1, 5, secure_mode=True)


def distinct_shares():
    model = wrap(nn.Linear(1, 1), "ddp")
    loader = DataLoader(list(range(1000)), batch_size=500)
    return next(iter(privatise(model, loader, engine=PrivacyEngine(secure_mode=True))[3])).tolist()


def test_ranks_share_the_secure_key(pool):
    first, second = pool.run(2, distinct_shares)
    assert first == sorted(first + second)[::2]


@pytest.mark.filterwarnings("error")
def test_a_seeded_epsilon_says_so():
    assert PrivacyEngine(secure_mode=True).get_epsilon(1e-5) == 0
    with pytest.warns(UserWarning, match="seed stays secret"):
        PrivacyEngine(seed=1).get_epsilon(1e-5)


def test_the_results_can_be_made_private_again():
    engine, once = PrivacyEngine(seed=0), PrivacyEngine(seed=0)
    private = engine.make_private(**arguments(noise_multiplier=1.0))
    run_epoch(*private)
    given = dict(zip(("module", "optimizer", "criterion", "data_loader"), private, strict=True))
    actual = run_epoch(*engine.make_private(**given, noise_multiplier=1.0, max_grad_norm=1.0))
    private = once.make_private(**arguments(noise_multiplier=1.0))
    run_epoch(*private)
    torch.testing.assert_close(actual, run_epoch(*private))
    assert engine.get_epsilon(1e-5) == once.get_epsilon(1e-5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_private_model_is_an_ordinary_one(duplicate):
    model, x, y = models.mlp()
    twin = duplicate(privatise(model)[0])
    classify(twin, x, y).backward()
    assert all(parameter.grad is not None for parameter in twin.parameters())


SIDE_EFFECTS = """
import logging, sys
from fsdp_dp import *

assert not {"transformers", "peft", "accelerate", "opacus"} & set(sys.modules)
PrivacyEngine(secure_mode=True).get_epsilon(1e-5)
assert (logging.root.handlers, logging.root.level) == ([], logging.WARNING)
print("clean")
"""


def test_no_extras_are_loaded_and_logging_is_left_alone(tmp_path):
    assert "clean" in run([sys.executable, "-c", SIDE_EFFECTS], tmp_path)


def test_a_second_engine_takes_a_trained_model_only_with_its_account_or_once_it_is_plain():
    model, x, y = models.mlp()
    model, first, second = wrap(model, "single"), PrivacyEngine(seed=0), PrivacyEngine(seed=1)
    _, optimizer, criterion, _ = privatise(model, engine=first)
    classify(model, x.to(device()), y.to(device()), criterion).backward()
    optimizer.step()
    with pytest.raises(ValueError, match="another engine has trained this model for 1 steps"):
        privatise(model, engine=second)
    second.accountant.load_state_dict(first.accountant.state_dict())
    privatise(model, engine=second)
    privatise(model.to_standard_module())
