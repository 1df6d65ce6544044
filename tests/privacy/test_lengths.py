"""Sorting a draw by length changes what is padded, and nothing else. See Note [Sorting]."""

import itertools
import math
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from fsdp_dp import BatchMemoryManager, PrivacyEngine, UnsupportedModelError, language_model_loss
from fsdp_dp.privacy.sampling.lengths import Lengths
from tests.loop.test_padding import Tagger, labelled, next_tokens, padder, token_losses
from tests.support import models, reference, steps
from tests.support.pool import device
from tests.support.steps import Run
from tests.support.training import privatise, weights, wrap


def texts_of(lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, 20, (int(n),), generator=generator) for n in lengths]


def log_normal(count, median=27, most=256):
    drawn = np.random.default_rng(0).lognormal(math.log(median), 0.9, count)
    return drawn.round().clip(2, most).astype(int)


@given(
    people=st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=3), max_size=30),
    ranks=st.integers(1, 4),
    most=st.none() | st.integers(1, 6),
    budget=st.none() | st.integers(1, 200),
    spare=st.integers(0, 4),
)
def test_every_unit_comes_once_and_whole_within_the_limits(people, ranks, most, budget, spare):
    sizes, indices = [n for person in people for n in person], itertools.count()
    units = [[next(indices) for _ in person] for person in people]
    with warnings.catch_warnings(action="ignore"):
        lengths = Lengths([*sizes, 1], len(sizes) + 1, budget)

    def each(batch):
        return [sizes[index] for unit in batch for index in unit]

    def pairs(share):
        return itertools.combinations(share, 2)

    shares = lengths.deal(units, ranks)
    assert np.ptp([len(share) for share in shares]) <= 1
    assert np.ptp([sum(each(share)) for share in shares]) <= max(map(sum, people), default=0)
    parts = max(lengths.parts(share, most) for share in shares)
    if budget is None and units:  # which is what BatchMemoryManager and fixed batches count on
        assert parts == math.ceil(max(map(len, shares)) / (most or len(units)))
    cuts = [lengths.cut(share, most, parts + spare) for share in shares]
    assert sorted(unit for cut in cuts for batch in cut for unit in batch) == units
    for share, cut in zip(shares, cuts, strict=True):
        assert len(cut) == parts + spare
        assert sum(map(bool, cut)) == min(len(cut), len(share))
        for batch in (batch for batch in cut if len(batch) > 1):
            tokens = len(each(batch)) * max(each(batch))
            assert len(batch) <= (most or math.inf)
            assert tokens <= (budget or math.inf)
        widths = [max(each([unit])) for unit in share]
        fit = not budget or all(len(each(two)) * max(each(two)) <= budget for two in pairs(share))
        if fit and most != 1 and len(share) > len(cut):
            assert [max(each([unit])) for unit in cut[0][:2]] == [min(widths), max(widths)]


def batches_of(strategy, **options):
    """Return the lengths in each micro-batch of an epoch."""
    lengths = log_normal(1024)
    data = DataLoader(lengths.tolist(), 128 * (1 if strategy == "single" else 2))
    loader = privatise(wrap(nn.Linear(1, 1), strategy), data, lengths=lengths, **options)[-1]
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("limit", [{"max_physical_batch_size": 8}, {"max_physical_tokens": 512}])
def test_little_is_padding_and_ranks_wait_little(pool, limit):
    ranks = pool.run(2, batches_of, "ddp", **limit)
    tokens = np.array([[len(b) * max(b, default=0) for b in batches] for batches in ranks])
    assert 2 * tokens.max(0).sum() < 1.25 * sum(sum(b) for batches in ranks for b in batches)
    assert tokens.max() <= limit.get("max_physical_tokens", 8 * 256)


LENGTHS = log_normal(48, median=5, most=14)
TEXTS = texts_of(LENGTHS)
PEOPLE = {"user_ids": [n % 20 for n in range(48)], "max_records_per_user": 2}
LAYOUTS = [
    {"lengths": LENGTHS, "max_physical_batch_size": 4},
    {"lengths": torch.tensor(LENGTHS), "max_physical_tokens": 28},
    {"lengths": LENGTHS[::-1].tolist(), "max_physical_tokens": 28, "max_physical_batch_size": 4},
]


