"""Real models' blocks run compiled, and exactly, however `torch.compile` is applied."""

import copy
import functools
import io
import itertools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import TensorDataset

from fsdp_dp import ChunkedLoss, PrivacyEngine, UnsupportedModelError, classification_loss
from tests.support import compiling, models
from tests.support.compiling import BACKEND, assert_exact, compile_blocks
from tests.support.steps import UNSOUND, Run, table
from tests.support.training import classify, privatise

slow = pytest.mark.slow
wrapped = functools.partial(torch.compile, backend=BACKEND)


def in_place(model):
    model.compile(backend=BACKEND)
    return model


def wrapped_blocks(model):
    for number, block in enumerate(model.model.layers):
        model.model.layers[number] = wrapped(block, fullgraph=True)
    return model


def wrapped_forwards(model):
    for block in model.model.layers:
        block.forward = wrapped(block.forward)
    return model


def body_in_place(model):
    in_place(model.model)
    return model


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return compile_blocks(model)


WAYS = {
    "blocks in place": {},
    "blocks wrapped": {"before": wrapped_blocks},
    "forwards wrapped": {"before": wrapped_forwards},
    "model wrapped": {"before": wrapped},
    "model in place": {"before": in_place},
    "body in place": {"before": body_in_place},
    "private model wrapped": {"before": None, "after": wrapped},
    "private model in place": {"before": None, "after": in_place},
    "two passes": {"before": checkpointed, "clipping_memory": 0},
    "one block kept": {"before": checkpointed, "clipping_memory": "40kB"},
    "bf16": {"bf16": True, "tolerance": 0.1},
}
QUICK = [("two passes", "fsdp"), ("private model wrapped", "ddp")]


@pytest.mark.parametrize(
    ("way", "strategy"),
    [
        pytest.param(way, strategy, marks=[] if (way, strategy) in QUICK else slow)
        for way in WAYS
        for strategy in ("fsdp", "ddp")
    ],
)
def test_a_llamas_blocks_run_compiled(pool, way, strategy):
    options = {"on": pool, "strategy": strategy, "sizes": [8] * 6, **WAYS[way]}
    assert assert_exact(*models.llama(), **options) == (2, [])


@slow
def test_inductor_is_exact_as_sizes_change():
    before = functools.partial(compile_blocks, backend="inductor", dynamic=True)
    assert assert_exact(*models.llama(), before=before, sizes=[8, 8, 8, 8, 5, 7]) == (2, [])


@slow
@pytest.mark.parametrize("family", ["gpt2", "bert", "vit", "resnet"])
def test_other_families_run_compiled(family):
    calls, said = assert_exact(*getattr(models, family)(), before=None, after=wrapped)
    assert calls == 2
    assert not said


@slow
def test_adapters_run_compiled():
    model, x, y = models.llama()
    adapters = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    assert assert_exact(get_peft_model(model, adapters), x, y, tolerance=1e-4) == (2, [])


@slow
def test_experts_run_eagerly():
    calls, (said,) = assert_exact(*models.mixtral())
    assert calls == 0
    assert "model.layers.0, model.layers.1" in said


@slow
def test_t5_is_exact():
    def loss(model, x, y, criterion=None):
        return classify(lambda ids: model(input_ids=ids, decoder_input_ids=ids), x, y, criterion)

    calls, said = assert_exact(*models.t5(), loss=loss)
    assert calls or said


@slow
@pytest.mark.parametrize("way", ["model wrapped", "private model wrapped", "model in place"])
def test_the_loss_in_chunks_goes_with_it(way):
    def loss(model, x, y, criterion=None):
        if criterion is None:
            return classification_loss(model(x).logits, y).mean()
        with torch.no_grad():
            ChunkedLoss(model.eval(), shift=False)(y, x)
        return ChunkedLoss(model.train(), shift=False)(y, x).mean()

    assert assert_exact(*models.llama(), loss=loss, sizes=[8] * 6, **WAYS[way]) == (2, [])


