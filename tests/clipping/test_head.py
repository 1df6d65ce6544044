"""ChunkedLoss: the head and its loss as one operation."""

import copy
import functools
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from fsdp_dp import ChunkedLoss, PrivacyEngine, UnsupportedModelError, language_model_loss
from fsdp_dp.clipping.head.chunks import Head
from tests.support import models, reference
from tests.support.pool import device
from tests.support.training import on_ranks, private_sums, privatise, whole, wrap

pytestmark = pytest.mark.filterwarnings("ignore:This step is charged with no amplification")

WORDS, WIDTH = 41, 8
KEPT = 10**6  # a chunk that holds all logits
SHORT, LONG = 3, 12  # lengths that take ghost norms, and materialized gradients


def unchanged(logits):
    return logits


def capped(logits):
    logits = torch.tanh(logits / 2) * 2
    logits *= 1.5
    return logits.contiguous()


class Language(nn.Module):
    def __init__(self, head="trained", bias=False, tail=unchanged, words=WORDS):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.tail = nn.Embedding(words, WIDTH), tail
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())])
        self.head, self.recomputes = nn.Linear(WIDTH, words, bias), False
        if head == "tied":
            self.head.weight = self.tokens.weight
        self.requires_grad_(head != "alone")
        self.head.weight.requires_grad_(head != "frozen")

    def forward(self, ids):
        hidden, block = self.tokens(ids).cumsum(1), self.blocks[0]
        hidden = (
            checkpoint(block, hidden, use_reentrant=False) if self.recomputes else block(hidden)
        )
        return self.tail(self.head(hidden))


def data(length, examples=6, words=WORDS):
    torch.manual_seed(1)
    x, y = models.tokens(examples, length, words)
    y[1, :2] = x[1, :2]  # the head and the table meet in these rows
    return x, y


def plain(model, x, y, criterion=None, smoothing=0.0):
    """Return the loss of a batch of one."""
    output = model(x)
    logits = getattr(output, "logits", output)[0]
    total = F.cross_entropy(logits, y[0], reduction="sum", label_smoothing=smoothing)
    return total / max(int((y != -100).sum()), 1)


def chunked(model, x, y, criterion=None, *, chunk=1200, smoothing=0.0, falls_back=False):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if falls_back else "error", "The model's whole logits")
        loss_of = ChunkedLoss(model, shift=False, chunk_size=chunk, label_smoothing=smoothing)
        losses = loss_of(y, x)
    return losses.sum() / max(len(losses), 1)


def assert_exact(model, x, y, *, run=private_sums, tolerance=1e-5, given=None, **options):
    given = {"chunk": 600} | (given or {})
    alone = functools.partial(plain, smoothing=given.get("smoothing", 0.0))
    gradients = reference.example_gradients(model, alone, x, y)
    bound = reference.median_norm(gradients)
    for found in run(model, x, y, bound, loss=functools.partial(chunked, **given), **options):
        reference.assert_matches(found, reference.clipped_sum(gradients, bound), tolerance)


@pytest.mark.parametrize(("length", "chunk"), [(SHORT, 600), (LONG, 2000), (SHORT, KEPT)])
@pytest.mark.parametrize("head", ["trained", "tied", "frozen", "alone"])
def test_each_example_is_clipped_exactly(head, length, chunk):
    assert_exact(Language(head), *data(length), given={"chunk": chunk})


@pytest.mark.parametrize(("length", "chunk"), [(SHORT, 600), (LONG, 2000), (LONG, KEPT)])
@pytest.mark.parametrize("head", ["tied", "frozen"])
def test_a_bias_a_cap_and_smoothing(head, length, chunk):
    given = {"chunk": chunk, "smoothing": 0.2}
    assert_exact(Language(head, bias=True, tail=capped), *data(length), given=given)


