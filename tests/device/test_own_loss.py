"""A model's own loss on the pretend device."""

import torch

from tests.support import own_losses
from tests.support.pool import device
from tests.support.pretend import waits
from tests.support.training import assert_exact, on_ranks, privatise, wrap


def weighted_terms(m, x, y):
    cases = "class weights", "masked mean", "a sum over the batch size", "parameters in the loss"
    total = sum(own_losses.SOUND[case](m, x, y) for case in cases)
    return total * torch.tensor(0.5, device="cpu")


def labelled():
    x, y = own_losses.batch()
    return x, y.clamp(min=0)


def test_the_update_matches_the_loop(pretend):
    model = own_losses.build(weighted_terms)
    assert_exact(model, *labelled(), run=on_ranks(pretend, 1), loss=own_losses.returned)


def waits_by_phase():
    model, optimizer, _, _ = privatise(wrap(own_losses.build(weighted_terms), "single"))
    x, y = (tensor.to(device()) for tensor in labelled())
    found = waits.of_a_step(lambda: model(x, y), optimizer.step)
    return {phase: [(wait.kind, wait.place) for wait in own] for phase, own in found.items()}


def test_a_planned_step_waits_neither_in_its_forward_nor_in_its_backward(pretend):
    (found,) = pretend.run(1, waits_by_phase)
    assert (found["forward"], found["backward"]) == ([], [])
