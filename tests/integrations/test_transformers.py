import contextlib
import json
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from peft import PromptTuningConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence

from fsdp_dp import CheckpointError, PrivacyEngine, UnsupportedModelError, language_model_loss
from fsdp_dp.figures import rounded_up
from fsdp_dp.integrations import common, model_losses
from fsdp_dp.integrations.padding import PaddingCheck
from tests.support import frameworks as f
from tests.support import models
from tests.support.pool import device
from tests.support.trainers import bert, lora, train, trainer_for


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [("ddp", None), ("ddp", "bf16"), ("fsdp", None), ("fsdp", "bf16"), ("fsdp", "fp16")],
)
def test_it_gives_the_plain_loops_weights_and_epsilon(pool, tmp_path, strategy, precision):
    expected = pool.run(2, f.plain_loop, strategy, precision)[0]
    actual, logs = pool.run(2, train, tmp_path, strategy, precision)[0]
    f.assert_same(actual, expected, precision)
    assert logs[-1]["epsilon"] == expected[1]


def train_on_a_mean(folder):
    def mean_loss(outputs, labels):
        dtypes[torch.is_grad_enabled()] = outputs.logits.dtype
        return language_model_loss(outputs.logits, labels).mean()

    dtypes = {}
    return train(folder, "ddp", "bf16", own={"compute_loss_func": mean_loss})[0], dtypes


def test_a_scalar_loss_takes_its_mean_in_full_precision(pool, tmp_path):
    actual, dtypes = pool.run(2, train_on_a_mean, tmp_path)[0]
    assert dtypes == {False: torch.bfloat16, True: torch.float32}
    f.assert_same(actual, pool.run(2, f.plain_loop, "ddp", "bf16")[0], "bf16")


@pytest.mark.slow
@pytest.mark.parametrize("build", [f.build, lora])
def test_checkpointing_evaluation_saving_and_resuming(pool, tmp_path, build):
    options = {"build": build, "save_strategy": "steps", "save_steps": 2}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "gradient_checkpointing": True}
    expected = pool.run(2, f.plain_loop, "fsdp", None, build)[0]
    whole, logs = pool.run(2, train, tmp_path, "fsdp", **options)[0]
    f.assert_same(whole, expected)
    evaluations = [entry for entry in logs if "eval_loss" in entry]
    assert 0 < evaluations[0]["epsilon"] < evaluations[1]["epsilon"]
    saved = tmp_path / f"checkpoint-{f.STEPS}"
    assert json.loads((saved / "privacy.json").read_text())["epsilon"] == expected[1]
    assert not list(saved.glob("rng_state*"))
    args = torch.load(saved / "training_args.bin", weights_only=False)
    assert args.gradient_accumulation_steps == f.PARTS
    if build is f.build:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(saved)
        torch.testing.assert_close(loaded.state_dict(), whole[0])
    else:
        assert (saved / "adapter_model.safetensors").exists()
    resume = str(tmp_path / "checkpoint-2")
    f.assert_same(pool.run(2, train, tmp_path, "ddp", resume=resume, **options)[0][0], expected)


def test_the_key_is_not_the_arguments_seed_and_a_target_is_met(pool, tmp_path):
    privacy = {"target_epsilon": 8.0, "accountant": "rdp"}
    options = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True}
    first, second = (
        pool.run(2, train, tmp_path / name, "fsdp", privacy=privacy, **options)[0][0]
        for name in "ab"
    )
    assert 7.9 < first[1] <= 8
    assert first[2] == f.STEPS
    assert (first[0]["lm_head.weight"] - second[0]["lm_head.weight"]).abs().mean() > 0.01


def after_three_other_steps(folder, **options):
    engine = PrivacyEngine(accountant="rdp")
    engine.accountant.load_state_dict({"mechanism": "rdp", "history": [(4.0, 0.1, 3)]})
    train(folder, "ddp", own={"engine": engine}, max_steps=2, **options)


