"""What a step holds and waits for, counted and never timed."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import contenders
from benchmarks.memory import peak_bytes
from benchmarks.workloads import WORKLOADS
from fsdp_dp.clipping.rules import convolution
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import assert_exact


def stepper(name, strategy, build=contenders.ours, **sizes):
    small = {"layers": 2, "examples": 2, "length": 32 if name in ("conv", "vit") else 8}
    workload = WORKLOADS[name].changed("micro", **small | sizes)
    step = build(contenders.Setting(workload, strategy, device()))
    for _ in range(4):  # of which all but the third are checked
        step()
    return step


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__.split(".")[0])
        return func(*args, **kwargs or {})


def order_of_reductions():
    step = stepper("llama", "fsdp")
    with Log() as log:
        step()
    kinds = ["r" if "reduce_scatter" in n else "p" if "mm" in n else "" for n in log.names]
    return "".join(kinds)


def test_weight_products_go_on_while_a_reduction_travels(pool):
    _, *between, last = pool.run(2, order_of_reductions)[0].split("r")
    assert len(between) == 2
    assert all(between)
    assert not last


def peaks(name, sizes):
    builders = contenders.non_private, contenders.ours
    return [peak_bytes(stepper(name, "fsdp", build, **sizes)) for build in builders]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llama", {"layers": 8, "width": 128, "mlp": 256}),  # mostly weights and their gradients
        ("per-layer", {"examples": 8, "length": 32, "vocabulary": 256}),
    ],
)
def test_peak_memory_is_near_the_non_private_one(pool, name, sizes):
    plain, private = pool.run(2, peaks, name, sizes)[0]
    assert private < 1.15 * plain


def test_nothing_piles_up_from_step_to_step():
    step, counts = stepper("llama", "single", layers=1), []
    for _ in range(2):
        for _ in range(24):  # whole epochs
            step()
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 12


def shared_kernel(m, x):
    hidden = m.formed(x).tanh()
    output = m.ghost(hidden) + F.conv2d(hidden, m.masked * m.mask, stride=4, padding=1)
    output = m.back(m.grouped(m.twice(m.twice(output).tanh())))
    return output.mean((2, 3)) + F.linear(hidden[:, :, :3, :3].flatten(1), m.flat.weight.flatten(1))


@pytest.mark.parametrize("at_once", [1, 2000])
def test_patches_that_are_unfolded_for_few_examples_at_a_time_are_exact(at_once, monkeypatch):
    monkeypatch.setattr(convolution, "_UNFOLDED_ON_CPU", at_once)
    monkeypatch.setattr(convolution, "_UNFOLDED_ON_GPU", at_once)
    torch.manual_seed(0)
    model = Composed(
        lambda m, x: shared_kernel(m, x) + m.flat(m.formed(x)).mean((2, 3)),
        formed=nn.Conv2d(4, 6, 3, padding=1),
        ghost=nn.Conv2d(6, 8, 3, stride=4, padding=1),
        masked=torch.randn(8, 6, 3, 3) / 8,
        mask=torch.rand(3, 3),
        twice=nn.Conv2d(8, 8, 3, padding=1),
        grouped=nn.Conv2d(8, 8, 3, padding=1, groups=2),
        back=nn.ConvTranspose2d(8, 5, 2),
        flat=nn.Conv2d(6, 5, 3),
    )
    assert_exact(model, torch.randn(5, 4, 8, 8), torch.randint(5, (5,)))


def test_long_rows_share_a_symmetric_gram_matrix_exactly():
    torch.manual_seed(0)
    layers = {name: nn.Linear(256, 256) for name in "ab"}
    model = Composed(lambda m, x: m.a(x) * m.b(x), **layers)
    assert_exact(model, torch.randn(3, 101, 256), torch.randint(256, (3, 101)))


def test_a_short_last_run_of_patches_is_exact(monkeypatch):
    monkeypatch.setattr(convolution, "_UNFOLDED_ON_CPU", 4 * 64 * 576)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(64, 128, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert_exact(model, torch.randn(5, 64, 8, 8), torch.randint(128, (5,)))
