"""Loops over many steps: what is checked when, and which backwards reach an update."""

import copy
import gc
import io
import queue
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fsdp_dp import UnsupportedModelError
from tests.support import reference, steps
from tests.support.pool import device
from tests.support.steps import SOUND, UNSOUND, WIDTH, Run, table

pytestmark = pytest.mark.filterwarnings("error:This step is charged")


def steps_until_refused(loss_at, data=None, most=40):
    run = Run(data or table(200), batch_size=16)
    with pytest.raises(UnsupportedModelError):  # noqa: PT012
        for step in range(most):
            run.train(loss_at(step))
    return run.record["steps"]


@pytest.mark.parametrize("name", ["mixup", "rmse", "sum"])
def test_other_operations_are_checked_at_once(name):
    assert steps_until_refused(lambda step: UNSOUND[name][0] if step >= 5 else SOUND["plain"]) == 5


def mixed_by(weight):
    return lambda m, x, y, k, c: F.mse_loss(m(weight * x + (1 - weight) * x.flip(0)), y)


def test_so_is_a_weight_that_leaves_one():
    assert steps_until_refused(lambda step: mixed_by(1.0 if step < 5 else 0.6)) == 5


def test_other_values_are_checked_at_powers_of_two():
    def loss_at(step):
        return mixed_by(torch.tensor(1.0 if step < 5 else 0.6))

    assert steps_until_refused(loss_at) == 7


def test_so_is_the_model():
    class Late(nn.Linear):
        mixes = 0

        def forward(self, x):
            return super().forward(x - self.mixes * x.mean(0))

    run = Run(table(200), lambda: Late(WIDTH, WIDTH), batch_size=16)
    run.train(SOUND["plain"], 5)
    run.model.mixes = 1
    with pytest.raises(UnsupportedModelError, match="mixes examples"):
        run.train(SOUND["plain"], 4)


def test_the_first_label_that_is_ignored_is_noticed():
    run = Run(data := table(200), batch_size=16)
    run.train(SOUND["cross entropy"], 10)
    data.tensors[3][::3] = -100
    with pytest.raises(UnsupportedModelError, match="loss mixes"):
        run.train(SOUND["cross entropy"])


@pytest.mark.parametrize("name", ["plain", "logged", "NumPy", "stacked views", "batchmean"])
def test_a_long_run_is_checked_a_few_times(name):
    run = Run(table(200), batch_size=16)
    run.train(SOUND[name], 9)
    early = run.mechanism.clipper.loop.checks
    run.train(SOUND[name], 61)
    assert (early, run.mechanism.clipper.loop.checks) == (4, 7)


def test_a_queue_of_earlier_batches_is_refused():
    earlier = torch.ones(4, WIDTH, device=device())

    def loss(m, x, y, k, c):
        value = (m(x) @ earlier.clone().T).logsumexp(1).mean()
        earlier[:] = y[:4]
        return value

    run = Run(table(200), batch_size=16)
    with pytest.raises(UnsupportedModelError, match="an earlier batch"):
        run.train(loss, 2)


def test_a_buffer_that_each_batch_overwrites_is_not():
    buffer = torch.zeros(40, WIDTH, device=device())

    def loss(m, x, y, k, c):
        buffer[: len(x)] = x
        return F.mse_loss(m(buffer[: len(x)]), y)

    Run(table(200), batch_size=16).train(loss, 6)


def test_a_thread_may_prefetch_far_ahead():
    run, ready = Run(table(96), batch_size=8, poisson_sampling=False), queue.Queue(6)

    def prefetch():
        for x, y, *_ in run.loader:
            ready.put((2 * x.to(device()), y.to(device(), copy=True)))

    threading.Thread(target=prefetch, daemon=True).start()
    for _ in range(12):
        x, y = ready.get(timeout=60)
        F.mse_loss(run.model(x), y).backward()
        run.optimizer.step()
    assert run.record["sampler"] == "fixed"