def train(strategy, options, count=4, load=None, save=None):
    engine, model = PrivacyEngine(seed=3, accountant="rdp"), wrap(Tagger(positions=True), strategy)
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5),
        data_loader=DataLoader(TEXTS, 12, collate_fn=padder()),
        noise_multiplier=0.5,
        max_grad_norm=3.0,
        **options,
    )
    if load:
        engine.load_checkpoint(load, module=model, optimizer=optimizer)
    batches = (batch for _ in itertools.count() for batch in loader)
    while len(engine.accountant) < count:
        next_tokens(model, *(tensor.to(device()) for tensor in next(batches))).backward()
        optimizer.step()
    if save:
        engine.save_checkpoint(save, module=model, optimizer=optimizer)
    return weights(model), engine.privacy_record(1e-5)


def assert_same(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], atol=1e-5, rtol=0)
    assert actual[1] == expected[1]
    assert "epsilon_is_checked" not in actual[1]


@pytest.mark.parametrize("people", [{}, PEOPLE], ids=["records", "people"])
def test_the_weights_stay_though_lengths_are_wrong_or_change_on_resuming(pool, tmp_path, people):
    by_count, by_tokens, wrong = (layout | people for layout in LAYOUTS)
    expected = train("single", people)
    assert_same(pool.run(2, train, "fsdp", by_tokens)[0], expected)
    pool.run(2, train, "ddp", wrong, count=1, save=tmp_path / "saved")
    assert_same(train("single", by_count, load=tmp_path / "saved"), expected)


def test_the_sum_is_that_of_each_record_alone():
    alone = steps.gradients_alone(next_tokens, TEXTS, Tagger, padder())
    bound = reference.median_norm(alone)
    with pytest.warns(UserWarning, match="longer than max_physical_tokens = 12.*its own"):
        run = Run(
            TEXTS,
            Tagger,
            collate_fn=padder(),
            max_grad_norm=bound,
            lengths=LENGTHS,
            max_physical_tokens=12,
        )
    reference.assert_matches(run.train(next_tokens), reference.clipped_sum(alone, bound), 1e-5)


def fixed_batches(**options):
    data = range(len(LENGTHS))
    loader = DataLoader(data, 10, sampler=DistributedSampler(data))
    _, optimizer, _, loader = privatise(
        wrap(nn.Linear(1, 1), "ddp"), loader, poisson_sampling=False, **options
    )
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=5, optimizer=optimizer
    ) as b:
        return len(b), [batch.tolist() for batch in b]


def test_fixed_batches_are_sorted_on_their_own_rank(pool):
    plain, by_length = (pool.run(2, fixed_batches, lengths=n)[1] for n in (None, LENGTHS))
    assert plain[0] == by_length[0] == len(by_length[1]) == 5
    assert plain[1] != by_length[1]
    for draw in (slice(2), slice(2, 4), slice(4, 5)):
        first, second = (sorted(itertools.chain(*run[1][draw])) for run in (plain, by_length))
        assert first == second


class OverAllTokens(Tagger):
    def forward(self, ids, mask):
        return super().forward(ids, mask) * mask.float().mean()


class BeyondAWidth(Tagger):
    """Scales by the width once that is large, as dynamic RoPE does."""

    def forward(self, ids, mask):
        return super().forward(ids, mask) * max(1, ids.shape[1] / 9)


@pytest.mark.filterwarnings("ignore:The loop left")
def test_the_checks_meet_the_longest_record():
    lengths = [3, 9] * 15 + [12, 3]
    options = {"collate_fn": padder(), "lengths": lengths, "max_physical_batch_size": 4}
    run = Run(texts_of(lengths), BeyondAWidth, **options)
    with pytest.raises(UnsupportedModelError, match="how far it is padded"):
        next_tokens(run.model, *next(run.batches())).backward()


