"""The reported ε is that of the loop that ran."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, random_split

from fsdp_dp import UnsupportedModelError
from tests.support.loops import Loop, rdp
from tests.support.pool import device
from tests.support.training import privatise, wrap

pytestmark = pytest.mark.filterwarnings("error:Some steps did not train")


def one_ahead(batches):
    batches = iter(batches)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


@pytest.mark.parametrize("micro", [None, 5])
def test_reading_the_loader_costs_nothing_and_confuses_nothing(micro):
    loop = Loop(max_physical_batch_size=micro)
    next(iter(loop.loader))
    list(loop.loader)
    assert loop.epsilon == 0
    for x in loop.loader:
        loop.train([x])
        list(loop.loader)  # an evaluation in the middle of an epoch
    loop.train(one_ahead(x for _ in range(2) for x in loop.loader))
    assert loop.epsilon == rdp((1, 0.3, 12))


def test_the_loop_may_cut_a_batch_itself():
    loop = Loop()
    for x in loop.loader:
        for piece in x.split(5):
            loop.backward(piece)
        loop.optimizer.step()
    assert loop.epsilon == rdp((1, 0.3, 4))


def test_batches_from_elsewhere_get_no_amplification():
    loop = Loop()
    batch = next(iter(loop.loader))
    loop.train([batch, batch, torch.randn(3, 2)])
    with pytest.warns(UserWarning, match="no amplification"):
        assert loop.epsilon == rdp((1, 0.3, 1), (1, 1.0, 2))


def epsilon_when_the_last_rank_adds_a_record(strategy):
    loop = Loop(strategy)
    extra = torch.ones(int(dist.get_rank() == dist.get_world_size() - 1), 2)
    loop.train(torch.cat([x, extra]) for x in loop.loader)
    with pytest.warns(UserWarning, match="no amplification"):
        return loop.epsilon


@pytest.mark.parametrize(("world", "strategy"), [(2, "ddp"), (2, "fsdp"), (4, "hsdp")])
def test_all_ranks_learn_of_one_ranks_foreign_batch(pool, world, strategy):
    for epsilon in pool.run(world, epsilon_when_the_last_rank_adds_a_record, strategy):
        assert epsilon == rdp((1 / world, 1.0, 4))


def test_skipping_empty_batches_is_pointed_out():
    loop = Loop()
    _, loop.optimizer, _, loader = privatise(loop.model, DataLoader(torch.ones(30, 2)))
    with pytest.warns(UserWarning, match="skip empty batches"):
        loop.train(x for x in loader if len(x))


@pytest.mark.parametrize("followed", [True, False])
def test_skipping_fixed_batches_hides_no_epoch(followed):
    loop = Loop(size=48, poisson_sampling=False, check_loop=followed)
    loop.train(x for _ in range(10) for number, x in enumerate(loop.loader) if number == 0)
    assert loop.engine.privacy_record(1e-5)["epsilon"] == rdp((1, 1.0, 10))


@pytest.mark.parametrize("ahead", [iter, one_ahead])
def test_one_skipped_draw_costs_one_step(ahead):
    loop = Loop(size=400)
    loop.train(x for number, x in enumerate(ahead(loop.loader)) if number != 5)
    with pytest.warns(UserWarning, match="no amplification"):
        assert loop.epsilon == rdp((1, 0.03, 32), (1, 1.0, 1))


def cached(choose):
    def train(loop):
        batches = list(loop.loader)
        loop.train(choose(batches, step) for step in range(8))

    return train


def the_first_again_and_again(loop):
    batches = iter(loop.loader)
    first = next(batches)
    loop.train([first]).train(first for _ in batches)


def in_pairs(loop):
    batches = (x.to(device(), copy=True) for x in loop.loader)
    for pair in zip(batches, batches, strict=True):
        sum(loop.model(x).sum() for x in pair).backward()
        loop.optimizer.step()


@pytest.mark.parametrize(
    ("train", "true_cost", "followed"),
    [
        *(
            (*case, followed)
            for followed in (True, False)
            for case in [
                (cached(lambda batches, _: batches[0]), 8),
                (cached(lambda batches, step: batches[step % 2].clone()), 4),
                (the_first_again_and_again, 8),
            ]
        ),
        (lambda loop: loop.train(x.repeat(16, 1) for x in loop.loader), 256, False),
        (in_pairs, 4, False),
    ],
)
def test_fixed_batches_that_are_used_otherwise_are_not_undercharged(train, true_cost, followed):
    train(loop := Loop(size=96, poisson_sampling=False, check_loop=followed))
    with pytest.warns(UserWarning, match="no amplification"):
        assert loop.epsilon >= rdp((1, 1.0, true_cost)).expected * (1 - 1e-6)


def cut_and_accumulated(loop):
    for number, x in enumerate(loop.loader):
        for piece in x.split(5):
            loop.backward(piece)
        if number % 2:
            loop.optimizer.step()


def two_calls_on_each_half(loop):
    for x in loop.loader:
        for half in x.to(device()).chunk(2):
            (loop.model(half) - loop.model(half.flip(1))).sum().backward()
        loop.optimizer.step()


@pytest.mark.parametrize(
    "train",
    [
        cut_and_accumulated,
        two_calls_on_each_half,
        lambda loop: loop.train(one_ahead(x.clone() for x in loop.loader)),
        lambda loop: loop.train(x for x in loop.loader if len(x) == 12),
        lambda loop: loop.train(list(loop.loader) if device().type == "cpu" else loop.loader),
    ],
)
def test_fixed_batches_that_are_each_used_once_cost_an_epoch(train):
    loop = Loop(size=68, poisson_sampling=False)
    for _ in range(2):
        train(loop)
    assert loop.epsilon == rdp((1, 1.0, 2))


@pytest.mark.skipif(device().type != "cpu", reason="the model must get the batches' own memory")
def test_one_loss_over_two_batches_is_refused():
    loop = Loop(poisson_sampling=False)
    with pytest.raises(UnsupportedModelError, match="clipped in pairs"):
        sum(loop.model(x).sum() for x in itertools.islice(loop.loader, 2)).backward()


def test_two_draws_in_one_call_are_refused():
    loop = Loop()
    with pytest.raises(RuntimeError, match="two Poisson draws"):
        loop.train([torch.cat(list(itertools.islice(loop.loader, 2)))])


def test_two_draws_in_one_step_are_refused():
    loop = Loop()
    for x in itertools.islice(loop.loader, 2):
        loop.backward(x)
    for _ in range(2):  # catching the error does not make the sum usable
        with pytest.raises(RuntimeError, match="two Poisson draws"):
            loop.optimizer.step()
    assert loop.model.weight.grad is None


@pytest.mark.parametrize("poisson", [True, False])
@pytest.mark.parametrize("again", [lambda x: x, torch.clone], ids=["same", "copy"])
def test_two_backward_passes_over_one_batch_are_refused(poisson, again):
    loop = Loop(poisson_sampling=poisson, size=12)
    x = next(iter(loop.loader))
    loop.backward(x)
    with pytest.raises(RuntimeError, match="two backward passes"):
        loop.train([again(x)])
    assert loop.epsilon == 0


def disagree(about):
    strategy, micro = ("fsdp", 1) if about == "reading, sharded" else ("ddp", None)
    loop = Loop(
        strategy, sampler=True, poisson_sampling=about != "set_epoch", max_physical_batch_size=micro
    )
    if dist.get_rank() == 1:
        if about == "noise":
            loop.optimizer.noise_multiplier = 2.0
        elif about == "bound":
            loop.optimizer.max_grad_norm = 2.0
        elif about.startswith("reading"):
            next(iter(loop.loader))
        else:
            loop.loader.sampler.set_epoch(1)
    with pytest.raises(RuntimeError) as error:
        loop.train(loop.loader)
    assert loop.model.weight.grad is None
    return str(error.value)


@pytest.mark.parametrize(
    ("about", "message"),
    [
        ("noise", "disagree about the noise multiplier"),
        ("bound", "the bound"),
        ("reading", "different draws"),
        ("reading, sharded", "different draws"),
        ("set_epoch", "different draws"),
    ],
)
def test_ranks_that_drift_apart_all_stop(pool, about, message):
    assert all(message in error for error in pool.run(2, disagree, about))


def split_by_each_rank():
    part, _ = random_split(range(40), [30, 10], torch.Generator().manual_seed(dist.get_rank()))
    with pytest.raises(ValueError, match="disagree about the indices of the data's Subset"):
        privatise(wrap(nn.Linear(1, 1), "ddp"), DataLoader(part, 4))


def test_ranks_that_split_the_data_differently_are_refused(pool):
    pool.run(2, split_by_each_rank)


def test_a_second_step_on_the_same_gradients_is_refused():
    loop = Loop()
    loop.train(loop.loader)
    with pytest.raises(RuntimeError, match="no new gradients"):
        loop.optimizer.step()


def test_a_skipped_micro_batch_is_refused():
    loop = Loop(max_physical_batch_size=2)
    with pytest.raises(RuntimeError, match="not the loader's next micro-batch"):
        loop.train(x[:0] for x in loop.loader)


def test_an_abandoned_draw_is_not_added_to_the_next():
    def gradient_after(first_use):
        torch.manual_seed(0)
        loop = Loop(max_physical_batch_size=5)
        first_use(loop, next(iter(loop.loader)))
        for x in loop.loader:
            if not loop.train([x]).optimizer.accumulating:
                break
        return loop.model.weight.grad

    with pytest.warns(UserWarning, match="discarded"):
        abandoned = gradient_after(lambda loop, x: loop.train([x]))
    assert torch.equal(abandoned, gradient_after(lambda loop, x: None))


def epsilon_of_fixed_batches(strategy, epochs=1, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop = Loop(strategy, poisson_sampling=False, engine={"accountant": "prv"}, **options)
    for _ in range(epochs):
        loop.train(loop.loader)
    return loop.epsilon, any("reads the whole loader" in str(w.message) for w in caught)


# One Gaussian mechanism at σ = 1 and δ = 1e-5, by squared sensitivity.
GAUSSIAN = {1: 4.377, 2: 6.573, 4: 9.997}


@pytest.mark.parametrize(
    ("options", "cost"),
    [
        ({"sampler": True}, 1),
        ({"sampler": True, "max_physical_batch_size": 5}, 1),
        ({"sampler": True, "epochs": 2}, 2),
        ({"sampler": True, "size": 41}, 2),  # padded with a copy, in another step
        ({"sampler": True, "size": 11}, 4),  # padded with a copy, in the same step
        ({"sampler": False}, 4),  # both ranks read everything
    ],
)
def test_fixed_batches_are_charged_for_the_worst_placed_example(pool, options, cost):
    for epsilon, warned in pool.run(2, epsilon_of_fixed_batches, "ddp", **options):
        assert epsilon == pytest.approx(GAUSSIAN[cost], abs=2e-3)
        assert warned == (not options["sampler"])


def test_a_step_across_two_epochs_can_hold_an_example_twice():
    loop = Loop(size=24, poisson_sampling=False)
    batches = itertools.chain(loop.loader, loop.loader)
    loop.train([next(batches)])
    loop.backward(next(batches))
    loop.backward(next(batches))
    loop.optimizer.step()
    assert loop.epsilon == rdp((1, 1.0, 4))
