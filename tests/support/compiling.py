"""Trains long enough that what is compiled runs compiled."""

import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist

from fsdp_dp.optimizer import mechanism_behind
from fsdp_dp.parallel.blocks import find_blocks
from fsdp_dp.precision.dtypes import widen
from tests.support import reference
from tests.support.pool import device
from tests.support.training import classify, own_copy, privatise, whole, wrap

# Inductor takes half a minute a graph. This back end differs from it only in the kernels.
BACKEND = "aot_eager"
STEPS = 5  # two eager ones, one in which the graphs are learnt, and two that run them


class Step(NamedTuple):
    sums: dict
    compiled_calls: int


def compiled_calls(optimizer):
    return mechanism_behind(optimizer).hooks.recorder.regions.calls.count


def compile_blocks(model, backend=BACKEND, **options):
    for block in find_blocks(model):
        block.compile(backend=backend, **options)
    return model


def train(
    build,
    x,
    y,
    bound,
    strategy="single",
    *,
    before=compile_blocks,
    after=None,
    sizes=None,
    bf16=False,
    loss=classify,
    **private,
):
    """Return each `Step` on the first `sizes` examples, and the warnings about compiling.

    `before` and `after` get the model before it is wrapped, and when it is private.
    """
    torch.compiler.reset()
    model = own_copy(build)
    model = wrap(before(model) if before else model, strategy, bf16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    model, optimizer, criterion, _ = privatise(
        model, batch_size=len(x), optimizer=optimizer, max_grad_norm=bound, **private
    )
    called = after(model) if after else model
    ranks = (0, 1) if strategy == "single" else (dist.get_rank(), dist.get_world_size())
    steps = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in sizes or [len(x)] * STEPS:
            share, count = slice(ranks[0], size, ranks[1]), compiled_calls(optimizer)
            with torch.autocast(device().type, torch.bfloat16, bf16 and strategy != "fsdp"):
                value = loss(called, x[share].to(device()), y[share].to(device()), criterion)
            value.backward()
            optimizer.step()
            sums = {
                name.replace("_orig_mod.", ""): widen(whole(p.grad)) * len(x)
                for name, p in model.named_parameters()
                if p.grad is not None
            }
            steps.append(Step(sums, compiled_calls(optimizer) - count))
    return steps, [str(w.message) for w in caught if "torch.compile has" in str(w.message)]


def assert_exact(build, x, y, *, on=None, tolerance=1e-5, loss=classify, **options):
    """Compare every step with the one-example loop. Return the last's calls, and the warnings."""
    gradients = reference.example_gradients(own_copy(build), loss, x, y)
    bound = reference.median_norm(gradients)
    given = build, x, y, bound
    if on is None:
        ranks = [train(*given, loss=loss, **options)]
    else:
        ranks = on.run(2, train, *given, loss=loss, **options)
    for steps, _ in ranks:
        for step, size in zip(steps, options.get("sizes") or [len(x)] * STEPS, strict=True):
            expected = reference.clipped_sum(gradients[:size], bound)
            reference.assert_matches(step.sums, expected, tolerance)
    steps, said = ranks[0]
    return steps[-1].compiled_calls, said
