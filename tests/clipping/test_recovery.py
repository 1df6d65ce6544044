"""A backward that raises is retried or dropped. See Note [Failed backwards]."""

import contextlib
import datetime
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from fsdp_dp import GradScaler
from fsdp_dp.clipping.checks.mixing import MixingCheck
from fsdp_dp.clipping.gradients.norms import ExampleNorms
from fsdp_dp.clipping.loop import loss as loss_checks
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.parallel import failures
from tests.support import reference
from tests.support.loops import Loop, rdp
from tests.support.models import Composed
from tests.support.pool import RankFailed, device
from tests.support.steps import Run, gradients_alone, table
from tests.support.training import whole

BOUND = 0.7  # which clips about half of the examples
STEPS = 4  # of which the third is planned
STYLES = {
    "flat": {},
    "two passes": {"clipping_memory": 0},
    "per_layer": {"clipping": "per_layer"},
    "per_group": {"clipping": "per_group", "max_grad_norm": {"blocks.2": BOUND, "*": BOUND}},
    "automatic": {"clipping": "automatic"},
    "adaptive": {"clipping": "adaptive", "clipbound_learning_rate": 0.5, "unclipped_num_std": 1e-9},
}


class Fails(torch.autograd.Function):
    place = None

    @staticmethod
    def forward(ctx, x, place):
        if place == "model" and Fails.place == "forward":
            raise torch.OutOfMemoryError
        ctx.place = place
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if Fails.place == ctx.place:
            raise torch.OutOfMemoryError
        return gradient, None


@contextlib.contextmanager
def failing(place):
    """Run out of memory there. In the engine's code, that is when the work there is done."""
    engines = {
        "model check": (MixingCheck, "run"),
        "norms": (ExampleNorms, "set_clip_factors"),
        "sums": (ExampleNorms, "add_to"),
        "loss check": (loss_checks, "check"),
    }
    patch = mock.patch.object(Fails, "place", place)
    if place in engines:
        work = getattr(*engines[place])

        def fail(*args):
            work(*args)
            raise torch.OutOfMemoryError

        patch = mock.patch.object(*engines[place], fail)
    with patch:
        yield


class Network(nn.Module):
    """Its last block is large enough to be clipped, layer by layer, before the backward fails."""

    def __init__(self, checkpointed=False):
        super().__init__()
        torch.manual_seed(1)
        self.checkpointed = checkpointed
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 6))
            for width in (5, 7, 2**14)
        )

    def forward(self, x):
        for number, block in enumerate(self.blocks):
            x = Fails.apply(x, "model") if number == 1 else x
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


def loss_of(model, x, y, ids):
    return F.mse_loss(Fails.apply(model(x), "loss"), y) / 40


DATA = TensorDataset(*table(48).tensors[:2], torch.arange(48))


def train(strategy, style, place, answer, step=2, part=0, ranks=(0, 1), followed=True, **options):
    """Fail in one micro-batch. Return each update with its examples and bound, and the record."""
    options = {"max_grad_norm": BOUND, "batch_size": 16} | STYLES[style] | options
    run = Run(DATA, lambda: Network(style == "two passes"), strategy, **options)
    fails_here = strategy == "single" or dist.get_rank() in ranks
    updates, ids, batches, parts = [], [], run.batches(), 0

    def backward(*batch):
        x = batch[0] if followed else torch.tensor(batch[0].tolist(), device=device())
        loss_of(run.model, x, *batch[1:]).backward()
        ids.extend(batch[2].tolist())

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        while len(updates) < STEPS:
            batch, bound, parts = next(batches), run.optimizer.max_grad_norm, parts + 1
            run.optimizer.zero_grad()
            if fails_here and (len(updates), parts - 1) == (step, part):
                halves = list(zip(*(tensor.tensor_split(2) for tensor in batch), strict=True))
                if answer == "drop a half":
                    backward(*halves.pop())
                    batch = halves[0]
                for _ in range(1 + (answer == "retry twice")):
                    with failing(place), pytest.raises(torch.OutOfMemoryError):
                        backward(*batch)
                if answer == "skip":
                    continue
                if answer == "retry twice":
                    run.optimizer.zero_grad()
                for piece in {"halves": halves, "retry": [batch], "retry twice": [batch]}.get(
                    answer, []
                ):
                    backward(*piece)
            else:
                backward(*batch)
            run.optimizer.step()
            if not run.optimizer.accumulating:
                named, divisor = run.model.named_parameters(), run.mechanism.plan.divisor
                updates.append(({name: whole(p.grad) * divisor for name, p in named}, ids, bound))
                ids, parts = [], 0
    assert run.mechanism.clipper.passes == 1 + (style == "two passes")
    return updates, run.record, [str(warning.message) for warning in warned]


