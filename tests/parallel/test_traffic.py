"""What a step sends, once its first two have been probed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks import contenders
from benchmarks.traffic import collectives
from benchmarks.workloads import WORKLOADS
from tests.support.pool import device
from tests.support.training import classify, privatise, wrap


def llama_traffic(build, bf16):
    workload = WORKLOADS["llama"].changed("micro", layers=2, examples=4, length=8)
    step = build(contenders.Setting(workload, "fsdp", device(), bf16))
    step(), step()
    return collectives(step)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_llama_step_sends_the_non_private_volume(pool, bf16):
    baseline = pool.run(2, llama_traffic, contenders.non_private, bf16)[0]
    private = pool.run(2, llama_traffic, contenders.ours, bf16)[0]
    assert len(baseline) == 8  # five gathers and three reductions
    assert sorted(private) == sorted(
        [*baseline, ("allreduce_.default", 40), ("allreduce_.default", 36)]
    )


def traffic(strategy, layers, micro_batches=1, **options):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(layers)
    ]
    model = wrap(nn.Sequential(*blocks), strategy, bf16=True, **options)
    model, optimizer, criterion, _ = privatise(model, noise_multiplier=1.0)
    x, y = torch.randn(4, 8, device=device()), torch.full((4,), dist.get_rank(), device=device())

    def step():
        for _ in range(micro_batches):
            classify(model, x.clone(), y, criterion).backward()
        optimizer.step()

    step(), step()
    return collectives(step)


@pytest.mark.parametrize("layers", [2, 6])
def test_high_precision_layers_cost_one_collective(pool, layers):
    plain = pool.run(2, traffic, "fsdp", layers)[0]
    high = pool.run(2, traffic, "fsdp", layers, high_precision_layers=nn.LayerNorm)[0]
    assert len(high) == len(plain) + 1


def test_ddp_reduces_once_a_step(pool):
    calls = pool.run(2, traffic, "ddp", 3, micro_batches=3)[0]
    between_hosts, sums = ("allreduce_.default", 36), ("allreduce_.default", 4 * 3 * (16 + 72 + 16))
    assert calls == [between_hosts, sums]
