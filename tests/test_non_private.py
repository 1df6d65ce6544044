"""A private model that is ordinary for a while."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from fsdp_dp import GradScaler, PrivacyEngine, UnsupportedModelError
from fsdp_dp.optimizer import mechanism_behind
from tests.support import models, reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import classify, privatise, weights, whole, wrap


def through_blocks(m, x):
    return m.head(checkpoint(m.blocks, x, use_reentrant=False))


def network():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh()) for _ in range(2))
    return models.shaken(
        Composed(through_blocks, blocks=nn.Sequential(*blocks), head=nn.Linear(8, 5))
    )


def batches():
    """Return a private batch and a public one."""
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(16, 8, generator=generator), torch.randint(5, (16,), generator=generator)
    return (x[:8], y[:8]), (x[8:], y[8:])


def share(batch):
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return [tensor[rank::world].to(device()) for tensor in batch]


def set_up(strategy="single", model=None, **options):
    model, engine = model or network(), PrivacyEngine(seed=0)
    if strategy == "stock":
        model = DistributedDataParallel(model.to(device()))
    else:
        model = wrap(model, strategy)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    return engine, *privatise(
        model, engine=engine, optimizer=optimizer, **{"batch_size": 8} | options
    )


def alternate(strategy):
    engine, model, optimizer, criterion, _ = set_up(strategy, max_grad_norm=0.5)
    private, public = map(share, batches())
    plain = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(4):
        with engine.non_private():
            for _ in range(2):
                (classify(model, *public) / 2).backward()
            (plain if step % 2 else optimizer).step()
        classify(model, *private, criterion).backward()
        optimizer.step()
    inner = model.module if strategy == "stock" else model
    return weights(inner), mechanism_behind(optimizer).ledger.account.steps


def alternate_by_hand():
    model, (private, public) = network().double(), batches()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(4):
        optimizer.zero_grad()
        classify(model, public[0].double(), public[1]).backward()
        optimizer.step()
        total = reference.clipped_sum(reference.example_gradients(model, classify, *private), 0.5)
        for name, parameter in model.named_parameters():
            parameter.grad = total[name] / 8
        optimizer.step()
    return weights(model)


@pytest.mark.parametrize("strategy", ["single", "ddp", "stock", "fsdp"])
def test_public_steps_between_private_ones(pool, strategy):
    runs = [alternate(strategy)] if strategy == "single" else pool.run(2, alternate, strategy)
    for found, charged in runs:
        reference.assert_matches(found, alternate_by_hand(), 1e-5)
        assert charged == 4


def plain_gradients_in_bf16():
    engine = PrivacyEngine(seed=0)
    model = wrap(network(), "fsdp", bf16=True, high_precision_layers="norms")
    model, *_ = privatise(model, engine=engine)
    with engine.non_private():
        classify(model, *share(batches()[1])).backward()
    return {name: whole(p.grad) for name, p in model.named_parameters()}


def test_high_precision_layers_are_averaged_too(pool):
    plain = network().double()
    x, y = batches()[1]
    classify(plain, x.double(), y).backward()
    for found in pool.run(2, plain_gradients_in_bf16):
        reference.assert_matches(found, {n: p.grad for n, p in plain.named_parameters()}, 5e-2)


def one_branch(m, x):
    return (m.b if dist.get_rank() else m.a)(m.norm(x))


def ranks_that_differ():
    torch.manual_seed(0)
    layers = {name: nn.Linear(8, 5) for name in ("a", "b", "unused")}
    model = Composed(one_branch, norm=nn.BatchNorm1d(8).eval().requires_grad_(False), **layers)
    engine, model, optimizer, *_ = set_up("ddp", model)
    with engine.non_private():
        model.norm.train().requires_grad_()
        classify(model, *share(batches()[1])).backward()
        optimizer.step()
    assert model.unused.weight.grad is None
    return weights(model)


def test_replicas_stay_equal_with_batch_norm_and_branches(pool):
    first, second = pool.run(2, ranks_that_differ)
    assert first["norm.running_mean"].any()
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_waiting_sum_is_kept_and_takes_in_no_plain_gradient():
    private, public = map(share, batches())
    gradients = reference.example_gradients(network(), classify, *private)
    engine, model, optimizer, criterion, _ = set_up()
    classify(model, *private, criterion).backward()
    with engine.non_private():
        classify(model, *public).backward()
        with pytest.raises(RuntimeError, match="waiting for its step"):
            optimizer.step()
        optimizer.original_optimizer.step()
    optimizer.step()
    found = {name: 8 * p.grad.cpu() for name, p in model.named_parameters()}
    reference.assert_matches(found, reference.clipped_sum(gradients, 1.0), 1e-5)


def test_the_middle_of_a_draw_is_refused():
    data = TensorDataset(*batches()[0])
    engine, model, optimizer, criterion, loader = set_up(data=data, max_physical_batch_size=4)

    def assert_refused():
        with pytest.raises(RuntimeError, match="middle of a draw"), engine.non_private():
            pass

    for batch in loader:
        classify(model, *share(batch), criterion).backward()
        assert_refused()
        optimizer.step()
        if optimizer.accumulating:
            assert_refused()
    with engine.non_private():
        assert mechanism_behind(optimizer).ledger.account.steps == 1


def is_private(model):
    model.zero_grad()
    return type(model(share(batches()[1])[0]).grad_fn).__name__ != "AddmmBackward0"


@pytest.mark.parametrize("wrap_model", [True, False])
def test_opacus_switches_and_nesting(wrap_model):
    model = network()
    engine, switch, *_ = set_up(model=model, wrap_model=wrap_model)
    switch.disable_hooks()
    with engine.non_private():
        assert not is_private(model)
    assert not is_private(model)
    switch.enable_hooks()
    assert is_private(model)
    with pytest.raises(ZeroDivisionError), engine.non_private():
        _ = 1 / is_private(model)
    assert is_private(model)
    if wrap_model:
        copy.deepcopy(model).disable_hooks()
        assert is_private(model)
    assert not hasattr(switch.to_standard_module(), "disable_hooks")


def test_every_model_of_the_engine_and_no_other():
    engine, first, *_ = set_up()
    second, other = privatise(wrap(network(), "single"), engine=engine)[0], set_up()[1]
    with engine.non_private():
        assert list(map(is_private, (first, second, other))) == [False, False, True]


def test_a_forward_and_its_backward_on_different_sides():
    engine, model, *_ = set_up()
    batch = share(batches()[1])
    loss = classify(model, *batch)
    with engine.non_private():
        with pytest.raises(RuntimeError, match="both inside, or both outside"):
            loss.backward()
        loss = classify(model, *batch)
    with pytest.raises(UnsupportedModelError, match="both forward and backward"):
        loss.backward()


def test_the_criterion_gives_the_value_of_an_evaluation():
    torch.manual_seed(0)
    engine, model, _, criterion, _ = set_up(model=nn.Embedding(41, 41))
    x, y = share(models.tokens())
    with engine.non_private():
        found = classify(model, x, y, criterion)
    with torch.no_grad():
        torch.testing.assert_close(found, classify(model, x, y, criterion))


def test_scaled_plain_gradients_are_not_applied():
    (engine, model, optimizer, *_), scaler = set_up(), GradScaler()
    with engine.non_private():
        scaler.scale(classify(model, *share(batches()[1]))).backward()
        with pytest.raises(RuntimeError, match=r"torch\.amp\.GradScaler"):
            scaler.step(optimizer)


def test_the_original_optimizer_is_refused_until_the_model_is_standard():
    _, model, optimizer, criterion, _ = set_up()
    classify(model, *share(batches()[0]), criterion).backward()
    with pytest.raises(RuntimeError, match="the optimizer that make_private returned"):
        optimizer.original_optimizer.step()
    model.to_standard_module()
    optimizer.original_optimizer.step()
