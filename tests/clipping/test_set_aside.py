"""Examples that need float64, or are not finite, and that first come in a planned step."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from fsdp_dp.clipping import clipper
from fsdp_dp.clipping.forward.recorder import ForwardRecorder
from tests.support import reference
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import privatise, whole, wrap

WIDTH, BOUND = 48, 0.5


def forward(m, x):
    """Score two items against each other, so that near-equal ones' gradients all but cancel."""
    hidden = [checkpoint(b, x, use_reentrant=False) if m.checkpointed else b(x) for b in m.blocks]
    return m.dropout(sum(hidden).diff(dim=1)[:, 0])


def network(checkpointed=False, dropout=0.0):
    torch.manual_seed(0)
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False)) for _ in range(3))
    return Composed(forward, blocks=blocks, checkpointed=checkpointed, dropout=nn.Dropout(dropout))


def batch(trouble=None, examples=6):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(examples, 2, WIDTH, generator=generator)
    if trouble == "cancels":
        x[1, 1] = x[1, 0] * (1 + 1e-5 * torch.randn(WIDTH, generator=generator))
        x[1] *= 1e6
    if trouble == "nan":
        x[1, 0, 0] = torch.nan
    return x, torch.randn(examples, WIDTH, generator=generator)


def loss(model, x, y):
    return (model(x) * y).sum(1).mean()


def last_update(model, trouble, strategy="single", meddle=None, **options):
    """Return the clipped sum of a third step, the forwards that it repeats, and the optimizer."""
    model = wrap(copy.deepcopy(model), strategy)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    options = {"max_grad_norm": BOUND} | options
    model, optimizer, _, _ = privatise(model, batch_size=6, optimizer=optimizer, **options)
    share = slice(None) if strategy == "single" else slice(dist.get_rank(), None, 2)
    replays, replay = [], ForwardRecorder.replay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ForwardRecorder, "replay", lambda *a, **k: replays.append(1) or replay(*a, **k)
        )
        for step in range(3):
            replays.clear()
            x, y = (t[share].to(device(), copy=True) for t in batch(trouble if step == 2 else None))
            torch.manual_seed(step)
            loss(model, x, y).backward()
            with meddle(model, x, step) if meddle else contextlib.nullcontext():
                optimizer.step()
    update = {name: 6 * whole(p.grad) for name, p in model.named_parameters()}
    return update, len(replays), (optimizer.max_grad_norm, optimizer.dropped_fraction)


def expected_update(model, trouble, per_layer=False):
    gradients = reference.example_gradients(model, loss, *batch(trouble))
    gradients = [g for g in gradients if reference.norm(g) < torch.inf]
    if not per_layer:
        return reference.clipped_sum(gradients, BOUND)
    bound = BOUND / 3**0.5
    return {
        n: reference.clipped_sum([{n: g[n]} for g in gradients], bound)[n] for n in gradients[0]
    }


@pytest.mark.filterwarnings("ignore:An example's loss or gradient is not finite")
@pytest.mark.parametrize("trouble", [None, "cancels", "nan"])
@pytest.mark.parametrize("way", ["one pass", "two passes", "per layer"])
@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp"])
def test_the_update_is_exact(pool, strategy, way, trouble):
    model, per_layer = network(checkpointed=way == "two passes"), way == "per layer"
    options = {"clipping": "per_layer"} if per_layer else {"clipping_memory": 0}
    if strategy == "single":
        ranks = [last_update(model, trouble, **options)]
    else:
        ranks = pool.run(2, last_update, model, trouble, strategy, **options)
    for update, _, _ in ranks:
        reference.assert_matches(update, expected_update(model, trouble, per_layer), 1e-5)
    repeated = {"single": [1], "ddp": [0, 1], "fsdp": [1, 1]}[strategy]  # rank 1 has the example
    assert [replays for _, replays, _ in ranks] == [n * bool(trouble) for n in repeated]


def always_waiting(*args, **kwargs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clipper.SetAside, "__init__", waiting(clipper.SetAside.__init__))
        return last_update(*args, **kwargs)


def waiting(init):
    return lambda self, waits, earlier=None: init(self, True, earlier)


