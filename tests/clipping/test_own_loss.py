"""A loss that the model reduces itself gives each example the loss that it has alone."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

from benchmarks.memory import peak_of_run
from fsdp_dp import UnsupportedModelError
from fsdp_dp.optimizer import mechanism_behind
from tests.support import models, reference
from tests.support.own_losses import (
    SOUND,
    batch,
    build,
    cross_entropy,
    divergence,
    logits,
    returned,
    terms,
)
from tests.support.pool import device
from tests.support.training import assert_exact, on_ranks, privatise, weights, wrap


def private(model, **options):
    model = wrap(model, "single")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    return privatise(model, optimizer=optimizer, **options)[:3]


def on_device(tensors):
    return [tensor.to(device()) for tensor in tensors]


def assert_step_is_exact(model, optimizer, x, y, loss=returned, kept=slice(None), divisor=4):
    gradients = reference.example_gradients(model, loss, x[kept], y[kept])
    loss(model, *on_device([x, y]), "private").backward()
    optimizer.step()
    actual = {name: divisor * p.grad.cpu() for name, p in model.named_parameters()}
    reference.assert_matches(actual, reference.clipped_sum(gradients, 1.0), 1e-5)


@pytest.mark.parametrize("case", SOUND)
@pytest.mark.filterwarnings("error:The model is probed")
def test_batches_of_any_size_match_the_loop(case):
    model, optimizer, _ = private(build(SOUND[case]))
    for examples in (1, 4, 3, 6, 1, 4, 8):
        assert_step_is_exact(model, optimizer, *batch(examples))
    assert mechanism_behind(optimizer).clipper.planner.checks <= 4


def labelled(model, x, y, criterion=None):
    return returned(lambda x, y: model(x, labels=y), x, y, "as it is")


def spans(model, x, y, criterion=None):
    return model(x, start_positions=y[:, 0], end_positions=y[:, 1]).loss


def bert(kind, labels, classes=3):
    torch.manual_seed(0)
    options = {"vocab_size": 41, "num_labels": classes, **models.LAYERS, **models.NO_DROPOUT}
    model = getattr(transformers, f"BertFor{kind}")(transformers.BertConfig(**options))
    return models.shaken(model), models.tokens()[0], labels()


def lora():
    model, x, y = models.llama()
    return models.shaken(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2))), x, y


def llama_classifier():
    model, x, _ = models.llama(layers=1)
    return transformers.LlamaForSequenceClassification(model.config), x, torch.randint(2, (8,))


CLASSIFIER = partial(bert, "SequenceClassification")
HUGGING_FACE = {
    "causal": models.gpt2,
    "masked": models.bert,
    "seq2seq": partial(models.t5, decoder_start_token_id=0),
    "experts": models.mixtral,
    "lora": lora,
    "last token": llama_classifier,
    "regression": partial(CLASSIFIER, lambda: torch.randn(8), 1),
    "multi-label": partial(CLASSIFIER, lambda: torch.rand(8, 3).round()),
    "tagging": partial(bert, "TokenClassification", lambda: models.tokens()[1].clamp(max=2)),
    "spans": partial(bert, "QuestionAnswering", lambda: torch.randint(8, (8, 2)), 2),
}


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_face(name):
    assert_exact(*HUGGING_FACE[name](), loss=spans if name == "spans" else labelled, general=False)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("examples", "bf16"), [(8, False), (8, True), (1, False), (3, False)])
def test_on_two_ranks(pool, strategy, examples, bf16):
    model, x, y = models.llama(layers=1)
    options = {"strategy": strategy, "bf16": bf16, "tolerance": 2e-2 if bf16 else 1e-5}
    assert_exact(model, x[:examples], y[:examples], run=on_ranks(pool, 2), loss=labelled, **options)


def through_a_block(m, x, y):
    return m.block(m.first(x), y) / len(x) + x.mean()


def summed_in_a_block(m, x, y):
    return cross_entropy(m, x, y, reduction="sum") * m.log_variance[0]


@pytest.mark.parametrize("world", [1, 2])
def test_a_loss_from_inside_a_sharded_block(pool, world):
    block = build(summed_in_a_block)
    block.log_variance = nn.Parameter(torch.ones(1))  # FSDP2 shards no scalar
    model = models.Composed(through_a_block, first=nn.Linear(4, 4), block=block)
    options = {"strategy": "fsdp", "blocks": (models.Composed, nn.Sequential)}
    assert_exact(model, *batch(), run=on_ranks(pool, world), loss=returned, **options)


@pytest.mark.parametrize("case", ["cross entropy", "a sum over the batch size"])
def test_under_a_summed_loss_reduction(case):
    model, optimizer, _ = private(build(SOUND[case]), loss_reduction="sum")
    for examples in (6, 3, 5):
        assert_step_is_exact(model, optimizer, *batch(examples), divisor=1)


def test_a_time_major_model():
    def time_major(model, x, y, criterion=None):
        return returned(model, x.transpose(0, 1), y.T, criterion)

    def loss(m, x, y):
        return cross_entropy(m, x, y) * terms(m, x, y).mean() + SOUND["picked rows"](m, x, y)

    model, optimizer, _ = private(build(loss), batch_first=False)
    for examples in (4, 6, 2, 4):
        assert_step_is_exact(model, optimizer, *batch(examples), time_major)


def test_a_check_with_one_step_does_not_vouch_for_the_order_of_several():
    model, optimizer, _ = private(build(SOUND["time-major inside"]))
    x, y = batch()
    for length in (1, 1, 1, 4, 1, 3):
        assert_step_is_exact(model, optimizer, x[:, :length], y[:, :length])


def test_the_logits_are_not_kept_twice():
    def peak(model, optimizer):
        def step():
            model(x, y).backward()
            optimizer.step()

        return peak_of_run(step)

    x, y = on_device(batch(length=64))
    plain = build(cross_entropy).to(device())
    plain.b = nn.Linear(4, 4096, device=device())
    ours = peak(*private(copy.deepcopy(plain))[:2])
    assert ours < 1.1 * peak(plain, torch.optim.SGD(plain.parameters()))


def test_a_vae_that_draws_noise_and_reconstructs_probabilities():
    def loss(m, x, y):
        scores = logits(m, x)
        scores = scores + 1e-7 * torch.randn_like(scores)
        error = F.binary_cross_entropy(scores.sigmoid(), x, reduction="sum")
        return error / len(x) + (divergence(m, x) / len(x)).sum()

    x, y = batch()
    assert_exact(build(loss), x.sigmoid(), y, loss=returned)


def test_a_term_that_is_switched_on_late():
    def annealed(m, x, y):
        return terms(m, x, y).mean() + divergence(m, x).sum() * (m.beta / len(x))

    model, optimizer, _ = private(build(annealed))
    for model.beta in (0.0, 0.0, 0.0, 0.1, 0.2, 0.3):
        assert_step_is_exact(model, optimizer, *batch())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("general", [False, True])
def test_an_example_that_is_not_finite_adds_nothing(general):
    def loss(m, x, y):
        hidden = torch.hypot(m.a(x), m.b.bias) if general else m.a(x)
        return m.b(hidden).square().sum() / len(x) + x[:, 0, 0].abs().log().mean()

    model, optimizer, _ = private(build(loss))
    for step in range(5):
        x, y = batch()
        x[0, 0, 0] = torch.nan if step % 2 else 0.0  # with 0, only the loss is infinite
        assert_step_is_exact(model, optimizer, x, y, kept=slice(1, None))


def test_a_loss_that_is_only_logged_keeps_its_value():
    plain, x, y = models.gpt2()
    model, optimizer, criterion = private(copy.deepcopy(plain))
    expected = plain(x, labels=y).loss.item()
    x, y = on_device([x, y])
    for _ in range(3):
        output = model(x, labels=y)
        criterion(output.logits.flatten(0, 1), y.flatten()).backward()
        optimizer.step()
        assert output.loss.shape == ()
        assert output.loss.item() == pytest.approx(expected, rel=1e-6)
    with torch.no_grad():
        assert model(x, labels=y).loss.item() == pytest.approx(expected, rel=1e-6)


def balanced(m, x, y):
    shares = logits(m, x).softmax(2).mean((0, 1))
    return cross_entropy(m, x, y) + shares.square().sum()


def negatives(m, x, y):
    z = logits(m, x)[:, 0]
    return F.cross_entropy(z @ z.T, torch.arange(len(z), device=z.device))


def hooked(m, x, y):
    loss = cross_entropy(m, x, y)
    if loss.requires_grad:
        loss.register_hook(torch.neg)
    return loss


UNSOUND = {
    "load balancing": balanced,
    "in-batch negatives": negatives,
    "the worst example": lambda m, x, y: terms(m, x, y).max(),
    "a total in each term": lambda m, x, y: (terms(m, x, y) / (y >= 0).sum()).sum(),
    "a count of picked rows": lambda m, x, y: terms(m, x, y).sum() / len(y[y >= 0]),
    "a sum of picked labels": lambda m, x, y: terms(m, x, y).sum() / y[y >= 0].sum(),
    "the root of the batch size": lambda m, x, y: terms(m, x, y).sum() / len(x) ** 0.5,
    "a hook": hooked,
}


def refuse(model, loss, message, examples=4):
    model, optimizer, _ = private(model)
    optimizer.param_groups[0]["lr"], before = 1.0, weights(model)
    with pytest.raises(UnsupportedModelError, match=message):
        loss(model, *on_device(batch(examples))).backward()
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("examples", [4, 5])
@pytest.mark.parametrize("case", UNSOUND)
def test_a_loss_of_the_whole_batch_is_refused(case, examples):
    refuse(build(UNSOUND[case]), returned, "split by example|mixes examples", examples)


def test_a_load_balancing_term_in_hugging_faces_loss_is_refused():
    def loss(model, x, y):
        return model(y.clamp(min=0), labels=y, output_router_logits=True).loss

    refuse(models.mixtral()[0], loss, "load-balancing|mixes examples")


@pytest.mark.parametrize("examples", [1, 4])
@pytest.mark.parametrize("count", [12, torch.tensor(12)], ids=["number", "tensor"])
def test_a_divisor_from_outside_is_refused(count, examples):
    def loss(model, x, y):
        return model(y.clamp(min=0), labels=y, num_items_in_batch=count).loss

    refuse(models.gpt2()[0], loss, "num_items_in_batch", examples)


def test_a_divisor_that_only_equals_an_argument_is_accepted():
    model, optimizer, _ = private(build(lambda m, x, y, epoch: terms(m, x, y).sum() / len(x)))
    assert_step_is_exact(model, optimizer, *batch(6), lambda m, x, y, _=None: m(x, y, 6))


def test_a_sum_that_the_loop_divides_by_the_batch_size_is_refused():
    refuse(build(SOUND["sum"]), lambda m, x, y: m(x, y) / len(x), "scales by the batch's 4")


def test_a_count_that_passed_for_the_batch_size_is_refused_once_it_differs():
    model, optimizer, _ = private(build(UNSOUND["a count of picked rows"]))
    x, y = batch()
    for _ in range(3):
        assert_step_is_exact(model, optimizer, x, y.clamp(min=0))
    with pytest.raises(UnsupportedModelError, match="mixes examples"):
        model(*on_device([x, y])).backward()
