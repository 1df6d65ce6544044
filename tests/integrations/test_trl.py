"""TRL's trainers, against a plain loop and against TRL's own losses on one example."""

import copy
import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fsdp_dp import PrivacyEngine, UnsupportedModelError
from fsdp_dp.figures import rounded_up
from fsdp_dp.integrations import dpo_losses
from tests.support import chats
from tests.support import frameworks as f
from tests.support.pool import device
from tests.support.trainers import NOISE, PEOPLE, arguments, trained
from tests.support.training import wrap

slow = pytest.mark.slow
BOUNDS = {"sft": 3.0, "dpo": 1.0}  # near the median norms


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chats.save_model(tmp_path_factory.mktemp("base"))


def adapters():
    return LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def with_a_prompt(base):
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return get_peft_model(transformers.LlamaForCausalLM.from_pretrained(base), prompt)


def config(kind, folder, strategy="ddp", **options):
    import trl

    usual = {"logging_steps": 2} | ({"assistant_only_loss": True} if kind == "sft" else {})
    return getattr(trl, f"{kind.upper()}Config")(**arguments(folder, strategy, **usual | options))


def trainer_for(kind, model, folder, strategy="ddp", lora=False, privacy=None, own=None, **options):
    from fsdp_dp.integrations import trl

    data = chats.chats() if kind == "sft" else chats.pairs()
    usual = {"train_dataset": data, "eval_dataset": data.select(range(5))}
    settings = NOISE | (privacy or {})
    trainer = getattr(trl, f"DP{kind.upper()}Trainer")(
        model,
        args=config(kind, folder, strategy, **options),
        privacy=trl.PrivacyArguments(per_example_max_grad_norm=BOUNDS[kind], **settings),
        peft_config=adapters() if lora else None,
        **usual | (own or {}),
    )
    trainer.optimizer = f.optimizer_for(trainer.model)
    return trainer


def train(*args, resume=None, **options):
    with f.as_under_torchrun():
        trainer = trainer_for(*args, **options)
        result = trained(trainer, resume)
        assert "epsilon_is_checked" not in trainer.privacy_engine.privacy_record(1e-5)
        return result


def encoded(tokenizer, asked, answer):
    ids, start = (
        tokenizer.apply_chat_template(turns, add_generation_prompt=len(turns) == 1)["input_ids"]
        for turns in ([asked, answer], [asked])
    )
    return torch.tensor(ids), torch.tensor([-100] * len(start) + ids[len(start) :])


def padded(records):
    """Return ids and labels for each kind of answer. All have one width."""
    batch = []
    for answers in zip(*records, strict=True):
        for rows, filler in zip(zip(*answers, strict=True), (0, -100), strict=True):
            rows = pad_sequence(rows, batch_first=True, padding_value=filler)
            batch.append(F.pad(rows, (0, 20 - rows.shape[1]), value=filler))
    return batch


def by_token(model, ids, labels):
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1]
    return F.cross_entropy(logits.transpose(1, 2), labels[:, 1:], reduction="none")


