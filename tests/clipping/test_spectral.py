"""Spectral norm is exact, and its vectors move once for each update."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from fsdp_dp import PrivacyEngine, verify
from tests.support import reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import classify, privatise, weights, wrap

pytestmark = pytest.mark.filterwarnings("ignore:This step is charged", "ignore:No fast rule")

KINDS = {"parametrized": nn.utils.parametrizations.spectral_norm, "hooked": nn.utils.spectral_norm}


def recomputed(m, x):
    return m.head(checkpoint(m.blocks, x, use_reentrant=False))


def critic(kind, shape="layers"):
    torch.manual_seed(0)
    norm = KINDS[kind]
    if shape == "alone":
        return norm(nn.Linear(4, 3))
    convolution = nn.Sequential(nn.Unflatten(1, (2, 2)), norm(nn.Conv1d(2, 3, 1)), nn.Flatten())
    blocks = nn.Sequential(convolution, nn.Sequential(norm(nn.Linear(6, 5)), nn.Tanh()))
    head = norm(nn.Linear(5, 3), n_power_iterations=2)
    if shape == "checkpointed":
        return Composed(recomputed, blocks=blocks, head=head)
    return nn.Sequential(*blocks, head)


def data():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(8, 4, generator=generator), torch.randint(3, (8,), generator=generator)


def train(kind, shape, strategy="single", bf16=False, **options):
    model, optimizer, criterion, loader = privatise(
        wrap(critic(kind, shape), strategy, bf16),
        TensorDataset(*data()),
        batch_size=8,
        max_grad_norm=0.5,
        **options,
    )
    for _ in range(4):
        for x, y in loader:
            x, y = x.to(device()), y.to(device())
            with torch.no_grad():
                model(x)
            classify(model, x, y, criterion).backward()
            optimizer.step()
    return weights(model)


def train_by_hand(kind, shape):
    """Each example's gradient comes from a copy of the model as the step found it."""
    model, (x, y) = critic(kind, shape).double(), data()
    if shape == "checkpointed":  # in plain torch, the recomputation would iterate once more
        model.function = lambda m, x: m.head(m.blocks(x))
    for _ in range(4):
        pairs = zip(x.split(1), y.split(1), strict=True)
        gradients = [reference.example_gradients(model, classify, *pair)[0] for pair in pairs]
        total = reference.clipped_sum(gradients, 0.5)
        with torch.no_grad():
            model(x.double())
            for name, parameter in model.named_parameters():
                parameter -= total[name] / 8
    return weights(model)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "size"), [("layers", None), ("layers", 3), ("checkpointed", None), ("alone", None)]
)
def test_training_is_exact_however_a_draw_is_split(kind, shape, size):
    found = train(kind, shape, max_physical_batch_size=size)
    reference.assert_matches(found, train_by_hand(kind, shape), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_training_is_exact_on_ranks(pool, kind, strategy):
    for found in pool.run(2, train, kind, "layers", strategy, max_physical_batch_size=3):
        reference.assert_matches(found, train_by_hand(kind, "layers"), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_sharded_weights_may_be_computed_in_bf16(pool, kind):
    for found in pool.run(2, train, kind, "layers", "fsdp", True):
        reference.assert_matches(found, train_by_hand(kind, "layers"), 5e-2)


def vectors_in_bf16(kind):
    engine, x = PrivacyEngine(seed=0), data()[0].to(device())
    model = privatise(wrap(critic(kind), "fsdp", True), engine=engine)[0]
    with torch.no_grad(), engine.non_private():
        model(x), model.eval()(x)
    return vectors(model)


@pytest.mark.parametrize("kind", KINDS)
def test_an_ordinary_call_in_bf16_moves_the_vectors(pool, kind):
    (plain := critic(kind))(data()[0])
    torch.testing.assert_close(
        pool.run(2, vectors_in_bf16, kind)[0], vectors(plain), atol=0.03, rtol=0
    )


def vectors(model):
    return [buffer.cpu().clone() for buffer in model.buffers()]


@pytest.mark.parametrize("kind", KINDS)
def test_two_calls_move_the_vectors_once_and_an_ordinary_call_moves_them(kind):
    engine, plain, (x, y) = PrivacyEngine(seed=0), critic(kind), data()
    model = wrap(copy.deepcopy(plain), "single")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    model, optimizer, criterion, _ = privatise(model, engine=engine, optimizer=optimizer)
    x, y, plain = x.to(device()), y.to(device()), plain.to(device())
    (classify(model, x, y, criterion) + classify(model, -x, y, criterion)).backward()
    optimizer.step()
    with engine.non_private():
        model(x)
    plain(x), plain(x)
    torch.testing.assert_close(vectors(model), vectors(plain))
    classify(model.eval(), x, y, criterion).backward()
    optimizer.step()
    torch.testing.assert_close(vectors(model), vectors(plain))


@pytest.mark.parametrize("kind", KINDS)
def test_verify_passes(kind):
    assert max(verify(critic(kind), data(), nn.CrossEntropyLoss()).values()) < 1e-5
