"""Opacus' scripts, and Opacus' own engine, on two ranks."""

import warnings

import opacus
import pytest
import torch
import torch.nn.functional as F
from opacus.schedulers import ExponentialNoise, StepGradClip
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from fsdp_dp import BatchMemoryManager, PrivacyEngine
from tests.support import models
from tests.support.pool import device
from tests.support.training import weights, wrap


def text():
    def forward(m, ids):
        hidden = m.table(ids)
        for block in m.blocks:
            hidden = hidden + block(hidden)
        return m.head(hidden.mean(1))

    torch.manual_seed(0)
    blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh()) for _ in "ab")
    model = models.Composed(forward, table=nn.Embedding(11, 8), blocks=blocks, head=nn.Linear(8, 5))
    return model, torch.randint(11, (8, 6)), torch.randint(5, (8,))


def images():
    model, x, y = models.convnet()
    model[0][2].inplace = False  # which Opacus' hooks do not allow
    return model, x, y


def change(model, build):
    pairs = zip(weights(model).values(), weights(build()[0]).values(), strict=True)
    return torch.cat([(after - before).flatten() for after, before in pairs])


def assert_near(actual, expected, half):
    assert (actual - expected).norm() < (2e-2 if half else 1e-5) * expected.norm()


def scheduled_script(strategy, half, clipping, limit=2):
    (model, x, y), engine, sharded = text(), PrivacyEngine(), strategy == "fsdp"
    model = wrap(model, "fsdp" if sharded else "single", half)
    model = DistributedDataParallel(model) if strategy == "stock DDP" else model
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        data_loader=DataLoader(TensorDataset(x, y), batch_size=6),
        noise_multiplier=0.05,
        max_grad_norm=2.0,
        noise_generator=torch.Generator().manual_seed(5),
        clipping=clipping,
        precision="bf16" if half and not sharded else None,
    )
    schedulers = [ExponentialNoise(optimizer, gamma=0.9)]
    if clipping != "adaptive":
        schedulers.append(StepGradClip(optimizer, step_size=1, gamma=0.8))
    for _ in range(2):
        with BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=limit, optimizer=optimizer
        ) as batches:
            for x, y in batches:
                optimizer.zero_grad()
                F.cross_entropy(model(x.to(device())), y.to(device())).backward()
                optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    return change(model, text), engine.accountant.history


@pytest.mark.parametrize(("half", "clipping"), [(False, "adaptive"), (True, "per_layer")])
@pytest.mark.parametrize("strategy", ["stock DDP", "fsdp"])
def test_a_script_with_schedulers_gives_the_result_of_one_process(pool, strategy, half, clipping):
    expected, history = scheduled_script("single", False, clipping, limit=8)
    assert [sigma for sigma, _, _ in history] == pytest.approx([0.05, 0.045])
    for actual, charged in pool.run(2, scheduled_script, strategy, half, clipping):
        assert_near(actual, expected, half)
        assert charged == history


def ghost_script(engine, build, half):
    model, x, y = build()
    model, data = wrap(model, "fsdp", half, high_precision_layers="norms"), TensorDataset(x, y)
    with warnings.catch_warnings(action="ignore"):
        model, optimizer, criterion, loader = engine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
            criterion=nn.CrossEntropyLoss(),
            data_loader=DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False)),
            noise_multiplier=0.0,
            max_grad_norm=0.3,
            poisson_sampling=False,
            grad_sample_mode="ghost_fsdp",
        )
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x.to(device())), y.to(device())).backward()
            optimizer.step()
    return change(model, build)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("build", [text, images])
def test_our_wrapper_trains_alike_under_opacus_engine(pool, build, half):
    engines = opacus.PrivacyEngine, PrivacyEngine
    assert_near(*(pool.run(2, ghost_script, engine, build, half)[0] for engine in engines), half)