def test_an_average_of_the_model_may_teach_it():
    run = Run(table(200), batch_size=16)
    average = copy.deepcopy(run.model).eval()

    def loss(m, x, y, k, c):
        with torch.no_grad():
            for kept, parameter in zip(average.parameters(), m.parameters(), strict=True):
                kept.lerp_(parameter, 0.1)
            targets = average(x + torch.randn_like(x))
        return F.mse_loss(m(x), targets)

    run.train(loss, 6)
    assert run.record["sampler"] == "poisson"


def critics_sum(generators_step, strategy="single", clear="optimizer", **options):
    """Return the critic's last sum, and the record."""
    run = Run(table(40), strategy=strategy, batch_size=8, **options)
    generator, batches, steps_left = nn.Linear(WIDTH, WIDTH).to(device()), run.batches(), 4
    while steps_left:
        x, y, *_ = next(batches)
        fake = generator(y if clear == "conditional" else torch.ones(x.shape, device=x.device))
        (run.model if clear == "model" else run.optimizer).zero_grad()
        (F.softplus(-run.model(x)) + F.softplus(run.model(fake.detach()))).mean().backward()
        run.optimizer.step()
        if not run.optimizer.accumulating:
            steps_left, found = steps_left - 1, steps.whole(run.model[0].weight.grad)
        if generators_step:
            generator.zero_grad()
            run.model(fake).mean(0).square().sum().backward()  # which mixes the fakes
            assert generator.weight.grad is not None
    return found, run.record


@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize("clear", ["optimizer", "model", "conditional"])
def test_a_generators_backward_stays_out_of_the_critics_step(clear, size):
    (found, record), (expected, _) = (
        critics_sum(steps, clear=clear, max_physical_batch_size=size) for steps in (True, False)
    )
    torch.testing.assert_close(found, expected)
    assert (record["sampler"], record["steps"]) == ("poisson", 4)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("size", [None, 3])
def test_so_it_does_on_all_ranks(pool, strategy, size):
    expected = critics_sum(False)[0]
    for found, record in pool.run(2, critics_sum, True, strategy, max_physical_batch_size=size):
        torch.testing.assert_close(found, expected)
        assert record["sampler"] == "poisson"


@pytest.mark.parametrize("in_eval_mode", [False, True])
def test_a_backward_for_saliency_reaches_no_update(in_eval_mode):
    def loss(m, x, y, k, c):
        point = x.clone().requires_grad_()
        m.train(not in_eval_mode)(point)[:, 0].sum().backward()
        assert point.grad.any()
        if not in_eval_mode:
            m.zero_grad()
        return F.mse_loss(m.train()(x), y)

    reference.assert_matches(Run(table()).train(loss, 3), Run(table()).train(SOUND["plain"]), 1e-6)


def test_private_tensors_are_refused_where_the_model_is_ordinary():
    run = Run(table())
    x, y, *_ = next(run.batches())
    with run.engine.non_private():
        with pytest.raises(RuntimeError, match="comes from the private loader"):
            run.model(2 * x)
        with pytest.raises(RuntimeError, match="comes from the private loader"):
            F.mse_loss(run.model(torch.ones(x.shape, device=x.device)), y).backward()
    assert run.model[0].weight.grad is None


def copies_charged(change):
    run = Run(table(10), noise_multiplier=1.0)
    x, *_ = next(run.batches())
    run.model(change(x)).mean().backward()
    with pytest.warns(UserWarning, match="This step is charged with no amplification"):
        run.optimizer.step()
    (entry,) = run.record["history"]
    return entry["steps"] ** 0.5


def test_rows_that_were_not_followed_are_charged_as_the_most_copies():
    assert copies_charged(lambda x: steps.through_numpy(x)[[0, 0, 0, *range(10)]]) == 4
    assert copies_charged(lambda x: torch.cat([x, steps.through_numpy(x)[[0, 0, 0]]])) == 4
    assert copies_charged(lambda x: x[:7]) == 1


