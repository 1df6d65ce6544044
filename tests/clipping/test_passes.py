"""Checkpoints keep their saving, and the bound does not rest on their recomputation."""

import functools
import gc
import math
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import (
    CheckpointFunction,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.memory import peak_bytes
from fsdp_dp import PrivacyEngine
from fsdp_dp.clipping.gradients.per_parameter import ExampleGradients
from fsdp_dp.optimizer import mechanism_behind
from tests.support import models, reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import (
    assert_exact,
    classify,
    on_ranks,
    private_sums,
    privatise,
    whole,
    wrap,
)


def chain(m, x):
    for block in m.blocks:
        x = block(x) if m.reentrant is None else checkpoint(block, x, use_reentrant=m.reentrant)
    return x


def peak(reentrant, strategy="single", private=True, **options):
    """Return the peak bytes of a step in which the kept records would dominate."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64)) for _ in range(16)]
    model = Composed(chain, blocks=nn.ModuleList(blocks), reentrant=reentrant)
    model = wrap(model, strategy)
    optimizer, criterion = torch.optim.SGD(model.parameters(), lr=0.0), None
    if private:
        model, optimizer, criterion, _ = privatise(model, optimizer=optimizer, **options)
    x = torch.randn(16, 40, 64, device=device(), requires_grad=True)

    def step():
        classify(model, x, x.argmax(2), criterion).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(), step()
    return peak_bytes(step)


@pytest.mark.parametrize(("reentrant", "clipping"), [(True, "flat"), (False, "per_layer")])
def test_checkpoints_keep_their_saving(reentrant, clipping):
    plain = peak(reentrant, private=False)
    assert peak(reentrant, clipping=clipping) < 1.5 * plain < peak(None) / 2


@pytest.mark.slow
def test_checkpoints_keep_their_saving_on_shards(pool):
    plain = pool.run(2, peak, False, "fsdp", private=False)[0]
    assert pool.run(2, peak, False, "fsdp")[0] < 1.5 * plain


def test_per_layer_clipping_frees_its_records_during_the_backward():
    assert peak(None, clipping="per_layer") < 1.25 * peak(None, private=False) < 0.7 * peak(None)


@pytest.mark.parametrize(("lora", "passes"), [(False, "two passes"), (True, "one pass")])
def test_small_adapters_need_no_second_pass(lora, passes, capsys):
    model, x, y = models.llama(length=16)
    model.gradient_checkpointing_enable()
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"]))
    engine = PrivacyEngine(seed=0)
    model, _, criterion, _ = privatise(wrap(model, "single"), engine=engine)
    classify(model, x.to(device()), y.to(device()), criterion).backward()
    engine.explain()
    assert f"flat clipping in {passes}" in capsys.readouterr().out


@pytest.mark.slow
def test_the_peak_grows_by_the_budget():
    least, budget = peak(False, clipping_memory=0), 8e6
    assert least + budget / 2 < peak(False, clipping_memory=budget) < least + budget


@pytest.mark.parametrize(
    ("strategy", "memory"),
    [("single", "0"), ("single", "150kB"), ("ddp", "40kB"), ("fsdp", "40kB"), ("fsdp", "inf")]
    + [pytest.param(s, m, marks=pytest.mark.slow) for s in ("fsdp", "hsdp") for m in (0, 70_000)],
)
def test_every_budget_gives_the_same_sum(pool, strategy, memory):
    model, x, y = models.llama(layers=3)
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()
    run = private_sums if strategy == "single" else on_ranks(pool, 4 if strategy == "hsdp" else 2)
    assert_exact(model, x, y, run=run, strategy=strategy, private={"clipping_memory": memory})


WIDTH, RECORD = 16, 2 * 2 * 16 * 4  # the bytes that a block of `tower` keeps of one example


def stem_blocks_head(m, x):
    return m.head(chain(m, m.stem(x) * m.outside[0]))


def tower(outside=1.0):
    torch.manual_seed(0)
    stem, head, *layers = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(10))
    blocks = [nn.Sequential(a, nn.Tanh(), b) for a, b in zip(layers[:4], layers[4:], strict=True)]
    parts = {"stem": stem, "blocks": nn.ModuleList(blocks), "head": head}
    return Composed(stem_blocks_head, **parts, reentrant=False, outside=[outside])


def examples(count):
    x = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(count))
    return x, x.argmax(1)


def products(**options):
    """Return how many layers' worth of products a planned step takes, norms and sums aside."""
    model, optimizer, criterion, _ = privatise(wrap(tower(), "single"), **options)
    x, y = (tensor.to(device()) for tensor in examples(4))
    for _ in range(3):
        with FlopCounterMode(display=False) as counter:
            classify(model, x, y, criterion).backward()
        optimizer.step()
    return counter.get_total_flops() // (2 * 4 * WIDTH**2)


def test_the_second_pass_covers_only_the_blocks_over_the_budget(monkeypatch):
    monkeypatch.setattr(ExampleGradients, "measure", measure_by_adding)
    once = 10 + 4 + 9  # the forward, each block's first layer again, and the backward
    assert products(clipping="per_block", clipping_memory=0) == once
    for kept in range(5):
        again = 3 * (4 - kept)  # a block's first layer, and the backward of both
        assert products(clipping_memory=4 * RECORD * kept) == once + again


def measure_by_adding(self, squares, grams):
    """Find the norms with no matrix product."""
    for factors in self._factors:
        squares.add_values(factors.left.mT * factors.right)


UNEVEN = [(2, 2), (2, 2), (2, 8), (4, 3), (0, 5), (1, 2), (8, 0)]  # each step's examples, by rank


def uneven_steps(strategy):
    model = wrap(tower(), strategy)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    options = {"optimizer": optimizer, "clipping_memory": 8 * RECORD, "max_grad_norm": 0.1}
    model, optimizer, criterion, _ = privatise(model, **options)
    found = []
    for sizes in UNEVEN:
        x, y = (t.split(sizes)[dist.get_rank()].to(device()) for t in examples(sum(sizes)))
        classify(model, x, y, criterion).backward()
        optimizer.step()
        sums = {name: 4 * whole(p.grad) for name, p in model.named_parameters()}
        found.append((sums, mechanism_behind(optimizer).clipper.passes))
    return found


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_shards_take_a_second_pass_if_any_needs_it(pool, strategy):
    for rank, found in enumerate(pool.run(2, uneven_steps, strategy)):
        for sizes, (sums, passes) in zip(UNEVEN, found, strict=True):
            gradients = reference.example_gradients(tower(), classify, *examples(sum(sizes)))
            reference.assert_matches(sums, reference.clipped_sum(gradients, 0.1), 1e-5)
            assert passes == 1 + ((max(sizes) if strategy == "fsdp" else sizes[rank]) > 2)


def test_a_tensor_from_outside_gets_its_gradient_once():
    found = []
    for memory in (math.inf, 8 * RECORD, 0):
        outside = torch.ones(WIDTH, device=device(), requires_grad=True)
        model, _, criterion, _ = privatise(wrap(tower(outside), "single"), clipping_memory=memory)
        classify(model, *(t.to(device()) for t in examples(4)), criterion).backward()
        found.append(outside.grad)
    torch.testing.assert_close(found[1:], found[:1] * 2)


def inputs_left(strategy):
    """Return how many of the blocks' inputs outlive a backward whose loss is kept."""
    options = {"clipping_memory": 8 * RECORD}
    model, optimizer, criterion, _ = privatise(wrap(tower(), strategy), **options)
    x, y = (tensor.to(device()) for tensor in examples(4))
    seen = weakref.WeakSet()
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _, args: seen.add(args[0].untyped_storage()))
    gc.disable()
    try:
        for _ in range(3):
            seen.clear()
            loss = classify(model, x, y, criterion)
            assert len(seen) == 4
            loss.backward()
            left = len(seen)
            optimizer.step()
        return left
    finally:
        gc.enable()


