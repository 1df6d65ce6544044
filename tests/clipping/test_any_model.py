"""Whole models and odd expressions against the one-example loop, in every strategy."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn

from tests.support import models, reference, zoo
from tests.support.models import Composed, shaken
from tests.support.pool import device
from tests.support.training import (
    assert_exact,
    classify,
    on_ranks,
    padded,
    private_sums,
    privatise,
    whole,
    wrap,
)
from tests.support.zoo import N


# DP-DDP clips as one process does.
@pytest.fixture(params=["single", pytest.param("ddp", marks=pytest.mark.slow), "fsdp"])
def exact(request, pool):
    run = private_sums if request.param == "single" else on_ranks(pool, 2)
    return partial(assert_exact, run=run, strategy=request.param)


def batch(examples):
    torch.manual_seed(1)
    return torch.randn(examples, N, N), torch.randint(N, (examples, N))


@pytest.mark.parametrize("case", zoo.CASES)
def test_zoo(case, exact):
    model = partial(zoo.build, case)
    alone = exact.keywords["strategy"] == "single"
    exact(model, *batch(N if alone else 2 * N), general=zoo.GENERAL[case])


@pytest.mark.parametrize("case", zoo.CASES)
def test_zoo_with_one_example_on_one_rank_and_none_on_the_other(case, pool):
    model = partial(zoo.build, case)
    assert_exact(model, *batch(1), run=on_ranks(pool, 2), strategy="fsdp", general=None)


def translated(model, x, y, criterion=None):
    def run(ids):
        return model(input_ids=ids, attention_mask=ids != 0, decoder_input_ids=ids.flip(1) // 2)

    return classify(run, x, y, criterion)


def unmasked(model, x, y, criterion=None):
    return classify(lambda ids: model(ids, decoder_input_ids=ids // 2), x, y, criterion)


def doubled(x, y):
    """Return twice the examples, so that each of two ranks has as many as there are tokens."""
    return torch.cat([x, x.roll(1, 0).where(x != 0, x)]), torch.cat([y, y])


MODELS = {
    "tied Llama": (models.llama, padded),
    "untied Llama": (partial(models.llama, tied=False), classify),
    "GPT-2": (models.gpt2, padded),
    "BERT": (models.bert, padded),
    "ViT": (models.vit, classify),
    "T5": (models.t5, translated),
    "T5 with no mask": (models.t5, unmasked),
    "T5 with eager attention": (partial(models.t5, attn_implementation="eager"), translated),
    "Mixtral": (models.mixtral, padded),
    "Mixtral with a loop": (partial(models.mixtral, "eager"), padded),
    "Mixtral with a matrix per token": (partial(models.mixtral, "batched_mm"), classify),
    "Mixtral with idle experts": (partial(models.mixtral, experts=64), classify),
    "ResNet": (models.resnet, classify),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name, exact):
    build, loss = MODELS[name]
    model, x, y = build()
    exact(model, *((x, y) if exact.keywords["strategy"] == "single" else doubled(x, y)), loss=loss)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["tied Llama", "T5", "Mixtral"])
def test_gradient_checkpointing(name, reentrant, exact):
    build, loss = MODELS[name]
    model, x, y = build()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.disable_input_require_grads()  # a local function, which cannot be sent to a rank
    exact(model.train(), x, y, loss=loss)


def test_fp32_adapters_on_a_frozen_bf16_base(exact):
    model, x, y = models.llama()
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj", "embed_tokens"])
    model = shaken(get_peft_model(model.bfloat16(), config))
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    exact(model, x, y, tolerance=2e-2)


def preference(model, x, y, criterion=None):
    def score(ids):
        return model(ids).logits.log_softmax(2).gather(2, ids[..., None]).sum((1, 2))

    return -F.logsigmoid(0.1 * (score(x) - score(y.clamp(min=0)[:, :5]))).mean()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_two_calls_that_feed_one_loss(checkpointed, exact):
    model, x, y = models.llama()
    if checkpointed:
        model.gradient_checkpointing_enable()
        model.disable_input_require_grads()
    exact(model, x, y, loss=preference)


def with_own_embeddings(model, x, y, criterion=None):
    embed = model.get_input_embeddings()
    return classify(lambda ids: model(inputs_embeds=2 * embed(ids)), x, y, criterion)


def test_a_layer_that_the_loop_calls_before_the_model():
    assert_exact(*models.llama(), loss=with_own_embeddings, general=True)


def test_a_shared_mask_as_long_as_the_batch():
    def loss(model, x, y, criterion=None):
        mask = nn.Transformer.generate_square_subsequent_mask(N, x.device, x.dtype)
        return classify(partial(model, src_mask=mask), x, y, criterion)

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(N, 2, 40, 0.0, "gelu", batch_first=True)
    assert_exact(shaken(layer), *batch(N), loss=loss)


def test_ids_and_offsets_as_arguments():
    def loss(model, x, y, criterion=None):
        lengths = (x > 2).sum(1)
        return classify(lambda _: model(x[x > 2], lengths.cumsum(0) - lengths), x, y, criterion)

    torch.manual_seed(0)
    model = Composed(lambda m, *bags: m.a(m.bag(*bags)), bag=nn.EmbeddingBag(9, N), a=zoo.linear())
    x = torch.randint(9, (N, N))
    x[2] = 0
    assert_exact(model, x, torch.arange(N), loss=loss)


def test_batch_norm_in_eval_mode_with_trainable_scales():
    model, x, y = models.convnet()
    model[0][1] = nn.BatchNorm2d(8).eval()
    model[0][1].running_mean.normal_()
    assert_exact(shaken(model), x, y)


def steps_with_freezing(model, x, y, frozen, strategy):
    model, optimizer, criterion, _ = privatise(wrap(model, strategy), batch_size=len(x))
    optimizer.param_groups[0]["lr"] = 0.0
    share = slice(torch.distributed.get_rank(), None, 2)
    for word in frozen:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(word not in name)
        classify(model, x[share].to(device()), y[share].to(device()), criterion).backward()
        optimizer.step()
        yield {n: len(x) * whole(p.grad) for n, p in model.named_parameters() if p.grad is not None}


def listed(function, *args):
    return list(function(*args))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_freezing_and_unfreezing_between_steps(pool, strategy):
    model, x, y = models.gpt2()
    frozen = ["h.0", "weight", "nothing", "wte", "h.1", "bias"]
    updates = pool.run(2, listed, steps_with_freezing, model, x, y, frozen, strategy)[0]
    for word, update in zip(frozen, updates, strict=True):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(word not in name)
        gradients = reference.example_gradients(model, classify, x, y)
        reference.assert_matches(update, reference.clipped_sum(gradients, 1.0), 1e-5)


def test_positions_from_numpy_stay_fast():
    def forward(m, x):
        return x + m.places(torch.from_numpy(np.arange(x.shape[1])).to(x.device))

    x, y = batch(3)
    assert_exact(Composed(forward, places=nn.Embedding(N, N)), x, y, general=False)
