"""The package as a whole."""

import ast
import importlib
import os
import re
import subprocess
import sys

import pytest

from fsdp_dp.integrations import common
from fsdp_dp.job import cli
from fsdp_dp.job.schema import AuditSettings
from tests.support.commands import ROOT

PACKAGE = ROOT / "fsdp_dp"

# Each may import only from those before it, and from the helpers, which are all other modules.
LAYERS = [
    *(
        "precision",
        "parallel",
        "following",
        "privacy",
        "clipping",
        "mechanism",
        "non_private",
        "optimizer",
    ),
    *(
        "criterion",
        "scaler",
        "losses",
        "averaging",
        "explain",
        "checkpoint",
        "compat",
        "preparation",
        "engine",
        "verification",
    ),
    *("integrations", "job"),
]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{name.name}".strip(".") for name in node.names)
            yield from (name.split(".")[1] for name in names if name.startswith("fsdp_dp."))


def test_imports_point_one_way():
    files = set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py", PACKAGE / "__main__.py"}
    edges = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), other)
        for path in files
        for other in imported_by(path)
    }
    place = {name: number for number, name in enumerate(LAYERS)}
    assert {("engine", "mechanism"), ("optimizer", "missing")} <= edges
    assert [(a, b) for a, b in edges if place.get(b, -1) > place.get(a, -1)] == []


def test_the_help_gives_the_audits_defaults():
    stated = {flag: re.findall(r"default: ([\d.]+)\b", text) for flag, text in cli._AUDIT.items()}
    stated = {flag.replace("-", "_"): float(found[0]) for flag, found in stated.items() if found}
    assert len(stated) == 6
    assert stated == AuditSettings().model_dump(include=set(stated))


@pytest.mark.parametrize(
    ("name", "extra"),
    [("accelerate", "hf"), ("transformers", "hf"), ("lightning", "lightning"), ("trl", "trl")],
)
def test_a_missing_extra_names_the_command(name, extra, monkeypatch):
    for module in ("accelerate", "lightning.pytorch", "trl"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"fsdp_dp.integrations.{name}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install '\.\[{extra}\]'"):
        importlib.import_module(f"fsdp_dp.integrations.{name}")


def test_a_failed_import_inside_an_extra_shows_its_cause():
    def lazy_import():
        raise ModuleNotFoundError("Could not import Trainer") from OSError("libfoo is missing")

    with pytest.raises(ImportError, match="libfoo is missing"), common.needs_extra("hf"):
        lazy_import()


def test_every_method_whose_override_could_go_unused_is_checked():
    from transformers import Trainer

    from fsdp_dp.integrations.transformers import _OVERRIDDEN, DPTrainer

    ours = DPTrainer.__mro__[: DPTrainer.__mro__.index(Trainer)]
    names = {name for own in ours for name, value in vars(own).items() if callable(value)}
    private = {name for name in names if re.match("_[a-z]", name) and hasattr(Trainer, name)}
    assert private <= set(_OVERRIDDEN)


def test_a_trainer_without_one_of_the_overridden_methods_is_refused(monkeypatch):
    monkeypatch.delattr("transformers.Trainer._save_rng_state")
    monkeypatch.delitem(sys.modules, "fsdp_dp.integrations.transformers", raising=False)
    with pytest.raises(ImportError, match=r"Trainer\._save_rng_state.*pip install"):
        importlib.import_module("fsdp_dp.integrations.transformers")


@pytest.mark.slow
def test_the_built_package_trains_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, ROOT]
    subprocess.run(install, check=True, timeout=300)
    assert (site / "fsdp_dp" / "py.typed").exists()
    assert (site / "fsdp_dp" / "job" / "configs" / "quickstart.yaml").exists()
    train = [site / "bin" / "fsdp-dp", "train", "quickstart", "train.steps=2", "output_dir=run"]
    settings = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run(train, cwd=tmp_path, env=settings, check=True, timeout=300)
    assert (tmp_path / "run" / "privacy.json").exists()
