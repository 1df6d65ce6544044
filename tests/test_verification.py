from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from fsdp_dp import UnsupportedModelError, register_rule, verify
from tests.support import models, zoo
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import privatise, weights, wrap


def placed(model, *batch):
    return wrap(model, "single"), [tensor.to(device()) for tensor in batch]


def each_examples_loss(model, batch):
    losses = F.cross_entropy(model(batch[0]).logits.mT, batch[1], reduction="none")
    return losses.sum(1) / (batch[1] >= 0).sum(1)


def test_a_private_model_with_dropout_passes_and_is_left_alone():
    model, batch = placed(*models.mlp())
    privatise(model.insert(1, nn.Dropout()))
    before, state = weights(model), torch.get_rng_state()
    errors = verify(model, batch, nn.CrossEntropyLoss())
    assert errors.keys() == before.keys()
    assert 0 < max(errors.values()) < 1e-5
    torch.testing.assert_close((weights(model), torch.get_rng_state()), (before, state))
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("build", [models.gpt2, models.mixtral])
def test_language_models_with_dropout_in_checkpoints(build):
    model, batch = placed(*build())
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.3
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert max(verify(model, batch, each_examples_loss).values()) < 1e-5


def test_a_mean_over_the_tokens_of_the_whole_batch_fails():
    def stock(model, batch):
        return F.cross_entropy(model(batch[0]).logits.mT, batch[1])

    with pytest.raises(UnsupportedModelError, match="the loss mixes examples"):
        verify(*placed(*models.gpt2()), stock)


def test_a_wrong_rule_fails_by_name():
    class Scale(zoo.Opaque):
        pass

    register_rule(Scale)(lambda gradient, x, weight: (None, gradient.flatten(1, -2).sum(1)))
    model = Composed(lambda m, x: Scale.apply(m.a(x), m.v), a=zoo.linear(), v=zoo.vector())
    model, batch = placed(model, *torch.randn(2, 4, 3, zoo.N))
    with pytest.raises(UnsupportedModelError, match=r"by [\d.]+ in v,"):
        verify(model, batch, nn.MSELoss())


def test_a_model_that_mixes_is_refused():
    model = Composed(lambda m, x: m.a(x - x.mean(0) / 2), a=zoo.linear())
    with pytest.raises(UnsupportedModelError, match="mixes examples"):
        verify(*placed(model, *torch.randn(2, 4, zoo.N)), nn.MSELoss())


OWN, NUMPY = torch.Generator(), np.random.default_rng(0)


def denoising(model, x, noise):
    return (model(x + noise.to(x)) - noise.to(x)).square().mean(1)


def diffusion(model, x):
    times = torch.randint(1, 10, (len(x),), device=x.device)
    return denoising(model, x * times[:, None] / 10, torch.randn_like(x)).mean()


def noise_draws(model, x, stacked):
    rows = x.repeat(3, 1) if stacked else x.repeat_interleave(3, 0)
    noise = torch.randn_like(rows)
    noise = noise.view(3, len(x), -1).sum(0) if stacked else noise.view(len(x), 3, -1).sum(1)
    return denoising(model, x, noise)


NOISY_LOSSES = {
    "diffusion": diffusion,
    "own generator": lambda m, x: denoising(m, x, torch.randn(x.shape, generator=OWN)),
    "shared draw": lambda m, x: denoising(m, x, torch.randn(6) * np.random.rand()),
    "batch second": lambda m, x: denoising(m, x, torch.rand(2, *x.shape).sum(0)),
    "data-dependent": lambda m, x: denoising(m, x, torch.normal(torch.bernoulli(x.sigmoid()))),
    "rsample": lambda m, x: torch.distributions.Normal(m(x), 1).rsample().square().mean(1),
    "gumbel": lambda m, x: (F.gumbel_softmax(m(x)) * x).sum(1),
    "stacked": lambda m, x: noise_draws(m, x, stacked=True),
    "interleaved": lambda m, x: noise_draws(m, x, stacked=False),
}


def linear_and_rows():
    torch.manual_seed(0)
    model, (x,) = placed(nn.Linear(6, 6), torch.randn(5, 6) + 2 * torch.randn(5, 1))
    return model, x


