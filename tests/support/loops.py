"""A tiny private model with its engine, for tests of what is charged."""

import pytest
import torch
from opacus.accountants import RDPAccountant
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from fsdp_dp import PrivacyEngine
from tests.support.pool import device
from tests.support.training import privatise, wrap


class Loop:
    def __init__(self, strategy="single", size=40, sampler=False, engine=None, **options):
        self.engine = PrivacyEngine(**{"seed": 0, "accountant": "rdp"} | (engine or {}))
        data = torch.randn(size, 2)
        loader = DataLoader(data, 12, sampler=DistributedSampler(data) if sampler else None)
        self.model, self.optimizer, _, self.loader = privatise(
            wrap(nn.Linear(2, 1), strategy),
            loader,
            engine=self.engine,
            **{"noise_multiplier": 1} | options,
        )

    def backward(self, x):
        self.model(x.to(device())).mean().backward()

    def train(self, batches):
        for x in batches:
            self.backward(x)
            self.optimizer.step()
        return self

    def forever(self):
        while True:
            yield from self.loader

    @property
    def epsilon(self):
        return self.engine.get_epsilon(1e-5)


def rdp(*history):
    """Return Opacus' ε for these (noise multiplier, rate, steps)."""
    accountant = RDPAccountant()
    accountant.history = list(history)
    return pytest.approx(accountant.get_epsilon(1e-5), rel=1e-6)
