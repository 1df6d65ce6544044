"""The scripts in examples/ run as their first lines say."""

import json

import pytest
from safetensors.torch import load_file

from tests.support import chats
from tests.support.commands import RANKS, ROOT, TORCHRUN, run


def write_chats(path):
    rows = (row | {"patient": n // 2} for n, row in enumerate(chats.chats(128)))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_notes(path):
    path.write_text("\n".join(row["messages"][0]["content"] + " w7" for row in chats.chats(64)))


DATA = {
    "sft_qlora.py": write_chats,
    "dpo.py": lambda path: chats.pairs(64).to_json(path),
    "fsdp_loop.py": write_notes,
}


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_it_saves_a_trained_model_with_its_epsilon(script, tmp_path):
    base = chats.save_model(tmp_path / "base")
    DATA[script](tmp_path / "data")
    command = [*TORCHRUN, f"--nproc-per-node={RANKS}", ROOT / "examples" / script]
    printed = run([*command, base, "data", "out"], tmp_path)
    record = json.loads((tmp_path / "out/privacy.json").read_text())
    assert 7.9 < record["epsilon"] <= 8
    assert record["notes"] == []
    assert record["unit"] == ("user" if "sft" in script else "record")
    (saved,) = map(load_file, (tmp_path / "out").glob("*.safetensors"))
    assert all(tensor.any() for tensor in saved.values())  # half of an adapter starts at zero
    assert ("Sample:" in printed) == ("loop" in script)
