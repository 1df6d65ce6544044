"""`torch.compile` inside a private model is exact, and around it is refused."""

import functools

import pytest
import torch
from torch import nn

from fsdp_dp import UnsupportedModelError
from tests.support import models, reference
from tests.support.pool import device
from tests.support.steps import UNSOUND, Run, table
from tests.support.training import classify, private_sums, privatise


def never_asked(graph, inputs):
    raise AssertionError("a graph was compiled")


def compiled_llama(way):
    model = models.llama()[0]
    blocks = model.model.layers
    if way == "checkpointed":
        model.gradient_checkpointing_enable()
    for number, block in enumerate(blocks):
        if way == "wrapped":
            blocks[number] = torch.compile(block, backend=never_asked)
        elif way == "forward":
            block.forward = torch.compile(block.forward, backend=never_asked)
        else:
            block.compile(backend=never_asked, fullgraph=True)
    return torch.compile(model, backend=never_asked) if way == "whole" else model


@pytest.mark.filterwarnings("ignore:torch.compile has no effect")
@pytest.mark.parametrize(
    ("way", "strategy"),
    [
        ("in place", "fsdp"),
        ("checkpointed", "fsdp"),
        ("wrapped", "fsdp"),
        ("forward", "ddp"),
        ("whole", "ddp"),
    ],
)
def test_compiled_blocks_are_exact(pool, way, strategy):
    model, x, y = models.llama()
    gradients = reference.example_gradients(model, classify, x, y)
    bound = reference.median_norm(gradients)
    build = functools.partial(compiled_llama, way)
    for actual in pool.run(2, private_sums, build, x, y, bound, strategy)[0]:
        actual = {name.replace("_orig_mod.", ""): value for name, value in actual.items()}
        reference.assert_matches(actual, reference.clipped_sum(gradients, bound), 1e-5)


def test_the_user_is_told_and_compiling_goes_on_elsewhere():
    graphs = []
    block = torch.compile(nn.Linear(4, 4), backend=lambda graph, _: graphs.append(graph) or graph)
    with pytest.warns(UserWarning, match="torch.compile has no effect"):
        model, _, criterion, _ = privatise(nn.Sequential(block).to(device()))
    x = torch.ones(4, 4, device=device())
    classify(model, x, x.argmax(1), criterion).backward()
    with pytest.raises(RuntimeError, match="shapes"):
        model(x[:, :3])
    assert not graphs
    torch.compile(lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert graphs


def test_compiling_the_private_call_is_refused():
    model = nn.Sequential(nn.Linear(4, 4))
    model.compile(backend="eager")
    with pytest.raises(UnsupportedModelError, match=r"torch\.compile is around"):
        privatise(model)
    model = privatise(nn.Sequential(nn.Linear(4, 4)))[0]
    for call in (model, lambda x: model(x)):
        with pytest.raises(UnsupportedModelError, match=r"torch\.compile is around"):
            torch.compile(call, backend="eager")(torch.ones(4, 4))
    with pytest.raises(UnsupportedModelError, match=r"torch\.compile is around"):
        torch.compile(lambda y: y.sum().backward(), backend="eager")(model(torch.ones(4, 4)))
    with torch.no_grad():
        compiled = torch.compile(model.eval(), backend="eager")
        assert torch.equal(compiled(torch.ones(4, 4)), model(torch.ones(4, 4)))
    with pytest.raises(UnsupportedModelError, match="loss mixes"):  # the loop is still followed
        Run(table()).train(UNSOUND["rmse"][0])
