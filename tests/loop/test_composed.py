"""Random loops and losses: each is refused, or one record adds at most the bound."""

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

from fsdp_dp import UnsupportedModelError
from tests.support import steps
from tests.support.steps import Run, table


def each(change):
    return lambda *batch: [change(tensor) for tensor in batch]


def features(change):
    return lambda x, *others: [change(x), *others]


def sorted_by_target(x, y, k):
    order = y[:, 0].argsort()
    return x[order], y[order], k[order]


# Each is marked True if it is sound.
BATCHES = [
    (True, features(torch.tanh)),
    (True, features(lambda x: x - x.mean(1, keepdim=True))),
    (True, features(lambda x: x.clone().mul_(3))),
    (True, features(steps.teacher)),
    (True, each(lambda t: t.flip(0))),
    (True, each(lambda t: t.repeat(2, 1))),
    (True, each(lambda t: t.repeat_interleave(3, 0))),
    (True, lambda x, y, k: [torch.cat([x, y]), torch.cat([y, x]), k.repeat(2, 1)]),
    (True, sorted_by_target),
    (False, features(lambda x: x - x.mean(0))),
    (False, features(lambda x: x / x.abs().max())),
    (False, features(lambda x: 0.5 * (x + x.roll(1, 0)))),
    (False, features(lambda x: x.cumsum(0))),
    (False, lambda x, y, k: [x, y.flip(0), k]),
    (False, lambda x, y, k: [x, y.softmax(0), k]),
]
TERMS = [
    (True, lambda out, y: (out - y) ** 2),
    (True, lambda out, y: -out.log_softmax(1) * y.softmax(1)),
    (True, lambda out, y: F.huber_loss(out, y, reduction="none")),
    (False, lambda out, y: (out - out.mean(0).detach() - y) ** 2),
    (False, lambda out, y: (out @ y.T).logsumexp(1, keepdim=True) - out * y),
]
REDUCTIONS = [
    (True, lambda terms, k: terms.mean()),
    (True, lambda terms, k: terms.sum() / len(terms)),
    (True, lambda terms, k: ((terms * k).sum(1) / k.sum(1)).mean()),
    (True, lambda terms, k: terms.amax(1).mean()),
    (False, lambda terms, k: terms.sum()),
    (False, lambda terms, k: (terms * k).sum() / k.sum()),
    (False, lambda terms, k: terms[k > 0].mean()),
    (False, lambda terms, k: terms.mean(1).max()),
    (False, lambda terms, k: terms.mean(0).square().sum()),
]
LAST = [
    *[(True, lambda loss: loss)] * 2,
    (True, lambda loss: 3 * loss + 1),
    (False, torch.exp),
    (False, lambda loss: loss / abs(loss.item())),
]


def mostly_sound(choices):
    sound = [choice for choice in choices if choice[0]]
    return st.sampled_from(choices + 2 * sound)


@settings(
    max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(mostly_sound(BATCHES), max_size=3),
    *map(mostly_sound, (TERMS, REDUCTIONS, LAST)),
    st.integers(5, 20),
    st.sampled_from([0.05, 1.0, 5.0]),
)
def test_refused_or_one_record_adds_at_most_the_bound(changes, terms, reduction, last, size, bound):
    def loss(model, x, y, k, _):
        for _, change in changes:
            x, y, k = change(x, y, k)
        return last[1](reduction[1](terms[1](model(x), y), k))

    x, y, k, c = table(size + 1, seed=size).tensors
    x[0], y[0], k[0] = 20 * x[0], -20 * y[0], 1  # a record that stands out
    whole = TensorDataset(x, y, k, c)
    runs = [Run(data, max_grad_norm=bound) for data in (whole, Subset(whole, range(1, size + 1)))]
    try:
        sums = [run.train(loss) for run in runs]
    except UnsupportedModelError:
        assert not all(sound for sound, _ in (*changes, terms, reduction, last))
        return
    assert [run.record["sampler"] for run in runs] == ["poisson"] * 2  # so charged for one bound
    assert steps.distance(*sums) <= 1.001 * bound
