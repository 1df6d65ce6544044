"""The audit stays under the reported ε, and rises above it when the mechanism is broken."""

import re
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

from fsdp_dp import preparation
from fsdp_dp.clipping.styles import Flat
from fsdp_dp.job.audit import audit
from fsdp_dp.job.cli import main
from fsdp_dp.job.schema import AuditSettings
from fsdp_dp.privacy.accounting import accountants
from fsdp_dp.privacy.accounting.audit import lower_bound
from fsdp_dp.privacy.accounting.history import Gaussian
from fsdp_dp.privacy.noise.banded import best_coefficients
from fsdp_dp.privacy.noise.runs import Run
from fsdp_dp.privacy.noise.step_noise import Noise
from fsdp_dp.privacy.sampling.samplers import PoissonSampler, draw
from tests.support.commands import RANKS, run
from tests.support.pool import device

BANDED = {"bands": 16}
INIT, ADD = Noise.__init__, Noise.add_


def with_runs(**changes):
    def add_(noise, values, runs, divisor):
        ADD(noise, values, tuple(Run(*run)._replace(**changes) for run in runs), divisor)

    return add_


FAULTS = {
    "halved noise": (Noise, "__init__", lambda n, key, step, std: INIT(n, key, step, std / 2)),
    "skipped clip": (Flat, "factors", lambda _, norms, bound: torch.ones_like(norms)),
    "noise repeated across shards": (Noise, "add_", with_runs(start=0)),
    "noise repeated across parameters": (Noise, "add_", with_runs(name="")),
    "noise repeated across steps": (Noise, "__init__", lambda n, key, _, std: INIT(n, key, 0, std)),
}


def audit_with(fault=None, **settings):
    with pytest.MonkeyPatch.context() as patch:
        if fault:
            patch.setattr(*(FAULTS | BANDED_FAULTS)[fault])
        found = audit(AuditSettings(seed=0, canaries=40_000, **settings), device())
    dist.barrier()
    return found


@pytest.mark.parametrize(
    ("world", "strategy", "precision"),
    [(2, "fsdp", "fp32"), (3, "fsdp", "bf16"), (2, "ddp", "bf16"), (4, "hsdp", "fp32")],
)
def test_the_real_mechanism_passes(pool, world, strategy, precision):
    for found, reported in pool.run(world, audit_with, strategy=strategy, precision=precision):
        assert 0.5 * reported < found < reported


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(pool, fault):
    for found, reported in pool.run(2, audit_with, fault):
        assert found > 1.2 * reported


def unnormalised(bands, steps):
    found = np.array(best_coefficients(bands, steps))
    return tuple(found / found[0])


def plain_poisson(sampler, number):
    return draw(sampler._key, number, sampler._epochs.data_size, sampler._epochs.sample_rate)


BANDED_FAULTS = {
    "plain Poisson draws": (PoissonSampler, "_draw", plain_poisson),
    "unnormalised coefficients": (preparation, "best_coefficients", unnormalised),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, *BANDED_FAULTS])
def test_correlated_noise_passes_unless_it_has_a_fault(pool, fault):
    found, reported = pool.run(2, audit_with, fault, **BANDED)[0]
    assert found > reported if fault else 0.5 * reported < found < reported


@pytest.mark.slow
def test_the_bound_holds_with_its_confidence():
    random, sigma, delta = np.random.default_rng(0), 2.0, 0.01
    true = accountants.epsilon({Gaussian(sigma, 1.0): 1}, delta, "prv").value

    def trial():
        members, others = random.normal(0, sigma, (2, 1, 20_000))
        return lower_bound(members + 1, others, sigma=sigma, rate=1, delta=delta, confidence=0.8)

    found = np.array([trial() for _ in range(100)])
    assert (found > true).mean() <= 0.2
    assert np.median(found) > 0.7 * true


@pytest.mark.slow
def test_the_command(tmp_path, capsys):
    command = [sys.executable, "-m", "fsdp_dp", "audit", "--canaries=4000", f"--nproc={RANKS}"]
    output = run(command, tmp_path)
    reported = re.search(r"reported epsilon: +([\d.]+) at delta = 0.001", output)[1]
    found = re.search(r"lower bound: ([\d.]+) with 95% confidence", output)[1]
    assert 0 < float(found) < float(reported)
    assert main(["audit", "--sample-rate=2"]) == 2
    assert "--sample-rate should be less than or equal to 1" in capsys.readouterr().err