@pytest.mark.filterwarnings("ignore:An example's loss or gradient is not finite")
@pytest.mark.parametrize("trouble", ["cancels", "nan"])
def test_dropout_votes_and_dropped_examples_are_those_of_a_step_that_waits(trouble):
    case, options = (network(dropout=0.5), trouble), {"clipping": "adaptive", "max_grad_norm": 400}
    actual, replays, state = last_update(*case, **options)
    expected, none, expected_state = always_waiting(*case, **options)
    assert (replays, none) == (1, 0)
    reference.assert_matches(actual, expected, 1e-5)
    assert state == pytest.approx(expected_state)
    assert bool(state[1]) == (trouble == "nan")


@contextlib.contextmanager
def reuses_the_input(model, x, step):
    x.zero_()
    yield


@contextlib.contextmanager
def switches_an_attribute_late(model, x, step):
    if step == 2:
        model.function = lambda m, x: 3 * forward(m, x)
    yield


@contextlib.contextmanager
def moves_the_weights(model, x, step, first=0):
    weight = model.blocks[0][0].weight.data  # which no version counter sees
    weight *= 2 if step >= first else 1
    yield
    weight /= 2 if step >= first else 1


@contextlib.contextmanager
def freezes_for_a_forward(model, x, step):
    model.requires_grad_(False)(x)
    model.requires_grad_(True)
    yield


@pytest.mark.parametrize(
    ("meddle", "replays"),
    [
        (reuses_the_input, 1),
        (switches_an_attribute_late, 1),
        (moves_the_weights, 0),
        (freezes_for_a_forward, 0),
    ],
)
def test_what_a_loop_does_between_the_backward_and_the_step_changes_nothing(meddle, replays):
    update, repeated, _ = last_update(network(), "cancels", meddle=meddle)
    reference.assert_matches(update, expected_update(network(), "cancels"), 1e-5)
    assert repeated == replays


def test_a_model_that_cannot_be_run_again_after_all_is_refused():
    with pytest.raises(RuntimeError, match=r"has changed since loss\.backward"):
        last_update(network(), "cancels", meddle=functools.partial(moves_the_weights, first=2))


def test_outputs_of_zero_show_nothing_so_the_trial_is_repeated():
    model = wrap(network(), "single")
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    model, optimizer, _, _ = privatise(model, batch_size=6)
    for step in range(5):
        x, y = batch("cancels" if step == 4 else None)
        loss(model, x.to(device()), y.to(device())).backward()
        with moves_the_weights(model, x, step):  # refused in the last, had the first been believed
            optimizer.step()
    assert optimizer.dropped_fraction == 0


def counts_its_calls(m, x):
    m.calls.append(len(m.calls))
    return forward(m, x)


def test_a_model_that_keeps_a_list_is_never_run_again_for_an_example():
    model = network()
    model.function, model.calls = counts_its_calls, []
    assert last_update(model, "cancels")[1] == 0


def dropped_on_each_shard():
    model, optimizer, _, _ = privatise(wrap(network(), "fsdp"), batch_size=6)
    counts = []
    for step in range(5):
        x, y = batch("nan" if step >= 3 + dist.get_rank() else None)
        loss(model, x.to(device()), y.to(device())).backward()
        optimizer.step()
        counts.append(round(optimizer.dropped_fraction * 6 * (step + 1)))
    return counts


def test_a_shard_that_only_follows_a_second_run_counts_nothing_twice(pool):
    assert pool.run(2, dropped_on_each_shard) == [[0, 0, 0, 1, 2], [0, 0, 0, 0, 1]]


def test_a_person_is_added_once_in_a_draw_of_several_micro_batches():
    plain, (x, y) = network(), batch(examples=8)
    model = wrap(copy.deepcopy(plain), "single")
    data = TensorDataset(x, y)
    model, optimizer, _, loader = privatise(
        model,
        data,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        max_grad_norm=BOUND,
        max_physical_batch_size=4,
        user_ids=[0, 0, 1, 1, 2, 2, 3, 3],
        max_records_per_user=2,
    )
    for epoch in range(4):
        if epoch == 3:
            x[:6] = batch("cancels")[0]
        for inputs, targets in loader:
            loss(model, inputs.to(device()), targets.to(device())).backward()
            optimizer.step()
    each = reference.example_gradients(plain, loss, x, y)
    people = [{n: (a[n] + b[n]) / 2 for n in a} for a, b in zip(each[::2], each[1::2], strict=True)]
    update = {name: 4 * p.grad.cpu() for name, p in model.named_parameters()}
    reference.assert_matches(update, reference.clipped_sum(people, BOUND), 1e-5)