def plain_loop(kind, base, strategy, lora=False, privacy=None, loss_type="nll", **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model, reference = (transformers.LlamaForCausalLM.from_pretrained(base) for _ in range(2))
    if lora:
        transformers.set_seed(42)
        model = get_peft_model(model, adapters())
    data, engine = chats.pairs(), PrivacyEngine(seed=f.SEED)
    sides = ["chosen", "rejected"][: 1 + (kind == "dpo")]
    records = [[encoded(tokenizer, *row["prompt"], *row[side]) for side in sides] for row in data]
    people = {"user_ids": list(data["patient"]), "max_records_per_user": 2} if privacy else {}
    size = 2 * options.get("per_device_train_batch_size", f.PER_DEVICE)
    size *= options.get("gradient_accumulation_steps", f.PARTS)
    model, optimizer, loader = engine.make_private(
        module=wrap(model.train(), strategy),
        optimizer=f.optimizer_for(model),
        data_loader=DataLoader(records, size, collate_fn=padded),
        noise_multiplier=f.SIGMA,
        max_grad_norm=BOUNDS[kind],
        **people,
    )
    scheduler, reference = f.schedule(optimizer), reference.to(device())
    for _, batch in zip(range(f.STEPS), (b for _ in range(9) for b in loader), strict=False):
        batch = [tensor.to(device()) for tensor in batch]
        terms = by_token(model, *batch[:2])
        if kind == "sft":
            terms = terms * (-terms).exp().detach() if loss_type == "dft" else terms
            losses = terms.sum(1) / (batch[1] != -100).sum(1)
        else:
            margins = by_token(model, *batch[2:]).sum(1) - terms.sum(1)
            with torch.no_grad():
                before = [by_token(reference, *own) for own in (batch[:2], batch[2:]) if len(terms)]
            margins = margins - (before[1].sum(1) - before[0].sum(1) if before else 0)
            losses = -F.logsigmoid(0.1 * margins)
        losses.mean().backward()
        optimizer.step()
        scheduler.step()
    return f.outcome(model, engine)


def case(kind, strategy, quick=False, **options):
    name = "-".join([kind, strategy, *options])
    return pytest.param(kind, strategy, options, marks=() if quick else slow, id=name)


@pytest.mark.parametrize(
    ("kind", "strategy", "options"),
    [
        case("sft", "ddp"),
        case("sft", "fsdp", lora=True, packing=True, quick=True),
        case("sft", "ddp", padding_free=True, loss_type="dft"),
        case("sft", "fsdp", packing=True, packing_strategy="wrapped"),
        case("sft", "fsdp", privacy=PEOPLE, pad_to_multiple_of=8),
        case("sft", "ddp", privacy=PEOPLE, packing=True),
        case("sft", "fsdp", gradient_checkpointing_kwargs={"selective": True}),
        case("dpo", "ddp"),
        case("dpo", "fsdp", quick=True),
        case("dpo", "fsdp", lora=True),
        case("dpo", "ddp", lora=True, privacy=PEOPLE),
        case("dpo", "fsdp", precompute_ref_log_probs=True),
        case("dpo", "ddp", lora=True, precompute_ref_log_probs=True),
        case("dpo", "fsdp", per_device_train_batch_size=1, gradient_accumulation_steps=1),
    ],
)
def test_it_gives_the_plain_loops_weights_and_epsilon(
    pool, tmp_path, base, kind, strategy, options
):
    expected = pool.run(2, plain_loop, kind, base, strategy, **options)[0]
    actual, logs = pool.run(2, train, kind, base, tmp_path, strategy, **options)[0]
    f.assert_same(actual, expected)
    assert 0 <= logs[0]["mean_token_accuracy"] <= 1


def chunked(kind, base, folder):
    from fsdp_dp.integrations import trainer_chunks

    with mock.patch.object(trainer_chunks, "token_losses", side_effect=AssertionError):
        return train(kind, base, folder, "fsdp", **{"packing": True} if kind == "sft" else {})[0]


@slow
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_large_vocabulary_never_gives_whole_logits(pool, tmp_path, kind):
    base = chats.save_model(tmp_path / "base", vocabulary=8192)
    expected = pool.run(2, plain_loop, kind, base, "fsdp")[0]
    f.assert_same(pool.run(2, chunked, kind, base, tmp_path)[0], expected)


@slow
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_the_defaults_evaluate_save_and_resume(pool, tmp_path, base, kind):
    options = {"lora": True, "bf16": True, "save_strategy": "steps", "save_steps": 2}
    options |= {"eval_strategy": "steps", "eval_steps": 2}
    whole, logs = pool.run(2, train, kind, base, tmp_path, "fsdp", **options)[0]
    assert {"eval_loss", "eval_mean_token_accuracy"} <= logs[1].keys()
    assert f"ε = {rounded_up(whole[1]):g}" in (tmp_path / "README.md").read_text()
    assert json.loads((tmp_path / "checkpoint-5" / "privacy.json").read_text())["unit"] == "record"
    options["resume"] = str(tmp_path / "checkpoint-2")
    f.assert_same(pool.run(2, train, kind, base, tmp_path, "fsdp", **options)[0][0], whole)


def against_trl(kind, base, folder, variants):
    """On a model that has moved from its reference, each example's loss and its gradient agree."""
    import trl

    data = (chats.chats if kind == "sft" else chats.pairs)(3)
    moved = transformers.LlamaForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    for parameter in moved.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    for options in variants:
        with f.as_under_torchrun():
            own = {"train_dataset": data, "eval_dataset": data}
            ours = trainer_for(kind, copy.deepcopy(moved), folder, own=own, **options)
            args = config(kind, folder, per_device_eval_batch_size=1, **options)
            theirs = getattr(trl, f"{kind.upper()}Trainer")(copy.deepcopy(moved), args=args, **own)
            rows = list(ours.train_dataset)
            losses = ours.compute_loss(ours.model, ours._prepare_inputs(ours.data_collator(rows)))
            for row, loss in zip(rows, losses, strict=True):
                alone = theirs._prepare_inputs(theirs.data_collator([row]))
                expected = theirs.compute_loss(theirs.model, alone)
                sides = (ours, loss), (theirs, expected)
                found = [
                    (value, torch.autograd.grad(value, t.model.lm_head.weight, retain_graph=True))
                    for t, value in sides
                ]
                torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3, msg=str(options))
            if options is variants[0]:
                actual, expected = ours.evaluate(), theirs.evaluate()
                names = [name for name in actual if name.startswith(("eval_rew", "eval_lo"))]
                assert len(names) == (7 if kind == "dpo" else 1)
                for name in names:
                    assert actual[name] == pytest.approx(expected[name], abs=1e-4), name


