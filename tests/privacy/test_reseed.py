import random

import numpy as np
import pytest
import torch
from torch import nn

from fsdp_dp import PrivacyEngine
from tests.support.pool import device
from tests.support.training import privatise, wrap


def draws_after_set_up(options):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(42)
    privatise(wrap(nn.Linear(2, 2), "ddp"), engine=PrivacyEngine(**options))
    return torch.rand(4, device=device()).tolist(), np.random.rand(), random.random()


def test_in_secure_mode_a_known_seed_does_not_give_the_masks(pool):
    first, second = (pool.run(2, draws_after_set_up, {"secure_mode": True}) for _ in range(2))
    assert all(a != b for a, b in zip(first[0], second[0], strict=True))
    assert first[0][0] != first[1][0]
    assert first[0][1:] == first[1][1:]


@pytest.mark.parametrize("options", [{}, {"seed": 1}])
def test_otherwise_the_seed_holds(pool, options):
    assert pool.run(2, draws_after_set_up, options) == pool.run(2, draws_after_set_up, options)
