"""One small private run, as a plain loop and as the frameworks' tests must repeat it."""

import contextlib
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from fsdp_dp import PrivacyEngine, language_model_loss
from tests.support import models
from tests.support.pool import device
from tests.support.training import weights, wrap

SEED, STEPS, RATE, SIGMA = 7, 5, 0.05, 0.7
BOUND = 4.5  # the median norm, so that a wrong scale of the loss shows
PER_DEVICE, PARTS = 2, 2  # on two ranks: draws of 8 from 24, so three steps an epoch


def build():
    return models.llama(layers=1)[0]


def records():
    """Return texts of unequal lengths, whose padding has no label."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(1, 41, (24, 8), generator=generator)
    padding = torch.arange(8) >= torch.randint(2, 9, (24, 1), generator=generator)
    pairs = zip(ids, ids.masked_fill(padding, -100), strict=True)
    return [{"input_ids": row, "labels": labels} for row, labels in pairs]


def with_people():
    """Return the records with the ids of 12 people, who have one to three each."""
    return [record | {"patient": f"p{n * n % 23}"} for n, record in enumerate(records())]


def loss_of(model, batch):
    return language_model_loss(model(input_ids=batch["input_ids"]).logits, batch["labels"]).mean()


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)


def optimizer_for(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE, momentum=0.9)


def outcome(model, engine):
    return weights(model), engine.get_epsilon(1e-5), len(engine.accountant)


def plain_loop(strategy, precision, build=build, **options):
    model, engine = wrap(build(), strategy, precision=precision), PrivacyEngine(seed=SEED)
    model, optimizer, loader = engine.make_private(
        module=model.train(),
        optimizer=optimizer_for(model),
        data_loader=DataLoader(records(), batch_size=2 * PER_DEVICE * PARTS),
        noise_multiplier=SIGMA,
        max_grad_norm=BOUND,
        steps=STEPS,
        **options,
    )
    scheduler = schedule(optimizer)
    for _, batch in zip(range(STEPS), (b for _ in range(STEPS) for b in loader), strict=False):
        loss_of(model, {key: value.to(device()) for key, value in batch.items()}).backward()
        optimizer.step()
        scheduler.step()
    return outcome(model, engine)


def assert_same(actual, expected, precision=None):
    tolerance = 1e-5 if precision is None else 1e-3
    torch.testing.assert_close(actual[0], expected[0], atol=tolerance, rtol=0)
    assert actual[1:] == expected[1:]


@contextlib.contextmanager
def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    settings = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    settings |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "OMP_NUM_THREADS": "1"}
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(os, "environ", os.environ | settings)  # the group exists, so none connects
        warnings.simplefilter("ignore")
        yield
