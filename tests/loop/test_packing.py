"""Batches whose collate function packs the drawn documents into one row."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import DataCollatorWithFlattening

from fsdp_dp import ChunkedLoss, UnsupportedModelError
from fsdp_dp.mechanism import mechanism_of
from tests.support import models, reference
from tests.support import packing as p


def gpt2():
    model = models.gpt2()[0]
    model.config.use_cache = False
    return model


def lora():
    return models.shaken(get_peft_model(p.llama(), LoraConfig(r=2, target_modules="all-linear")))


def checkpointed():
    model = p.llama(layers=2)
    model.gradient_checkpointing_enable()
    return model


def mixtral():
    return models.mixtral()[0]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("loss", [p.own_loss, p.our_loss, p.criterions_loss])
def test_each_document_has_the_gradient_that_it_has_alone(loss):
    p.assert_exact(loss=loss)


@pytest.mark.parametrize("build", [gpt2, slow(lora), slow(checkpointed), slow(mixtral)])
def test_other_models(build):
    p.assert_exact(build)


@pytest.mark.parametrize("loss", [p.own_loss, p.our_loss, slow(p.criterions_loss)])
def test_batches_of_one_document_and_of_none(loss):
    draws = p.assert_exact(data=p.records(10), loss=loss, batch_size=1, steps=17)
    assert {0, 1, 2} <= set(map(len, draws))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [p.own_loss, p.our_loss])
@pytest.mark.parametrize(
    "options",
    [
        {"collate": DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)},
        {"check_loop": False},
        {"max_physical_batch_size": 3},
    ],
)
def test_options(options, loss):
    p.assert_exact(loss=loss, **options)


PEOPLE = {"user_ids": [n % 11 for n in range(24)], "max_records_per_user": 3}


def test_people_are_clipped_whole():
    p.assert_exact(**PEOPLE)


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("fsdp", {"batch_size": 4, "steps": 6}),
        slow("ddp", {"batch_size": 4, "steps": 6, "loss": p.our_loss}),
        slow("fsdp", {"loss": p.our_loss, "batch_size": 8, "max_physical_batch_size": 6} | PEOPLE),
        slow("fsdp", {"precision": "bf16", "tolerance": 0.05}),
        slow("ddp", {"precision": "bf16", "tolerance": 0.05, "loss": p.criterions_loss}),
    ],
)
def test_on_ranks(pool, strategy, options):
    p.assert_exact(on=functools.partial(pool.run, 2), strategy=strategy, **options)


def test_a_document_does_not_move_when_its_neighbour_is_replaced():
    data, bound = p.records(4, shortest=4), 0.01
    others = [*data[:1], *p.records(1, 30, 20, seed=1), *data[2:]]
    rests = []
    for own in (data, others):
        options = {"batch_size": 4, "poisson_sampling": False, "max_grad_norm": bound}
        total = p.Run(p.llama(), own, **options).train(steps=3).sums[-1]
        second = reference.clipped_sum(p.gradients_alone(p.llama(), own[1:2]), bound)
        rests.append({name: total[name] - second[name] for name in total})
    reference.assert_matches(*rests, 1e-5)


@pytest.mark.parametrize("loss", [slow(p.own_loss), p.our_loss])
def test_new_numbers_and_lengths_of_documents_leave_the_steps_planned(loss):
    run = p.Run(p.llama(), p.records(200, 40), batch_size=8).train(loss, 16)
    clipper = run.mechanism.clipper
    before = clipper.planner.checks, clipper.loop.checks
    run.train(loss, 15)
    assert len(set(map(len, run.draws[16:]))) > 3
    assert (clipper.planner.checks, clipper.loop.checks) == before


class Bag(nn.Module):
    """A language model whose one way between tokens is `function` of `layer`."""

    def __init__(self, function=None, layer=None):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.layer, self.head = nn.Embedding(41, 6), layer, nn.Linear(6, 41)
        self.function = function

    def forward(self, input_ids, position_ids=None):
        hidden = self.table(input_ids)
        if self.function:
            hidden = hidden + self.function(self.layer, hidden)
        return transformers.modeling_outputs.CausalLMOutput(logits=self.head(hidden))


def with_a_mask(model, batch, criterion):
    return model(**batch, attention_mask=torch.ones_like(batch["input_ids"])).loss


def with_a_cache(model, batch, criterion):
    return model(**batch, use_cache=True).loss


def without_positions(model, batch, criterion):
    return model(input_ids=batch["input_ids"], labels=batch["labels"]).loss


def recurrent():
    return Bag(lambda layer, x: layer(x)[0], nn.GRU(6, 6, batch_first=True))


def convolutional():
    return Bag(lambda layer, x: layer(F.pad(x.mT, (1, 0))).mT, nn.Conv1d(6, 6, 2))


def by_its_place_in_the_row():
    return Bag(lambda layer, x: layer(torch.arange(x.shape[1])), nn.Embedding(200, 6))


@pytest.mark.parametrize(
    ("build", "loss", "cause"),
    [
        (p.llama, with_a_mask, r"self_attn \(LlamaAttention\).*no attention_mask"),
        (p.llama, with_a_cache, r"self_attn \(LlamaAttention\).*use_cache=False"),
        (p.llama, without_positions, r"self_attn \(LlamaAttention\).*gets position_ids"),
        (recurrent, p.our_loss, r"layer \(GRU\).*Recurrent.*padded batches"),
        (convolutional, p.our_loss, r"layer \(Conv1d\).*convolutional.*padded batches"),
        (by_its_place_in_the_row, p.our_loss, "another when alone"),
    ],
)
def test_a_model_that_crosses_the_borders_is_refused(build, loss, cause):
    run = p.Run(build(), p.records())
    with pytest.raises(UnsupportedModelError, match=cause):
        run.train(loss, steps=1)


def test_what_sets_in_only_at_the_end_of_the_row_is_refused():
    model = Bag(lambda layer, x: layer(torch.arange(x.shape[1]) // 37), nn.Embedding(2, 6))
    run = p.Run(model, p.records(24, 5, 5), batch_size=8, poisson_sampling=False)
    with pytest.raises(UnsupportedModelError, match="another when alone"):
        run.train(p.our_loss, steps=1)


def test_uniform_noise_may_not_be_scaled_by_the_rows_length():
    def noisy(bound):
        model = Bag(lambda _, x: torch.zeros_like(x).uniform_(-bound(x), bound(x)))
        return p.Run(model, p.records()).train(p.our_loss, steps=2)

    noisy(lambda x: 0.1)
    with pytest.raises(UnsupportedModelError, match="another when alone"):
        noisy(lambda x: 5 / x[0].numel() ** 0.5)  # as in NEFTune


def test_other_random_numbers_leave_the_row_unchecked():
    def checked(layer):
        run = p.Run(Bag(layer), p.records()).train(p.our_loss, steps=1)
        return run.engine.privacy_record(1e-5).get("epsilon_is_checked", True)

    assert checked(lambda _, x: x.tanh())
    assert not checked(lambda _, x: x * torch.bernoulli(torch.ones(())))


def test_tokens_that_count_up_are_not_taken_for_the_documents_numbers():
    data = [{"input_ids": [token] * 2} for token in (35, 36)]
    p.Run(p.llama(), data, batch_size=2).train(steps=2)


def unmasked(first=None):
    """Return a collator that leaves each document's first label, which may be one `first` token."""

    def collate(records):
        batch = DataCollatorWithFlattening()(records)
        starts = batch["position_ids"] == 0
        batch["labels"][starts] = batch["input_ids"][starts] if first is None else first
        return batch

    return collate


