"""Checkpoints keep their saving, and the bound does not rest on their recomputation."""

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from benchmarks.memory import peak_bytes
from fsdp_dp import PrivacyEngine
from tests.support import models, reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import classify, private_sums, privatise, wrap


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


def unrepeatable(m, x):
    def block(x):
        return m.a(F.dropout(x, 0.9))

    return checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)


def test_the_bound_holds_when_a_recomputation_differs():
    torch.manual_seed(0)
    model = Composed(unrepeatable, a=nn.Linear(32, 32))
    for _ in range(5):
        for update in private_sums(model, torch.randn(1, 32), torch.tensor([0]), 1e-3):
            assert 0 < reference.norm(update) <= 1.001e-3


def test_reentrant_checkpoints_are_left_as_they_were():
    model = Composed(chain, blocks=nn.ModuleList([nn.Linear(4, 4)]), reentrant=True)
    private_sums(model, torch.randn(3, 4), torch.arange(3), 1.0)
    x = torch.ones(1, requires_grad=True)
    assert checkpoint(torch.sin, x, use_reentrant=True).grad_fn._forward_cls is CheckpointFunction