def test_the_checks_keep_to_the_budget():
    """They run on as many rows as the batch has, which are many where the records are short."""

    class Measured(Tagger):
        def forward(self, ids, mask):
            tokens.append(ids.numel())
            return super().forward(ids, mask)

    lengths, tokens = [14, 13] + [2, 3] * 15, []
    options = {"collate_fn": padder(), "lengths": lengths, "max_physical_tokens": 42}
    run = Run(texts_of(lengths), Measured, **options)
    run.train(next_tokens, 2)
    assert run.mechanism.clipper.loop.checks > 2
    assert max(tokens) <= 42


# Sorted from either end, a draw of these would begin with records of one length.
TWO_LENGTHS = [3, 9] * 16
BLIND = {
    "the model": (OverAllTokens, next_tokens, "mixes examples"),
    "the padding": (lambda: Tagger(pooling="all"), labelled, "how far it is padded"),
    "the loss": (Tagger, lambda *b: token_losses(*b).sum() / b[2].sum(), "loss mixes examples"),
}


@pytest.mark.parametrize("limit", [{"max_physical_batch_size": 4}, {"max_physical_tokens": 18}])
@pytest.mark.parametrize("name", BLIND)
@pytest.mark.filterwarnings("ignore:The loop left")
def test_the_checks_meet_unequal_lengths_in_the_first_micro_batch(name, limit):
    model, loss, message = BLIND[name]
    run = Run(texts_of(TWO_LENGTHS), model, collate_fn=padder(), lengths=TWO_LENGTHS, **limit)
    with pytest.raises(UnsupportedModelError, match=message):
        loss(run.model, *next(run.batches())).backward()


@pytest.mark.parametrize("build", [models.llama, models.gpt2])
def test_steps_stay_planned_at_every_shape(build):
    def loss(model, ids, mask):
        shapes.add(ids.shape)
        logits = model(input_ids=ids, attention_mask=mask).logits
        return language_model_loss(logits, ids.masked_fill(mask == 0, -100)).mean()

    lengths, shapes = log_normal(96, median=3, most=8), set()
    options = {"lengths": lengths, "max_physical_tokens": 16, "collate_fn": padder()}
    run = Run(texts_of(lengths), lambda: build()[0], batch_size=16, **options)
    clipper = run.mechanism.clipper
    run.train(loss, 4)
    checks, shapes = (clipper.planner.checks, clipper.loop.checks), set()
    run.train(loss, 3)
    assert len(shapes) > 5
    assert (clipper.planner.checks, clipper.loop.checks) == checks
    assert checks[0] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [1, 2, 3]}, r"each of the 4 examples, got the shape \(3,\)"),
        ({"lengths": [[1], [2, 3], [4], [5]]}, "got lists of unequal sizes"),
        ({"lengths": len}, "got a builtin_function"),
        ({"lengths": [1, -2, 3, 4]}, r"lengths\[1\] must be a whole number from 0 up, got -2"),
        ({"lengths": [1, 2, math.nan, 4]}, r"lengths\[2\].*got nan"),
        ({"lengths": [1, 2, 3, 4.5]}, r"lengths\[3\].*got 4.5"),
        ({"lengths": [1, None, 3, 4]}, r"lengths\[1\].*got None"),
        ({"lengths": ["1", "2", "3", "4"]}, r"lengths\[0\].*got '1'"),
        ({"max_physical_tokens": 8}, "needs lengths="),
        ({"lengths": [1] * 4, "max_physical_tokens": 0}, "from 1 up, got 0"),
        (
            {"lengths": [1] * 4, "max_physical_tokens": 8, "poisson_sampling": False},
            "needs Poisson",
        ),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        privatise(nn.Linear(1, 1), **options)


def test_a_loop_that_counts_its_batches_gets_no_budget_of_tokens():
    _, optimizer, _, loader = privatise(nn.Linear(1, 1), lengths=[1] * 4, max_physical_tokens=2)
    manager = BatchMemoryManager(data_loader=loader, max_physical_batch_size=2, optimizer=optimizer)
    with pytest.raises(ValueError, match="one or the other"), manager:
        pass


def with_own_lengths():
    with pytest.raises(ValueError, match="disagree about lengths"):
        privatise(wrap(nn.Linear(1, 1), "ddp"), lengths=[1, 2, 3, 4 + dist.get_rank()])


def test_ranks_that_would_deal_differently_are_refused(pool):
    pool.run(2, with_own_lengths)
