"""The peak over a whole run, checked steps included, counted over all live tensors."""

import pytest
import torch
from torch import nn

from benchmarks import contenders
from benchmarks.memory import peak_of_run
from benchmarks.workloads import WORKLOADS
from fsdp_dp.clipping.gradients import per_parameter
from fsdp_dp.clipping.gradients.forms import Factors
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import assert_exact, classify, privatise, wrap


def ratio(name, strategy, bf16, sizes):
    setting = contenders.Setting(
        WORKLOADS[name].changed("micro", **sizes), strategy, device(), bf16
    )
    plain, private = (peak_of_run(b(setting)) for b in (contenders.non_private, contenders.ours))
    return private / plain


LOGITS = {"layers": 1, "examples": 2, "length": 128, "vocabulary": 8192}
ACTIVATIONS = {"layers": 6, "examples": 4, "length": 64, "vocabulary": 256}


@pytest.mark.parametrize(
    ("name", "strategy", "bf16", "sizes"),
    [
        ("llama", "single", False, LOGITS),
        ("llama", "fsdp", True, LOGITS),
        ("lora", "fsdp", False, ACTIVATIONS),
    ],
)
@pytest.mark.slow
def test_a_run_peaks_near_the_non_private_one(pool, name, strategy, bf16, sizes):
    assert pool.run(1, ratio, name, strategy, bf16, sizes)[0] < 1.1


def test_a_loop_without_zero_grad_holds_no_old_gradient_in_its_forward():
    model, optimizer, criterion, _ = privatise(wrap(nn.Linear(4, 4), "single"))
    x, y = torch.randn(4, 4, device=device()), torch.arange(4, device=device())
    classify(model, x, y, criterion).backward()
    optimizer.step()
    with torch.no_grad():
        model(x)
    model.eval()(x)
    assert model.weight.grad is not None  # an evaluation may come before they are logged
    model.train()(x)
    assert model.weight.grad is None


@pytest.mark.parametrize(
    ("dtype", "rows", "materialized"),
    [(torch.float32, 16, True), (torch.bfloat16, 31, False), (torch.bfloat16, 32, True)],
)
def test_gradients_are_materialized_where_they_take_fewer_bytes(dtype, rows, materialized):
    assert Factors(*torch.ones(2, 3, rows, 32, dtype=dtype)).cheaper_materialized == materialized


def test_the_float64_path_holds_a_strip_of_a_gradient_at_a_time(monkeypatch):
    monkeypatch.setattr(per_parameter, "_STRIP", 2**12)
    gradients = per_parameter.ExampleGradients((2048, 256))
    gradients.add(Factors(torch.randn(1, 3, 2048), torch.randn(1, 3, 256)))

    def read():
        assert sum(strip.numel() for _, strip, _ in gradients.in_float64(0)) == 2048 * 256

    assert peak_of_run(read, steps=1) < 2048 * 256 * 8 / 20


def tied_difference(m, ids):
    logits = nn.functional.linear(m.table(ids) * 1e-6 + m.offset, m.table.weight)
    return logits.diff(dim=1)[:, 0] * 1e5


def test_strips_of_a_tied_table_are_exact(monkeypatch):
    monkeypatch.setattr(per_parameter, "_STRIP", 100)
    strips, in_float64 = [], per_parameter.ExampleGradients.in_float64
    monkeypatch.setattr(
        per_parameter.ExampleGradients, "in_float64", lambda *a: strips.append(1) or in_float64(*a)
    )
    torch.manual_seed(0)
    model = Composed(tied_difference, table=nn.Embedding(37, 16).double())
    model.register_buffer("offset", torch.randn(16).double())
    ids, y = torch.randint(37, (3, 2)), torch.randn(3, 37).double()
    assert_exact(
        model, ids, y, loss=lambda m, x, y, _=None: (m(x) * y).sum(1).mean(), tolerance=1e-4
    )
    assert strips
