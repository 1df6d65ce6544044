"""What cannot be exact is refused by name, before any weight changes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from fsdp_dp import UnsupportedModelError
from tests.support import models, reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import classify, private_sums, privatise, weights, wrap

N = 4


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


MIXING = {
    "mean over the batch": lambda m, x: m.b((h := m.a(x)) - h.mean(0)),
    "softmax over the batch": lambda m, x: m.b(m.a(x).softmax(0)),
    "one pair mixes": lambda m, x: m.b(torch.cat([(h := m.a(x))[:-1], h[-1:] + h[-2:-1]])),
    "detached statistics": lambda m, x: m.b((h := m.a(x)) / h.detach().std(0)),
    "statistics of the input": lambda m, x: m.b(x - x.mean(0)),
    "statistics through Python": lambda m, x: m.b(x / x.abs().max().item()),
    "statistics in training mode only": lambda m, x: m.b(x - x.mean(0) * m.training),
    "in-batch negatives": lambda m, x: m.b((z := m.a(x)[:, 0]) @ z.T)[:, None] + x,
    "a balance over the batch": lambda m, x: m.b(x + m.a(x).softmax(2).mean((0, 1)).square().sum()),
    "mixing behind dropout": lambda m, x: m.b(F.dropout(x - x.mean(0), 0.5)),
    "mixing on the general path": lambda m, x: m.b(torch.einsum("btd,de->bte", x, m.w).softmax(0)),
}


@pytest.mark.parametrize("case", MIXING)
def test_examples_that_mix(case):
    place = r"^the model's forward, before it calls b \(Linear\), mixes examples"
    refuse_and_keep_weights(composed(MIXING[case]), place)


def centred(m, x):
    return m.a(x) - x.mean(0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_module_that_mixes_is_named_on_every_rank(pool, strategy):
    model = nn.Sequential(nn.Linear(N, N), nn.Sequential(nn.Tanh(), composed(centred)))
    pool.run(2, refuse, model, r"^1\.1 \(Composed\) mixes examples", strategy=strategy)


def test_mixing_too_faint_to_change_an_output():
    model = composed(lambda m, x: m.b((h := m.a(x)) + 1e-9 * h.cumsum(0)))
    refuse_and_keep_weights(model, r"linear on a\.weight.*mixes examples")


def normalised_in_the_backward(m, x):
    h = m.a(x)
    h.register_hook(lambda gradient: gradient / gradient.norm().clamp(min=1))
    return m.b(h)


def test_mixing_in_the_backward():
    refuse_and_keep_weights(composed(normalised_in_the_backward), r"a\.weight.* not proportional")


def test_mixing_beside_an_example_that_is_not_finite():
    def loss(model, x, y, criterion):
        x[0, 0, 0] = torch.nan
        return classify(model, x, y, criterion)

    refuse_and_keep_weights(composed(lambda m, x: m.b(x + x.roll(1, 0))), "mixes examples", loss)


def test_experts_with_a_capacity_for_the_batch():
    def first_come(m, x):
        rows = x.flatten(0, 1)
        served = (rows[:, 0] > 0).nonzero()[:3, 0]
        return rows.index_add(0, served, m.a(rows[served])).view_as(x)

    refuse_and_keep_weights(composed(first_come), "mixes examples")


def test_a_parameter_with_a_row_for_each_place_in_the_batch():
    refuse_and_keep_weights(composed(lambda m, x: x + m.w[:, None]), "^w has a row of its own")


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
    refuse_and_keep_weights(model, "mixes examples")


def test_input_ids_shared_with_the_other_examples():
    model = Composed(lambda m, ids: m.table(ids) * m.table(ids[:, 0]), table=nn.Embedding(N, N))
    refuse_and_keep_weights(model, "mixes examples", lambda m, x, y, c: classify(m, y, y, c))


def test_mixing_behind_a_gate_that_starts_at_zero():
    model = composed(lambda m, x: (h := m.a(x)) + m.w * h.mean(0))
    nn.init.zeros_(model.w)
    refuse_and_keep_weights(model, "mixes examples")


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("scale", [torch.std, torch.max], ids=["std", "max"])
def test_a_statistic_that_similar_examples_hardly_move(scale, bf16):
    torch.manual_seed(0)
    model = Composed(lambda m, x: m.a(x / scale(x)), a=nn.Linear(3072, N))
    with pytest.raises(UnsupportedModelError, match="mixes examples"):
        private_sums(model, torch.rand(64, 3072), torch.randint(N, (64,)), 1.0, bf16=bf16)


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


IGNORED = torch.full((N, N), -200).triu(1)  # later labels of the earlier examples

LOSSES = {
    "weight penalty": (lambda m, x, y, c: classify(m, x, y, c) + m.a.weight.norm(), r"^a\.weight"),
    "submodule called alone": (lambda m, x, y, c: classify(m.b, x, y, c), r"^b\.(weight|bias)"),
    "side channel": (
        lambda m, x, y, c: classify(m, x, y, c) + m.feature.sum(),
        "other than through",
    ),
    "calls of two sizes": (
        lambda m, x, y, c: classify(m, x, y, c) + classify(m, x[:2], y[:2], c),
        r"with \[2, 4\] examples",
    ),
    "nested calls": (lambda m, x, y, c: classify(m, m(x), y, c), "another's output"),
    "in-batch negatives": (
        lambda m, x, y, c: c((z := m(x)[:, 0]) @ z.T, y[:, 0]),
        "the loss mixes examples",
    ),
    "in-batch negatives in a plain loss": (
        lambda m, x, y, c: F.cross_entropy(m(x)[:, 0] @ m(-x)[:, 0].T, y[:, 0]),
        "the loss mixes examples",
    ),
    "distances in a plain loss": (
        lambda m, x, y, c: torch.cdist(m(x)[:, 0], m(-x)[:, 0]).mean(),
        "the loss mixes examples",
    ),
    "in-batch negatives in a second term": (
        lambda m, x, y, c: c(z := m(x)[:, 0], y[:, 0]) + c(z @ z.T, y[:, 0]),
        "the loss mixes examples",
    ),
    "time-major flattening": (
        lambda m, x, y, c: c(
            m(x).transpose(0, 1).flatten(0, 1), (y + IGNORED.to(y)).clamp(min=-100).T.flatten()
        ),
        "the loss mixes examples",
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
    with pytest.raises(UnsupportedModelError, match="the loss mixes examples"):
        criterion(z @ z.T, y[:, 0]).backward()


def test_a_load_balancing_loss():
    def with_balance(model, x, y, criterion):
        output = model(y, output_router_logits=True)
        return criterion(output.logits.flatten(0, 1), y.flatten()) + output.aux_loss

    refuse_and_keep_weights(models.mixtral()[0], "load-balancing", with_balance)


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(gradient)
        return None, ctx.x.grad


def test_a_checkpoint_that_runs_its_own_backward():
    model = composed(lambda m, x: OwnCheckpoint.apply(m.b, m.a(x)))
    refuse_and_keep_weights(model, r"b\.weight.*torch\.utils\.checkpoint")


def test_two_calls_that_each_take_half_of_the_batch():
    data = TensorDataset(*batch(8))
    model = wrap(composed(lambda m, x: m.a(x)), "single")
    model, optimizer, criterion, loader = privatise(
        model, data, batch_size=8, poisson_sampling=False
    )
    x, y = next(iter(loader))
    loss = classify(model, x[:4], y[:4], criterion) + classify(model, x[4:], y[4:], criterion)
    with pytest.raises(UnsupportedModelError, match="rows belong to different examples"):
        loss.backward()
    with pytest.raises(RuntimeError, match="no new gradients"):
        optimizer.step()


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


class Overwriting(torch.autograd.Function):
    """Recovers its input in the memory of its output, as in-place activations do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(output := 2 * x)
        return output

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[0].div_(2)
        return 2 * gradient


def test_a_backward_that_overwrites_what_is_kept_is_refused():
    layers = {name: nn.Linear(8, 8) for name in "ab"}
    model = Composed(lambda m, x: m.b(Overwriting.apply(m.a(x))), **layers)
    with pytest.raises(UnsupportedModelError, match=r"overwrote the input .* of b\.weight"):
        private_sums(model, torch.randn(1, 8), torch.tensor([0]), 1.0)
