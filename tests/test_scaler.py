"""Loss scaling, by `GradScaler` and by the precision setting."""

import inspect
import logging
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fsdp_dp import GradScaler, PrivacyEngine
from fsdp_dp.precision.loss_scale import LossScale
from tests.support import models, reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import classify, privatise, weights, whole, wrap


def faint(model, x, y, criterion=None):
    return 1e-8 * classify(lambda x: model(x).float(), x, y, criterion)


def faint_update(strategy, way, bound):
    model, x, y = models.mlp()
    factor = 2.0**34 if way == "setting" else 1
    setting = {"dtype": "fp16", "loss_scaling_factor": factor}
    options = {"precision": setting} if strategy == "single" else {}
    model = wrap(model, strategy, precision=setting)
    model, optimizer, criterion, _ = privatise(model, batch_size=8, max_grad_norm=bound, **options)
    scaler = GradScaler(init_scale=2.0**34, enabled=way == "scaler")
    share = slice(None) if strategy == "single" else slice(torch.distributed.get_rank(), None, 2)
    scaler.scale(faint(model, x[share].to(device()), y[share].to(device()), criterion)).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    return {name: 8 * whole(p.grad) for name, p in model.named_parameters()}


@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp"])
def test_gradients_that_underflow_get_the_fp32_update_with_scaling(pool, strategy):
    model, x, y = models.mlp()
    gradients = reference.example_gradients(model, faint, x, y)
    bound = reference.median_norm(gradients)

    def run(way):
        args = (strategy, way, bound)
        return faint_update(*args) if strategy == "single" else pool.run(2, faint_update, *args)[0]

    assert reference.norm(run("none")) == 0
    for way in ("scaler", "setting"):
        reference.assert_matches(run(way), reference.clipped_sum(gradients, bound), 3e-3)


