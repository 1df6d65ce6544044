"""DPTrainer takes the loss in chunks where that is the same loss."""

import functools
from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from fsdp_dp import UnsupportedModelError, language_model_loss, losses
from fsdp_dp.clipping.head import chunks
from fsdp_dp.integrations import trainer_chunks
from tests.support import frameworks as f
from tests.support import models
from tests.support.trainers import lora, trainer_for


def run(folder, strategy, chunked, precision=None, **options):
    """Return the outcome, the evaluation, and how often the head ran whole, by `model.training`."""
    privacy = {"noise_multiplier": f.SIGMA, "noise_seed": f.SEED, "chunked_loss": chunked}
    whole = {True: 0, False: 0}
    with (
        f.as_under_torchrun(),
        mock.patch.multiple(losses, _LARGE_VOCABULARY=41),
        mock.patch.multiple(chunks, _CHUNK_ON_CPU=400, _CHUNK_ON_DEVICE=400),
    ):
        torch.manual_seed(0)
        trainer = trainer_for(folder, strategy, precision, privacy=privacy, **options)
        head = trainer.model.get_output_embeddings()
        head = getattr(head, "base_layer", head)

        def note(layer, args, output):
            whole[trainer.model.training] += "forward" not in vars(layer) and len(args[0]) > 1

        head.register_forward_hook(note)
        trainer.train()
        metrics = trainer.evaluate()
        assert "epsilon_is_checked" not in trainer.privacy_engine.privacy_record(1e-5)
        return f.outcome(trainer.model, trainer.privacy_engine), metrics, whole


def compare(pool, folder, strategy, world=2, **options):
    """Require the same run with and without chunks. Return the first's metrics and counts."""
    (ours, metrics, whole), (theirs, expected, _) = (
        pool.run(world, run, folder, strategy, chunked, **options)[0] for chunked in (True, False)
    )
    f.assert_same(ours, theirs, options.get("precision"))
    tolerance = 1e-2 if options.get("precision") else 1e-5
    for name in expected.keys() & {"eval_loss", "eval_size"}:
        assert metrics[name] == pytest.approx(expected[name], rel=tolerance)
    return metrics, whole


def test_training_and_evaluation_hold_no_whole_logits(pool, tmp_path):
    _, whole = compare(pool, tmp_path, "fsdp", label_smoothing_factor=0.1)
    assert whole == {True: 0, False: 0}


def scaled():
    torch.manual_seed(0)
    config = transformers.GraniteConfig(vocab_size=41, logits_scaling=0.05, **models.LAYERS)
    return transformers.GraniteForCausalLM(config)


def t5():
    return models.t5(decoder_start_token_id=0)[0]


def bert():
    return models.bert()[0]


def with_decoder_inputs():
    records = [
        record | {"decoder_input_ids": record["input_ids"].flip(0)} for record in f.records()
    ]
    return {"train_dataset": records, "eval_dataset": records[:5]}


def doubled(trainer, *args, **kwargs):
    found = super(type(trainer), trainer).compute_loss(*args, **kwargs)
    return (2 * found[0], found[1]) if isinstance(found, tuple) else 2 * found


def size_of_logits(prediction):
    return {"size": float(abs(prediction.predictions).mean())}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "evaluates_whole"),
    [
        ({"build": lora, "precision": "bf16", "gradient_checkpointing": True}, False),
        ({"build": scaled}, False),
        ({"build": bert}, False),
        ({"build": t5, "own": with_decoder_inputs()}, False),
        ({"methods": {"compute_loss": doubled}}, True),
        ({"own": {"compute_metrics": size_of_logits}}, True),
    ],
    ids=["lora", "scaled", "masked", "t5", "override", "metrics"],
)
def test_other_models_and_uses(pool, tmp_path, options, evaluates_whole):
    _, whole = compare(pool, tmp_path, "ddp", 1, **options)
    assert (whole[True], whole[False] > 0) == (0, evaluates_whole)


def adapted(config):
    return get_peft_model(f.build(), config)


def own_loss(outputs, labels):
    return language_model_loss(2 * outputs.logits, labels)


HEAD = LoraConfig(r=2, target_modules=["lm_head"])
PROMPT = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"build": functools.partial(adapted, HEAD)},
        {"build": functools.partial(adapted, PROMPT)},
        {"build": t5},
        {"own": {"compute_loss_func": own_loss}},
    ],
    ids=["lora-on-the-head", "prompt", "no-decoder-inputs", "compute_loss_func"],
)
def test_what_needs_the_logits_still_gets_them(pool, tmp_path, options):
    assert compare(pool, tmp_path, "ddp", 1, **options)[1][True] > 0


def with_a_hook():
    model, widths = f.build(), []
    model.register_forward_hook(lambda _, args, output: widths.append(output.logits.shape[1]))
    return model


def of_one_length():
    model = f.build()
    model.get_input_embeddings().register_forward_hook(lambda _, args, x: x * torch.ones(8, 1))
    return model


def run_with_a_short_trial(*args, **options):
    with mock.patch.multiple(trainer_chunks, _TRIAL_TOKENS=4):
        return run(*args, **options)


@pytest.mark.parametrize(
    ("build", "strategy"),
    [
        (with_a_hook, "ddp"),
        (of_one_length, "ddp"),
        pytest.param(with_a_hook, "fsdp", marks=pytest.mark.slow),
        pytest.param(of_one_length, "fsdp", marks=pytest.mark.slow),
    ],
)
def test_a_model_that_fails_a_trial_still_trains(pool, tmp_path, build, strategy):
    world = 2 if strategy == "fsdp" else 1
    ours, theirs = (
        pool.run(world, run_with_a_short_trial, tmp_path, strategy, chunked, build=build)[0][0]
        for chunked in (True, False)
    )
    f.assert_same(ours, theirs)


def next_ids(trainer, inputs):
    inputs["input_ids"] = (inputs["input_ids"] + 1) % 41
    return super(type(trainer), trainer)._prepare_inputs(inputs)


def evaluate_with_prepared_inputs(folder):
    data = [own | {"input_ids": (own["input_ids"] + 1) % 41} for own in f.records()[:5]]
    with f.as_under_torchrun():
        expected = trainer_for(folder, "ddp", build=with_a_hook).evaluate(data)["eval_loss"]
        for vocabulary in (41, 8192):
            with mock.patch.multiple(losses, _LARGE_VOCABULARY=vocabulary):
                methods = {"_prepare_inputs": next_ids}
                trainer = trainer_for(folder, "ddp", build=with_a_hook, methods=methods)
            assert trainer.evaluate()["eval_loss"] == pytest.approx(expected)


def test_evaluation_prepares_its_inputs_once(pool, tmp_path):
    pool.run(1, evaluate_with_prepared_inputs, tmp_path)


def with_a_router_loss():
    model = models.mixtral("eager")[0]
    model.config.output_router_logits, model.router_aux_loss_coef = True, 1.0
    return model


def refused(folder):
    with pytest.raises(UnsupportedModelError, match="computes another loss"):
        run(folder, "ddp", True, build=with_a_router_loss)


def test_an_auxiliary_loss_is_not_dropped_in_silence(pool, tmp_path):
    pool.run(1, refused, tmp_path)


def test_a_trial_that_gives_another_loss_is_an_obstacle():
    model, x, y = models.llama()
    expected = language_model_loss(model(x).logits, y)
    assert losses.obstacle_to(losses.ChunkedLoss(model), expected, y, x) is None
    assert "differs" in losses.obstacle_to(losses.ChunkedLoss(model, shift=False), expected, y, x)
