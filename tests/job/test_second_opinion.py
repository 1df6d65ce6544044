import re

import pytest

from fsdp_dp.job.cli import main
from fsdp_dp.job.second_opinion import second_opinion
from fsdp_dp.privacy.accounting.history import Gaussian


@pytest.mark.parametrize(("rate", "accountant"), [(0.01, "prv"), (1, "prv"), (0.01, "rdp")])
def test_opacus_agrees(capsys, rate, accountant):
    given = f"--noise-multiplier=2 --sample-rate={rate} --steps=50 --delta=1e-5"
    assert main(["epsilon", *given.split(), f"--accountant={accountant}", "--second-opinion"]) == 0
    ours, theirs = capsys.readouterr().out.splitlines()[1:]
    assert re.match(rf"Opacus .*\({accountant}", theirs)
    ours, theirs = (float(re.search(r"epsilon = ([\d.]+)", line)[1]) for line in (ours, theirs))
    assert theirs == pytest.approx(ours, abs=0.03)


def test_steps_that_its_numerical_accountant_cannot_take_get_the_renyi_bound():
    schedule = {Gaussian(1 + n / 100, 0.01): 1 for n in range(20)}
    for history in (schedule, {Gaussian(0.1, 0.5): 10**6}):
        assert second_opinion(history, 1e-5, "prv").endswith("(rdp)")
    assert "without noise" in second_opinion({Gaussian(0, 0.1): 1}, 1e-5, "prv")