@pytest.mark.slow
@pytest.mark.parametrize("length", [SHORT, LONG])
def test_with_checkpoints_and_in_bf16(length):
    model = Language("tied")
    model.recomputes = True
    assert_exact(model, *data(length))
    assert_exact(model, *data(length), bf16=True, tolerance=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_on_two_ranks(pool, strategy, bf16):
    options = {"run": on_ranks(pool, 2), "strategy": strategy, "bf16": bf16}
    options["tolerance"] = 0.04 if bf16 else 1e-5
    for head, length in [("tied", SHORT), ("trained", LONG), ("frozen", SHORT)]:
        assert_exact(Language(head, bias=True), *data(length), given={"chunk": 300}, **options)
    assert_exact(*models.llama(), **options)
    assert_exact(Language(), *(t[1:2] for t in data(SHORT)), given={"chunk": 100}, **options)


def gemma():
    torch.manual_seed(0)
    sizes = models.LAYERS | {"vocab_size": WORDS, "num_key_value_heads": 1, "head_dim": 4}
    config = transformers.Gemma2Config(**sizes, final_logit_softcapping=0.1, use_cache=False)
    return models.shaken(transformers.Gemma2ForCausalLM(config)), *models.tokens()


@pytest.mark.slow
@pytest.mark.parametrize("build", [gemma, models.gpt2, models.bert])
def test_stock_models(build):
    assert_exact(*build(), tolerance=1e-4)


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_per_layer_clipping(length):
    model, (x, y) = Language("tied"), data(length)
    options = {"private": {"clipping": "per_layer"}}
    found = private_sums(model, x, y, 0.3, loss=functools.partial(chunked, chunk=600), **options)
    reference.assert_matches(found[2], private_sums(model, x, y, 0.3, **options)[2], 1e-5)


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_two_calls_in_one_loss(length):
    def twice(loss):
        return lambda m, x, y, _=None: loss(m, x, y) + 2 * loss(m, x.flip(1), y)

    model, (x, y) = Language("tied"), data(length)
    gradients = reference.example_gradients(model, twice(plain), x, y)
    bound, loss = reference.median_norm(gradients), twice(functools.partial(chunked, chunk=600))
    for found in private_sums(model, x, y, bound, loss=loss):
        reference.assert_matches(found, reference.clipped_sum(gradients, bound), 1e-5)


def test_tokens_may_be_weighted():
    def weights(y):
        return torch.arange(1.0, 1 + y.shape[1])

    def alone(model, x, y):
        return (F.cross_entropy(model(x)[0], y[0], reduction="none") * weights(y)).sum()

    def by_token(model, x, y, _):
        losses, likeliest = ChunkedLoss(model, shift=False, chunk_size=600).by_token(y, x)
        assert torch.equal(likeliest, original(x).argmax(-1))
        return (losses * weights(y)).sum(1).mean()

    original, (x, y) = Language("tied"), data(SHORT)
    gradients = reference.example_gradients(original, alone, x, y)
    bound = reference.median_norm(gradients)
    for found in private_sums(original, x, y, bound, loss=by_token):
        reference.assert_matches(found, reference.clipped_sum(gradients, bound), 1e-5)


OWNERS = [1, 0, 1, 2, 1, 0]


def sums_over_people(model, x, y, bound, strategy="single"):
    model = wrap(copy.deepcopy(model), strategy)
    model, optimizer, _, loader = privatise(
        model,
        TensorDataset(x, y),
        batch_size=3,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        max_grad_norm=bound,
        user_ids=OWNERS,
        max_records_per_user=3,
    )
    sums = []
    for _ in range(3):
        for x, y in loader:
            chunked(model, x.to(device()), y.to(device()), chunk=100).backward()
            optimizer.step()
        sums.append({name: 3 * whole(p.grad) for name, p in model.named_parameters()})
    return sums


@pytest.mark.parametrize(
    ("length", "strategy"),
    [(2, "single"), (SHORT, "single"), (LONG, "single")]
    + [pytest.param(length, "fsdp", marks=pytest.mark.slow) for length in (2, SHORT)],
)
def test_people_as_the_unit(pool, length, strategy):
    model, (x, y) = Language("tied", bias=True), (t[:, :length] for t in data(LONG))
    model.head.bias.data += 100  # whose exponential overflows, in the rows that fill a person up
    each, means = reference.example_gradients(model, plain, x, y), []
    for person in range(3):
        own = [g for g, owner in zip(each, OWNERS, strict=True) if owner == person]
        means.append({name: sum(g[name] for g in own) / len(own) for name in own[0]})
    given = model, x, y, (bound := reference.median_norm(means)), strategy
    runs = pool.run(2, sums_over_people, *given) if strategy == "fsdp" else None
    for found in runs[0] if runs else sums_over_people(*given):
        reference.assert_matches(found, reference.clipped_sum(means, bound), 1e-4)


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_an_example_that_is_not_finite_adds_nothing_and_a_huge_one_is_clipped(length):
    def loss(model, x, y, _):
        losses = ChunkedLoss(model, shift=False, chunk_size=600)(y, x)
        return (losses * torch.where(x[:, 0] == 39, torch.nan, 1 + 1e25 * (x[:, 0] == 40))).mean()

    model, (x, y) = Language("tied"), data(length)
    x[:, 0] = torch.tensor([1, 39, 2, 40, 3, 4])
    gradients = reference.example_gradients(model, plain, x, y)
    bound = reference.median_norm(gradients)
    gradients[3] = {name: 1e25 * gradient for name, gradient in gradients[3].items()}
    del gradients[1]
    with warnings.catch_warnings(action="ignore"):
        for found in private_sums(model, x, y, bound, loss=loss):
            reference.assert_matches(found, reference.clipped_sum(gradients, bound), 1e-5)


def test_logits_that_do_not_repeat_end_the_step(monkeypatch):
    strip = Head.strip
    monkeypatch.setattr(Head, "strip", lambda *args: strip(*args) * (1 + torch.rand(())))
    with pytest.raises(RuntimeError, match="came out otherwise the second time"):
        private_sums(Language(), *data(SHORT), 1.0, loss=functools.partial(chunked, chunk=600))


@pytest.mark.parametrize("head", ["tied", "frozen"])
def test_without_privacy_it_gives_the_plain_gradients(head):
    model, (x, y) = Language(head, bias=True, tail=capped).double(), data(LONG)
    trained = [p for p in model.parameters() if p.requires_grad]
    expected = language_model_loss(model(x), y, label_smoothing=0.1)
    found = ChunkedLoss(model, chunk_size=600, label_smoothing=0.1)(y, x)
    torch.testing.assert_close(found, expected)
    gradients = (
        torch.autograd.grad(losses.square().sum(), trained) for losses in (found, expected)
    )
    torch.testing.assert_close(*gradients)


class Watched(TorchDispatchMode):
    """Notes the largest tensor, and counts the multiplications in matrix products."""

    def __init__(self):
        super().__init__()
        self.largest = self.multiplications = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.largest = max(self.largest, tensor.untyped_storage().nbytes() // 4)
        if func.__name__.split(".")[0] in ("mm", "bmm", "addmm", "addmm_", "baddbmm_"):
            self.multiplications += result.numel() * args[-1].shape[-2]
        return result


@pytest.mark.parametrize(
    ("head", "examples", "length", "products"),
    [
        ("tied", 2, 128, 4),
        pytest.param("frozen", 2, 128, 2, marks=pytest.mark.slow),
        pytest.param("tied", 32, 4, 5, marks=pytest.mark.slow),
    ],
)
def test_no_step_holds_the_logits_and_the_products_are_counted(head, examples, length, products):
    model, (x, y) = Language(head, words=4096), data(length, examples, 4096)
    logits = examples * length * 4096
    model, optimizer, *_ = privatise(model, batch_size=examples)
    for _ in range(3):  # of which two are checked
        with Watched() as seen:
            chunked(model, x, y, chunk=logits // 8).backward()
            optimizer.step()
        assert seen.largest <= logits // 8
    # The rest is the blocks', the sum over the examples, and the Gram matrices.
    assert products <= seen.multiplications / (logits * WIDTH) < products + 0.6


def centred(logits):
    return logits - logits.mean(-1, keepdim=True) * logits.tanh()


def with_lora_on_the_head():
    adapters = LoraConfig(r=2, target_modules=["head"], init_lora_weights=False)
    return get_peft_model(Language(), adapters)


def with_a_checkpointed_head():
    parts = {"tokens": nn.Embedding(WORDS, WIDTH), "head": nn.Linear(WIDTH, WORDS)}
    return models.Composed(
        lambda m, x: checkpoint(m.head, m.tokens(x), use_reentrant=False), **parts
    )


def with_no_linear_head():
    parts = {"tokens": nn.Embedding(WORDS, WIDTH)}
    return models.Composed(lambda m, x: m.tokens(x) @ m.tokens.weight.T, **parts)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (functools.partial(Language, tail=centred), "calls mean on its head's output"),
        (with_lora_on_the_head, "calls add on its head's output"),
        (with_a_checkpointed_head, "runs in a checkpoint"),
        (with_no_linear_head, "do not come from an nn.Linear"),
    ],
)
def test_any_other_model_gets_the_same_loss_from_its_whole_logits(build, reason):
    model, (x, y) = build(), data(SHORT)
    with pytest.warns(UserWarning, match=reason):
        ChunkedLoss(model)(y, x)
    assert_exact(model, x, y, given={"falls_back": True})


def test_a_module_around_the_private_model_gets_the_whole_logits():
    def through_a_wrapper(model, x, y, _):
        outer = models.Composed(lambda m, x: m.inner(x), inner=model)
        with pytest.warns(UserWarning, match="a part that is private"):
            return ChunkedLoss(outer, shift=False)(y, x).mean()

    model, (x, y) = Language(), data(SHORT)
    expected = reference.clipped_sum(reference.example_gradients(model, plain, x, y), 0.1)
    for found in private_sums(model, x, y, 0.1, loss=through_a_wrapper):
        reference.assert_matches(found, expected, 1e-5)


def test_a_model_that_overwrites_its_heads_input_is_refused():
    def forward(m, x):
        logits = m.head(hidden := m.tokens(x))
        hidden.zero_()
        return logits

    model = models.Composed(forward, tokens=nn.Embedding(WORDS, 8), head=nn.Linear(8, WORDS))
    with pytest.raises(UnsupportedModelError, match="overwrites its head's input"):
        chunked(model, *data(SHORT))


def test_mixing_before_the_head_is_refused():
    model = Language()
    model.head.register_forward_pre_hook(lambda _, args: args[0] - args[0].detach().mean(0))
    with pytest.raises(UnsupportedModelError, match="mixes examples"):
        private_sums(model, *data(SHORT), 1.0, loss=chunked)


def test_a_model_that_reads_its_logits_only_in_a_check_is_refused():
    model = Language(tail=lambda logits: logits if torch.is_grad_enabled() else centred(logits))
    with pytest.raises(UnsupportedModelError, match="only in some runs"):
        private_sums(model, *data(SHORT), 1.0, loss=chunked)


def train_on_padded_texts(loss_of, batch_size=4):
    torch.manual_seed(0)
    texts = [torch.randint(1, WORDS, (length,)) for length in (5, 3, 12, 4, 7, 3, 9, 6)]
    model, engine = Language("tied"), PrivacyEngine(seed=1, accountant="rdp")
    collate = functools.partial(pad_sequence, batch_first=True)
    model, optimizer, _, loader = privatise(
        model, DataLoader(texts, batch_size, collate_fn=collate), engine=engine, noise_multiplier=1
    )
    sizes = []
    for ids in (ids for _ in range(16 // len(loader)) for ids in loader):
        loss_of(ChunkedLoss(model, chunk_size=200), ids).backward()
        optimizer.step()
        sizes.append(len(ids))
    return engine.privacy_record(1e-5), sizes


def test_padded_and_empty_batches_pass_the_loops_checks():
    def loss_of(chunks, ids):
        return chunks(ids.masked_fill(ids == 0, -100), ids).mean()

    record, sizes = train_on_padded_texts(loss_of, batch_size=1)
    assert "epsilon_is_checked" not in record
    assert min(sizes) == 0
    assert max(sizes) > 1


@pytest.mark.parametrize(
    ("labels", "fault"),
    [
        (lambda ids: ids, "pad"),
        (lambda ids: ids.masked_fill(ids == 0, -100).roll(1, 0), "example"),
    ],
)
def test_labels_on_the_padding_or_of_other_examples_are_refused(labels, fault):
    with pytest.raises(UnsupportedModelError, match=fault):
        train_on_padded_texts(lambda chunks, ids: chunks(labels(ids), ids).mean())


def test_the_model_stays_as_it_was_after_a_failure_and_in_a_pickle():
    model, (x, y) = Language(), data(SHORT)
    expected, loss_of = model(x), ChunkedLoss(model)
    with pytest.raises(IndexError):
        loss_of(y, x + WORDS)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(model(x), expected)
    assert torch.equal(loaded(x), expected)
    torch.testing.assert_close(ChunkedLoss(loaded)(y, x), loss_of(y, x))


def test_bad_arguments():
    model, (x, y) = Language(), data(SHORT)
    with pytest.raises(TypeError, match="the labels come first"):
        ChunkedLoss(model)({"input_ids": x})
    with pytest.raises(ValueError, match="chunk_size"):
        ChunkedLoss(model, chunk_size=0)
    with pytest.raises(ValueError, match="label_smoothing"):
        ChunkedLoss(model, label_smoothing=1.5)
    with pytest.raises(ValueError, match="labels' shape"), warnings.catch_warnings(action="ignore"):
        ChunkedLoss(model)(y[:, 1:], x)
