import copy

import pytest
import torch
from torch import nn, optim
from torch.utils.data import TensorDataset

from tests.support import models, reference
from tests.support.pool import device
from tests.support.training import classify, privatise, weights, wrap

KINDS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer)
    if kind not in (optim.Optimizer, optim.LBFGS)
]


def batch():
    return (t.to(device()) for t in models.mlp()[1:])


def steps_with(kind, strategy):
    """Return the weights after three private steps, and after the same steps by hand."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(8, 6, bias=False), nn.Tanh(), nn.Linear(6, 5, bias=False))
    model = wrap(copy.deepcopy(plain), strategy)
    x, y = batch()
    copies = 1 if strategy == "single" else 2
    model, optimizer, criterion, _ = privatise(
        model, batch_size=8 * copies, optimizer=kind(model.parameters(), lr=0.01)
    )
    by_hand = kind(plain.parameters(), lr=0.01)
    schedules = [optim.lr_scheduler.StepLR(o, 1, 0.5) for o in (optimizer, by_hand)]
    for _ in range(3):
        classify(model, x, y, criterion).backward()
        expected = reference.clipped_sum(reference.example_gradients(plain, classify, x, y), 1.0)
        for name, parameter in plain.named_parameters():
            gradient = expected[name].float() / 8
            parameter.grad = gradient.to_sparse(1) if kind is optim.SparseAdam else gradient
        for stepper in (optimizer, by_hand, *schedules):
            stepper.step()
    return weights(model), weights(plain)


@pytest.mark.parametrize("kind", KINDS)
def test_every_optimizer_with_a_scheduler(kind):
    tolerance = 1e-3 if kind.__name__ == "Muon" else 1e-5  # Muon works in bf16
    torch.testing.assert_close(*steps_with(kind, "single"), atol=tolerance, rtol=0)


WHOLE_ONLY = [optim.Adafactor, optim.Rprop, optim.SparseAdam]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in WHOLE_ONLY])
def test_optimizers_on_shards(pool, kind):
    tolerance = 1e-3 if kind.__name__ == "Muon" else 1e-5
    torch.testing.assert_close(*pool.run(2, steps_with, kind, "fsdp")[0], atol=tolerance, rtol=0)


def refused_on_shards(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__} cannot step sharded"):
        steps_with(kind, "fsdp")


@pytest.mark.parametrize("kind", WHOLE_ONLY)
def test_optimizers_that_need_whole_parameters(pool, kind):
    pool.run(2, refused_on_shards, kind)
    torch.testing.assert_close(*pool.run(2, steps_with, kind, "ddp")[0], atol=1e-5, rtol=0)


def test_lbfgs_is_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="LBFGS needs a closure"):
        privatise(model, optimizer=optim.LBFGS(model.parameters()))


def test_a_loss_scaler_is_refused():
    model, optimizer, criterion, _ = privatise(wrap(models.mlp()[0], "single"))
    scaler = torch.amp.GradScaler(device().type)
    scaler.scale(classify(model, *batch(), criterion)).backward()
    with pytest.raises(ValueError, match=r"use fsdp_dp\.GradScaler"):
        scaler.step(optimizer)


def test_a_parameter_added_later_is_refused():
    model, optimizer, criterion, _ = privatise(wrap(models.mlp()[0], "single"))
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    classify(model, *batch(), criterion).backward()
    with pytest.raises(ValueError, match=r"group 1 .* not the model's"):
        optimizer.step()


def test_only_step_writes_gradients_and_zero_grad_loses_nothing():
    model, x, y = models.mlp()
    expected = reference.clipped_sum(reference.example_gradients(model, classify, x, y), 1.0)
    model, optimizer, criterion, _ = privatise(wrap(model, "single"), batch_size=5)
    for part in (slice(3), slice(3, None)):
        classify(model, x[part].to(device()), y[part].to(device()), criterion).backward()
        assert all(parameter.grad is None for parameter in model.parameters())
        optimizer.zero_grad()
        model.zero_grad()
    optimizer.step()
    actual = {name: 5 * p.grad.cpu() for name, p in model.named_parameters()}
    reference.assert_matches(actual, expected, 1e-5)


def test_freezing_between_steps():
    model, optimizer, criterion, _ = privatise(wrap(models.mlp()[0], "single"), noise_multiplier=1)
    for trainable in (True, False, True):
        model[0].requires_grad_(trainable)
        before = model[0].weight.clone()
        classify(model, *batch(), criterion).backward()
        optimizer.step()
        assert torch.equal(model[0].weight, before) != trainable


def test_a_scheduler_from_before_and_a_loaded_state_stay_connected():
    model = wrap(models.mlp()[0], "single")
    original = optim.Adam(model.parameters(), lr=1.0)
    schedule = optim.lr_scheduler.ExponentialLR(original, 0.5)
    model, optimizer, criterion, _ = privatise(model, optimizer=original)
    optimizer.step(lambda: classify(model, *batch(), criterion).backward())
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    schedule.step()
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert optimizer.state[model[0].weight]["step"] == 1
    with pytest.raises(AttributeError, match="expected_batch_size is fixed"):
        optimizer.expected_batch_size = 1


def test_a_schedule_that_counts_micro_batches_is_refused():
    model, x, y = models.mlp()
    model, optimizer, criterion, loader = privatise(
        model, TensorDataset(x, y), batch_size=8, max_physical_batch_size=2
    )
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def epoch():
        for x, y in loader:
            classify(model, x, y, criterion).backward()
            optimizer.step()
            schedule.step()

    with pytest.raises(RuntimeError, match=r"if not optimizer\.accumulating"):
        epoch()