def test_a_second_pass_that_ends_early_frees_the_graph(pool):
    assert [inputs_left("single"), *pool.run(2, inputs_left, "fsdp")] == [0, 0, 0]


@pytest.mark.parametrize("memory", [-1, math.nan, "much", "2 GiBs", True])
def test_a_bad_budget_is_named(memory):
    with pytest.raises(ValueError, match="clipping_memory must be"):
        privatise(tower(), clipping_memory=memory)


def unrepeatable(m, x):
    def block(x):
        return m.a(F.dropout(x, 0.9))

    return checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)


def test_the_bound_holds_when_a_recomputation_differs():
    torch.manual_seed(0)
    model = Composed(unrepeatable, a=nn.Linear(32, 32))
    twice = {"private": {"clipping_memory": 0}}
    for _ in range(5):
        for update in private_sums(model, torch.randn(1, 32), torch.tensor([0]), 1e-3, **twice):
            assert 0 < reference.norm(update) <= 1.001e-3


def selectively(m, x):
    def block(x):
        return m.b(m.a(x).mul_(3).tanh())

    saved = [torch.ops.aten.addmm.default, torch.ops.aten.mm.default] if m.saves else []
    contexts = functools.partial(create_selective_checkpoint_contexts, saved, True)
    return checkpoint(block, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("memory", [0, "inf"])
def test_a_selective_checkpoint_is_exact(count, memory):
    torch.manual_seed(0)
    model = Composed(selectively, a=nn.Linear(WIDTH, WIDTH), b=nn.Linear(WIDTH, WIDTH), saves=False)
    x, y = examples(count)
    expected = reference.clipped_sum(reference.example_gradients(model, classify, x, y), 0.1)
    model.saves = True
    for update in private_sums(model, x, y, 0.1, private={"clipping_memory": memory}):
        reference.assert_matches(update, expected, 1e-5)


def with_a_saved_mask(m, x):
    def block(x):
        kept = torch.rand(x.shape, generator=m.generator, device=x.device) > 0.5
        return m.b(m.a(x).tanh() * kept).tanh()

    if not m.saves:
        return block(x)
    saved = [torch.ops.aten.rand.default, torch.ops.aten.rand.generator]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    preserves = m.generator is not None  # which covers only the default generators
    return checkpoint(
        block, x, use_reentrant=False, context_fn=contexts, preserve_rng_state=preserves
    )


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("memory", [0, "inf"])
def test_a_selective_checkpoint_keeps_the_random_numbers_that_it_saves(own_generator, memory):
    def sums(saves):
        torch.manual_seed(0)
        generator = torch.Generator(device()).manual_seed(0) if own_generator else None
        layers = {name: nn.Linear(WIDTH, WIDTH) for name in "ab"}
        model = Composed(with_a_saved_mask, **layers, generator=generator, saves=saves)
        return private_sums(lambda: model, *examples(4), 0.1, private={"clipping_memory": memory})

    for update, expected in zip(sums(saves=True), sums(saves=False), strict=True):
        reference.assert_matches(update, expected, 1e-5)


@torch.library.custom_op("fsdp_dp_tests::numpy_mask", mutates_args=())
def numpy_mask(like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.random.rand(*like.shape) > 0.5).to(like)


def with_a_custom_mask(m, x):
    def block(x):
        first, second = numpy_mask(x.detach()).mul_(2), numpy_mask(x.detach())
        return m.b(m.a(x * first).tanh() * second).tanh()

    if not m.saves:
        return block(x)
    saved = [torch.ops.fsdp_dp_tests.numpy_mask.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved, True)
    return checkpoint(block, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("memory", [0, "inf"])
def test_a_selective_checkpoint_keeps_what_a_custom_operation_drew_unseen(count, memory):
    def sums(saves):
        torch.manual_seed(0)
        np.random.seed(0)
        layers = {name: nn.Linear(WIDTH, WIDTH) for name in "ab"}
        model = Composed(with_a_custom_mask, **layers, saves=saves)
        return private_sums(model, *examples(count), 0.1, private={"clipping_memory": memory})

    for update, expected in zip(sums(saves=True), sums(saves=False), strict=True):
        reference.assert_matches(update, expected, 1e-5)


def test_reentrant_checkpoints_are_left_as_they_were():
    model = Composed(chain, blocks=nn.ModuleList([nn.Linear(4, 4)]), reentrant=True)
    private_sums(model, torch.randn(3, 4), torch.arange(3), 1.0)
    x = torch.ones(1, requires_grad=True)
    assert checkpoint(torch.sin, x, use_reentrant=True).grad_fn._forward_cls is CheckpointFunction