@pytest.fixture(scope="module")
def gradients():
    return gradients_alone(loss_of, DATA, Network)


def expected_sum(style, gradients, bound):
    names = list(gradients[0])
    if style == "automatic":
        scaled = [(bound / (reference.norm(g) + 0.01), g) for g in gradients]
        return {name: sum(factor * g[name] for factor, g in scaled) for name in names}
    groups = [names]
    if style == "per_layer":
        groups = [[name] for name in names]
    elif style == "per_group":
        groups = names[:-4], names[-4:]
    total = {}
    for group in groups:
        parts = [{name: g[name] for name in group} for g in gradients]
        total |= reference.clipped_sum(parts, bound / len(groups) ** 0.5)
    return total


@pytest.fixture
def check(pool, gradients):
    """Require every update to be exact, and a warning and a higher charge for a drop alone."""

    def run(strategy, style, place, answer, **options):
        case = strategy, style, place, answer
        if strategy == "single":
            results = [train(*case, **options)]
        else:
            results = pool.run(4 if strategy == "hsdp" else 2, train, *case, **options)
        dropped = answer in ("drop", "drop a half", "skip")
        for updates, record, warned in results:
            for step, (actual, _, bound) in enumerate(updates):
                ids = [number for own, *_ in results for number in own[step][1]]
                if ids:
                    expected = expected_sum(style, [gradients[i] for i in ids], bound)
                    reference.assert_matches(actual, expected, 1e-4)
                else:
                    assert reference.norm(actual) == 0
            assert record["steps"] == STEPS
            if options.get("poisson_sampling", True):
                assert record["sampler"] == ("mixed" if dropped else "poisson")
            assert sum("was not retried" in text for text in warned) == dropped
            assert any("was not retried" in note for note in record["notes"]) == dropped
            assert not any("Step once on each batch" in text for text in warned)
        return results

    return run


SPLIT = {"max_physical_batch_size": 4, "part": 1}  # so the sum holds an earlier micro-batch


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp"])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("place", "answer"), [("model", "halves"), ("sums", "drop")])
def test_every_style_recovers_in_the_middle_of_a_draw(check, strategy, style, place, answer):
    check(strategy, style, place, answer, **SPLIT)


@pytest.mark.parametrize("strategy", ["single", "fsdp"])
@pytest.mark.parametrize("place", ["forward", "loss", "model", "norms", "sums"])
@pytest.mark.parametrize("answer", ["retry", "drop", "skip"])
def test_a_whole_draw_fails_at_each_place(check, strategy, place, answer):
    check(strategy, "per_layer", place, answer)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["single", "fsdp"])
@pytest.mark.parametrize(
    "place", ["forward", "loss", "model check", "model", "norms", "sums", "loss check"]
)
@pytest.mark.parametrize("answer", ["retry twice", "drop"])
def test_the_first_step_fails_at_each_place(check, strategy, place, answer):
    check(strategy, "flat", place, answer, step=0)


@pytest.mark.parametrize("followed", [True, False], ids=["", "not followed"])
@pytest.mark.parametrize("sampled", [True, False], ids=["poisson", "fixed"])
@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("answer", ["retry twice", "halves", "drop", "skip"])
def test_the_ledger_keeps_its_place_in_a_split_draw(check, answer, part, sampled, followed):
    options = SPLIT | {"part": part, "poisson_sampling": sampled, "followed": followed}
    check("single", "per_layer", "loss" if part else "model", answer, **options)


