"""Blocks that only some ranks call, or none."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from fsdp_dp import UnsupportedModelError
from tests.support import reference
from tests.support.models import Composed, shaken
from tests.support.pool import RankFailed, device
from tests.support.training import classify, privatise, whole, wrap

# For each step, the expert of each example. Ranks 0 and 1 take every other example.
CHOICES = [[0, 1, 0, 1], [1, 0, 1, 1], [2, 0, 2, 0], [0, 0, 0, 0], [3, 2, 1, 2], [1], [0, 3, 2, 1]]


def routed(m, x):
    h = m.a(x[:, 1:])
    output = torch.zeros_like(h)
    for number, expert in enumerate(m.experts):
        if (mine := x[:, 0] == number).any():
            rows = h[mine]
            output[mine] = (
                checkpoint(expert, rows, use_reentrant=False) if m.saving else expert(rows)
            )
    return output


def mixture(saving):
    torch.manual_seed(0)
    experts = [nn.Sequential(nn.Linear(8, 40), nn.Tanh(), nn.Linear(40, 8)) for _ in range(4)]
    return shaken(
        Composed(routed, a=nn.Linear(7, 8), experts=nn.ModuleList(experts), saving=saving)
    )


def batches():
    torch.manual_seed(1)
    for choices in CHOICES:
        x = torch.randn(len(choices), 8)
        x[:, 0] = torch.tensor(choices)
        yield x, torch.randint(8, (len(x),))


def updates(model, strategy, wrapper_options, **options):
    model = wrap(model, strategy, **wrapper_options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    model, optimizer, criterion, _ = privatise(model, optimizer=optimizer, **options)
    found = []
    for x, y in batches():
        x, y = (t[dist.get_rank() :: 2].to(device()) for t in (x, y))
        classify(model, x, y, criterion).backward()
        optimizer.step()
        found.append({name: 4 * whole(p.grad) for name, p in model.named_parameters()})
        with torch.no_grad():
            model(x)
    return found, sum(isinstance(module, FSDPModule) for module in model.modules())


@pytest.mark.slow
@pytest.mark.parametrize("clipping", ["flat", "per_layer"])
@pytest.mark.parametrize("saving", [False, True], ids=["", "checkpointed"])
@pytest.mark.parametrize("layout", ["ddp", "experts are blocks", "blocks in a block"])
def test_experts_that_a_rank_does_not_use(pool, layout, saving, clipping):
    model, options = mixture(saving), {}
    if layout == "blocks in a block":
        model, options = nn.Sequential(model), {"blocks": ["0", "0.experts.*"]}
    strategy = "ddp" if layout == "ddp" else "fsdp"
    found, units = pool.run(2, updates, model, strategy, options, clipping=clipping)[0]
    assert strategy == "ddp" or units >= 5
    for (x, y), update in zip(batches(), found, strict=True):
        gradients = reference.example_gradients(model, classify, x, y)
        expected = reference.clipped_sum(gradients, 1.0)
        for name in expected if clipping == "per_layer" else ():
            alone = [{name: gradient[name]} for gradient in gradients]
            expected |= reference.clipped_sum(alone, len(expected) ** -0.5)
        reference.assert_matches(update, expected, 1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_expert_that_no_rank_uses_is_noised(pool, strategy):
    first = pool.run(2, updates, mixture(False), strategy, {}, noise_multiplier=2.0)[0][0][0]
    assert float(first["experts.3.0.weight"].std()) == pytest.approx(2.0, rel=0.15)


def calls_differ():
    model = wrap(nn.Sequential(nn.Sequential(nn.Linear(2, 2))), "fsdp")
    model, _, _, _ = privatise(model)
    first, second = (model(torch.ones(1, 2, device=device())) for _ in range(2))
    with pytest.raises(UnsupportedModelError, match="would gather different blocks"):
        (first + second if dist.get_rank() else first).sum().backward()


def test_ranks_whose_losses_use_different_calls_are_refused(pool):
    pool.run(2, calls_differ)


def in_order(m, x):
    def run(x):
        for number in m.order:
            x = m.layers[number](x)
        return x

    return checkpoint(run, x, use_reentrant=False) if m.saving else run(x)


def three_layers(saving=False):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))
    return Composed(in_order, layers=layers, order=(), saving=saving)


def last_update(orders, saving=False):
    """Take a step for each pair of orders, in which each rank calls the layers in its own."""
    model = wrap(three_layers(saving), "fsdp")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    model, optimizer, criterion, _ = privatise(model, optimizer=optimizer)
    x, y = (t[dist.get_rank() :: 2].to(device()) for t in next(batches()))
    for pair in orders:
        model.order = pair[dist.get_rank()]
        classify(model, x, y, criterion).backward()
        optimizer.step()
    return {name: 4 * whole(p.grad) for name, p in model.named_parameters()}


ALL = ((0, 1, 2), (0, 1, 2))


@pytest.mark.parametrize(
    "orders",
    [
        [ALL, ALL, ((0, 2), (1,))],
        [ALL, ((2, 1, 0), (2, 1, 0)), ((0, 0, 1), (2, 0))],
        [ALL, ((0, 1, 2, 1), (0, 1, 2, 2))],
        [((0, 0), (0, 0)), ((1, 1), (2, 2))],
        [((0, 2), (0, 2)), ((0, 2, 1), (0, 2))],
    ],
)
def test_ranks_that_take_other_ways_than_at_first(pool, orders):
    plain, gradients = three_layers(), []
    for rank, plain.order in enumerate(orders[-1]):
        share = (tensor[rank::2] for tensor in next(batches()))
        gradients += reference.example_gradients(plain, classify, *share)
    update = pool.run(2, last_update, orders)[0]
    reference.assert_matches(update, reference.clipped_sum(gradients, 1.0), 1e-5)


def leaves_the_order_alone():
    with pytest.raises(UnsupportedModelError, match=r"only some ranks called layers\.1 twice"):
        last_update([ALL, ((0, 1, 2, 1), (0, 1, 2))])


def test_a_rank_that_leaves_the_order_alone_stops_all(pool):
    pool.run(2, leaves_the_order_alone)


def test_a_checkpoint_around_blocks_that_differ_is_refused(pool):
    with pytest.raises(RankFailed, match="checkpoint each block alone"):
        pool.run(2, last_update, [((0, 1), (0, 2))], saving=True)
