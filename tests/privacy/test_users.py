"""With `user_ids`, people are sampled, and each one's records are clipped together."""

import collections
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fsdp_dp import PrivacyEngine
from fsdp_dp.precision.dtypes import widen
from tests.support import models, reference
from tests.support.loops import rdp
from tests.support.pool import device
from tests.support.training import classify, privatise, whole, wrap

OWNERS = ["b", "a", "b", "c", "b", "d", "a", "b"]


def general():
    torch.manual_seed(0)
    model = models.Composed(lambda m, x: (x[:, None] ** 2 * m.w.exp()).sum(2), w=torch.randn(5, 8))
    return model, *models.mlp()[1:]


def checkpointed():
    model, x, y = models.llama()
    model.gradient_checkpointing_enable()
    return model.train(), x, y


def wide():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 5))
    return model, *models.mlp()[1:]


def sums_over_people(build, strategy, bound, poison=False, **options):
    model, x, y = build()
    if poison:
        x[2] = torch.nan
    model = wrap(model, strategy)
    model, optimizer, criterion, loader = privatise(
        model,
        TensorDataset(x, y),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        max_grad_norm=bound,
        user_ids=OWNERS,
        max_records_per_user=4,
        **options,
    )
    sums = []
    with warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            for x, y in loader:
                classify(model, x.to(device()), y.to(device()), criterion).backward()
                optimizer.step()
            sums.append({n: 4 * widen(whole(p.grad)) for n, p in model.named_parameters()})
    return sums


def people(build):
    """Return each person's mean gradient, from the loop over one example at a time."""
    model, x, y = build()
    found = collections.defaultdict(list)
    for owner, own in zip(OWNERS, reference.example_gradients(model, classify, x, y), strict=True):
        found[owner].append(own)
    return [{n: sum(g[n] for g in own) / len(own) for n in own[0]} for own in found.values()]


@pytest.mark.parametrize(
    "build", [wide, models.convnet, models.gpt2, models.llama, checkpointed, general]
)
@pytest.mark.parametrize(("strategy", "micro"), [("single", None), ("fsdp", None), ("ddp", 4)])
def test_each_persons_mean_gradient_is_clipped(pool, build, strategy, micro):
    gradients = people(build)
    bound = reference.median_norm(gradients)
    case = sums_over_people, build, strategy, bound
    ranks = pool.run(1 if strategy == "single" else 2, *case, max_physical_batch_size=micro)
    for actual in (found for rank in ranks for found in rank):
        reference.assert_matches(actual, reference.clipped_sum(gradients, bound), 1e-5)


def test_per_layer_bounds_hold_for_a_person():
    gradients = people(wide)
    bound = 0.1 / len(gradients[0]) ** 0.5
    expected = {
        n: reference.clipped_sum([{n: g[n]} for g in gradients], bound)[n] for n in gradients[0]
    }
    for actual in sums_over_people(wide, "single", 0.1, clipping="per_layer"):
        reference.assert_matches(actual, expected, 1e-5)


def test_a_person_with_a_record_that_is_not_finite_adds_nothing():
    for actual in sums_over_people(wide, "single", 0.5, poison=True):
        reference.assert_matches(actual, reference.clipped_sum(people(wide)[1:], 0.5), 1e-5)


def by_person(engine=None, ids=None, collate_fn=None, **options):
    """Person n has the records from 10 n on: ten if n is even, else one."""
    data = [10 * n + k for n in range(40) for k in range(1 if n % 2 else 10)]
    return privatise(
        wrap(nn.Linear(1, 1), "single"),
        DataLoader(data, 10, collate_fn=collate_fn),
        engine=engine,
        **{"user_ids": ids or [v // 10 for v in data], "max_records_per_user": 3} | options,
    )


def step(model, optimizer, batch):
    model(batch[:, None].float().to(device())).mean().backward()
    optimizer.step()


def test_people_are_sampled_and_their_records_capped():
    loader = by_person(max_physical_batch_size=7)[3]
    drawn, seen = collections.Counter(), set()
    for batch in (batch for _ in range(200) for batch in loader):
        counts = collections.Counter((batch // 10).tolist())
        assert len(batch) == len(set(batch.tolist())) <= 7
        assert all(count == (1 if n % 2 else 3) for n, count in counts.items())
        drawn.update(counts.keys())
        seen.update(batch.tolist())
    assert all(abs(drawn[n] - 200) < 4 * 150**0.5 for n in range(40))
    assert len(seen) == len(loader.dataset)


def test_the_record_names_the_unit_and_one_engine_keeps_to_it():
    engine = PrivacyEngine(seed=0, accountant="rdp")
    model, optimizer, _, loader = by_person(engine, noise_multiplier=1)
    for batch in loader:
        step(model, optimizer, batch)
    record = engine.privacy_record(1e-5)
    assert (record["unit"], record["max_records_per_user"]) == ("user", 3)
    assert record["epsilon"] == rdp((1, 0.25, 4))
    model, optimizer, _, loader = privatise(model, DataLoader(range(9)), engine=engine)
    with pytest.raises(RuntimeError, match="one unit of privacy"):
        step(model, optimizer, next(iter(loader)))


def test_rows_whose_owners_are_in_doubt_are_refused():
    model, optimizer, _, loader = by_person()
    with pytest.raises(RuntimeError, match="cannot tell whose"):
        step(model, optimizer, next(iter(loader))[1:])
    with pytest.raises(RuntimeError, match="cannot tell whose"):
        step(model, optimizer, torch.tensor(list(loader)[0].tolist()) + 0.5)  # noqa: RUF015


def test_reordered_rows_are_refused():
    def by_length(rows):
        values, order = (torch.tensor(rows) % 10).sort(stable=True)
        return torch.tensor(rows)[order].repeat(2, 1).T, values, order

    with pytest.raises(ValueError, match="reorders the examples"):
        list(by_person(collate_fn=by_length)[3])
    model, optimizer, _, loader = by_person(collate_fn=lambda rows: torch.tensor(rows).float())
    with pytest.raises(RuntimeError, match="cannot tell whose"):
        step(model, optimizer, torch.tensor(next(iter(loader)).tolist()[::-1]))


def test_a_batch_may_be_read_ahead_and_moved():
    engine = PrivacyEngine(seed=0, accountant="rdp")
    collate = lambda rows: torch.tensor(rows).float()  # noqa: E731
    model, optimizer, _, loader = by_person(engine, collate_fn=collate, noise_multiplier=1)
    for batch in [batch.clone() for batch in loader]:
        step(model, optimizer, batch)
    assert engine.get_epsilon(1e-5) == rdp((1, 0.25, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_records_per_user": None}, "both user_ids and max_records_per_user"),
        ({"ids": [1, 2]}, "one id for each of the 220"),
        ({"ids": [0.5] * 220}, "integers or strings"),
        ({"ids": [1] * 220}, "exceeds the 1 people"),
        ({"poisson_sampling": False}, "needs Poisson sampling"),
        ({"max_physical_batch_size": 2}, "at least max_records_per_user"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        by_person(**options)