def test_replicated_shards_recover_where_one_replica_fails(check):
    check("hsdp", "per_layer", "model", "halves", ranks=[2, 3], **SPLIT | {"part": 0})


def test_a_piece_of_a_retry_is_dropped(check):
    check("single", "per_layer", "model", "drop a half", **SPLIT)


@pytest.mark.parametrize("place", ["loss", "sums"])
@pytest.mark.parametrize("answer", ["halves", "drop", "skip"])
def test_one_replica_recovers_alone(check, place, answer):
    check("ddp", "flat", place, answer, ranks=[1], **SPLIT | {"part": 0})


def test_a_replica_that_leaves_a_draw_alone_is_refused(pool):
    with pytest.raises(RankFailed, match="only some ranks went on to the next draw"):
        pool.run(2, train, "ddp", "flat", "model", "skip", ranks=[1])


def train_impatiently(*case, **options):
    with mock.patch.object(failures, "_PATIENCE", datetime.timedelta(seconds=1)):
        train(*case, **options)


@pytest.mark.parametrize(
    ("place", "answer"), [("forward", "retry"), ("loss", "drop"), ("model", "retry")]
)
def test_a_shard_that_fails_alone_ends_the_job(pool, place, answer):
    with pytest.raises(RankFailed, match=r"(?s)rank 1:.*not at the same point on all ranks"):
        pool.run(2, train_impatiently, "fsdp", "flat", place, answer, ranks=[1])


def fail_at_different_places():
    train_impatiently("fsdp", "flat", ["loss", "model"][dist.get_rank()], "retry")


def test_shards_that_fail_at_different_places_end_the_job(pool):
    with pytest.raises(RankFailed, match="not at the same point on all ranks"):
        pool.run(2, fail_at_different_places)


def test_a_retry_leaves_the_bits_and_the_adaptive_bound_of_a_run_with_no_failure():
    clean, retried = (train("single", "adaptive", "sums", "retry", n, **SPLIT)[0] for n in (-1, 2))
    assert clean[0][2] != clean[-1][2]
    torch.testing.assert_close(retried, clean, atol=0, rtol=0)


def fail_in_the_loss(loop, x):
    with failing("loss"), pytest.raises(torch.OutOfMemoryError):
        Fails.apply(loop.model(x.to(device())), "loss").mean().backward()


def test_a_retry_is_free_and_a_drop_costs_one_step_with_no_amplification():
    loop = Loop(max_physical_batch_size=4)
    batches, rate = loop.forever(), loop.loader.sample_rate

    def finish_draw():
        while loop.train([next(batches)]).optimizer.accumulating:
            pass

    fail_in_the_loss(loop, x := next(batches))
    loop.train([x])
    finish_draw()
    assert loop.epsilon == rdp((1, rate, 1))
    fail_in_the_loss(loop, next(batches))
    with pytest.warns(UserWarning, match="charged with no amplification"):
        finish_draw()
    finish_draw()
    assert loop.epsilon == rdp((1, rate, 2), (1, 1, 1))


def test_a_loop_that_reads_ahead_retries_and_skips():
    loop = Loop()
    for step, (x, _) in enumerate(itertools.islice(itertools.pairwise(loop.forever()), 6)):
        if step in (1, 3):
            fail_in_the_loss(loop, x)
        if step != 3:
            with pytest.warns(match="not retried") if step == 4 else contextlib.nullcontext():
                loop.train([x])
    assert loop.epsilon == rdp((1, loop.loader.sample_rate, 4), (1, 1, 1))


def test_a_draw_whose_last_step_is_skipped_is_discarded(gradients):
    run = Run(DATA, Network, batch_size=16, max_physical_batch_size=8, poisson_sampling=False)
    first, last, *others = itertools.islice(run.batches(), 4)
    loss_of(run.model, *first).backward()
    run.optimizer.step()
    with failing("model"), pytest.raises(torch.OutOfMemoryError):
        loss_of(run.model, *last).backward()
    run.batches = lambda: iter(others)
    with pytest.warns(UserWarning, match="left a draw|not retried"):
        actual = run.train(loss_of)
    reference.assert_matches(actual, reference.clipped_sum(gradients[16:32], 1), 1e-4)


