"""The check for mixing disturbs nothing, and stops after two steps."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fsdp_dp import PrivacyEngine
from tests.support import models, zoo
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import classify, padded, privatise, wrap
from tests.support.zoo import N


def noisy(m, x):
    m.calls += 1
    jitter = torch.rand(N, generator=m.generator).to(x) + random.random() + np.random.rand()
    return F.dropout(m.a(x + torch.randn_like(x)), 0.5) * jitter


def draws(private):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    generator = torch.Generator().manual_seed(0)
    model = wrap(Composed(noisy, a=zoo.linear(), calls=0, generator=generator), "single")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    if private:
        optimizer = privatise(model, optimizer=optimizer)[1]
    outputs = []
    for _ in range(3):
        outputs.append(model(torch.randn(N, N, device=device())))
        outputs[-1].mean().backward()
        optimizer.step()
    return outputs, model.calls


def test_no_generator_and_no_attribute_is_disturbed():
    torch.testing.assert_close(draws(private=True), draws(private=False), rtol=0, atol=0)


def test_no_budget_is_spent():
    model, x, y = models.mlp()
    engine = PrivacyEngine(seed=0)
    model, _, criterion, _ = privatise(wrap(model, "single"), engine=engine, noise_multiplier=1.0)
    classify(model, x.to(device()), y.to(device()), criterion).backward()
    assert engine.get_epsilon(1e-5) == 0


def passes_in_later_steps(model, batches, loss=classify):
    """Return how often each planned step ran the model's forward, and its backward."""
    counts = []

    def count(_, __, output):
        counts[-1][0] += 1
        tensor = getattr(output, "logits", output)
        tensor.register_hook(lambda _: counts[-1].__setitem__(1, counts[-1][1] + 1))

    model = wrap(model, "single")
    model.register_forward_hook(count)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, criterion, _ = privatise(model, optimizer=optimizer)
    for x, y in batches:
        counts.append([0, 0])
        loss(model, x.to(device()), y.to(device()), criterion).backward()
        optimizer.step()
    assert min(counts[1]) > 1
    return counts[2:3] + counts[4:]  # the fourth is checked again


@pytest.mark.parametrize("experts", ["grouped_mm", "eager"])
def test_routed_tokens_cost_no_further_pass(experts):
    model = models.mixtral(experts, experts=16)[0]
    batches = [models.tokens(*shape) for shape in [*[(8, 8)] * 4, (3, 5), (2, 11)]]
    assert passes_in_later_steps(model, batches, padded) == [[1, 1]] * 3


@pytest.mark.parametrize("case", ["experts_in_a_list", "a_token_of_each_example", "plain_rnn"])
def test_other_batches_cost_no_further_pass(case):
    model = zoo.build(case)
    batches = [(torch.randn(n, N, N), torch.randint(N, (n, N))) for n in (8, 8, 3, 8, 9, 2)]
    assert passes_in_later_steps(model, batches) == [[1, 1]] * 3


def test_other_lengths_cost_a_recurrent_layer_no_further_pass():
    model = Composed(lambda m, x: m.rnn(x)[0][:, -2], rnn=nn.GRU(N, N, batch_first=True))
    batches = [(torch.randn(4, n, N), torch.arange(4)) for n in (5, 5, 3, 5, 9, 4)]
    assert passes_in_later_steps(model, batches) == [[1, 1]] * 3


def test_dropout_inside_experts_is_not_taken_for_mixing():
    model = zoo.build("experts_in_a_list")
    for expert in model[0].experts:
        expert.append(nn.Dropout())
    batches = [(torch.randn(N, N, N), torch.randint(N, (N, N)))] * 3
    assert passes_in_later_steps(model, batches) == [[1, 1]]
