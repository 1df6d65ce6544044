"""Each strategy against the one-example loop."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from tests.support import models, reference
from tests.support.pool import device
from tests.support.training import assert_exact, classify, on_ranks, privatise, whole, wrap

MODELS = [models.mlp, models.convnet, models.gpt2, models.llama]


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("build", MODELS)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
def test_update_matches_the_loop(pool, world, build, strategy, bf16):
    assert_exact(
        *build(),
        run=on_ranks(pool, world),
        tolerance=2e-2 if bf16 else 1e-5,
        strategy=strategy,
        bf16=bf16,
        high_precision_layers=(nn.LayerNorm, nn.GroupNorm),
    )


@pytest.mark.parametrize("examples", [1, 3])
def test_ranks_with_no_or_one_example(pool, examples):
    model, x, y = models.gpt2()
    assert_exact(model, x[:examples], y[:examples], run=on_ranks(pool, 2), strategy="fsdp")


def test_checkpointed_blocks_with_high_precision_norms(pool):
    model, x, y = models.gpt2()
    model.config.use_cache = False
    for block in model.transformer.h:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    options = {"strategy": "fsdp", "bf16": True, "high_precision_layers": nn.LayerNorm}
    assert_exact(model, x, y, run=on_ranks(pool, 2), tolerance=2e-2, **options)


def with_latents(m, x):
    return m.a(m.latents.expand(len(x), -1, -1)).sum(1) * x


def test_a_layer_whose_input_is_a_parameter(pool):
    torch.manual_seed(0)
    block = models.Composed(with_latents, a=nn.Linear(32, 32), latents=torch.randn(1, 2, 32))
    model = nn.Sequential(nn.Linear(8, 32), block)
    assert_exact(model, *models.mlp()[1:], run=on_ranks(pool, 2), strategy="fsdp")


def two_heads(m, x):
    return [head(x) for head in m.heads]


def one_example_for_two_heads():
    heads = nn.ModuleList(nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    model, optimizer, criterion, _ = privatise(
        wrap(models.Composed(two_heads, heads=heads), "fsdp"),
        criterion=lambda target, outputs: (outputs[0] + outputs[1] - target).sum(1),
    )
    x = torch.ones(1 - torch.distributed.get_rank(), 2, device=device())
    criterion(x, model(x)).backward()
    optimizer.step()
    return torch.cat([whole(p.grad).flatten() for p in model.parameters()])


def test_an_empty_rank_runs_the_backward_of_every_output(pool):
    for gradient in pool.run(2, one_example_for_two_heads):
        torch.testing.assert_close(gradient, torch.full((12,), 12**-0.5 / 4))


def sharded_by_hand(model, x, y, bound):
    mesh = init_device_mesh(device().type, (2,))
    model.to(device())
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh, ignored_params=set(model[2].parameters()))
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)  # not all are DTensors
    model, optimizer, criterion, _ = privatise(
        model, batch_size=8, optimizer=optimizer, max_grad_norm=bound
    )
    share = slice(mesh.get_rank(), None, 2)
    classify(model, x[share].to(device()), y[share].to(device()), criterion).backward()
    optimizer.step()
    return {name: 8 * whole(p.grad) for name, p in model.named_parameters()}


def test_model_sharded_by_the_user(pool):
    model, x, y = models.mlp()
    gradients = reference.example_gradients(model, classify, x, y)
    bound = reference.median_norm(gradients)
    for actual in pool.run(2, sharded_by_hand, model, x, y, bound):
        reference.assert_matches(actual, reference.clipped_sum(gradients, bound), 1e-5)


def test_the_comparison_can_fail():
    model, x, y = models.mlp()
    gradients = reference.example_gradients(model, classify, x, y)
    bound = reference.median_norm(gradients)
    exact = reference.clipped_sum(gradients, bound)
    with pytest.raises(AssertionError):
        reference.assert_matches(reference.clipped_sum(gradients, bound * 1.001), exact, 1e-5)
    with pytest.raises(AssertionError):
        reference.assert_matches({n: g * torch.nan for n, g in exact.items()}, exact, 1e-5)