def step_of(loss):
    def step(model, optimizer, batch):
        loss(model, batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("name", NOISY_LOSSES)
def test_a_sound_loss_that_draws_noise_passes(name):
    model, x = linear_and_rows()
    assert max(verify(model, x, NOISY_LOSSES[name]).values()) < 1e-5
    step = step_of(NOISY_LOSSES[name])
    assert verify(model, DataLoader(x, 3), step=step, max_grad_norm=1e-3) == pytest.approx(1, 1e-4)


def test_noise_in_a_checkpointed_block_passes():
    def block(m, x):
        return m.b(m.a(x) * torch.randn_like(x))

    def forward(m, x):
        return checkpoint(block, m, x, use_reentrant=False)

    model = Composed(forward, a=zoo.linear(), b=zoo.linear())
    assert max(verify(*placed(model, *torch.randn(2, 4, zoo.N)), nn.MSELoss()).values()) < 1e-5


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x: denoising(m, x - x.cpu().numpy().mean(), torch.randn_like(x)),
        lambda m, x: denoising(m, x, torch.normal(torch.full_like(x, x.mean().item()))),
    ],
)
def test_noise_does_not_hide_a_statistic_of_the_batch(loss):
    with pytest.raises(UnsupportedModelError, match=r"^the engine and the one-example loop differ"):
        verify(*linear_and_rows(), loss)


@pytest.mark.parametrize("source", [np.random, NUMPY])
def test_noise_that_cannot_be_matched_is_not_judged(source):
    def loss(model, x):
        return denoising(model, x, torch.tensor(source.normal(size=(2, *x.shape)).prod(0)))

    model, x = linear_and_rows()
    with pytest.raises(UnsupportedModelError, match="cannot judge"):
        verify(model, x, loss)
    with pytest.raises(UnsupportedModelError, match="cannot judge"):
        verify(model, DataLoader(x, 5), step=step_of(loss))


@pytest.mark.parametrize(
    "changed",
    [
        lambda x: x - np.tanh(x.mean().item()),
        lambda x: x * (-1) ** len(x),
        lambda x: x - x.new_tensor(x.cpu().numpy().mean(0).tolist()),
    ],
    ids=["item", "len", "numpy"],
)
def test_a_step_with_numbers_of_the_batch_fails(changed):
    model, x = linear_and_rows()
    step = step_of(lambda m, x: denoising(m, changed(x), torch.randn_like(x)))
    with pytest.raises(UnsupportedModelError, match=r"^record \d moves the clipped sum by"):
        verify(model, DataLoader(x, 5), step=step)


def test_a_step_is_run_through_its_collate_function():
    model, x = linear_and_rows()

    def collate(records):
        return pad_sequence([record + torch.rand(()).item() for record in records], True)

    def loss(model, rows, masked):
        mask = rows.ne(0).any(2)
        losses = model(rows + torch.randn_like(rows)).square().mean(2) * mask
        return losses.sum(1) / (mask.sum(1) if masked else rows.shape[1])

    loader = DataLoader([x[:2], x[:2], x[:2], x[4:].repeat(9, 1)], 4, collate_fn=collate)
    assert 0.9 < verify(model, loader, step=step_of(lambda m, x: loss(m, x, True))) < 1.0001
    with pytest.raises(UnsupportedModelError, match=r"^record 3 moves"):
        verify(model, loader, step=step_of(lambda m, x: loss(m, x, False)), check_loop=False)


def test_a_step_is_run_through_the_data_sets_own_batches():
    model, x = linear_and_rows()

    class Rows(list):
        def __getitems__(self, indices):
            return list(self.transform(x[indices]))

    data, step = Rows(x), step_of(lambda m, x: (m(x) - x).square())
    data.transform = torch.tanh
    assert 0.9 < verify(model, DataLoader(data, 4), step=step, max_grad_norm=1e-3) < 1.0001
    data.transform = lambda rows: rows - rows.mean(0)
    with pytest.raises(UnsupportedModelError, match="__getitems__ mixes examples") as refusal:
        verify(model, DataLoader(data, 4), step=step, max_grad_norm=1e-3)
    assert Path(__file__).name in str(refusal.value)