def towers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))


@pytest.mark.filterwarnings("ignore:This step is charged")
def test_the_model_is_left_as_it_was():
    model, optimizer, criterion, _ = privatise(towers())
    compiled, x = wrapped(model), torch.randn(4, 4)
    for _ in range(4):
        classify(compiled, x, x.argmax(1), criterion).backward()
        optimizer.step()
    assert compiling.compiled_calls(optimizer) == 2
    assert not any("forward" in vars(block) for block in model)
    torch.save(model, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    with torch.no_grad():
        for other in (compiled.eval(), wrapped(loaded), copy.deepcopy(model)):
            torch.testing.assert_close(other(x), model(x))


@pytest.mark.filterwarnings("ignore:This step is charged")
def test_a_compiled_model_trains_after_a_second_make_private():
    model, engine, x = towers(), PrivacyEngine(seed=0), torch.randn(4, 4)
    for _ in range(2):
        model, optimizer, criterion, _ = privatise(model, engine=engine)
    for _ in range(4):
        classify(wrapped(model), x, x.argmax(1), criterion).backward()
        optimizer.step()
    assert compiling.compiled_calls(optimizer) == 2


def test_compiled_code_takes_the_private_loaders_batches():
    model, _, _, loader = privatise(towers(), TensorDataset(torch.randn(4, 3, 4)))
    teacher = nn.Linear(4, 4).requires_grad_(False)
    (x,) = next(iter(loader))
    with torch.no_grad():
        for module in (teacher, model.eval()):
            torch.testing.assert_close(wrapped(module)(x), module(x))


def test_a_model_without_blocks_is_named():
    calls, (said,) = assert_exact(*models.mlp(), before=None, after=wrapped)
    assert calls == 0
    assert "no effect on Sequential: it has no blocks" in said


def test_compiling_goes_on_elsewhere_after_an_error():
    model = privatise(compile_blocks(towers()))[0]
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(4, 3))
    graphs = []
    torch.compile(lambda x: x.sin(), backend=lambda g, _: graphs.append(g) or g)(torch.ones(2))
    assert graphs


def test_compiling_the_loop_is_refused():
    model = privatise(towers())[0]
    with pytest.raises(UnsupportedModelError, match=r"torch\.compile is around"):
        torch.compile(lambda x: model(x).sum(), backend="eager")(torch.ones(4, 4))
    with pytest.raises(UnsupportedModelError, match=r"torch\.compile is around"):
        torch.compile(lambda y: y.sum().backward(), backend="eager")(model(torch.ones(4, 4)))
    with pytest.raises(UnsupportedModelError, match="loss mixes"):  # the loop is still followed
        Run(table()).train(UNSOUND["rmse"][0])


@slow
@pytest.mark.filterwarnings("ignore:This ε holds only while the seed")
def test_a_compiled_run_resumes_to_the_eager_runs_weights(tmp_path):
    def run(steps, compiled, resumes=False):
        torch.manual_seed(0)
        data, engine = (
            TensorDataset(torch.randn(64, 4), torch.randint(4, (64,))),
            PrivacyEngine(seed=0),
        )
        options = {"batch_size": 8, "engine": engine, "noise_multiplier": 1.0}
        model, optimizer, criterion, loader = privatise(towers(), data, **options)
        if resumes:
            engine.load_checkpoint(tmp_path, module=model, optimizer=optimizer)
        called = wrapped(model, dynamic=True) if compiled else model
        for x, y in itertools.islice(itertools.chain(loader, loader), steps):
            classify(called, x, y, criterion).backward()
            optimizer.step()
        assert bool(compiling.compiled_calls(optimizer)) == compiled
        engine.save_checkpoint(tmp_path, module=model, optimizer=optimizer)
        return model.state_dict()

    torch.compiler.reset()
    expected = run(12, compiled=False)
    run(6, compiled=True)
    torch.testing.assert_close(run(6, compiled=True, resumes=True), expected)