@pytest.mark.parametrize("precision", [None, slow("bf16")])
@pytest.mark.parametrize("first", [None, 1])
@pytest.mark.parametrize("loss", [p.own_loss, p.our_loss, slow(p.criterions_loss)])
def test_a_label_that_is_shifted_across_a_border_is_refused(loss, first, precision):
    data = p.records(12, 600, 590) if precision else p.records()
    run = p.Run(p.llama(), data, collate=unmasked(first), batch_size=3 if precision else 6)
    with (
        pytest.raises(UnsupportedModelError, match=r"mixes the documents.*first label"),
        torch.autocast("cpu", enabled=bool(precision)),
    ):
        run.train(loss, steps=1)


@pytest.mark.parametrize("loss", [p.own_loss, p.our_loss])
def test_a_first_label_that_only_a_late_document_has_is_refused(loss):
    def collate(records):
        batch = DataCollatorWithFlattening()(records)
        if late:
            batch["labels"][0, -len(records[-1]["input_ids"])] = 5
        return batch

    late = False
    run = p.Run(p.llama(), p.records(80, shortest=3), collate=collate).train(loss, steps=10)
    late = True
    with pytest.raises(UnsupportedModelError, match=r"mixes the documents.*first label"):
        run.train(loss, steps=1)


def over_the_row(model, batch, criterion):
    return F.cross_entropy(p.logits_of(model, batch)[0, :-1], batch["labels"][0, 1:])


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("lengths", [(2, 12), (60, 61)])
def test_a_mean_over_the_rows_tokens_is_refused(lengths, half):
    data = [{"input_ids": own["input_ids"]} for own in p.records(24, *lengths[::-1])]
    run = p.Run(Bag(), data)
    with (
        pytest.raises(UnsupportedModelError, match=r"(?s)loss mixes the documents.*cross_entropy"),
        torch.autocast("cpu", enabled=half),
    ):
        run.train(over_the_row, steps=1)