DPO_VARIANTS = [
    *({"loss_type": name, "label_smoothing": 0.1, "beta": 0.3} for name in dpo_losses.LOSSES),
    *({"f_divergence_type": name} for name in dpo_losses.DIVERGENCES),
    {"loss_type": ["ipo", "sft", "udpo"], "loss_weights": [0.2, 2.0, 1.0], "ld_alpha": 0.3},
    {"use_weighting": True, "beta": 500.0},
    {"max_length": 11},
]
SFT_VARIANTS = [{}, {"loss_type": "dft"}, {"label_smoothing_factor": 0.1}]


@slow
@pytest.mark.parametrize(("kind", "variants"), [("sft", SFT_VARIANTS), ("dpo", DPO_VARIANTS)])
def test_each_examples_loss_is_trls_on_it_alone(pool, tmp_path, base, kind, variants):
    pool.run(1, against_trl, kind, base, tmp_path, variants)


def refusals(base, folder):
    import trl

    from fsdp_dp.integrations.transformers import DPTrainer, PrivacyArguments

    stream = {"train_dataset": chats.chats().to_iterable_dataset()}
    packed = {"train_dataset": chats.chats().add_column("seq_lengths", [[1]] * 24)}
    cases = [
        ("sft", "activation_offloading", {"activation_offloading": True}),
        ("sft", "eval_packing", {"eval_packing": True}),
        ("sft", "label_smoothing_factor", {"loss_type": "dft", "label_smoothing_factor": 0.1}),
        ("sft", "pad_to_multiple_of", {"packing": True, "pad_to_multiple_of": 8}),
        ("sft", "data_collator", {"padding_free": True, "own": {"data_collator": list}}),
        ("sft", "'wrapped'", {"packing": True, "packing_strategy": "wrapped", "max_length": 12}),
        ("sft", "seq_lengths", {"own": packed}),
        ("sft", "streaming", {"own": stream}),
        ("dpo", "'aot' sorts the batch", {"loss_type": "aot"}),
        ("dpo", "padding_free", {"padding_free": True}),
    ]
    with f.as_under_torchrun():
        for kind, message, options in cases:
            with pytest.raises(ValueError, match=message):
                trainer_for(kind, base, folder, **options)
        with pytest.raises(ValueError, match=r"learnt prompt.*drop packing"):
            trainer_for("sft", with_a_prompt(base), folder, packing=True)
        mixed = type("Mixed", (DPTrainer, trl.SFTTrainer), {})
        for option in ({"packing": True}, {"loss_type": "dft"}):
            with pytest.raises(ValueError, match=f"{next(iter(option))}.*DPSFTTrainer"):
                mixed(
                    base,
                    config("sft", folder, **option),
                    privacy=PrivacyArguments(target_epsilon=8),
                )

        reference = transformers.LlamaForCausalLM.from_pretrained(base)
        reference.model.norm.register_forward_hook(lambda _, __, rows: rows - rows.mean(0))
        with pytest.raises(UnsupportedModelError, match="ref_model"):
            trainer_for("dpo", base, folder, own={"ref_model": reference}).train()


def test_what_cannot_be_followed_is_refused_by_name(pool, tmp_path, base):
    pool.run(1, refusals, base, tmp_path)


def train_a_prompt(kind, base, folder):
    train(kind, with_a_prompt(base), folder)


@slow
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_learnt_prompt_has_a_checked_epsilon(pool, tmp_path, base, kind):
    pool.run(1, train_a_prompt, kind, base, tmp_path)


def with_one_long_pair(base, folder):
    from datasets import Dataset

    rows = list(chats.pairs(64))
    rows[1]["chosen"] = [{"role": "assistant", "content": "assistant " * 30}]
    reference = transformers.LlamaForCausalLM.from_pretrained(base)
    reference.model.norm.register_forward_hook(lambda _, __, x: x * (1 + (x.shape[1] > 32)))
    own = {"ref_model": reference, "train_dataset": Dataset.from_list(rows)}
    with pytest.raises(UnsupportedModelError, match="ref_model"):
        train("dpo", base, folder, own=own)


@slow
def test_the_reference_model_is_tried_beside_the_longest_pair(pool, tmp_path, base):
    """Some rotary embeddings change for the whole batch beyond a certain width."""
    pool.run(1, with_one_long_pair, base, tmp_path)
