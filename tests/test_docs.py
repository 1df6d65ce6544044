"""The docs' snippets run, and their references hold."""

import os
import re
import runpy

import pytest

from docs import api
from fsdp_dp.job.config import config_keys
from tests.support.commands import RANKS, ROOT, TORCHRUN, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{number}", marks=[pytest.mark.slow] * ("SmolLM2" in code))
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


def run_here(folder):
    os.chdir(folder)
    with open("output", "w") as output:
        os.dup2(output.fileno(), 2)
    runpy.run_path("snippet.py", run_name="__main__")


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippet(code, tmp_path, pool):
    (tmp_path / "snippet.py").write_text(code)
    if "init_process_group" in code:
        output = run([*TORCHRUN, f"--nproc-per-node={RANKS}", "snippet.py"], tmp_path)
    else:
        status, output = pool.alone(run_here, tmp_path), (tmp_path / "output").read_text()
        assert status == 0, output
    # Lightning advises on workers and on the machine's GPUs.
    assert "Warning" not in output.replace("PossibleUserWarning", "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_config_key_is_documented():
    page = (ROOT / "docs/command-line.md").read_text()
    assert [key for key in config_keys() if f"`{key}`" not in page] == []


def test_the_api_reference_is_up_to_date():
    assert api.PAGE.read_text("utf-8") == api.reference(), "run python -m docs.api"
