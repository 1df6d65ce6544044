import contextlib
import io
import re
import warnings

import pytest
import torch
from torch import nn

from fsdp_dp import PrivacyEngine
from tests.support import zoo
from tests.support.models import Composed
from tests.support.pool import device
from tests.support.training import classify, privatise, wrap


def forward(m, ids):
    return m.blocks(m.norm(m.table(ids)))[:, 0]


def tables(strategy, **options):
    blocks = nn.Sequential(zoo.CASES["custom_function"](), zoo.mlp())
    parts = {"table": nn.Embedding(9, zoo.N), "norm": nn.LayerNorm(zoo.N), "idle": zoo.vector()}
    model = wrap(Composed(forward, blocks=blocks, **parts), strategy, **options)
    model.norm.bias.requires_grad_(False)
    engine = PrivacyEngine(seed=0)
    model, _, criterion, _ = privatise(model, engine=engine)
    ids = torch.tensor([[1, 2], [3, 4]], device=device())
    found = []
    for _ in ("before", "after"):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            engine.explain()
        title, *lines = text.getvalue().splitlines()
        found.append({"": title} | {r[0]: r[1:] for r in (re.split("  +", s) for s in lines)})
        with warnings.catch_warnings(action="ignore"):
            classify(model, ids.clone(), ids[:, 0], criterion).backward()
    return found


def test_methods_dtypes_and_shard_groups(pool):
    before, after = pool.run(2, tables, "fsdp", bf16=True, high_precision_layers=nn.LayerNorm)[0]
    assert before["table.weight"] == ["not run yet", "float32", "root"]
    assert after[""] == "flat clipping in one pass, on 1 x 2 ranks (replicas x shards)"
    assert after["table.weight"] == ["rows (embedding)", "float32 as bfloat16", "root"]
    assert after["norm.weight"] == ["formed (normalisation)", "float32", "high-precision layers"]
    assert after["blocks.0.v"] == ["general", "float32 as bfloat16", "blocks.0"]
    assert after["blocks.1.0.weight"] == ["ghost (linear)", "float32 as bfloat16", "blocks.1"]
    assert (after["norm.bias"][0], after["idle"][0]) == ("frozen", "unused")


def test_on_one_process():
    assert tables("single")[1]["blocks.1.0.bias"] == ["formed (linear)", "float32", "not sharded"]


def test_before_make_private():
    with pytest.raises(RuntimeError, match="call make_private first"):
        PrivacyEngine().explain()
