import datetime
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.data import TensorDataset

from fsdp_dp import DPDDP, FSDP2Wrapper, UnsupportedModelError, torch_compat
from fsdp_dp.parallel import ranks
from fsdp_dp.parallel.blocks import find_blocks, self_contained
from tests.support import models
from tests.support.pool import TIMEOUT, device
from tests.support.training import classify, privatise, weights, wrap


def wrap_unequal_models(strategy):
    model = models.gpt2()[0]
    model.register_buffer("flags", torch.full((3,), dist.get_rank() == 0))
    torch.manual_seed(dist.get_rank())
    before = weights(models.shaken(model))
    names, randomness = [name for name, _ in model.named_parameters()], torch.get_rng_state()
    assert wrap(model, strategy, bf16=True, high_precision_layers=nn.LayerNorm) is model
    assert [name for name, _ in model.named_parameters()] == names
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(torch.get_rng_state(), randomness)
    assert all(isinstance(p, DTensor) == (strategy != "ddp") for p in model.parameters())
    return before, weights(model)


@pytest.mark.parametrize(("world", "strategy"), [(2, "ddp"), (2, "fsdp"), (4, "hsdp")])
def test_wrapping_is_in_place_and_takes_rank_zeros_weights(pool, world, strategy):
    results = pool.run(world, wrap_unequal_models, strategy)
    assert not torch.equal(results[0][0]["lm_head.weight"], results[1][0]["lm_head.weight"])
    for _, after in results:
        assert list(after) == list(results[0][0])
        torch.testing.assert_close(after, results[0][0], rtol=0, atol=0)


def sharded_modules(**options):
    model = wrap(models.llama()[0], "fsdp", **options)
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (None, ["model.layers.0", "model.layers.1"]),
        ("model.layers.*.mlp", ["model.layers.0.mlp", "model.layers.1.mlp"]),
        ([nn.Embedding, "model.layers.1"], ["model.layers.1"]),  # the embedding is tied
        ((), []),
    ],
)
def test_blocks(pool, blocks, expected):
    assert pool.run(2, sharded_modules, blocks=blocks)[0] == ["", *expected]


def test_blocks_that_share_a_parameter_stay_together():
    first, second, third = (nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in range(3))
    second[0].weight = first[0].weight
    model = nn.Sequential(nn.Sequential(first, second), third, third, nn.Linear(2, 2))
    assert self_contained(list(find_blocks(model)), model) == [third]


def refuse_misuse():
    def build():
        return models.gpt2()[0].to(device())

    with pytest.raises(ValueError, match=r"'transformer\.layers\.\*', which matches no module"):
        FSDP2Wrapper(build(), blocks="transformer.layers.*")
    with pytest.raises(ValueError, match=r"name 'transformer\.h\.\*'"):
        FSDP2Wrapper(build(), blocks="transformer.h")
    with pytest.raises(ValueError, match=r"lm_head\.weight is tied"):
        wrap(build(), "fsdp", bf16=True, high_precision_layers=nn.Embedding)
    with pytest.raises(TypeError, match="MixedPrecisionPolicy"):
        FSDP2Wrapper(build(), mp_policy=torch.bfloat16)
    with pytest.raises(TypeError, match="high_precision_layer"):
        FSDP2Wrapper(build(), high_precision_layer=nn.LayerNorm)
    with pytest.raises(ValueError, match="already sharded or replicated"):
        FSDP2Wrapper(DPDDP(build()))
    with pytest.raises(UnsupportedModelError, match="DPDDP"):
        privatise(nn.parallel.DistributedDataParallel(build(), static_graph=True))

    model = build()
    stale = torch.optim.SGD(model.parameters(), lr=1.0)
    with pytest.raises(ValueError, match=r"stale.*build the optimizer after FSDP2Wrapper"):
        privatise(FSDP2Wrapper(model), optimizer=stale)

    stack = nn.ModuleList([nn.Sequential(nn.Linear(2, 2))])
    model = privatise(wrap(models.Composed(lambda m, x: m.stack[0][0](x), stack=stack), "fsdp"))[0]
    with pytest.raises(UnsupportedModelError, match=r"stack\.0\.0\.weight .*blocks="):
        model(torch.ones(2, 2, device=device()))

    rank = dist.get_rank()
    with pytest.raises(ValueError, match="ranks disagree about the model's"):
        DPDDP(nn.Linear(2, 2 + rank).to(device()))
    with pytest.raises(ValueError, match="ranks disagree about noise_multiplier;"):
        privatise(DPDDP(build()), noise_multiplier=1.0 + rank)
    with pytest.raises(ValueError, match="ranks disagree about sample_rate, data_size"):
        privatise(DPDDP(build()), TensorDataset(torch.zeros(10 + rank)))


