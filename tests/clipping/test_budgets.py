"""What a planned step may ask of the host. Counts carry over from a CPU to a GPU."""

import pytest
import torch
from torch import nn

from benchmarks import contenders
from benchmarks.counts import launches, python_calls
from benchmarks.workloads import HOST_BOUND
from fsdp_dp.clipping.backward.graph import Graph
from fsdp_dp.optimizer import mechanism_behind
from tests.support import reference, zoo
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import classify, privatise, wrap


def planned_step(build, name, strategy, bf16=False, **sizes):
    workload = HOST_BOUND[name].changed(**sizes)
    step = build(contenders.Setting(workload, strategy, torch.device("cpu"), bf16, foreach=True))
    for _ in range(4):
        step()
    return step


def launch_ratio(*case):
    builders = contenders.non_private, contenders.ours
    plain, private = (launches(planned_step(build, *case)).total() for build in builders)
    return private / plain


@pytest.mark.parametrize(
    ("name", "strategy", "bf16"),
    [
        *((name, "single", False) for name, own in HOST_BOUND.items() if not own.compiled),
        ("llama", "single", True),
        ("llama", "fsdp", False),
        ("lora", "fsdp", True),
    ],
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks' group is for the GPU")
def test_launches(pool, name, strategy, bf16):
    assert pool.run(1, launch_ratio, name, strategy, bf16)[0] <= 1.2


def calls_for_a_block(name, strategy):
    few, many = (
        python_calls(planned_step(contenders.ours, name, strategy, layers=n)) for n in (2, 6)
    )
    return (many - few) / 4


@pytest.mark.parametrize(
    ("name", "strategy", "budget"),
    [
        ("llama", "single", 280),
        ("llama", "fsdp", 360),
        ("lora", "fsdp", 500),
        ("bert", "single", 210),
    ],
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks' group is for the GPU")
def test_python_calls_for_one_more_block(pool, name, strategy, budget):
    assert pool.run(1, calls_for_a_block, name, strategy)[0] <= budget


def test_a_planned_step_walks_no_graph_though_its_shapes_change(monkeypatch):
    step = planned_step(contenders.ours, "ragged", "single", layers=2)
    monkeypatch.delattr(Graph, "walk")
    assert all(launches(step) for _ in range(6))


def checked_backwards(case):
    model = wrap(zoo.build(case), "fsdp")
    model, optimizer, criterion, _ = privatise(model)
    torch.manual_seed(0)
    for _ in range(5):
        x, y = torch.randn(zoo.N, zoo.N, zoo.N), torch.randint(zoo.N, (zoo.N, zoo.N))
        classify(model, x.to(device()), y.to(device()), criterion).backward()
        optimizer.step()
    return mechanism_behind(optimizer).clipper.planner.checks


def test_routes_are_followed_through_sharded_blocks(pool):
    assert pool.run(2, checked_backwards, "experts_in_a_list") == [3, 3]  # steps 1, 2 and 4


def leaks_on_request(m, x):
    x = m.b(m.a(x).tanh())
    return m.leaks(x, m.a.bias) if m.leaks else x


@pytest.mark.parametrize("operation", [zoo.Opaque.apply, torch.hypot], ids=["custom", "torch"])
def test_a_parameter_that_first_leaks_in_a_planned_step_is_exact(operation):
    torch.manual_seed(0)
    plain = Composed(leaks_on_request, a=nn.Linear(5, 5), b=nn.Linear(5, 5), leaks=False)
    x, y = torch.randn(4, 3, 5), torch.randint(5, (4, 3))
    model = wrap(plain, "single")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    model, optimizer, criterion, _ = privatise(model, optimizer=optimizer, max_grad_norm=0.1)

    def step():
        classify(model, x.to(device()), y.to(device()), criterion).backward()
        optimizer.step()

    step(), step(), step()
    model.leaks = operation
    with pytest.warns(UserWarning, match="No fast rule .* a.bias"):
        step()
    expected = reference.clipped_sum(reference.example_gradients(model, classify, x, y), 0.1)
    actual = {name: 4 * p.grad.cpu() for name, p in model.named_parameters()}
    reference.assert_matches(actual, expected, 1e-5)