def test_a_resumed_run_that_is_longer_ends_at_its_target(pool, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2}
    first = {"target_epsilon": 8.0, "accountant": "rdp"}
    pool.run(2, after_three_other_steps, tmp_path, privacy=first, **options)
    options |= {"privacy": first | {"target_epsilon": 9.0}, "resume": True}
    (_, epsilon, steps), _ = pool.run(2, train, tmp_path, "ddp", **options)[0]
    assert steps == 3 + f.STEPS
    assert 8.9 < epsilon <= 9


def refusals(folder):
    def odd_loss():
        model = f.build()
        model.loss_function = lambda logits, **_: logits.square().mean()
        return model

    with f.as_under_torchrun():
        for option in ({"neftune_noise_alpha": 5.0}, {"auto_find_batch_size": True}):
            with pytest.raises(ValueError, match=next(iter(option))):
                trainer_for(folder, "ddp", **option)
        with pytest.warns(UserWarning, match="max_grad_norm has no effect"):
            trainer = trainer_for(folder, "ddp", max_grad_norm=0.1)
        with pytest.raises(CheckpointError, match="no privacy account"):
            trainer.train(os.fspath(folder))
        with pytest.raises(UnsupportedModelError, match="compute_loss_func"):
            trainer_for(folder, "ddp", build=odd_loss).train()
        trainer.args.deepspeed_plugin = object()
        with pytest.raises(ValueError, match="deepspeed_plugin"):
            type(trainer)(f.build(), trainer.args, privacy=trainer.privacy)
        weighted = type("Weighted", (type(trainer),), {"_get_train_sampler": list})
        with pytest.raises(TypeError, match="_get_train_sampler"):
            weighted(f.build(), trainer_for(folder, "ddp").args, privacy=trainer.privacy)
        with pytest.raises(ValueError, match="precision other than 'bf16'"):
            trainer_for(folder, "ddp", "bf16", build=lambda: trainer.model)
        prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        with pytest.raises(ValueError, match="learnt prompt"):
            trainer_for(folder, "fsdp", build=lambda: get_peft_model(f.build(), prompt))
        seeded = {"data_collator": padded_on("right")}
        seeded["data_collator"].seed = 42
        with pytest.raises(ValueError, match="the collator's seed"):
            trainer_for(folder, "ddp", privacy={"target_epsilon": 8}, own=seeded)
        limited = {"engine": PrivacyEngine(accountant="rdp", max_epsilon=3, delta=1e-5)}
        with pytest.raises(ValueError, match="max_epsilon = 3 would end the run"):
            trainer_for(folder, "ddp", privacy={"target_epsilon": 8}, own=limited).train()
        adafactor = {"optimizer_cls_and_kwargs": (transformers.Adafactor, {})}
        with pytest.raises(ValueError, match="Adafactor cannot step sharded"):
            trainer_for(folder, "fsdp", own=adafactor).train()
        by_token = {"compute_loss_func": lambda outputs, labels: outputs.logits.mean(2)}
        with pytest.raises(UnsupportedModelError, match="one loss per example"):
            trainer_for(folder, "ddp", own=by_token).train()


def test_what_would_change_the_mechanism_is_refused(pool, tmp_path):
    pool.run(2, refusals, tmp_path)


def test_ranks_that_the_arguments_do_not_count_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    common.require_all_ranks(2, "TrainingArguments", "use_cpu=True")
    with pytest.raises(ValueError, match=r"counts 1 of the 2 processes.*use_cpu=True"):
        common.require_all_ranks(1, "TrainingArguments", "use_cpu=True")


def padded_on(side, width=None):
    def collate(records):
        rows = [record["input_ids"] for record in records]
        rows += [torch.ones(width).long()] if width else []
        ids = pad_sequence(rows, batch_first=True, padding_side=side)[: len(records)]
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.where(ids != 0, -100)}

    return collate


