"""A step is exact, at the Poisson rate, or it is refused before the update."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fsdp_dp import UnsupportedModelError
from tests.support import reference, steps
from tests.support.steps import RANDOM, SOUND, UNSOUND, Run, table

pytestmark = pytest.mark.filterwarnings("ignore:A norm layer in training mode")


def expected_sum(loss, data):
    alone = steps.gradients_alone(loss, data)
    bound = reference.median_norm(alone)
    return reference.clipped_sum(alone, bound), bound


def sums_of(name, bound, strategy="single", **options):
    run = Run(table(), strategy=strategy, max_grad_norm=bound, **options)
    return [run.train(SOUND[name]) for _ in range(3)], run.record


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_step_gives_each_record_the_gradient_that_it_has_alone(name):
    expected, bound = expected_sum(SOUND[name], table())
    sums, record = sums_of(name, bound)
    for found in sums:
        reference.assert_matches(found, expected, 1e-5)
    assert record["sampler"] == "poisson"
    assert record.get("epsilon_is_checked", True) == (name != "NumPy")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", ["stacked views", "interleaved views", "pairs", "by length"])
def test_rows_are_joined_on_every_rank(pool, strategy, name):
    expected, bound = expected_sum(SOUND[name], table())
    for sums, record in pool.run(2, sums_of, name, bound, strategy, max_physical_batch_size=4):
        reference.assert_matches(sums[-1], expected, 1e-5)
        assert record["sampler"] == "poisson"


@pytest.mark.parametrize("name", [*SOUND, *RANDOM])
def test_a_sound_step_keeps_the_poisson_rate_on_small_draws(name):
    run = Run(table(40), batch_size=3)
    run.train((SOUND | RANDOM)[name] if name != "one by one" else SOUND["plain"], 20)
    assert (run.record["sampler"], run.record["sample_rate"]) == ("poisson", 3 / 40)


@pytest.mark.parametrize("name", RANDOM)
def test_checks_leave_the_random_numbers_alone(name):
    def state_after(**options):
        run = Run(table(), max_grad_norm=1e-3, **options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(run.mechanism.ledger, "warn_of", lambda *_: None)
            size = reference.norm(run.train(RANDOM[name], 2))
        return torch.get_rng_state(), size

    (checked, size), (unchecked, _) = state_after(), state_after(check_loop=False)
    assert checked.equal(unchecked)
    assert size <= 11e-3


@pytest.mark.parametrize("name", UNSOUND)
def test_an_unsound_step_is_refused_with_its_line(name):
    loss, message = UNSOUND[name]
    run = Run(table())
    with pytest.raises(UnsupportedModelError, match=rf'(?s){message}.*steps\.py", line \d+'):
        run.train(loss)
    assert run.record["steps"] == 0
    assert all(parameter.grad is None for parameter in run.model.parameters())


def test_the_line_is_where_examples_meet():
    def loss(m, x, y, k, c):
        losses = F.softplus(m(x))
        tokens = k.sum()
        return (losses * k / tokens).mean()

    with pytest.raises(UnsupportedModelError, match=r"in loss\n    tokens = k.sum\(\)$"):
        Run(table()).train(loss)


def refusal_of(name, strategy):
    """Only the last rank runs the unsound step."""
    run = Run(table(16), strategy=strategy, max_physical_batch_size=4)
    last = torch.distributed.get_rank() == 1
    with pytest.raises(UnsupportedModelError) as error:
        run.train(UNSOUND[name][0] if last else SOUND["plain"])
    return str(error.value), run.record["steps"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", ["mixup", "rmse"])
def test_all_ranks_refuse_together(pool, strategy, name):
    first, second = pool.run(2, refusal_of, name, strategy)
    assert first == second
    assert UNSOUND[name][1] in first[0]
    assert first[1] == 0


CRITERIA = {
    "detached negatives": lambda f, m, x, y, k: f(m(x) @ m(y).detach().T, x @ y.T),
    "shared divisor": lambda f, m, x, y, k: f(m(x), y) / k.sum(),
    "root": lambda f, m, x, y, k: f(m(x), y).sqrt(),
}


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", CRITERIA)
def test_the_criterion_is_followed_too(name, half):
    run = Run(table(), criterion=nn.MSELoss())

    def loss(m, x, y, k, c):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=half):
            return CRITERIA[name](run.criterion, m, x, y, k)

    with pytest.raises(UnsupportedModelError, match="loss mixes"):
        run.train(loss)


@pytest.mark.parametrize("half", [False, True])
def test_the_criterion_takes_one_loss_for_a_concatenated_pair(half):
    expected, bound = expected_sum(SOUND["pairs"], table())
    run = Run(table(), criterion=lambda margins: F.softplus(margins), max_grad_norm=bound)

    def loss(m, x, y, k, c):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=half):
            chosen, rejected = m(torch.cat([x, y])).sum(1).chunk(2)
        return run.criterion(rejected - chosen)

    reference.assert_matches(run.train(loss, 3), expected, 0.03 if half else 1e-5)


def test_views_are_summed_under_a_sum():
    def loss(m, x, y, k, c):
        return F.mse_loss(m(torch.cat([x, -x])), y.repeat(2, 1), reduction="sum")

    expected, bound = expected_sum(loss, table())
    found = Run(table(), max_grad_norm=bound, loss_reduction="sum").train(loss, 3)
    reference.assert_matches(found, expected, 1e-5)


@pytest.mark.parametrize("name", ["stacked views", "by length", "reversed"])
def test_a_persons_rows_are_joined_in_any_order(name):
    people = [number // 3 for number in range(12)]
    alone = steps.gradients_alone(SOUND[name], table(12))
    means = [{n: sum(g[n] for g in alone[i : i + 3]) / 3 for n in alone[0]} for i in (0, 3, 6, 9)]
    bound = reference.median_norm(means)
    options = {"user_ids": people, "max_records_per_user": 3, "max_grad_norm": bound}
    found = Run(table(12), batch_size=4, **options).train(SOUND[name], 3)
    reference.assert_matches(found, reference.clipped_sum(means, bound), 1e-5)


@pytest.mark.parametrize(
    ("reduction", "loss"),
    [
        ("mean", lambda m, x, y, k, c: m(x).square().sum() / (8 + 0 * len(x))),
        ("mean", lambda m, x, y, k, c: m(x).square().mean() * len(x)),
        ("sum", lambda m, x, y, k, c: m(x).square().mean()),
        ("sum", lambda m, x, y, k, c: m(x).square().sum() / len(x)),
    ],
)
def test_a_weight_that_depends_on_the_draws_size_is_refused_once_that_changes(reduction, loss):
    run = Run(table(80), batch_size=8, loss_reduction=reduction)
    with pytest.raises(UnsupportedModelError, match=f"not a {reduction}"):
        run.train(loss, 3)


def test_a_sum_is_sound_on_fixed_batches():
    run = Run(table(12), batch_size=4, poisson_sampling=False)
    run.train(UNSOUND["sum"][0], 3)
    assert run.record["sampler"] == "fixed"


def test_the_opt_out_shows_in_the_record():
    run = Run(table(), check_loop=False)
    run.train(UNSOUND["rmse"][0])
    assert type(next(iter(run.loader))[0]) is torch.Tensor
    assert run.record["epsilon_is_checked"] is False
    assert any("was not checked" in note for note in run.record["notes"])


def test_a_batch_that_cannot_be_followed_is_logged_once(caplog):
    Run(table()).train(SOUND["plain"], 3)
    assert not caplog.records
    Run(table()).train(SOUND["NumPy"], 3)
    assert ["could not check all" in record.message for record in caplog.records] == [True]


def test_a_loss_that_cannot_be_followed_is_reported():
    class Outside(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(x.detach().cpu().numpy().copy()).to(x.device)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    for term in (lambda out, y: 0, F.mse_loss):
        run = Run(table())
        x, y, *_ = next(run.batches())
        out = run.model(x)
        (Outside.apply(out).mean() + term(out, y)).backward()
        with pytest.warns(UserWarning, match="could not follow the loss"):
            run.optimizer.step()
        assert run.record["epsilon_is_checked"] is False


@pytest.mark.parametrize("share", [0.3, 0.9])
def test_shuffled_rows_may_be_equal(share):
    def loss(m, x, y, k, c):
        order = torch.randperm(len(x), device=x.device)
        return F.mse_loss(m(x[order]), y[order])

    data = table(48)
    data.tensors[0][: int(48 * share)] = 1
    expected, bound = expected_sum(loss, data)
    run = Run(data, max_grad_norm=bound)
    reference.assert_matches(run.train(loss, 3), expected, 1e-5)
    assert run.record["sampler"] == "poisson"


def with_gathered_targets(in_the_loss):
    def loss(m, x, y, k, c):
        others = [torch.empty_like(y) for _ in range(2)]
        torch.distributed.all_gather(others, y[:1].expand_as(y).contiguous())
        return F.mse_loss(m(x), y + others[1 - torch.distributed.get_rank()] if in_the_loss else y)

    try:
        Run(table(12), strategy="ddp").train(loss)
    except UnsupportedModelError as error:
        return str(error)


def test_other_ranks_records_may_be_logged_and_not_trained_on(pool):
    assert pool.run(2, with_gathered_targets, False) == [None, None]
    assert all("other records" in error for error in pool.run(2, with_gathered_targets, True))