def test_a_collate_function_that_works_in_place_does_not_change_the_data():
    model, x = linear_and_rows()

    class Views(list):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    def halved(rows):
        return torch.stack([row.mul_(0.5) for row in rows])

    before, loader = x.clone(), DataLoader(Views(x), 4, collate_fn=halved)
    step = step_of(lambda m, x: (m(x) - x).square())
    assert 0.9 < verify(model, loader, step=step, max_grad_norm=1e-3) < 1.0001
    assert x.equal(before)


def test_several_views_of_a_record_count_as_one():
    def loss(model, x):
        views = x.repeat_interleave(3, 0)
        return denoising(model, views, torch.randn_like(views))

    model, x = linear_and_rows()
    assert max(verify(model, x, loss).values()) < 1e-5
    assert 0.9 < verify(model, DataLoader(x, 4), step=step_of(loss)) < 1.0001
    refusal = pytest.raises(UnsupportedModelError, match="counts more than once")
    with pytest.warns(UserWarning, match="no amplification"), refusal:
        verify(model, DataLoader(x, 4), step=step_of(loss), check_loop=False)


def test_the_engines_refusal_of_a_noisy_loss_names_the_line():
    def loss(model, x):
        x = (x - x.mean()) / x.std()
        return denoising(model, x, torch.randn_like(x))

    with pytest.raises(UnsupportedModelError, match=r"(?s)mixes examples.*x\.std\(\)"):
        verify(*linear_and_rows(), loss)


def test_a_step_gets_the_arguments_of_make_private_and_leaves_the_model_alone():
    model, x = linear_and_rows()

    def step(model, optimizer, criterion, x):
        criterion(model(x), x).backward()
        optimizer.step()

    loader, before, state = DataLoader(x, 5), weights(model), torch.get_rng_state()
    summed = {"criterion": nn.MSELoss(reduction="sum"), "loss_reduction": "sum"}
    moved = verify(model, loader, step=step, max_grad_norm=1e3, **summed)
    torch.testing.assert_close((weights(model), torch.get_rng_state()), (before, state))
    losses = [(model(row) - row).square().sum() for row in x]
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    norms = [nn.utils.get_total_norm(gradient).item() for gradient in gradients]
    assert moved == pytest.approx(max(norms) / 1e3, rel=1e-4)


def test_a_step_of_a_model_with_dropout_in_checkpoints():
    model, batch = placed(*models.gpt2())
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.3
    model.gradient_checkpointing_enable({"use_reentrant": True})
    loader = DataLoader(list(zip(*batch, strict=True)), 3)
    moved = verify(model, loader, step=step_of(each_examples_loss), max_grad_norm=1e-3)
    assert moved == pytest.approx(1, abs=1e-4)


def sharded():
    model, x, y = models.mlp()
    with pytest.raises(ValueError, match="before FSDP2Wrapper"):
        verify(wrap(model, "fsdp"), (x, y), nn.CrossEntropyLoss())


def test_bad_input(pool):
    model, x, y = models.mlp()
    with pytest.raises(ValueError, match="at least 2 examples"):
        verify(model, (x[:1], y[:1]), nn.CrossEntropyLoss())
    with pytest.raises(ValueError, match=r"must be \(inputs, targets\)"):
        verify(model, {"x": x, "y": y}, nn.CrossEntropyLoss())
    with pytest.raises(TypeError, match="either a batch and a loss"):
        verify(model, (x, y))
    with pytest.raises(TypeError, match="tolerence only with step="):
        verify(model, (x, y), nn.CrossEntropyLoss(), tolerence=1)
    with pytest.raises(TypeError, match="needs a DataLoader"):
        verify(model, (x, y), step=print)
    with pytest.raises(ValueError, match="at least 3 records, got 1"):
        verify(model, DataLoader(x), step=print)
    with pytest.raises(TypeError, match="takes no noise_multiplier, sample_rate"):
        verify(model, DataLoader(x, 3), step=print, sample_rate=0.1, noise_multiplier=1)
    with pytest.raises(ValueError, match="made no update"):
        verify(model, DataLoader(x, 3), step=lambda *_: None)
    pool.run(2, sharded)
