"""The privacy record, and `fsdp-dp epsilon`."""

import json
import re

import pytest

from fsdp_dp.job.cli import main
from tests.support.loops import Loop

# A record as format version 1 has it. Every release must read it.
VERSION_1 = {
    "version": 1,
    "epsilon": 2.0926,
    "delta": 1e-05,
    "epsilon_is_approximate": False,
    "unit": "record",
    "adjacency": "add-or-remove",
    "sampler": "poisson",
    "sample_rate": 0.02048,
    "noise_multiplier": 4.0,
    "max_grad_norm": 1.0,
    "steps": 10000,
    "accountant": "prv",
    "randomness": "system",
    "versions": {"fsdp-dp": "0.1.0", "torch": "2.13.0"},
    "notes": [],
}


@pytest.fixture
def ask(capsys, tmp_path):
    def run(flags="", record=None):
        if record is not None:
            text = record if isinstance(record, str) else json.dumps(record)
            (tmp_path / "privacy.json").write_text(text)
        status = main(["epsilon", *([] if record is None else [str(tmp_path)]), *flags.split()])
        return status, "".join(capsys.readouterr())

    return run


def number(name, output):
    return float(re.search(f"{name} = ([0-9.e+-]+|inf)", output)[1])


def scheduled():
    loop = Loop()
    loop.train(loop.loader).optimizer.noise_multiplier = 2
    return loop


@pytest.mark.parametrize(
    ("build", "sampler", "adjacency"),
    [
        (lambda: Loop(engine={"accountant": "prv"}), "poisson", "add-or-remove"),
        (lambda: Loop(noise_multiplier=0), "poisson", "add-or-remove"),
        (scheduled, "poisson", "add-or-remove"),
        (lambda: Loop(poisson_sampling=False), "fixed", "zero-out"),
    ],
)
def test_epsilon_is_recomputed_from_the_record_alone(ask, build, sampler, adjacency):
    loop = build()
    record = loop.train(loop.loader).engine.privacy_record(1e-5)
    assert record.keys() - {"history", "units"} == VERSION_1.keys()
    assert (record["sampler"], record["adjacency"]) == (sampler, adjacency)
    assert record["epsilon"] == loop.epsilon
    status, output = ask(record=record | {"epsilon": 0.01})
    assert loop.epsilon <= number("epsilon", output) <= loop.epsilon * 1.0002
    assert (status, "claims 0.01" in output) == (1, True)
    status, output = ask(record=record)
    assert (status, "seed stays secret" in output) == (0, True)


def test_version_1_opens_and_takes_another_accountant(ask):
    assert ask(record=VERSION_1)[0] == 0
    output = ask("--accountant rdp", VERSION_1)[1]
    assert number("epsilon", output) == pytest.approx(2.275, abs=1e-3)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("{", "not a privacy record"),
        ("[]", "one JSON object"),
        (VERSION_1 | {"version": 2}, "upgrade fsdp_dp"),
        (VERSION_1 | {"sampler": "fixed"}, "needs either a history"),
        (VERSION_1 | {"sample_rate": 2}, "sample_rate must be"),
        (VERSION_1 | {"steps": None}, "steps must be"),
        (VERSION_1 | {"history": [3]}, "list of objects"),
    ],
)
def test_a_broken_record_is_named(ask, record, message):
    status, output = ask(record=record)
    assert status == 2
    assert message in output
    assert "privacy.json" in output


def test_the_calculator_goes_both_ways(ask):
    plan = "--batch-size 1024 --data-size 50000 --steps 10000 --delta 1e-5"
    output = ask(f"{plan} --noise-multiplier 4")[1]
    assert number("epsilon", output) == pytest.approx(2.092, abs=1e-3)
    output = ask(f"{plan} --target-epsilon 2.0926")[1]
    assert 4 <= number("noise multiplier", output) < 4.02
    assert number("epsilon", output) <= 2.0926
    assert ask(plan) == (
        2,
        "fsdp-dp: give a privacy.json, or one of --noise-multiplier and --target-epsilon\n",
    )