def test_misuse_is_refused(pool):
    pool.run(2, refuse_misuse)


@pytest.mark.parametrize("wrapper", [DPDDP, FSDP2Wrapper])
def test_wrappers_need_a_process_group(wrapper):
    with pytest.raises(RuntimeError, match="torchrun"):
        wrapper(nn.Linear(2, 2))


def train_after_a_baseline():
    model, x, y = models.mlp()
    model.insert(1, nn.BatchNorm1d(8).requires_grad_(False).eval())
    model = wrap(model, "fsdp", bf16=True, mesh=init_device_mesh(device().type, (1, 2)))
    x, y = x.to(device()), y.to(device())
    with torch.no_grad():
        before = classify(model, x, y).item()
    model, optimizer, criterion, _ = privatise(model, batch_size=16)
    classify(model, x, y, criterion).backward()
    optimizer.step()
    return before, classify(model, x, y).item()


def test_a_baseline_before_the_optimizer_with_frozen_batch_norm_on_an_unnamed_mesh(pool):
    before, after = pool.run(2, train_after_a_baseline)[0]
    assert after < before


def evaluate_at_odd_times(strategy):
    model, x, y = models.mlp()
    model, x, y = (
        wrap(model, strategy, True, high_precision_layers=nn.LayerNorm),
        *(t.to(device()) for t in (x, y)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    model(x)  # leaves FSDP2's root gathered
    model, optimizer, criterion, _ = privatise(model, optimizer=optimizer)
    classify(model, x, y, criterion).backward()
    before = model(x).detach()
    optimizer.step()
    with torch.no_grad():
        after = model(x)
    return before.float().cpu(), after.float().cpu()


def test_a_forward_without_a_backward_leaves_no_stale_weights(pool):
    before, after = pool.run(2, evaluate_at_odd_times, "fsdp")[0]
    expected = pool.run(2, evaluate_at_odd_times, "ddp")[0][1]
    assert (after - before).abs().max() > 0.5
    torch.testing.assert_close(after, expected, atol=0.1, rtol=0)


def timeouts_of_a_mesh():
    mesh = init_device_mesh(device().type, (1, 2))
    chosen = mesh.get_group(0)  # the other dimension may be the default group itself
    default = init_device_mesh(device().type, (2, 1))
    torch_compat.set_timeout(chosen, datetime.timedelta(seconds=77))
    for each in (mesh, default):
        FSDP2Wrapper(nn.Linear(2, 2), mesh=each)
    return [torch_compat.timeout_of(group).seconds for group in (chosen, *default.get_all_groups())]


def test_a_meshs_groups_get_the_default_groups_timeout_unless_they_have_their_own(pool):
    assert pool.run(2, timeouts_of_a_mesh) == [[77, TIMEOUT, TIMEOUT]] * 2


def exit_hooks_after_wrapping():
    hooks = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks.atexit, "register", lambda function, *_: hooks.append(function))
        ranks._pause_at_exit.cache_clear()
        for _ in range(2):
            DPDDP(nn.Linear(2, 2).to(device()))
    return hooks.count(time.sleep)


def test_the_exit_waits_once_for_gloos_threads(pool):
    assert pool.run(2, exit_hooks_after_wrapping) == [1, 1]