def train(way, strategy="single", sigma=0.5, steps=24, size=None, **setting):
    """Return the scale of each step of a run that starts far too high, its weights and its ε."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 3))
    data = TensorDataset(torch.randn(64, 4), torch.randint(3, (64,)))
    own = {"initial_loss_scale": 2.0**28, "steps_per_increase": 100}
    setting = (
        {"dtype": "fp16"} | (own if way == "setting" else {"loss_scaling_factor": 1}) | setting
    )
    model, engine = wrap(model, strategy, precision=setting), PrivacyEngine(seed=3)
    model, optimizer, criterion, loader = privatise(
        model,
        DataLoader(data, batch_size=32),
        engine=engine,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        noise_multiplier=sigma,
        max_physical_batch_size=size,
        precision=setting if strategy == "single" else None,
    )
    scaler, scales = GradScaler("cpu", 2.0**28, growth_interval=100, enabled=way == "scaler"), []
    for x, y in (batch for _ in range(steps // 2) for batch in loader):
        before = weights(model)
        scaler.scale(classify(model, x.to(device()), y.to(device()), criterion)).backward()
        scaler.step(optimizer)
        scaler.update()
        if not optimizer.accumulating:
            scales.append(scaler.get_scale() * optimizer.loss_scale)
            assert not sigma or not torch.equal(weights(model)["1.bias"], before["1.bias"])
    return scales, weights(model), engine.get_epsilon(1e-5)


def test_the_scale_comes_down_with_no_step_skipped_and_at_no_cost_in_epsilon():
    scales, final, epsilon = train("scaler")
    assert scales[:4] == [2.0**27, 2.0**26, 2.0**25, 2.0**24]
    assert 2.0**18 <= scales[-1] == scales[-5] <= 2.0**22
    assert all(tensor.isfinite().all() for tensor in final.values())
    assert epsilon == train("neither")[2]
    assert train("setting")[0] == scales


@pytest.mark.parametrize("way", [pytest.param("scaler", marks=pytest.mark.slow), "setting"])
def test_the_layout_does_not_change_the_scale(pool, way):
    expected = train(way)
    for strategy, size in [("ddp", None), ("fsdp", 5)]:
        for scales, final, _ in pool.run(2, train, way, strategy, size=size):
            assert scales == expected[0]
            torch.testing.assert_close(final, expected[1], atol=1e-4, rtol=0)


def test_limits_growth_and_logging(caplog):
    assert min(train("setting", min_loss_scale=2.0**26)[0]) == 2.0**26
    options = {"initial_loss_scale": 2, "max_loss_scale": 8, "steps_per_increase": 2}
    with caplog.at_level(logging.WARNING):
        scales = train("setting", sigma=0, steps=8, log_loss_scale=True, **options)[0]
    assert scales == [2, 4, 4, 8, 8, 8, 8, 8]
    assert caplog.messages[1:3] == ["step 2: loss scale 2", "step 3: loss scale 4"]


@pytest.mark.parametrize("clipping", ["flat", pytest.param("adaptive", marks=pytest.mark.slow)])
def test_counts_and_gradient_are_one_mechanism_with_the_planned_noise(monkeypatch, clipping):
    counts = []
    monkeypatch.setattr(LossScale, "observe", lambda _, count, std: counts.append(count))
    model = wrap(Composed(lambda m, x: 0 * m.a(x), a=nn.Linear(32, 32)), "single")
    options = {"unclipped_num_std": 1.25} if clipping == "adaptive" else {}
    model, optimizer, _, _ = privatise(
        model, noise_multiplier=2.0, loss_reduction="sum", clipping=clipping, **options
    )
    scaler, noise = GradScaler(), []
    for _ in range(1500):
        bound = optimizer.max_grad_norm
        scaler.scale(model(torch.ones(1, 32, device=device())).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        noise.append(model.a.weight.grad / bound)
    sigmas = [float(torch.stack(noise).std()), float(torch.tensor(counts).std())]
    sigmas += [2.5] * len(options)
    assert sum(sigma**-2 for sigma in sigmas) ** -0.5 == pytest.approx(2.0, rel=0.008)
    assert sigmas[0] > 2.1


def test_noise_alone_lets_the_scale_grow():
    torch.manual_seed(0)
    scale = LossScale(value=1.0, interval=200)
    for count in (5 * torch.randn(8000)).tolist():
        scale.observe(count, 5.0)
    assert math.log2(scale.value) >= 30  # of the 40 doublings that there was time for


def test_the_constructor_is_torchs():
    ours, theirs = (inspect.signature(k).parameters for k in (GradScaler, torch.amp.GradScaler))
    assert [(n, p.default) for n, p in ours.items()] == [(n, p.default) for n, p in theirs.items()]


def test_state_is_saved_and_its_absence_noticed():
    scaler = GradScaler()
    scaler.load_state_dict(torch.amp.GradScaler("cpu", 8.0, growth_interval=7).state_dict())
    other = GradScaler()
    other.load_state_dict(scaler.state_dict())
    assert (other.get_scale(), other.state_dict()["growth_interval"]) == (8, 7)
    with pytest.warns(UserWarning, match="holds no loss scale"):
        other.load_state_dict({})
    with pytest.raises(ValueError, match="format version 2"):
        other.load_state_dict(scaler.state_dict() | {"version": 2})

    def optimizer(**setting):
        return privatise(wrap(models.mlp()[0], "single"), precision=setting)[1]

    fresh = optimizer(dtype="fp16")
    fresh.load_state_dict(optimizer(dtype="fp16", initial_loss_scale=4).state_dict())
    assert fresh.loss_scale == 4
    optimizer().load_state_dict(fresh.state_dict())
    with pytest.warns(UserWarning, match="holds no loss scale"):
        fresh.load_state_dict(optimizer().state_dict())


def test_bf16_switches_the_scaler_off():
    model, x, y = models.mlp()
    model, _, criterion, _ = privatise(wrap(model, "single"), precision="bf16")
    scaler, loss = GradScaler(), classify(model, x.to(device()), y.to(device()), criterion)
    with pytest.warns(UserWarning, match="uses no loss scaler"):
        assert scaler.scale(loss) is loss
    assert not scaler.is_enabled()


def test_misuse():
    with pytest.raises(TypeError, match="that make_private returned"):
        GradScaler().step(torch.optim.SGD(nn.Linear(1, 1).parameters()))
    for name, value in [("init_scale", 0), ("growth_factor", 1), ("backoff_factor", 1)]:
        with pytest.raises(ValueError, match=name):
            GradScaler(**{name: value})


def test_records_that_no_scale_can_save_do_not_lower_it():
    model, x, y = models.mlp()
    x[:3] = torch.nan
    setting = {"dtype": "fp16", "initial_loss_scale": 64}
    model, optimizer, criterion, _ = privatise(wrap(model, "single"), precision=setting)
    classify(model, x.to(device()), y.to(device()), criterion).backward()
    with pytest.warns(UserWarning, match="not finite"):
        optimizer.step()
    assert optimizer.loss_scale == 64


def test_a_second_make_private_keeps_the_scale():
    model, x, y = models.mlp()
    setting = {"dtype": "fp16", "initial_loss_scale": 2**30}
    model, engine = wrap(model, "single"), PrivacyEngine(seed=0)
    model, optimizer, criterion, _ = privatise(model, engine=engine, precision=setting)
    classify(model, x.to(device()), y.to(device()), criterion).backward()
    optimizer.step()
    assert privatise(model, engine=engine)[1].loss_scale == 2**29