def test_a_loss_of_the_users_own_for_each_document():
    def by_hand(model, batch, criterion):
        labels, numbers = batch["labels"][0, 1:], (batch["position_ids"][0] == 0).cumsum(0) - 1
        terms = F.cross_entropy(p.logits_of(model, batch)[0, :-1], labels, reduction="none")
        own = F.one_hot(numbers[:-1], int(numbers[-1]) + 1).float()
        return (terms @ own / ((labels != -100).float() @ own).clamp(min=1)).mean()

    p.assert_exact(loss=by_hand)


def in_rows_of(width, positions):
    """Return a collator that cuts the packed row into several."""

    def collate(records):
        batch = DataCollatorWithFlattening(return_position_ids=positions)(records)
        more = -batch["labels"].shape[1] % width
        fill = {"labels": -100}
        return {
            k: F.pad(t, (0, more), value=fill.get(k, 0)).view(-1, width) for k, t in batch.items()
        }

    return collate


@pytest.mark.parametrize("positions", [True, False])
@pytest.mark.parametrize("width", [8, 16])
def test_packing_into_several_rows_is_refused(width, positions):
    run = p.Run(p.llama(), p.records(), collate=in_rows_of(width, positions))
    with pytest.raises(UnsupportedModelError, match=r"several (records|rows)"):
        run.train(p.our_loss, steps=1)


def packed_early():
    packs = [DataCollatorWithFlattening()(p.records(3, 4, 4, seed)) for seed in range(24)]
    return [{key: tensor[0] for key, tensor in pack.items()} for pack in packs]


def joined(records):
    return {key: torch.cat([own[key] for own in records])[None] for key in records[0]}


@pytest.mark.parametrize("collate", [torch.utils.data.default_collate, joined])
def test_a_data_set_that_is_packed_before_the_draw_is_refused(collate):
    run = p.Run(p.llama(), packed_early(), collate=collate)
    with pytest.raises(UnsupportedModelError, match="packed before the draw"):
        run.train(steps=1)


def test_a_collator_that_mixes_the_documents_is_refused():
    def cut_to_the_shortest(records):
        least = min(len(own["input_ids"]) for own in records)
        return DataCollatorWithFlattening()(
            [{"input_ids": r["input_ids"][:least]} for r in records]
        )

    run = p.Run(p.llama(), p.records(shortest=2), collate=cut_to_the_shortest)
    with pytest.raises(UnsupportedModelError, match="collate_fn mixes"):
        run.train(steps=1)


def longest_first(records):
    return DataCollatorWithFlattening()(sorted(records, key=lambda own: -len(own["input_ids"])))


def test_a_collator_may_sort_the_documents_unless_people_are_the_unit():
    p.assert_exact(collate=longest_first)
    with pytest.raises(UnsupportedModelError, match="keep their order"):
        p.Run(p.llama(), p.records(), collate=longest_first, **PEOPLE).train(steps=1)


def test_fp16_is_refused():
    run = p.Run(Bag(), p.records())
    with pytest.raises(UnsupportedModelError, match="use bf16"), torch.autocast("cpu", torch.half):
        run.train(p.our_loss, steps=1)


@pytest.mark.parametrize("sound_steps", [0, 4])
def test_a_nan_that_spreads_over_the_row_is_refused(sound_steps):
    data = p.records(shortest=3)
    run = p.Run(p.llama(tied=False), data, poisson_sampling=False).train(steps=sound_steps)
    for record in data:
        record["input_ids"] = [min(token, 39) for token in record["input_ids"]]
    data[2]["input_ids"][1] = 40
    run.model.get_input_embeddings().weight.data[40] = torch.nan
    with pytest.raises(UnsupportedModelError, match="spreads"):
        run.train(steps=1)
    assert len(run.engine.accountant) == sound_steps


def in_chunks(model, batch, criterion):
    others = {key: value for key, value in batch.items() if key != "labels"}
    return ChunkedLoss(model, chunk_size=200)(batch["labels"], **others).mean()


def checkpointed():
    model = p.llama()
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_the_loss_in_chunks(tied):
    p.assert_exact(functools.partial(p.llama, tied=tied), loss=in_chunks)


@pytest.mark.slow
def test_the_loss_in_chunks_where_a_shard_gets_no_document(pool):
    lengths = [len(record["input_ids"]) for record in p.records()]
    options = {"batch_size": 3, "steps": 10, "lengths": lengths, "max_physical_tokens": 14}
    p.assert_exact(on=functools.partial(pool.run, 2), strategy="fsdp", loss=in_chunks, **options)


@pytest.mark.slow
def test_sorted_compiled_checkpointed_and_in_chunks():
    def compiled(model, batch, criterion):
        counts.append(mechanism_of(model).hooks.recorder.regions.calls.count)
        return in_chunks(torch.compile(model, backend="aot_eager", dynamic=True), batch, criterion)

    torch.compiler.reset()
    counts, lengths = [], [len(record["input_ids"]) for record in p.records()]
    options = {"lengths": lengths, "max_physical_tokens": 40, "clipping_memory": 0}
    p.assert_exact(checkpointed, loss=compiled, steps=7, **options)
    assert counts[-1]
