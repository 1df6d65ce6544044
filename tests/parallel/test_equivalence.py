"""The layout does not change the result."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from fsdp_dp import PrivacyEngine
from tests.support import models
from tests.support.pool import device
from tests.support.training import privatise, weights, wrap


def one_noisy_step(strategy, bf16):
    torch.manual_seed(42)
    model = nn.Sequential(
        nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 5), nn.LayerNorm(5), nn.Linear(5, 5)
    )
    nn.init.zeros_(model[0].weight)
    data = TensorDataset(torch.randn(64, 10), torch.randn(64, 5))
    before = weights(model)
    options = {"high_precision_layers": (nn.LayerNorm,)} if strategy == "fsdp" and bf16 else {}
    model, optimizer, criterion, loader = privatise(
        wrap(model, strategy, bf16, **options),
        DataLoader(data, batch_size=32, sampler=DistributedSampler(data)),
        engine=PrivacyEngine(),
        noise_multiplier=5.0,
        poisson_sampling=False,
        grad_sample_mode="ghost" if strategy == "ddp" else "ghost_fsdp",
    )
    for x, y in loader:
        with torch.autocast(device().type, torch.bfloat16, enabled=bf16 and strategy == "ddp"):
            output = model(x.to(device()))
            loss = criterion(output, y.to(device()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return before, weights(model), output.dtype


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
def test_ddp_equals_fsdp(pool, bf16):
    runs = pool.run(2, one_noisy_step, "ddp", bf16) + pool.run(2, one_noisy_step, "fsdp", bf16)
    for before, after, dtype in runs:
        assert dtype == (torch.bfloat16 if bf16 else torch.float32)
        assert all((after[name] - before[name]).abs().max() > 1e-2 for name in before)
        torch.testing.assert_close(after, runs[0][1], atol=1e-5, rtol=1e-3)


def twenty_steps(strategy, max_physical_batch_size=None, seed=2):
    """No dimension divides by 2 or 3, one layer has one output, and some draws are empty."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(13, 7),
        nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.LayerNorm(11)),
        nn.Sequential(nn.Linear(11, 5), nn.Tanh()),
        nn.Linear(5, 1),
    )
    data = TensorDataset(torch.randint(13, (25, 3)), torch.randn(25, 3, 1))
    model = wrap(models.shaken(model), strategy)
    engine = PrivacyEngine(seed=seed)
    model, optimizer, criterion, loader = privatise(
        model,
        DataLoader(data, batch_size=3, shuffle=True),
        engine=engine,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
        criterion=nn.MSELoss(),
        noise_multiplier=1.0,
        max_physical_batch_size=max_physical_batch_size,
    )
    sizes = [0]
    while True:
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x.to(device())), y.to(device())).backward()
            optimizer.step()
            sizes[-1] += len(x)
            if not optimizer.accumulating:
                if len(sizes) == 20:
                    return weights(model), engine.get_epsilon(1e-5), sizes
                sizes.append(0)


@functools.cache
def on_one_process():
    return twenty_steps("single")


@pytest.mark.parametrize(
    ("world", "strategy", "max_physical_batch_size"),
    [
        (1, "single", 2),
        (1, "ddp", None),
        (1, "fsdp", None),
        (2, "ddp", None),
        (2, "ddp", 1),
        (2, "fsdp", None),
        (2, "fsdp", 1),
        (3, "ddp", None),
        (3, "fsdp", None),
        (4, "hsdp", None),
        (4, "hsdp", 1),
    ],
)
def test_twenty_steps_give_the_same_weights(pool, world, strategy, max_physical_batch_size):
    expected, epsilon, sizes = on_one_process()
    assert min(sizes) == 0
    assert max(sizes) > 4
    results = pool.run(world, twenty_steps, strategy, max_physical_batch_size)
    assert [sum(shares) for shares in zip(*(r[2] for r in results), strict=True)] == sizes
    for actual, actual_epsilon, _ in results:
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)
        assert actual_epsilon == epsilon


def test_another_seed_gives_other_weights():
    other, expected = twenty_steps("single", seed=8)[0], on_one_process()[0]
    assert all((other[name] - expected[name]).abs().max() > 1e-2 for name in expected)