@pytest.mark.filterwarnings("ignore:An example's loss or gradient is not finite")
def test_a_second_run_that_fails_costs_the_sum_so_far_and_says_so(gradients):
    run = Run(DATA, Network, batch_size=16, max_physical_batch_size=8, poisson_sampling=False)
    run.train(loss_of, 2)
    (x, *first), last = itertools.islice(run.batches(), 2)
    loss_of(
        run.model, x.index_fill(0, torch.tensor([0], device=device()), torch.nan), *first
    ).backward()
    with failing("model"), pytest.raises(torch.OutOfMemoryError):
        run.optimizer.step()
    run.batches = lambda: iter([last])
    with pytest.warns(UserWarning, match="not retried"):
        actual = run.train(loss_of)
    reference.assert_matches(actual, reference.clipped_sum(gradients[8:16], 1), 1e-4)


def test_a_batch_that_fails_in_its_third_piece_starts_over_after_zero_grad(gradients):
    run = Run(DATA, Network)
    batch = next(run.batches())
    *passed, last = zip(*(tensor.chunk(3) for tensor in batch), strict=True)
    for piece in passed:
        loss_of(run.model, *piece).backward()
    with failing("model"), pytest.raises(torch.OutOfMemoryError):
        loss_of(run.model, *last).backward()
    run.optimizer.zero_grad()
    for piece in zip(*(tensor.chunk(6) for tensor in batch), strict=True):
        loss_of(run.model, *piece).backward()
    run.optimizer.step()
    actual = {name: whole(p.grad) * len(DATA) for name, p in run.model.named_parameters()}
    reference.assert_matches(actual, reference.clipped_sum(gradients, 1), 1e-4)
    assert run.record["sampler"] == "poisson"


def test_a_scaled_criterion_is_retried(gradients):
    run, scaler = Run(DATA, Network, criterion=nn.MSELoss()), GradScaler(init_scale=64)
    x, y, _ = next(run.batches())
    with failing("sums"), pytest.raises(torch.OutOfMemoryError):
        scaler.scale(run.criterion(run.model(x), y) / 40).backward()
    scaler.scale(run.criterion(run.model(x), y) / 40).backward()
    scaler.step(run.optimizer)
    actual = {name: whole(p.grad) * len(DATA) for name, p in run.model.named_parameters()}
    reference.assert_matches(actual, reference.clipped_sum(gradients, 1), 1e-4)


def test_a_forgotten_backward_is_not_taken_for_one_that_raised():
    loop = Loop()
    x = next(iter(loop.loader)).to(device()).requires_grad_()
    torch.autograd.grad(loop.model(x).mean(), x)
    loop.model(x).mean()
    with pytest.raises(RuntimeError, match="no new gradients"):
        loop.optimizer.step()


def test_a_loss_whose_check_was_cut_short_is_checked_in_the_retry():
    run = Run(DATA, Network)
    batch = next(run.batches())
    with failing("loss check"), pytest.raises(torch.OutOfMemoryError):
        loss_of(run.model, *batch).sqrt().backward()
    with pytest.raises(UnsupportedModelError, match="loss mixes"):
        loss_of(run.model, *batch).sqrt().backward()


def test_a_model_whose_check_was_cut_short_is_checked_in_the_retry():
    def forward(m, x):
        return Fails.apply(m.b(m.a(x) - x.mean(0)) if m.mixes else m.a(x), "model")

    run = Run(DATA, lambda: Composed(forward, a=nn.Linear(6, 6), b=nn.Linear(6, 6), mixes=False))
    run.train(loss_of, 2)
    run.model.mixes, batch = True, next(run.batches())
    cut_short = mock.patch.object(MixingCheck, "run", side_effect=torch.OutOfMemoryError)
    with cut_short, pytest.raises(torch.OutOfMemoryError):
        loss_of(run.model, *batch).backward()
    with pytest.raises(UnsupportedModelError, match="mix"):
        loss_of(run.model, *batch).backward()
