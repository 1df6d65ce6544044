"""The moving average of the weights."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from fsdp_dp import WeightAverage
from tests.support.pool import device
from tests.support.runs import Run
from tests.support.training import privatise, weights

DECAY = 0.8


def trained(model):
    names = dict(model.named_parameters())
    return {name: value for name, value in weights(model).items() if name in names}


def train(strategy, last, load=None, save=None):
    run, history = Run(strategy, max_physical_batch_size=2), []
    average = WeightAverage(run.optimizer, DECAY)
    if load:
        run.load(load)
    run.train_to(last, lambda: history.append(trained(run.model)))
    if save:
        run.save(save)
    with average.applied():
        found = trained(run.model)
    torch.testing.assert_close(trained(run.model), history[-1], atol=0, rtol=0)
    average.copy_to_model()
    torch.testing.assert_close(trained(run.model), found, atol=0, rtol=0)
    return found, history


def test_it_is_the_weighted_mean_of_the_steps_and_resumes_in_another_layout(pool, tmp_path):
    found, history = pool.run(2, train, "fsdp", 6)[0]
    shares = [DECAY**age for age in reversed(range(6))]
    expected = {
        name: sum(share * own[name] for share, own in zip(shares, history, strict=True))
        / sum(shares)
        for name in found
    }
    torch.testing.assert_close(found, expected)
    pool.run(2, train, "fsdp", 3, save=tmp_path)
    torch.testing.assert_close(pool.run(1, train, "single", 6, load=tmp_path)[0][0], expected)


def outputs(sharded):
    """Evaluate the weights and their average after each step."""
    torch.manual_seed(0)
    model, found = torch.nn.Linear(2, 2).to(device()), []
    model = fully_shard(model) if sharded else model
    plain = torch.optim.SGD(model.parameters(), lr=1.0)
    average, data = WeightAverage(plain, DECAY), torch.randn(16, 2)
    _, optimizer, loader = privatise(model, data, optimizer=plain, criterion=None)
    for x in loader:
        model(x.to(device())).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            found.append(model(data.to(device())))
            with average.applied():
                found.append(model(data.to(device())))
    return torch.stack(found).cpu()


def test_weights_that_an_evaluation_left_gathered_are_not_used_again(pool):
    torch.testing.assert_close(pool.run(2, outputs, True)[0], pool.run(1, outputs, False)[0])


def test_an_optimizer_has_one_average():
    WeightAverage(optimizer := torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1), 0.9)
    with pytest.raises(ValueError, match="already has a WeightAverage"):
        WeightAverage(optimizer, 0.99)


def test_half_precision_weights_are_averaged_in_fp32_and_no_step_is_undone():
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    average = WeightAverage(optimizer := torch.optim.SGD([weight], lr=1), 0.9999)
    for step in range(1000):
        weight.grad = torch.full_like(weight, -0.25 * (step == 500))
        optimizer.step()
    with average.applied():
        assert weight.item() == 1.125
        with pytest.raises(RuntimeError, match="would be undone"):
            optimizer.step()
