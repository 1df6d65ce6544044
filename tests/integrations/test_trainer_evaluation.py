"""DPTrainer's evaluation: the mean loss, and generation."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.support import frameworks as f
from tests.support import models
from tests.support.trainers import bert, trainer_for


def masked_lm():
    torch.manual_seed(0)
    return models.shaken(bert("MaskedLM", **models.NO_DROPOUT))


def some_unlabelled():
    blank = {"labels": torch.full((8,), -100)}
    return [r | blank if n in (1, 4, 5) else r for n, r in enumerate(f.records()[:7])]


def losses(folder, strategy):
    own = {"train_dataset": some_unlabelled()[:2] * 8, "eval_dataset": some_unlabelled()}
    options = {"per_device_eval_batch_size": 2, "max_steps": 1, "per_device_train_batch_size": 4}
    with f.as_under_torchrun():
        trainer = trainer_for(folder, strategy, build=masked_lm, own=own, **options)
        return trainer.evaluate()["eval_loss"], trainer.train().training_loss


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "ddp"), (2, "fsdp")])
def test_each_example_with_labels_counts_once_and_no_other(pool, tmp_path, ranks, strategy):
    model = masked_lm()
    labelled = [r for r in some_unlabelled() if (r["labels"] >= 0).any()]
    each = [model(**{k: v[None] for k, v in r.items()}).loss.item() for r in labelled]
    expected = sum(each) / len(each), each[0]
    assert pool.run(ranks, losses, tmp_path, strategy)[0] == pytest.approx(expected, rel=1e-5)


def t5():
    return models.t5(decoder_start_token_id=0, eos_token_id=END)[0]


END = 5


def generated(folder, strategy):
    def count_tokens(found):
        return {"tokens": int((found.predictions > 0).sum())}

    options = {"predict_with_generate": True, "generation_max_length": 6, "generation_num_beams": 2}
    seq2seq = transformers.Seq2SeqTrainingArguments
    with f.as_under_torchrun(), mock.patch.object(transformers, "TrainingArguments", seq2seq):
        options |= {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 2}
        own = {"compute_metrics": count_tokens}
        trainer = trainer_for(folder, strategy, build=t5, own=own, max_steps=2, **options)
        trainer.train()
        data = f.records()[:5]
        runs = trainer.predict(data), trainer.predict(data, num_beams=1, max_new_tokens=3)
        return f.weights(trainer.model), runs, trainer.state.log_history


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("ddp", marks=pytest.mark.slow)])
def test_predict_with_generate_gives_the_whole_models_tokens(pool, tmp_path, strategy):
    weights, runs, logs = pool.run(2, generated, tmp_path, strategy)[0]
    (model := t5().eval()).load_state_dict(weights)
    settings = {"num_beams": 2, "max_length": 6}, {"max_new_tokens": 3}
    for run, options, width in zip(runs, settings, (6, 4), strict=True):
        rows = [model.generate(r["input_ids"][None], **options)[0] for r in f.records()[:5]]
        expected = torch.stack([F.pad(row, (0, width - len(row))) for row in rows])
        assert run.predictions.tolist() == expected.tolist()
    last = [entry for entry in logs if "eval_tokens" in entry][-1]
    assert (last["eval_tokens"], last["eval_loss"]) == (
        runs[0].metrics["test_tokens"],
        runs[0].metrics["test_loss"],
    )


def refusals(folder):
    from datasets import Dataset

    stream = {"train_dataset": Dataset.from_list(f.records()).to_iterable_dataset()}
    with f.as_under_torchrun():
        for steps in (-1, 2):
            with pytest.raises(ValueError, match="streaming"):
                trainer_for(folder, "ddp", own=stream, max_steps=steps).train()
        with pytest.raises(TypeError, match=r"num_beams.*predict_with_generate"):
            trainer_for(folder, "ddp").evaluate(num_beams=2)


def test_a_stream_and_options_that_would_be_ignored_are_refused(pool, tmp_path):
    pool.run(1, refusals, tmp_path)


def mixed_with(other, trainer):
    """Return a trainer like this one, that has `other` behind DPTrainer."""
    from fsdp_dp.integrations.transformers import DPTrainer

    data = {"train_dataset": f.records(), "eval_dataset": f.records()[:5]}
    mixed = type("Mixed", (DPTrainer, other), {})
    return mixed(trainer.model, trainer.args, privacy=trainer.privacy, **data)


def own_evaluation(folder):
    from fsdp_dp.integrations.transformers import DPTrainer

    class Answering(transformers.Trainer):
        def evaluate(self, eval_dataset=None, eval_examples=None):
            output = self.evaluation_loop(self.get_eval_dataloader(), "", True, None, "own")
            return output.metrics | {"examples": eval_examples}

    class Generating(transformers.Seq2SeqTrainer):
        def prediction_step(self, *args, **kwargs):
            loss, tokens, labels = super().prediction_step(*args, **kwargs)
            return loss, tokens[:, :2], labels

    def doubling(base):
        def prediction_step(self, *args, **kwargs):
            loss, *rest = base.prediction_step(self, *args, **kwargs)
            return 2 * loss, *rest

        return {"prediction_step": prediction_step}

    with f.as_under_torchrun():
        usual = (trainer := trainer_for(folder, "ddp")).evaluate()["eval_loss"]
        behind = type("Doubling", (transformers.Trainer,), doubling(transformers.Trainer))
        before = trainer_for(folder, "ddp", methods=doubling(DPTrainer))
        for own in (before, mixed_with(behind, trainer)):
            assert own.evaluate()["eval_loss"] == pytest.approx(2 * usual)
        found = mixed_with(Answering, trainer).evaluate(eval_examples=7)
        assert (found["examples"], found["own_loss"]) == (7, pytest.approx(usual))
        seq2seq = transformers.Seq2SeqTrainingArguments
        with mock.patch.object(transformers, "TrainingArguments", seq2seq):
            trainer = trainer_for(folder, "fsdp", build=t5, predict_with_generate=True)
        found = mixed_with(Generating, trainer).predict(f.records()[:5], max_length=4)
        assert found.predictions.shape == (5, 2)


def test_subclasses_and_mixins_keep_their_own_evaluation(pool, tmp_path):
    pool.run(1, own_evaluation, tmp_path)