def moved_by_one_record(folder, collate, check_loop=True, **own):
    """Return how far the sum moves, in units of the bound, when a long record joins short ones."""
    sums = []
    for added in (0, 1):
        rows = [torch.tensor([7, 8, 9])] * 7 + [torch.full((8,), 5)] * added
        data = {"train_dataset": [{"input_ids": row} for row in rows], "data_collator": collate}
        whole = {"per_device_train_batch_size": len(rows), "gradient_accumulation_steps": 1}
        privacy = {"noise_multiplier": 0.0, "check_loop": check_loop}
        trainer = trainer_for(folder, "ddp", privacy=privacy, own=data | own, max_steps=1, **whole)
        trainer.train()
        momenta = [state["momentum_buffer"].flatten() for state in trainer.optimizer.state.values()]
        sums.append(torch.cat(momenta) * len(rows) / f.BOUND)
    return (sums[1] - sums[0]).norm().item()


def padding(folder):
    def over_all_tokens(outputs, labels, num_items_in_batch):
        return language_model_loss(outputs.logits, labels) / (labels != -100).sum()

    def over_the_width(outputs, labels):
        pairs = zip(outputs.logits, labels, strict=True)
        return torch.stack([F.cross_entropy(*pair, reduction="none").mean() for pair in pairs])

    with f.as_under_torchrun():
        assert 0.1 < moved_by_one_record(folder, padded_on("right")) < 1.001
        assert 0.1 < moved_by_one_record(folder, padded_on("left", 8)) < 1.001
        with pytest.raises(UnsupportedModelError, match="padding_side"):
            moved_by_one_record(folder, padded_on("left"))
        assert moved_by_one_record(folder, padded_on("left"), check_loop=False) > 1.001
        with pytest.raises(UnsupportedModelError, match=r"(?s)loss mixes.*labels != -100"):
            moved_by_one_record(folder, padded_on("right"), compute_loss_func=over_all_tokens)
        with pytest.raises(UnsupportedModelError, match=r"(?s)is padded.*def over_the_width"):
            moved_by_one_record(folder, padded_on("right"), compute_loss_func=over_the_width)


def pretraining(folder):
    ids = torch.arange(1, 5)
    data = [{"input_ids": ids, "labels": ids, "next_sentence_label": 1}]
    own = {"train_dataset": data * 4, "eval_dataset": data}
    with f.as_under_torchrun():
        trainer = trainer_for(folder, "ddp", build=lambda: bert("PreTraining"), own=own)
        trainer.train()
        batch = transformers.default_data_collator(data)
        expected = trainer.model.eval()(**{k: v.to(device()) for k, v in batch.items()}).loss
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item())


def test_a_task_with_two_kinds_of_labels_trains_on_the_models_own_loss(pool, tmp_path):
    pool.run(1, pretraining, tmp_path)


def test_padding_lets_no_record_move_the_others(pool, tmp_path):
    pool.run(1, padding, tmp_path)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_a_new_head_does_not_hide_that_the_model_sees_padding(masked, half):
    def losses(batch):
        with torch.autocast("cpu", enabled=half):
            logits = model(batch["input_ids"], batch["attention_mask"] if masked else None).logits
        return logits.float().logsumexp(1)

    torch.manual_seed(0)
    model = bert("SequenceClassification", initializer_range=0.2).eval()
    records = [{"input_ids": torch.arange(1, size)} for size in (3, 20)]
    refusal = pytest.raises(UnsupportedModelError, match="sees how far")
    with contextlib.nullcontext() if masked else refusal:
        PaddingCheck(records, padded_on("right")).refuse_if_seen(model, losses, half)


def test_left_padding_that_the_first_look_missed_is_refused_in_its_batch():
    records = [{"input_ids": torch.ones(size).long()} for size in (2, 3, 4, 4)]
    check = PaddingCheck(records[2:], collate := padded_on("left"))
    check.refuse_on_the_left(collate(records))
    with pytest.raises(UnsupportedModelError, match="padding_side"):
        check.refuse_on_the_left(collate(records[:2]))


