"""Backwards that serve the model's arguments, with or without training it."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from fsdp_dp import GradScaler, PrivacyEngine, UnsupportedModelError
from fsdp_dp.optimizer import mechanism_behind
from tests.support import reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import classify, privatise, whole, wrap


def through_blocks(m, x):
    x = m.first(x.relu_() if m.in_place else x)
    for block in m.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def critic(in_place=False):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh()) for _ in range(2)]
    return Composed(
        through_blocks, first=nn.Linear(6, 6), blocks=nn.ModuleList(blocks), in_place=in_place
    )


def batch(examples=4):
    torch.manual_seed(1)
    return torch.randn(examples, 6, device=device()), torch.randint(6, (examples,), device=device())


def private(plain, strategy="single", **options):
    model = wrap(copy.deepcopy(plain), strategy)
    return privatise(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.0), **options)[:3]


def assert_update(model, plain, x, y):
    expected = reference.clipped_sum(reference.example_gradients(plain, classify, x, y), 1.0)
    found = {name: 4 * whole(p.grad) for name, p in model.named_parameters()}
    reference.assert_matches(found, expected, 1e-5)


def by_autograd_grad(model, generator, z):
    fake = generator(z)
    return torch.autograd.grad(
        model(fake * 1).square().sum() + fake.sum(), [*generator.parameters()]
    )


def by_inputs(model, generator, z):
    generator.zero_grad()
    model(generator(z)).square().sum().backward(inputs=list(generator.parameters()))
    return [parameter.grad for parameter in generator.parameters()]


def by_freezing(model, generator, z):
    generator.zero_grad()
    model.requires_grad_(False)
    fake = generator(z)
    loss = model(fake * 1).square().sum() + fake.exp().sum()
    loss.backward()
    model.requires_grad_(True)
    return [parameter.grad for parameter in generator.parameters()]


def by_an_attack_in_eval_mode(model, generator, z):
    x = z.clone().requires_grad_()
    (found,) = torch.autograd.grad(model.eval()(model(x * 1) * 1).sum(), x)
    model.train()
    return [found]


def alternate(strategy):
    """Take steps with all other backwards between. On two ranks, one has no examples at times."""
    plain, (x, y) = critic(in_place=strategy != "fsdp").to(device()), batch()
    generator = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).to(device())
    model, optimizer, criterion = private(plain, strategy)
    rank, world = (0, 1) if strategy == "single" else (dist.get_rank(), 2)
    for step in range(4):
        z = x[: 0 if rank and step % 2 == 0 else 3]
        for way in (by_freezing, by_autograd_grad, by_inputs, by_an_attack_in_eval_mode):
            torch.testing.assert_close(way(model, generator, z), way(plain, generator, z))
            assert not mechanism_behind(optimizer).ledger.matcher.mid_step
            assert all(parameter.grad is None for parameter in model.parameters())
        classify(model, x[rank::world].clone(), y[rank::world], criterion).backward()
        optimizer.step()
        assert_update(model, plain, x, y)


def test_backwards_for_the_inputs_leave_training_as_it_is():
    alternate("single")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_backwards_for_the_inputs_on_ranks(pool, strategy):
    pool.run(2, alternate, strategy)


def share_a_forward(strategy):
    plain, (x, y) = critic().to(device()), batch()
    model, optimizer, criterion = private(plain, strategy)
    share = slice(None) if strategy == "single" else slice(dist.get_rank(), None, 2)
    own = x[share].clone().requires_grad_()
    expected = torch.autograd.grad(plain(own).square().sum(), own)
    for _ in range(3):
        output = model(own)
        before = torch.autograd.grad(output.square().sum(), own, retain_graph=True)
        criterion(output, y[share]).backward(retain_graph=True, inputs=list(model.parameters()))
        after = torch.autograd.grad(output.square().sum(), own)
        optimizer.step()
        torch.testing.assert_close((before, after), (expected, expected))
        assert own.grad is None
        assert_update(model, plain, x, y)
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        torch.autograd.grad(output.sum(), own)


def test_one_forward_serves_the_inputs_before_and_after_it_trains():
    share_a_forward("single")


def test_one_sharded_forward_serves_both(pool):
    pool.run(2, share_a_forward, "fsdp")


@pytest.mark.parametrize("own_loss", [False, True], ids=["criterion", "plain"])
@pytest.mark.parametrize("kind", ["fp32", "bf16", "fp16", "scaler"])
def test_a_training_backward_gives_the_input_the_plain_gradient(kind, own_loss):
    plain, (x, y) = critic().to(device()), batch(3)
    dtype = {"fp32": None, "bf16": torch.bfloat16}.get(kind, torch.float16)
    precision = "fp16" if kind == "fp16" else None
    model, optimizer, criterion = private(plain, batch_size=16, precision=precision)
    scaler, found = GradScaler(init_scale=64.0, enabled=kind == "scaler"), []
    for network, loss_of in ((plain, None), (model, None if own_loss else criterion)):
        leaf = x.clone().requires_grad_()
        with torch.autocast(device().type, dtype, enabled=dtype is not None):
            made = leaf.tanh()
            loss = classify(network, made, y, loss_of) + made.square().mean()
        scaler.scale(loss).backward()
        found.append(leaf.grad)
    scaler.step(optimizer)
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-3 if kind == "fp16" else 1e-6)


def test_a_private_generator_trains_through_a_frozen_private_critic():
    plain, (x, y) = nn.Linear(6, 6), batch()
    frozen = private(critic())[0].requires_grad_(False)
    model, optimizer, criterion = private(plain)
    criterion(frozen(model(x)), y).backward()
    optimizer.step()
    both = Composed(lambda m, x: m.critic(F.linear(x, m.weight, m.bias)), critic=critic())
    both.requires_grad_(False).weight, both.bias = plain.weight, plain.bias
    assert_update(model, both, x, y)


@pytest.mark.filterwarnings("ignore:No fast rule")
def test_an_argument_that_is_made_from_a_parameter_trains_it():
    plain, (x, y) = critic(), batch()
    model, optimizer, _ = private(plain)

    def loss(model, x, y):
        return classify(model, x + model.first.bias, y)

    loss(model, x, y).backward()
    optimizer.step()
    expected = reference.clipped_sum(reference.example_gradients(plain, loss, x, y), 1.0)
    found = {name: 4 * p.grad.cpu() for name, p in model.named_parameters()}
    reference.assert_matches(found, expected, 1e-5)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_naming_all_parameters_trains_as_a_plain_backward_does(precision):
    torch.manual_seed(0)
    plain, updates = nn.Sequential(*(nn.Linear(6, 6) for _ in range(12))), []
    for named in (False, True):
        engine, data = PrivacyEngine(seed=0), TensorDataset(*batch(16))
        model, optimizer, criterion, loader = privatise(
            wrap(copy.deepcopy(plain), "single"), data, engine=engine, precision=precision
        )
        for step, (x, y) in enumerate(loader):
            inputs = list(model.parameters()) if named and step > 1 else None
            criterion(model(x), y).backward(inputs=inputs)
            optimizer.step()
        updates.append(model.state_dict())
    torch.testing.assert_close(*updates, rtol=0, atol=0)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_raw_gradients_and_a_choice_of_parameters_are_refused(precision):
    (model, _, criterion), (x, y) = private(critic(), precision=precision), batch()
    with pytest.raises(UnsupportedModelError, match=r"autograd\.grad .* first\.bias"):
        torch.autograd.grad(criterion(model(x), y), model.first.bias, allow_unused=True)
    with pytest.raises(UnsupportedModelError, match=r"but not first\.weight"):
        criterion(model(x), y).backward(inputs=[model.first.bias])


def test_a_hook_on_a_parameter_is_not_called_without_a_gradient():
    (model, _, criterion), (x, y), seen = private(critic()), batch(), []
    model.first.weight.register_hook(seen.append)
    criterion(model(x), y).backward()
    assert not seen


def test_a_gradient_penalty_is_refused_and_its_fix_trains():
    plain, (x, y) = critic().to(device()), batch()
    model, optimizer, _ = private(plain)

    def slope(model, x, create_graph=False):
        point = x.detach().requires_grad_()
        return torch.autograd.grad(model(point)[:, 0].sum(), point, create_graph=create_graph)[0]

    penalised = slope(model, x, create_graph=True)
    torch.testing.assert_close(penalised, slope(plain, x))
    with pytest.raises(UnsupportedModelError, match="gradient penalty"):
        (penalised.square().mean() + model(x).mean()).backward()

    def finite_difference(model, x, y):
        step = 0.1 * F.normalize(slope(model, x))
        return ((model(x + step) - model(x - step))[:, 0] / 0.2 - 1).square().mean()

    finite_difference(model, x, y).backward()
    optimizer.step()
    gradients = reference.example_gradients(plain, finite_difference, x, y)
    found = {name: 4 * p.grad.cpu() for name, p in model.named_parameters()}
    reference.assert_matches(found, reference.clipped_sum(gradients, 1.0), 1e-4)
