"""The package as a whole."""

import importlib
import re
import sys

import pytest

from tests.support.commands import ROOT

# Each may import only from those before it.
LAYERS = ["precision", "parallel", "privacy", "clipping", "checkpoint", "engine", "integrations"]


@pytest.mark.parametrize("number", range(len(LAYERS)), ids=LAYERS)
def test_imports_point_one_way(number):
    package = ROOT / "fsdp_dp"
    files = [*package.glob(f"{LAYERS[number]}/**/*.py"), *package.glob(f"{LAYERS[number]}.py")]
    found = {name for f in files for name in re.findall(r"from fsdp_dp\.(\w+)", f.read_text())}
    assert found
    assert not found & {*LAYERS[number + 1 :], "job"}


@pytest.mark.parametrize(
    ("name", "extra"), [("accelerate", "hf"), ("transformers", "hf"), ("lightning", "lightning")]
)
def test_a_missing_extra_names_the_command(name, extra, monkeypatch):
    for module in ("accelerate", "lightning.pytorch"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"fsdp_dp.integrations.{name}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install '\.\[{extra}\]'"):
        importlib.import_module(f"fsdp_dp.integrations.{name}")