def published(folder):
    class Stopper(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            seen.append((state.global_step, optimizer.accumulating))
            control.should_training_stop = state.global_step == 3

    def stated():
        dist.barrier()
        epsilon = json.loads((folder / "privacy.json").read_text())["epsilon"]
        dist.barrier()  # before the first rank writes it again
        return epsilon

    with f.as_under_torchrun():
        seen, options = [], {"eval_strategy": "steps", "eval_steps": 2}
        first = trainer_for(folder, "ddp", own={"callbacks": [Stopper]}, **options)
        first.train()
        assert seen == [(1, False), (2, False), (3, False)]
        first.save_model()
        first.create_model_card()
        assert stated() == (spent := first.privacy_engine.get_epsilon(1e-5))
        card = (folder / "README.md").read_text()
        assert f"ε = {rounded_up(spent):g}, δ = 1e-05" in card
        assert not re.search(r"Loss\b", card)
        assert "Epsilon" not in card

        second = trainer_for(folder, "ddp", build=lambda: first.model)
        assert "epsilon" not in second.evaluate()
        second.save_model()
        assert stated() == spent
        with pytest.raises(ValueError, match="another engine has trained this model for 3 steps"):
            second.train()
        going_on = {"own": {"engine": first.privacy_engine}, "build": lambda: first.model}
        third = trainer_for(folder, "ddp", privacy={"target_epsilon": 12}, max_steps=1, **going_on)
        assert 11.9 < third.train().metrics["epsilon"] <= 12
        assert len(first.privacy_engine.accountant) == 4
        with mock.patch.object(transformers.Trainer, "_push_from_checkpoint"):
            third._push_from_checkpoint(folder)
        assert 11.9 < stated() <= 12
        with pytest.raises(RuntimeError, match="has spent target_epsilon"):
            third.train()


def test_what_is_published_states_all_that_was_spent(pool, tmp_path):
    pool.run(2, published, tmp_path)


TOKENS = torch.tensor([[1, 0, 1, -100], [0, -100, -100, -100], [1, 1, 0, 1]])
ONE_EACH = torch.tensor([0, 1, 1])


@pytest.mark.parametrize(
    ("build", "labels"),
    [
        (lambda: bert("SequenceClassification"), {"labels": ONE_EACH}),
        (lambda: bert("SequenceClassification", num_labels=1), {"labels": ONE_EACH / 2}),
        (lambda: bert("SequenceClassification"), {"labels": torch.eye(3)[:, :2]}),
        (lambda: bert("TokenClassification"), {"labels": TOKENS}),
        (lambda: bert("MaskedLM"), {"labels": TOKENS}),
        (
            lambda: bert("QuestionAnswering"),
            {"start_positions": ONE_EACH, "end_positions": ONE_EACH + 1},
        ),
        (lambda: models.t5(decoder_start_token_id=0)[0], {"labels": TOKENS}),
        (lambda: models.gpt2()[0], {"labels": TOKENS.flip(1)}),
    ],
)
def test_each_examples_loss_is_the_models_own_on_it_alone(build, labels):
    model, ids = models.shaken(build()).eval(), torch.arange(1, 13).view(3, 4)
    alone = [model(ids[[i]], **{k: v[[i]] for k, v in labels.items()}).loss for i in range(3)]
    actual = model_losses.example_losses(model, model(ids, **labels), labels, 0.0)
    torch.testing.assert_close(actual, torch.stack(alone))


def test_the_loss_of_an_answer_does_not_see_the_padding():
    model, mask = models.shaken(bert("QuestionAnswering")).eval(), torch.tensor([[1, 1, 0, 0]])
    ids, labels = torch.arange(1, 5)[None], {"start_positions": ONE_EACH[1:2]}
    labels["end_positions"] = labels["start_positions"]
    actual = model_losses.example_losses(model, model(ids, mask), labels, 0.0, mask)
    torch.testing.assert_close(actual[0], model(ids[:, :2], **labels).loss)


def train_compiled(folder, **options):
    torch.compiler.reset()
    with f.as_under_torchrun():
        trainer = trainer_for(folder, "fsdp", max_steps=5, **options)
        trainer.train()
        regions = common.mechanism_in(trainer.optimizer).hooks.recorder.regions
        return f.outcome(trainer.model, trainer.privacy_engine), regions.calls.count


@pytest.mark.slow
def test_torch_compile_compiles_the_blocks(pool, tmp_path):
    options = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    (expected, none), (actual, calls) = (
        pool.run(2, train_compiled, tmp_path, **own)[0] for own in ({}, options)
    )
    f.assert_same(actual, expected, None)
    assert none == 0 < calls
