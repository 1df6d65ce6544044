import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from fsdp_dp.precision.dtypes import full_precision_products
from tests.support import models, reference
from tests.support.pool import device
from tests.support.training import classify, privatise, whole, wrap

FP32, BF16 = torch.float32, torch.bfloat16


class Spy(nn.Module):
    """Notes the dtypes that a layer's own forward sees."""

    def forward(self, x):
        output = super().forward(x)
        self.seen = (x.dtype, self.weight.dtype, output.dtype)
        return output


class SpyLayerNorm(Spy, nn.LayerNorm):
    pass


class SpyLinear(Spy, nn.Linear):
    pass


def dtypes(strategy, pure=False, **options):
    block = nn.Sequential(SpyLinear(4, 4), SpyLayerNorm(4), SpyLinear(4, 4))
    model = nn.Sequential(block, SpyLayerNorm(4)).to(BF16 if pure else FP32)
    model = wrap(model, strategy, bf16=True, **options)
    with torch.autocast(device().type, BF16, enabled=strategy == "ddp" and not pure):
        output = model(torch.randn(3, 4, device=device()).to(BF16 if pure else FP32))
    return [layer.seen for layer in block], output.dtype


@pytest.mark.parametrize("name", ["high_precision_layers", "opacus_high_precision_layers"])
def test_fsdp_computes_chosen_layers_in_fp32(pool, name):
    seen, output = pool.run(2, dtypes, "fsdp", **{name: (nn.LayerNorm,)})[0]
    assert seen == [(BF16,) * 3, (FP32,) * 3, (BF16,) * 3]
    assert output == BF16


def test_fsdp_computes_other_layers_in_bf16(pool):
    assert pool.run(2, dtypes, "fsdp")[0] == ([(BF16,) * 3] * 3, BF16)


def test_ddp_normalises_in_fp32_under_autocast(pool):
    seen, output = pool.run(2, dtypes, "ddp")[0]
    assert seen == [(FP32, FP32, BF16), (FP32,) * 3, (FP32, FP32, BF16)]
    assert output == FP32


def test_ddp_takes_high_precision_layers(pool):
    seen, output = pool.run(2, dtypes, "ddp", high_precision_layers=["0.0", nn.LayerNorm])[0]
    assert seen == [(FP32,) * 3, (FP32,) * 3, (BF16, FP32, BF16)]
    assert output == BF16


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_high_precision_layers_in_a_bf16_model(pool, strategy):
    seen, output = pool.run(2, dtypes, strategy, True, high_precision_layers=nn.LayerNorm)[0]
    assert seen == [(BF16,) * 3, (FP32,) * 3, (BF16,) * 3]
    assert output == BF16


def under_autocast(model, x, y, bound, inside):
    model, optimizer, criterion, _ = privatise(
        wrap(model, "ddp"), batch_size=8, max_grad_norm=bound
    )
    x, y = (t[dist.get_rank() :: 2].to(device()) for t in (x, y))
    with torch.autocast(device().type, BF16):
        logits = model(x).logits
        with torch.autocast(device().type, BF16, enabled="loss" in inside):
            loss = criterion(logits.flatten(0, 1), y.flatten())
        with torch.autocast(device().type, BF16, enabled="backward" in inside):
            loss.backward()
            optimizer.step()
    assert (logits.dtype, loss.dtype) == (BF16, FP32)
    return {name: 8 * whole(p.grad) for name, p in model.named_parameters()}


def test_loss_and_backward_may_sit_inside_or_outside_autocast(pool):
    model, x, y = models.gpt2()
    gradients = reference.example_gradients(model, classify, x, y)
    bound = reference.median_norm(gradients)
    results = [
        pool.run(2, under_autocast, model, x, y, bound, inside)[0]
        for inside in ((), ("loss",), ("loss", "backward"))
    ]
    for result in results:
        reference.assert_matches(result, reference.clipped_sum(gradients, bound), 2e-2)
        reference.assert_matches(result, results[0], 1e-5)


def without_an_engine():
    model, x, y = models.mlp()
    expected = copy.deepcopy(model)
    classify(expected, x, y).backward()
    model = wrap(model, "fsdp", bf16=True, high_precision_layers=nn.LayerNorm)
    classify(model, x.to(device()), y.to(device())).backward()
    assert all(isinstance(p.grad, DTensor) for p in model.parameters())
    reference.assert_matches(
        {name: whole(p.grad) for name, p in model.named_parameters()},
        {name: p.grad for name, p in expected.named_parameters()},
        2e-2,
    )


def test_a_wrapped_model_also_trains_without_privacy(pool):
    pool.run(2, without_an_engine)


def test_norms_ignore_the_matmul_precision_and_restore_it():
    torch.set_float32_matmul_precision("medium")
    try:
        with full_precision_products():
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
            a = torch.randn(256, 256, device=device())
            assert (a @ a - a.double() @ a.double()).abs().max() < 1e-3
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
