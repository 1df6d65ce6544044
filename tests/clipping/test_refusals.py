"""What cannot be exact is refused by name, before any weight changes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_dp import UnsupportedModelError
from tests.support import models, reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import classify, privatise, weights, wrap

N = 4


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x + weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.sum((0, 1))


def composed(function):
    torch.manual_seed(0)
    model = Composed(function, a=nn.Linear(N, N), b=nn.Linear(N, N), w=torch.randn(N, N))
    model.register_buffer("memory", torch.zeros(N))
    return model


def batch(examples=N):
    return torch.randn(examples, N, N).to(device()), torch.randint(N, (examples, N)).to(device())


def refuse(model, message, loss=classify, strategy="single"):
    model = wrap(model, strategy)
    before = weights(model)

    def attempt():
        _, optimizer, criterion, _ = privatise(model, noise_multiplier=1.0)
        loss(model, *batch(), criterion).backward()
        optimizer.step()

    with pytest.raises(UnsupportedModelError, match=message):
        attempt()
    return before


def refuse_and_keep_weights(model, message, loss=classify):
    torch.testing.assert_close(refuse(model, message, loss), weights(model), rtol=0, atol=0)


def bare_product(m, x):
    return m.a(x) @ m.w


LEAKS = {
    "matrix product": (bare_product, "^w is used"),
    "second use of a layer's weight": (lambda m, x: m.a(x) @ m.a.weight, r"^a\.weight is used"),
    "transformed weight": (lambda m, x: F.linear(x, m.w.tanh()), "^w is used"),
    "custom function": (lambda m, x: Opaque.apply(x, m.a.bias), r"^a\.bias is used"),
    "a row per example": (lambda m, x: x + m.w[:, None], "^w is used"),
}

MIXING = {
    "mean over the batch": lambda m, x: m.b((h := m.a(x)) - h.mean(0)),
    "softmax over the batch": lambda m, x: m.b(m.a(x).softmax(0)),
    "faint mixing in one direction": lambda m, x: m.b((h := m.a(x)) + 1e-9 * h.cumsum(0)),
    "one pair mixes": lambda m, x: m.b(torch.cat([(h := m.a(x))[:-1], h[-1:] + h[-2:-1]])),
    "reordered examples": lambda m, x: m.b(m.a(x.flip(0)).flip(0)),
}


@pytest.mark.parametrize("case", LEAKS)
def test_uses_without_a_rule(case):
    function, message = LEAKS[case]
    refuse_and_keep_weights(composed(function), message)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_uses_without_a_rule_on_two_ranks(pool, strategy):
    model = nn.Sequential(composed(bare_product), nn.Linear(N, N))
    pool.run(2, refuse, model, r"^0\.w is used", strategy=strategy)
    pool.close()  # FSDP2 was left in the middle of a backward


def test_recurrent_layers():
    model = Composed(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(N, N, batch_first=True))
    refuse_and_keep_weights(model, r"^rnn\.(weight|bias)_")


@pytest.mark.parametrize("case", MIXING)
def test_examples_that_mix(case):
    refuse_and_keep_weights(composed(MIXING[case]), r"linear on a\.weight.*mixes examples")


def written_ids(x):
    ids = torch.zeros(N, dtype=torch.long, device=x.device)
    ids[:] = x[:, 0].max(1).indices
    return ids


SHARED_LOOKUPS = {
    "pooled": lambda m, x: x + m.table(x.argmax(2)).mean(0),
    "pooled by indexing": lambda m, x: x + m.table.weight[x.argmax(2)].mean(0),
    "in-batch negatives": lambda m, x: x * m.table(x.argmax(2)[:, 0])[None],
    "ids written in place": lambda m, x: x * m.table(written_ids(x))[None],
}


@pytest.mark.parametrize("case", SHARED_LOOKUPS)
def test_one_examples_lookups_shared_with_the_others(case):
    model = Composed(SHARED_LOOKUPS[case], table=nn.Embedding(N, N))
    refuse_and_keep_weights(model, r"table\.weight")


def test_input_ids_shared_with_the_other_examples():
    model = Composed(lambda m, ids: m.table(ids) * m.table(ids[:, 0]), table=nn.Embedding(N, N))
    refuse_and_keep_weights(model, r"table\.weight", lambda m, x, y, c: classify(m, y, y, c))


def test_mixing_that_starts_behind_a_zero_gate():
    model = composed(lambda m, x: (h := m.a(x)) + m.w * h.mean(0).expand_as(h))
    nn.init.zeros_(model.w)
    model, optimizer, criterion, _ = privatise(wrap(model, "single"))
    classify(model, *batch(), criterion).backward()
    optimizer.step()
    with pytest.raises(UnsupportedModelError, match="mixes examples"):
        classify(model, *batch(), criterion).backward()


def only_positive_rows(m, x):
    kept = x[..., 0] > 0
    return torch.zeros_like(x).index_put((kept,), m.a(x[kept]))


def sorted_examples(m, x):
    order = x[:, 0, 0].argsort(stable=True)
    return m.a(m.b(x)[order])[order.argsort()]


def sorted_by_a_list(m, x):
    order = x[:, 0, 0].argsort(stable=True)
    return m.a(m.b(x)[order.tolist()])[order.argsort().tolist()]


@pytest.mark.parametrize("function", [only_positive_rows, sorted_examples, sorted_by_a_list])
def test_rows_that_the_data_moves_after_the_first_steps(function):
    model, optimizer, criterion, _ = privatise(wrap(composed(function), "single"))
    x, y = batch()
    x[..., 0] = 1
    for _ in range(3):
        classify(model, x, y, criterion).backward()
        optimizer.step()
    x[-1, :, 0] = -1  # twelve rows are left, which four examples would divide
    with pytest.raises(UnsupportedModelError, match="cannot be divided"):
        classify(model, x, y, criterion).backward()


def test_a_new_branch_is_probed():
    model = composed(lambda m, x: m.b(m.a(x.transpose(0, 1)).transpose(0, 1)) if m.late else m.a(x))
    model.late = False
    x, y = batch()
    model, optimizer, criterion, _ = privatise(wrap(model, "single"), max_grad_norm=0.1)
    for step in range(4):
        model.late = step == 3
        gradients = reference.example_gradients(model, classify, x, y)
        classify(model, x, y, criterion).backward()
        optimizer.step()
        update = {name: N * p.grad.cpu() for name, p in model.named_parameters()}
        reference.assert_matches(update, reference.clipped_sum(gradients, 0.1), 1e-5)


def keeps_a_feature(m, x):
    m.feature = m.a(x)
    return m.b(m.feature)


LOSSES = {
    "weight penalty": (lambda m, x, y, c: classify(m, x, y, c) + m.a.weight.norm(), r"^a\.weight"),
    "submodule called alone": (lambda m, x, y, c: classify(m.b, x, y, c), r"^b\.(weight|bias)"),
    "side channel": (
        lambda m, x, y, c: classify(m, x, y, c) + m.feature.sum(),
        "other than through",
    ),
    "two calls": (lambda m, x, y, c: classify(m, x, y, c) + classify(m, -x, y, c), "several calls"),
    "nested calls": (lambda m, x, y, c: classify(m, m(x), y, c), "several calls"),
    "in-batch negatives": (
        lambda m, x, y, c: c((z := m(x)[:, 0]) @ z.T, y[:, 0]),
        "depends on another's output",
    ),
    "in-batch negatives in a second term": (
        lambda m, x, y, c: c(z := m(x)[:, 0], y[:, 0]) + c(z @ z.T, y[:, 0]),
        "depends on another's output",
    ),
    "time-major flattening": (
        lambda m, x, y, c: c(m(x).transpose(0, 1).flatten(0, 1), y.T.flatten()),
        "depends on another's output",
    ),
    "two rows per example": (
        lambda m, x, y, c: c(m(x)[:, 0].reshape(2, -1), y[:2, 0]),
        "criterion has 2 examples",
    ),
}


@pytest.mark.parametrize("case", LOSSES)
def test_losses_without_per_example_gradients(case):
    loss, message = LOSSES[case]
    refuse_and_keep_weights(composed(keeps_a_feature), message, loss)


def test_a_mixing_loss_that_is_switched_on_late():
    model, optimizer, criterion, _ = privatise(wrap(composed(lambda m, x: m.a(x)[:, 0]), "single"))
    x, y = batch()
    for _ in range(3):
        criterion(model(x), y[:, 0]).backward()
        optimizer.step()
    z = model(x)
    with pytest.raises(UnsupportedModelError, match="depends on another's output"):
        criterion(z @ z.T, y[:, 0])


def test_a_loss_that_the_model_reduces():
    def own_loss(model, x, y, criterion):
        return model(y, labels=y).loss

    refuse_and_keep_weights(models.gpt2()[0], "pass the logits to the criterion", own_loss)


def test_reentrant_checkpointing():
    model = wrap(composed(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True)), "single")
    model, _, criterion, _ = privatise(model)
    for examples in (1, N):
        with pytest.raises((UnsupportedModelError, RuntimeError), match="use_reentrant=False"):
            classify(model, *batch(examples), criterion).backward()


def test_a_second_backward():
    model, _, criterion, _ = privatise(wrap(composed(lambda m, x: m.a(x)), "single"))
    loss = classify(model, *batch(), criterion)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="count its examples twice"):
        loss.backward()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(N), r"1 \(BatchNorm1d\).*GroupNorm"),
        (nn.BatchNorm1d(N, track_running_stats=False).eval(), "statistics of the batch"),
        (nn.InstanceNorm1d(N, track_running_stats=True), "track_running_stats=False"),
        (nn.Embedding(N, N, max_norm=1.0), "max_norm=None"),
    ],
)
def test_layers_that_make_private_refuses(layer, message):
    with pytest.raises(UnsupportedModelError, match=message):
        privatise(nn.Sequential(nn.Linear(N, N), layer))


def test_frozen_batch_norm_works_until_it_is_put_in_training_mode():
    model = nn.Sequential(nn.Linear(N, N), nn.BatchNorm1d(N).requires_grad_(False).eval())
    model, optimizer, criterion, _ = privatise(wrap(model, "single"))
    classify(model, *batch(), criterion).backward()
    optimizer.step()
    assert model[0].weight.grad.any()
    with pytest.raises(UnsupportedModelError, match="BatchNorm1d"), torch.no_grad():
        model.train()(batch()[0])
    assert not model[1].running_mean.any()


WRITES = {
    "in place": lambda m, x: m.memory.add_(x.mean()),
    "through .data": lambda m, x: m.memory.data.add_(x.mean()),
    "to .data": lambda m, x: setattr(m.memory, "data", x[0, 0].clone()),
    "replaced": lambda m, x: setattr(m, "memory", x[0, 0].clone()),
    "functional batch norm": lambda m, x: F.batch_norm(x, m.memory, m.memory + 1, training=True),
    "functional instance norm": lambda m, x: F.instance_norm(x, m.memory, m.memory + 1),
}


@pytest.mark.parametrize("case", WRITES)
def test_writes_to_a_buffer(case):
    refuse_and_keep_weights(composed(lambda m, x: (WRITES[case](m, x), m.a(x))[1]), "memory")


@pytest.mark.parametrize("case", WRITES)
def test_writes_that_begin_late(case):
    model = composed(lambda m, x: (len(x) == 1 and WRITES[case](m, x), m.a(x))[1])
    model = privatise(wrap(model, "single"))[0]
    for _ in range(3):
        model(batch()[0])
    with pytest.raises(UnsupportedModelError, match="memory"):
        model(batch(1)[0])


def writes_to_a_parameter(m, x):
    m.a.bias.data.copy_(x[0, 0])
    return m.a(x)


def test_writes_to_a_parameter(pool):
    refuse(composed(writes_to_a_parameter), r"writes to a\.bias")
    model = nn.Sequential(composed(writes_to_a_parameter))
    pool.run(2, refuse, model, r"writes to 0\.a\.bias", strategy="fsdp")


@pytest.mark.parametrize("option", [{"max_norm": 0.1}, {"scale_grad_by_freq": True}])
def test_embedding_options(option):
    model = composed(lambda m, x: F.embedding(x.argmax(2), m.w, **option))
    refuse_and_keep_weights(model, f"w .*set {next(iter(option))}=")
