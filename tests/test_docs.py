"""The docs' snippets run, and their references hold."""

import re
import sys

import pytest

from fsdp_dp.job.config import config_keys
from tests.support.commands import RANKS, ROOT, TORCHRUN, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippet(code, tmp_path):
    (tmp_path / "snippet.py").write_text(code)
    distributed = "init_process_group" in code
    launcher = [*TORCHRUN, f"--nproc-per-node={RANKS}"] if distributed else [sys.executable]
    assert "Warning" not in run([*launcher, "snippet.py"], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_config_key_is_documented():
    page = (ROOT / "docs/command-line.md").read_text()
    assert [key for key in config_keys() if f"`{key}`" not in page] == []
