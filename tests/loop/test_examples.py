"""The scripts of docs/loops.md cost what that page says."""

import re
import warnings

import pytest

from fsdp_dp import DPDDP, FSDP2Wrapper, UnsupportedModelError
from tests.support.commands import ROOT

SECTIONS = (ROOT / "docs/loops.md").read_text().split("\n## ")
SCRIPTS = {
    section.splitlines()[0]: found[1]
    for section in SECTIONS
    if (found := re.search(r"```python\n(.*?)```", section, re.DOTALL))
}
VIEWS, PUBLIC = "Several views of an example", "Public data"
TITLES = [VIEWS, "A diffusion step", "A GAN", PUBLIC]
POISSON = ((1.0, 32 / 256, 8),)  # noise, rate, steps


def history(title, *edits):
    """Run a script with each (pattern, replacement) applied, and return what it was charged."""
    script, scope = SCRIPTS[title], {"DPDDP": DPDDP, "FSDP2Wrapper": FSDP2Wrapper}
    for edit in [*edits, (r"print\(.*", "")]:
        script, count = re.subn(*edit, script)
        assert count == 1, edit
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        exec(script, scope)
    return scope["engine"].accountant.history


@pytest.mark.parametrize("title", TITLES)
def test_a_script_is_charged_at_the_poisson_rate(title):
    assert history(title) == POISSON


@pytest.mark.parametrize("title", TITLES)
def test_a_split_draw_costs_the_same(title):
    assert history(title, (r"make_private\(", r"\g<0>max_physical_batch_size=12,")) == POISSON


@pytest.mark.parametrize("title", TITLES)
def test_draws_may_be_empty(title):
    subset = r"DataLoader(torch.utils.data.Subset(\1, range(24)))"
    assert history(title, (r"DataLoader\((.*), batch_size=32\)", subset)) == ((1.0, 1 / 24, 24),)


@pytest.mark.parametrize("wrapper", ["DPDDP", "FSDP2Wrapper"])
@pytest.mark.parametrize("title", TITLES)
def test_ranks_cost_the_same(pool, title, wrapper):
    name = "critic" if title == "A GAN" else "model"
    wrapped = "engine = ", f"{name} = {wrapper}({name})\nengine = "
    same_data = "import torch\n", "import torch\ntorch.manual_seed(0)\n"
    assert pool.run(2, history, title, wrapped, same_data) == [POISSON] * 2


def test_views_that_mix_records_are_refused():
    with pytest.raises(UnsupportedModelError):
        history(VIEWS, (r"images\.flip\(3\)", "0.5 * (images + images.flip(0))"))


def test_the_private_loader_is_refused_as_public_data():
    with pytest.raises(RuntimeError, match="comes from the private loader"):
        history(PUBLIC, (r"DataLoader\(public, batch_size=16\)", "loader"))


def test_a_generator_that_trains_on_the_batch_is_reported():
    with pytest.raises(UserWarning, match="outside the private model"):
        history("A GAN", (r"torch\.randn\(32, 4\)", "real[:, :4]"))