@pytest.mark.parametrize("copied", [False, True])
def test_zero_grad_keeps_a_part_of_the_batch_and_drops_a_backward_without_records(copied):
    run = Run(table())
    expected = run.train(SOUND["plain"])
    x, y, *_ = next(run.batches())
    x = steps.through_numpy(x, np.copy) if copied else x
    fake = torch.randn(11, WIDTH).to(device())
    for rows, targets in [(fake, fake), (x[:4], y[:4]), (x[4:], y[4:])][copied:]:
        run.optimizer.zero_grad()
        F.mse_loss(run.model(rows), targets).backward()
    run.optimizer.step()
    found = {name: 11 * p.grad.cpu() for name, p in run.model.named_parameters()}
    reference.assert_matches(found, expected, 1e-5)


def test_two_fixed_batches_in_one_step_are_reported():
    run = Run(table(8), batch_size=4, poisson_sampling=False)
    for x, *_ in run.loader:
        run.model(x.to(device())).mean().backward()
    with pytest.warns(UserWarning, match="where Opacus takes their mean"):
        run.optimizer.step()


def test_running_statistics_of_another_module_are_reported():
    x, *_ = next(iter(Run(table()).loader))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        nn.BatchNorm1d(WIDTH).eval()(x)
    with pytest.warns(UserWarning, match="writes the private data's mean"):
        nn.BatchNorm1d(WIDTH)(x)
    with pytest.warns(UserWarning, match="writes the private data's mean"):
        nn.InstanceNorm1d(2, track_running_stats=True)(x.view(-1, 2, 3))


OUTSIDE = {
    "head": lambda m, layer, x, y: F.mse_loss(layer(m(x)), y),
    "temperature": lambda m, layer, x, y: F.mse_loss(m(x) * layer.bias.exp(), y),
    "conditional generator": lambda m, layer, x, y: m(layer(y)).mean(),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_plain_gradients_of_records_are_reported_when_they_are_applied(name):
    run, layer = Run(table()), nn.Linear(WIDTH, WIDTH).to(device())
    optimizer = torch.optim.SGD(layer.parameters())
    x, y, *_ = next(run.batches())
    OUTSIDE[name](run.model, layer, x, y).backward()
    with pytest.warns(UserWarning, match=r"(?s)outside the private model.*test_runs\.py"):
        optimizer.step()


@pytest.mark.filterwarnings("error")
def test_but_not_when_they_are_dropped():
    run, generator = Run(table()), nn.Linear(WIDTH, WIDTH).to(device())
    optimizer, noise = torch.optim.SGD(generator.parameters()), torch.randn(11, WIDTH).to(device())
    run.train(lambda m, x, *_: m(torch.cat([x, generator(noise)])).mean())
    assert generator.weight.grad is not None
    optimizer.zero_grad()
    run.model(generator(noise)).mean().backward()
    optimizer.step()


def test_kept_losses_keep_no_batch_alive():
    run, kept, total, batches = Run(table(200), batch_size=16), [], 0, []
    for number, (x, y, *_) in enumerate(run.loader):
        batches.append(weakref.ref(y.untyped_storage()))
        with torch.set_grad_enabled(number < 4):  # then it evaluates
            loss = F.mse_loss(run.model(x.to(device())), y.to(device()))
        if number < 4:
            loss.backward()
            run.optimizer.step()
        kept.append(loss.detach())
        total = total + kept[-1]
    gc.collect()
    assert [batch() for batch in batches[:-5]] == [None] * 8


def test_followed_tensors_pass_for_plain_ones():
    x, *_ = next(iter(Run(table()).loader))
    plain = table().tensors[0]
    assert (repr(x), f"{x.sum():.2f}", x.tolist()) == (
        repr(plain),
        f"{plain.sum():.2f}",
        plain.tolist(),
    )
    torch.save({"x": x}, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()))["x"]) is torch.Tensor
    for same in (copy.deepcopy(x), nn.Parameter(x), torch.func.vmap(torch.clone)(x)):
        assert same.equal(plain)
    assert torch.compile(lambda t: t + 1, backend="eager", fullgraph=True)(x).equal(plain + 1)
