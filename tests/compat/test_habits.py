"""What scripts written for Opacus do around the loop."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from opacus.accountants import RDPAccountant
from opacus.data_loader import DPDataLoader
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, TensorDataset

import fsdp_dp
from fsdp_dp import ModuleValidator, PrivacyEngine, UnsupportedModelError
from tests.support.pool import device
from tests.support.training import privatise, weights, wrap

DATA = TensorDataset(torch.linspace(-1, 1, 120).view(20, 6).sin(), torch.arange(20) % 3)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def epoch(model, optimizer, criterion, loader):
    for x, y in loader:
        criterion(model(x.to(device())), y.to(device())).backward()
        optimizer.step()
    return weights(model)


def test_opacus_loader_stands_for_its_rate():
    engines = PrivacyEngine(seed=0), PrivacyEngine(seed=0)
    loaders = DPDataLoader(DATA, sample_rate=0.05), DataLoader(DATA, 1)
    actual, expected = (
        epoch(*privatise(wrap(mlp(), "single"), loader, engine=engine, noise_multiplier=1.0))
        for loader, engine in zip(loaders, engines, strict=True)
    )
    torch.testing.assert_close(actual, expected)
    assert engines[0].accountant.history == ((1.0, 0.05, 20),)


def through_torchs_state_dict(strategy):
    def private():
        model, engine = wrap(mlp(), strategy), PrivacyEngine(seed=0)
        optimizer = torch.optim.AdamW(model.parameters())
        return engine, privatise(
            model, DATA, engine=engine, optimizer=optimizer, noise_multiplier=1
        )

    (first, saved), (second, loaded) = private(), private()
    before = weights(loaded[0])
    get_state_dict(*loaded[:2])
    assert len(second.accountant) == 0
    torch.testing.assert_close(weights(loaded[0]), before, atol=0, rtol=0)
    epoch(*saved)
    state, optimizer_state = copy.deepcopy(get_state_dict(*saved[:2]))
    set_state_dict(*loaded[:2], model_state_dict=state, optim_state_dict=optimizer_state)
    torch.testing.assert_close(epoch(*loaded), epoch(*saved))
    assert len(second.accountant) == len(first.accountant) == 10


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_torchs_state_dict_takes_a_fresh_optimizer_and_carries_the_account(pool, strategy):
    pool.run(2, through_torchs_state_dict, strategy)


def test_a_pickled_account_goes_on_in_the_next_round():
    def one_round(engine):
        return epoch(*privatise(wrap(mlp(), "single"), DATA, engine=engine, noise_multiplier=1.0))

    first, second = PrivacyEngine(seed=0), PrivacyEngine(seed=0)
    one_round(first)
    second.accountant = pickle.loads(pickle.dumps(first.accountant))
    torch.testing.assert_close(one_round(second), one_round(first))
    assert second.accountant.history == ((1.0, 0.2, 10),)
    with pytest.raises(AttributeError, match="load_state_dict"):
        second.accountant.history = []


def test_an_accountant_that_is_assigned_in_every_round_counts_them_all():
    kept, results = PrivacyEngine(seed=0).accountant, []
    for _ in range(2):
        engine = PrivacyEngine(seed=0)
        engine.accountant = kept
        model = wrap(mlp(), "single")
        results.append(epoch(*privatise(model, DATA, engine=engine, noise_multiplier=1.0)))
    assert kept.history == engine.accountant.history == ((1.0, 0.2, 10),)
    assert not results[0]["0.weight"].equal(results[1]["0.weight"])
    with pytest.raises(TypeError, match="load_state_dict"):
        engine.accountant = RDPAccountant()


def test_the_schedulers_are_exported():
    _, optimizer, *_ = privatise(mlp(), DATA, noise_multiplier=1.0)
    fsdp_dp.ExponentialNoise(optimizer, gamma=0.5).step()
    assert optimizer.noise_multiplier == 0.5


def test_a_proximal_term_is_refused_with_a_way_that_works():
    model, optimizer, criterion, loader = privatise(mlp(), DATA, max_grad_norm=1e-9)
    x, y = next(iter(loader))
    with pytest.raises(UnsupportedModelError, match="register_step_pre_hook"):
        (criterion(model(x), y) + model[0].weight.square().sum()).backward()

    def pull_to_one(*_):
        for parameter in model.parameters():
            parameter.grad += parameter.detach() - 1

    model, optimizer, criterion, loader = privatise(mlp(), DATA, max_grad_norm=1e-9)
    optimizer.register_step_pre_hook(pull_to_one)
    criterion(model((batch := next(iter(loader)))[0]), batch[1]).backward()
    optimizer.step()
    torch.testing.assert_close(model[0].weight.detach(), torch.ones(8, 6))


class WithScale(nn.Module):
    def __init__(self, expands):
        super().__init__()
        self.layers, self.scale, self.expands = mlp(), nn.Parameter(torch.ones(3)), expands

    def forward(self, x):
        return self.layers(x), self.scale.expand(len(x), 3) if self.expands else self.scale


def scaled_step(model, rows):
    model, optimizer, _, loader = privatise(model, TensorDataset(*DATA[:rows]), batch_size=rows)
    x, y = next(iter(loader))
    F.cross_entropy(torch.mul(*model(x)), y).backward()
    optimizer.step()
    return model.scale.detach()


def test_a_model_that_returns_a_parameter_is_refused_with_a_way_that_works():
    # With 3 rows, its shape passes for an entry of each example.
    for rows, message in (3, "mixes examples"), (4, r"p\.expand\(len\(x\)"):
        with pytest.raises(UnsupportedModelError, match=message):
            scaled_step(WithScale(expands=False), rows)
    model, expected = WithScale(expands=True), torch.ones(3)
    for x, y in zip(*DATA[:4], strict=True):
        loss = F.cross_entropy(torch.mul(*model(x[None])), y[None])
        own = torch.autograd.grad(loss, list(model.parameters()))
        expected -= own[0] / torch.cat([g.flatten() for g in own]).norm().clamp(min=1) / 4
    torch.testing.assert_close(scaled_step(model, 4), expected)


@pytest.mark.parametrize("width", [2, 6, 32, 64, 512])
def test_a_fixed_mlp_still_sees_its_input(width):
    torch.manual_seed(0)
    model = ModuleValidator.fix(nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width)))
    jacobian = torch.autograd.functional.jacobian(model, torch.randn(1, 6)).view(width, 6)
    assert torch.linalg.matrix_rank(jacobian, atol=1e-2) == min(width, 6)


class NormWithActivation(nn.BatchNorm2d):
    def __init__(self, factor):
        super().__init__(8)
        self.act, self.factor = nn.ReLU(), factor

    def forward(self, x):
        return self.act(super().forward(x)) * self.factor


def test_what_a_batch_norm_does_afterwards_stays_or_is_refused():
    x = torch.randn(2, 8, 3, 3)
    torch.testing.assert_close(
        ModuleValidator.fix(NormWithActivation(1))(x), F.group_norm(x, 8).relu()
    )
    with pytest.raises(UnsupportedModelError, match="does more than a batch norm"):
        ModuleValidator.fix(NormWithActivation(2))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated")
@pytest.mark.parametrize("export", [torch.jit.script, torch.fx.symbolic_trace])
@pytest.mark.parametrize("shape", [(2, 4), (2, 32), (2, 32, 5)])
def test_a_fixed_model_can_be_scripted_and_traced(export, shape):
    norms = (nn.BatchNorm1d(shape[1], affine=affine) for affine in (True, False))
    model, x = ModuleValidator.fix(nn.Sequential(*norms)), torch.randn(shape)
    torch.testing.assert_close(export(model)(x), model(x))


def test_opacus_sampler_over_a_part_of_the_data_is_refused():
    sampler = UniformWithReplacementSampler(num_samples=10, sample_rate=0.5)
    with pytest.raises(ValueError, match="10 of the data set's 20"):
        privatise(mlp(), DataLoader(DATA, batch_sampler=sampler))
