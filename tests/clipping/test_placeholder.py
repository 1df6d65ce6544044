import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import privatise, wrap


def last_state(m, x, lengths):
    return m.rnn(pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False))[1][0]


def stepper():
    model = wrap(Composed(last_state, rnn=nn.GRU(2, 2)), "single")
    model, optimizer, _, _ = privatise(model)

    def step(examples, length):
        x = torch.randn(examples, length, 2, device=device())
        model(x, torch.full((examples,), length, device=device())).sum().backward()
        optimizer.step()
        return any(parameter.grad.any() for parameter in model.parameters())

    return step


def test_a_model_that_cannot_run_on_zeros_gets_an_earlier_example_that_adds_nothing():
    step = stepper()
    assert [step(*shape) for shape in [(3, 5), (0, 5), (0, 2), (0, 9)]] == [True] + [False] * 3


def test_a_failure_on_the_placeholder_says_so():
    with pytest.raises(RuntimeError, match="ran on a placeholder"):
        stepper()(0, 5)
